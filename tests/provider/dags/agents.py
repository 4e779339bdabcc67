"""An agent for each ticket. A test adds the Connection `model`."""

import asyncio

from airflow.sdk import DAG
from bodies import orders
from probe import FILES, note, operator
from pydantic_ai import Agent

import wf_core as wf
from wf_airflow.ai import Durability

agent = Agent("openai-chat:gpt-5", name="support", capabilities=[Durability(conn_id="model")])


async def use(tool, order):
    context = wf.context()
    note(context.platform, step=tool, value=order, key=context.idempotency_key)
    await asyncio.sleep(orders().get("delay", 0))


@agent.tool_plain
async def look_up(order: str) -> str:
    await use("look_up", order)
    return f"<b>{order}</b> has shipped"


@agent.tool_plain(requires_approval=True)
async def refund(order: str) -> str:
    await use("refund", order)
    return f"{order} is refunded"


async def handle(ticket):
    return (await agent.run(ticket)).output


@wf.workflow
async def answer(items: list[str]):
    return (await wf.foreach(items, handle, max_active=32)).results


with DAG("agents"):
    operator(answer, handlers=[], strict=True, call_budget=8, store=FILES, max_cost=50, retries=2)
