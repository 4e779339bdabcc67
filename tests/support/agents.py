"""A model that follows a script, for agents in tests."""

import inspect

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import wf_core as wf
from wf_core.ai import Durability


class Script:
    """Each turn is a text, some tool calls, or a function of the messages that gives either.

    `errors` has, by the number of a turn, what to raise first. A text is formatted with the results
    of the tools.
    """

    def __init__(self, *turns, errors=None, name="scripted"):
        self.turns, self.errors, self.requests = turns, errors or {}, []
        self.model = FunctionModel(self._respond, stream_function=self._stream, model_name=name)

    def agent(self, name="support", *, durability=None, capabilities=(), **options):
        capabilities = [*capabilities, durability or Durability()]
        return Agent(self.model, name=name, capabilities=capabilities, **options)

    async def _respond(self, messages, _info):
        number = sum(isinstance(message, ModelResponse) for message in messages)
        self.requests.append(number)
        if self.errors.get(number):
            raise self.errors[number].pop(0)
        turn = self.turns[min(number, len(self.turns) - 1)]
        turn = turn(messages) if callable(turn) else turn
        turn = await turn if inspect.isawaitable(turn) else turn
        if isinstance(turn, str):
            results = [part.content for part in messages[-1].parts]
            parts = [TextPart(turn.format(*results))]
        else:
            parts = [ToolCallPart(name, arguments) for name, arguments in turn]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=1000, output_tokens=100))

    async def _stream(self, messages, info):
        for number, part in enumerate((await self._respond(messages, info)).parts):
            if isinstance(part, TextPart):
                yield part.content
            else:
                yield {number: DeltaToolCall(part.tool_name, part.args_as_json_str())}


def job_of(agent, prompt="Help", **options):
    async def job():
        return (await agent.run(prompt, **options)).output

    return job


def job_for_each(agent, prompts, **options):
    async def handle(prompt):
        return (await agent.run(prompt)).output

    async def job():
        return (await wf.foreach(prompts, handle, **options)).results

    return job
