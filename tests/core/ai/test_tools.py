"""Tools, outputs and inner agents, each with a resume in the middle."""

import asyncio
import sys

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import (
    AbstractToolset,
    DeferredToolRequests,
    ExternalToolset,
    FunctionToolset,
    ModelRetry,
    PromptedOutput,
    RunContext,
    ToolDefinition,
    UsageLimits,
)
from pydantic_ai.mcp import MCPToolset, StdioTransport

import wf_core as wf
from tests.support.agents import Script, job_for_each, job_of
from tests.support.bodies import answer_all, execute, resume, value_of
from tests.support.sources import Stored
from tests.support.stores import MemoryStore

ONE_CALL = wf.RunLimits(max_active_calls=1)


def stop():
    return [wf.StopRun("stopped for the test")]


def resumed(job, **options):
    """Run a job that stops once, and resume it."""
    stopped = execute(job, **options)
    assert "stopped for the test" in stopped.error
    return resume(job, stopped, **options)


def test_parallel_calls_overlap_and_each_keeps_its_own_result():
    script = Script([("look", {"what": each}) for each in "abca"], "{}{}{}{}")
    agent, calls, stops, both = script.agent(), [], stop(), asyncio.Barrier(2)

    @agent.tool_plain
    async def look(what: str) -> str:
        if what in "bc" and stops:
            await both.wait()
            if what == "c":
                raise stops.pop()
        calls.append(what)
        return what.upper()

    assert value_of(resumed(job_of(agent))) == "ABCA"
    assert (sorted(calls), script.requests) == (list("aabc"), [0, 1])


class Verdict(BaseModel):
    score: int


def test_structured_output_comes_as_its_model_after_the_model_has_corrected_it():
    wrong, right = ([("final_result", {"score": score})] for score in ("high", 7))
    script = Script(wrong, right, errors={1: stop()})
    agent = script.agent(output_type=Verdict)

    async def job():
        return (await agent.run("Judge")).output == Verdict(score=7)

    run = resumed(job)
    assert (value_of(run), script.requests) == (True, [0, 1, 1])
    assert "score" in run.trace[-1].resolved_input["messages"][0]["content"]


def test_a_tools_model_retry_is_replayed_and_reaches_the_model():
    def second_try(messages):
        assert "Use capitals" in str(messages[-1].parts[0].content)
        return [("find", {"name": "ADA"})]

    script = Script([("find", {"name": "ada"})], second_try, "{}", errors={1: stop()})
    agent, calls = script.agent(), []

    @agent.tool_plain
    def find(name: str) -> str:
        calls.append(name)
        if not name.isupper():
            raise ModelRetry("Use capitals")
        return "found"

    assert (value_of(resumed(job_of(agent))), calls) == ("found", ["ada", "ADA"])


SERVER = """
import sys
from mcp.server.mcpserver import MCPServer

def note(word):
    with open(sys.argv[1], "a") as log:
        print(word, file=log)

server = MCPServer("sums")

@server.tool()
def add(a: int, b: int) -> int:
    note(a)
    return a + b

note("started")
server.run()
"""


@pytest.mark.slow
def test_an_mcp_server_over_stdio_is_not_asked_again_and_a_replay_does_not_start_it(tmp_path):
    log = tmp_path / "log"
    transport = StdioTransport(sys.executable, ["-c", SERVER, str(log)], keep_alive=False)
    script = Script(
        [("add", {"a": 1, "b": 2})], [("ship", {})], [("add", {"a": 3, "b": 4})], "It is {}"
    )
    agent = script.agent(toolsets=[MCPToolset(transport, id="sums")])
    agent.tool_plain(name="ship", requires_approval=True)(lambda: "shipped")
    job = job_of(agent)

    run = resume(job, answer_all(job, execute(job), outcome="approve"))

    assert (value_of(run), script.requests) == ("It is 7", [0, 1, 2, 3])
    assert log.read_text().split() == ["started", "1", "started", "3"]


def test_a_tool_that_is_a_node_has_its_retries_and_one_idempotency_key():
    agent, keys = Script([("send", {"to": "x"})], "{}").agent(), []

    @agent.tool
    @wf.node(retry=2)
    async def send(ctx: RunContext, to: str) -> str:
        keys.append(wf.context().idempotency_key)
        if len(keys) < 3:
            raise ConnectionError
        return f"sent to {to}"

    assert (value_of(execute(job_of(agent))), len(keys), len(set(keys))) == ("sent to x", 3, 1)


def test_a_tool_that_would_be_cached_is_refused():
    agent = Script([("find", {})], "{}").agent()

    @agent.tool_plain
    @wf.node(cache=60)
    async def find() -> str:
        return ""

    assert "durable=False" in execute(job_of(agent)).error


def test_a_tool_that_is_not_durable_is_code_of_the_body():
    agent = Script([("consult", {})], "{}").agent()

    @agent.tool_plain(durable=False)
    async def consult() -> str:
        return (await wf.ask("advice", answer=str)).payload

    job = job_of(agent)
    assert value_of(answer_all(job, execute(job), {"value": "Wait"})) == "Wait"


class Customer(BaseModel):
    name: str
    iban: str = Field(json_schema_extra={"trace": False})


def test_a_hidden_field_of_a_tools_result_stays_out_of_the_trace():
    agent = Script([("customer", {})], "done").agent()
    agent.tool_plain(name="customer")(lambda: Customer(name="Acme", iban="DE89370400"))
    trace = repr(execute(job_of(agent)).trace)
    assert ("Acme" in trace, "DE89" in trace) == (True, False)


class OwnToolset(AbstractToolset):
    id = "own"

    async def get_tools(self, ctx):
        return {}

    async def call_tool(self, name, tool_args, ctx, tool):
        raise NotImplementedError


def test_tools_whose_calls_would_not_be_recorded_are_refused():
    script = Script("done")
    late = job_of(script.agent(), toolsets=[FunctionToolset([stop], id="late")])
    assert "runtime" in execute(late).error
    assert "cannot be recorded" in execute(job_of(script.agent(toolsets=[OwnToolset()]))).error
    assert script.requests == []


def test_an_external_toolset_is_allowed_as_the_caller_runs_its_tools():
    external = ExternalToolset([ToolDefinition(name="lookup")], id="outside")
    agent = Script("done").agent(toolsets=[external], output_type=[str, DeferredToolRequests])
    assert value_of(execute(job_of(agent))) == "done"


class Team:
    """An agent whose tool runs another."""

    def __init__(self, *inner_turns, outer_errors=None, outer_calls=1, **options):
        self.inner_script = Script(*(inner_turns or ([("search", {})], "found {}")), **options)
        calls = [("research", {"topic": f"topic {n}"}) for n in range(outer_calls)]
        self.outer_script = Script(calls, "Report: {}", errors=outer_errors)
        self.inner, self.outer = self.inner_script.agent("researcher"), self.outer_script.agent()
        self.steps, self.keys = [], set()
        self.inner.tool_plain(name="search")(lambda: self.steps.append("search") or "it")
        self.inner.tool_plain(name="buy", requires_approval=True)(lambda: "bought")

        @self.outer.tool
        async def research(ctx: RunContext, topic: str) -> str:
            self.steps.append("before")
            self.keys.add(wf.context().idempotency_key)
            output = (await self.inner.run(topic, usage=ctx.usage)).output
            self.steps.append("after")
            self.keys.add(wf.context().idempotency_key)
            return output

        self.job = job_of(self.outer)


def test_an_agent_in_a_tool_makes_recorded_calls_within_a_budget_of_one():
    team = Team(errors={1: stop()})
    run = resumed(team.job, limits=ONE_CALL)
    assert value_of(run) == "Report: found it"
    assert (team.inner_script.requests, team.outer_script.requests) == ([0, 1, 1], [0, 1])
    assert (team.steps, len(team.keys)) == (["before", "search", "before", "after"], 1)
    assert [entry.node_id for entry in run.trace if not entry.error] == [
        "support.model",
        "researcher.model",
        "researcher.search",
        "researcher.model",
        "support.research",
        "support.model",
    ]


def test_a_tool_that_has_run_an_agent_is_not_run_again_and_its_usage_still_counts():
    team = Team(outer_errors={1: stop()})

    async def job():
        return (await team.outer.run("Go")).usage.requests

    stored = Stored(MemoryStore(), max_repeats=0)
    assert "stopped for the test" in stored.run(job).error
    assert value_of(stored.run(job)) == 4
    assert team.steps == ["before", "search", "after"]


def test_inner_approvals_hold_back_neither_other_tools_nor_other_items():
    team = Team([("search", {})], [("buy", {})], "{}", outer_calls=2)
    job = job_for_each(team.outer, list("abc"), max_active=2)
    stored = Stored(MemoryStore(), limits=ONE_CALL, max_repeats=0)
    questions = stored.run(job).interrupts
    assert len(questions) == 6
    run = stored.run(job, answer=questions, outcome="approve")
    assert (value_of(run), len(team.inner_script.requests)) == (["Report: bought"] * 3, 18)
    assert (team.steps.count("search"), team.steps.count("after")) == (6, 6)


def test_equal_inner_runs_of_two_tool_calls_do_not_share_results():
    answers = iter(["first", "second"])
    inner = Script(lambda _: next(answers)).agent("inner")
    script = Script([("ask", {})], [("ask", {})], "{}", errors={1: stop()})
    outer = script.agent()

    @outer.tool_plain
    async def ask() -> str:
        return (await inner.run("Same")).output

    assert value_of(resumed(job_of(outer))) == "second"


def test_a_tool_may_run_several_agents_at_once_and_those_may_have_their_own():
    team = Team()
    agent = Script([("ask_all", {})], "{}").agent("chief")

    @agent.tool_plain
    async def ask_all() -> str:
        results = await asyncio.gather(*(team.outer.run(prompt) for prompt in "ab"))
        return " + ".join(result.output for result in results)

    run = execute(job_of(agent), limits=ONE_CALL)
    assert value_of(run) == "Report: found it + Report: found it"


def test_a_failed_inner_request_fails_the_tool_and_a_retry_repeats_only_that_request():
    team = Team(errors={1: [wf.PermanentError("refused")]})
    failed = execute(team.job)
    assert "refused" in failed.error
    assert value_of(resume(team.job, failed)) == "Report: found it"
    assert (team.inner_script.requests, team.steps.count("search")) == ([0, 1, 1], 1)


def test_usage_limits_count_the_requests_before_a_resume():
    script = Script([("again", {})], errors={2: stop()})
    agent = script.agent()
    agent.tool_plain(name="again")(lambda: "more")
    job = job_of(agent, usage_limits=UsageLimits(request_limit=4))
    assert "UsageLimitExceeded" in resume(job, resumed(job)).error
    assert script.requests == [0, 1, 2, 2, 3]


def test_outside_a_run_the_agent_is_an_ordinary_one():
    script = Script([("twice", {"n": 2})], "{}")
    agent = script.agent()
    agent.tool_plain(name="twice")(lambda n: n * 2)
    assert [agent.run_sync("Go").output for _ in range(2)] == ["4", "4"]
    assert script.requests == [0, 1, 0, 1]


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_retry_asks_a_model_that_has_misbehaved_again(in_loop):
    replies = iter([[("unknown", {})], [("unknown", {})], "done"])
    script = Script(lambda _: next(replies))
    job = job_for_each(script.agent(), ["a"]) if in_loop else job_of(script.agent())
    failed = execute(job)
    assert "exceeded" in failed.error
    assert resume(job, resume(job, failed)).status == "completed"
    assert script.requests == [0, 1, 1]


@pytest.mark.parametrize(
    "reply", ['{"name": "Acme", "iban": "DE89370400"}', '{"iban": "DE89370400']
)
def test_a_hidden_field_of_an_output_that_comes_as_text_stays_out_of_the_trace(reply):
    agent = Script(reply.replace("{", "{{").replace("}", "}}")).agent(
        output_type=PromptedOutput(Customer)
    )
    trace = execute(job_of(agent)).trace
    assert (trace[0].node_id, "DE89" in repr(trace)) == ("support.model", False)


def test_a_hidden_argument_is_masked_inside_other_texts():
    agent = Script([("pay", {"name": "Acme", "iban": "DE89370400"})], "Sorry: {}").agent()

    @agent.tool_plain
    def pay(customer: Customer) -> str:
        raise ModelRetry(f"{customer.iban} is closed")

    trace = repr(execute(job_of(agent)).trace)
    assert ("is closed" in trace, "DE89" in trace) == (True, False)
