"""Agents whose requests go into jobs. A test adds the Connection `batches`."""

from collections.abc import Iterator
from datetime import timedelta

from airflow.sdk import DAG
from bodies import orders
from probe import FILES, note, operator
from pydantic_ai import Agent
from pydantic_ai.capabilities import BatchModelRequests

import wf_core as wf
from wf_airflow.ai import Durability

POLL = timedelta(seconds=0.5)
BATCHES = BatchModelRequests(poll_interval=POLL, max_poll_interval=POLL)
agent = Agent(
    "anthropic:claude-haiku-4-5",
    name="batched_clerk",
    capabilities=[Durability(conn_id="batches"), BATCHES],
)


@agent.tool_plain
async def look_up(text: str) -> str:
    note(wf.context().platform, step="look_up", value=text)
    return f"found {text}"


@agent.tool_plain(requires_approval=True)
async def pay(text: str) -> str:
    note(wf.context().platform, step="pay", value=text)
    return f"paid {text}"


@wf.node
def tickets(count: int) -> Iterator[str]:
    yield from (f"t{number}" for number in range(count))


async def handle(ticket):
    return (await agent.run(ticket)).output


@wf.workflow
async def answer():
    count = await wf.call(lambda: orders()["count"])
    return (await wf.foreach(tickets(count), handle, max_active=32, max_outstanding=5000)).results


with DAG("batching"):
    options = {"store": FILES, "retention": 0.001, "pool": "eight", "pool_slots": 8}
    operator(answer, handlers=[], workflow_input={}, retries=2, **options)
