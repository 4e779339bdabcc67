"""An agent that has looked an order up, has had one refund approved, and waits for a second."""

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import wf_core as wf
from wf_core.ai import Durability

made = []
TURNS = [("look_up", "1"), ("refund", "1"), ("refund", "2")]


async def respond(messages, _info):
    turn = len(messages) // 2
    made.append(f"request {turn}")
    if turn == len(TURNS):
        return ModelResponse([TextPart("done")])
    return ModelResponse([ToolCallPart(TURNS[turn][0], {"order": TURNS[turn][1]})])


agent = Agent(
    FunctionModel(respond, model_name="sample"),
    name="support",
    instructions="Help.",
    capabilities=[Durability()],
)


@agent.tool_plain
async def look_up(order: str) -> str:
    made.append(f"look_up {order}")
    return "shipped"


@agent.tool_plain(requires_approval=True)
async def refund(order: str) -> str:
    made.append(f"refund {order}")
    return "refunded"


@wf.workflow
async def refunds():
    return (await agent.run("Refund my orders")).output
