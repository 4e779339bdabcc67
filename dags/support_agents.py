"""Runs an agent for each support ticket. A refund waits for a person, in the inbox.

It needs the extra `ai`, and no key: a small function stands in for the model. To use a real one,
give the Agent a name such as "openai:gpt-6.1-sol", and the capability
`wf_airflow.ai.Durability(conn_id="openai")`.
"""

import re
from decimal import Decimal

from airflow.sdk import DAG, task
from genai_prices.types import ModelPrice
from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

import wf_core as wf
from wf_core.ai import Durability

TICKETS = [
    "Where is order 1001?",
    "Order 1002 came broken. I want my money back.",
    "Has order 1003 shipped?",
    "You charged me twice for order 1004. Please send the money back.",
]


async def stand_in(messages: list[ModelMessage], _info: AgentInfo) -> ModelResponse:
    ticket, last = str(messages[0].parts[-1].content), messages[-1].parts[-1]
    order = re.findall(r"\d+", ticket)[0]
    if not isinstance(last, ToolReturnPart):
        return ModelResponse([ToolCallPart("look_up", {"order": order})])
    if last.tool_name == "refund":
        return ModelResponse([TextPart(f"We are sorry. {last.content}")])
    if "money back" in ticket:
        arguments = {"order": order, "amount": last.content["total"]}
        return ModelResponse([ToolCallPart("refund", arguments)])
    return ModelResponse([TextPart(f"Order {order} has {last.content['status']}.")])


PRICES = {"stand-in": ModelPrice(input_mtok=Decimal(2), output_mtok=Decimal(8))}
agent = Agent(
    FunctionModel(stand_in, model_name="stand-in"),
    name="support",
    instructions="Answer the customer. Look the order up before you refund it.",
    capabilities=[Durability(prices=PRICES)],
)


@agent.tool_plain
async def look_up(order: str) -> dict[str, str]:
    """The status and the total of an order."""
    return {"status": "shipped", "total": f"{order[-2:].lstrip('0')}9.90"}


@agent.tool_plain(requires_approval=True)
async def refund(order: str, amount: Decimal) -> str:
    """Pay an amount back."""
    reference = wf.context().idempotency_key[:8]  # Send the whole key to your payment service.
    return f"{amount} for order {order} is on its way, with the reference {reference}."


async def handle(ticket: str) -> str:
    return (await agent.run(ticket)).output


with DAG("support_agents", doc_md=__doc__):

    @task.workflow(call_budget=8, max_cost=1, retries=2)
    async def answer(tickets: list[str]):
        return {"replies": (await wf.foreach(tickets, handle, max_active=8)).results}

    answer(TICKETS)
