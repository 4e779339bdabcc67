"""What makes two of an agent's requests the same one."""

import asyncio
import dataclasses
from collections.abc import Iterator

import pytest
from pydantic_ai import (
    BinaryContent,
    FunctionToolset,
    ModelRequest,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.capabilities import AbstractCapability, Toolset

import wf_core as wf
from tests.support.agents import Script, job_of
from tests.support.bodies import Service, execute, resume, value_of
from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core.ai import Durability


def lookup(order: str) -> str:
    return order


class Brief(AbstractCapability):
    def get_instructions(self):
        return "Be brief"


def history():
    call = ToolCallPart("lookup", {"order": "1"})
    return [
        ModelRequest([UserPromptPart("Earlier")]),
        ModelResponse([call]),
        ModelRequest([ToolReturnPart("lookup", "1", call.tool_call_id)]),
    ]


def test_ids_and_times_that_pydantic_ai_makes_up_do_not_count():
    script = Script("a", [("lookup", {"order": "2"})], "done")

    def job():
        tools = Toolset(FunctionToolset([lookup], id="orders", instructions="Look it up"))
        agent = script.agent(capabilities=[tools, Brief()])
        return job_of(agent, message_history=history())

    assert value_of(resume(job(), execute(job()))) == "done"
    assert script.requests == [1, 2]


def test_a_body_may_pass_the_messages_on_to_another_agent_or_a_handler():
    script, service = Script("first", "second"), Service()
    agent = script.agent()

    async def job():
        first = await agent.run("One")
        second = await agent.run("Two", message_history=first.all_messages())
        await service.work(second.all_messages_json().decode() + second.run_id)
        return second.output

    assert value_of(resume(job, execute(job))) == "second"
    assert (script.requests, len(service.calls)) == ([0, 1], 1)


@pytest.mark.parametrize(
    ("agent_options", "run_options"),
    [
        ({"instructions": "Be brief"}, {}),
        ({"system_prompt": "Be brief"}, {}),
        ({"tools": [lookup]}, {}),
        ({"model_settings": {"temperature": 0}}, {}),
        ({}, {"prompt": ["Look", BinaryContent(b"other", media_type="image/png")]}),
        ({}, {"message_history": history()}),
    ],
)
def test_whatever_the_model_is_sent_counts(agent_options, run_options):
    script, prompt = Script("done"), ["Look", BinaryContent(b"image", media_type="image/png")]
    run = execute(job_of(script.agent(), prompt))
    resume(job_of(script.agent(**agent_options), **{"prompt": prompt} | run_options), run)
    assert len(script.requests) == 2


def test_another_model_counts_and_a_timeout_does_not():
    first, other = Script("one"), Script("two", name="other")
    run = execute(job_of(first.agent()))
    patient = first.agent(model_settings={"request_timeout": 99}, durability=Durability(retry=9))
    assert (value_of(resume(job_of(patient), run)), first.requests) == ("one", [0])
    assert value_of(resume(job_of(other.agent()), run)) == "two"


def test_equal_runs_at_once_each_get_their_own_response_back():
    replies = iter("abc")
    agent = Script(lambda _: next(replies)).agent()

    async def job():
        return [result.output for result in await asyncio.gather(*(agent.run("Go") for _ in "123"))]

    run = execute(job)
    assert sorted(value_of(run)) == list("abc")
    assert value_of(resume(job, run)) == value_of(run)


def test_a_streamed_run_is_replayed_and_its_handler_gets_each_event_once():
    script, events = Script([("lookup", {"order": "7"})], "Order {}"), []

    async def on_events(_ctx, stream):
        events.extend([type(event).__name__ async for event in stream])

    agent = script.agent(tools=[lookup], durability=Durability(event_stream_handler=on_events))

    async def job():
        async with agent.run_stream("Go") as result:
            return await result.get_output()

    run = execute(job)
    seen = events.copy()
    assert (value_of(resume(job, run)), script.requests) == ("Order 7", [0, 1])
    assert (events, "FunctionToolCallEvent" in events) == (seen, True)


def test_a_loop_over_a_source_gives_the_results_of_its_agent_as_it_is_now(caplog):
    script = Script(lambda messages: messages[0].instructions)

    @wf.node
    def tickets() -> Iterator[str]:
        yield "ticket"

    def job_with(instructions):
        agent = script.agent(instructions=instructions, tools=[lookup])

        async def handle(ticket):
            return (await agent.run(ticket)).output

        async def job():
            return (await wf.foreach(tickets(), handle, max_active=2)).results[0]

        return job

    stored = Stored(MemoryStore())
    stored.run(job_with("kind"))
    assert (value_of(stored.run(job_with("kind"))), stored.progress.calls_reused) == ("kind", 2)
    assert value_of(stored.run(job_with("brief"))) == "brief"
    assert value_of(stored.run(job_with(lambda: "made"))) == "made"
    assert "changes while this loop runs" not in caplog.text


def test_deps_that_are_immutable_tell_runs_apart_in_any_order():
    @dataclasses.dataclass(frozen=True)
    class Deps:
        account: str
        client: object

    agent, accounts = Script([("balance", {})], "{}").agent(), ["a", "b"]
    agent.tool(name="balance")(lambda ctx: ctx.deps.account)

    async def job():
        return {a: (await agent.run("Go", deps=Deps(a, object()))).output for a in accounts}

    run = execute(job)
    accounts.reverse()
    resumed = resume(job, run)
    assert (resumed.output, len(resumed.trace)) == ({"a": "a", "b": "b"}, len(run.trace))
