"""The agents whose run is stored in `advising`, beside its database. It waits for an approval."""

from dataclasses import dataclass

from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import wf_core as wf
from wf_core.ai import Durability

CENTURY = 100 * 365 * 86400
made = []


@dataclass
class Deps:
    customer: str


async def respond(messages, _info):
    made.append(f"request {len(messages)}")
    part = ToolCallPart("refund", {}, "call-1") if len(messages) == 1 else TextPart("done")
    return ModelResponse([part])


agent = Agent(
    FunctionModel(respond), name="adviser", deps_type=Deps, capabilities=[Durability(cache=CENTURY)]
)


@agent.tool(requires_approval=True)
async def refund(ctx: RunContext[Deps]) -> str:
    made.append(f"refund {ctx.deps.customer}")
    return "refunded"


@wf.workflow
async def advising():
    return (await agent.run("Handle the complaint.", deps=Deps("north"))).output
