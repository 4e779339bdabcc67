"""An agent is given only the replies, results and approvals that are its own."""

import asyncio
import dataclasses
import shutil
from pathlib import Path

import httpx
import openai
import pytest
from pydantic_ai import Agent, FunctionToolset, ModelRetry, TextOutput
from pydantic_ai.capabilities import Capability

import wf_core as wf
from tests.core.storage.samples import advising
from tests.support.agents import Script, job_of
from tests.support.bodies import answer_all, execute, line_with, resume, value_of
from tests.support.paying import DAY
from wf_core.ai import Durability
from wf_core.identity.carried import Inspector


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@dataclasses.dataclass
class Deps:
    customer: object
    api_key: str = ""


class Plain:
    def __init__(self, customer):
        self.customer = customer

    def note(self, found):
        self.found = found


class Api:
    """A client that counts its requests."""

    def __init__(self, account):
        self.account, self.requests = account, 0

    def get(self):
        self.requests += 1


DEPS = [
    Deps,
    Plain,
    lambda name: {"customer": name},
    lambda name: Deps([name]),
    lambda n: Deps(Api(n)),
]


@pytest.mark.parametrize("make", DEPS)
def test_an_approval_is_used_only_for_the_run_with_its_deps(make):
    agent, refunded = Script([("refund", {})], "done").agent(), []
    deps = {name: make(name) for name in ("north", "south")}

    @agent.tool(requires_approval=True)
    def refund(ctx) -> None:
        refunded.extend(name for name in deps if deps[name] is ctx.deps)

    def job_with(names):
        async def job():
            for name in names:
                await agent.run("Help", deps=deps[name])

        return job

    run = answer_all(
        job_with(["south", "north"]), execute(job_with(["north", "south"])), outcome="approve"
    )
    assert refunded == []
    answer_all(job_with(["south", "north"]), run, outcome="approve")
    assert refunded == ["south", "north"]


def test_a_new_key_or_a_client_that_counts_in_deps_repeats_nothing():
    script = Script([("look", {})], "done")
    agent = script.agent()
    agent.tool(name="look")(lambda ctx: ctx.deps.customer[0].get())

    def job_with(key):
        async def job():
            deps = Deps([Api("north"), httpx.Headers({"key": key})], key)
            await agent.run("One", deps=deps)
            await agent.run("Two", deps=deps)
            await wf.ask("go on")

        return job

    assert answer_all(job_with("new"), execute(job_with("old"))).status == "completed"
    assert script.requests == [0, 1, 0, 1]


def test_two_runs_whose_deps_cannot_be_told_apart_stop_before_the_second():
    script = Script("done")
    agent = script.agent()

    async def job():
        for key in ("north", "south"):
            await agent.run("Help", deps=Deps(None, key))

    assert "differ only in deps.api_key" in execute(job).error
    assert script.requests == [0]


@pytest.mark.parametrize(
    ("make", "write"),
    [
        (list, lambda deps: deps.append("milk")),
        (lambda: Deps([]), lambda deps: deps.customer.append("milk")),
        (lambda: Deps(0), lambda deps: setattr(deps, "customer", 1)),
        (lambda: Plain("north"), lambda deps: deps.note("milk")),
    ],
)
def test_a_tool_that_writes_to_deps_stops_the_run_until_it_is_edited(make, write):
    script, calls = Script([("add", {})], "{}"), []

    def writing(ctx) -> str:  # here
        calls.append("writing")
        write(ctx.deps)
        return "written"

    def returning(ctx) -> str:
        return "milk"

    def job_with(tool):
        agent = script.agent()
        agent.tool(name="add")(tool)
        return job_of(agent, deps=make())

    run = resume(job_with(writing), execute(job_with(writing)))
    assert f"{line_with('here')}: deps" in run.error
    assert 'has changed while the tool "add" ran' in run.error
    assert calls == ["writing"]
    assert value_of(resume(job_with(returning), run)) == "milk"
    assert script.requests == [0, 1]


def test_a_tool_that_is_code_of_the_body_may_write_to_deps():
    agent = Script([("slow", {}), ("add", {})], "done").agent()

    @agent.tool_plain
    async def slow() -> None:
        await asyncio.sleep(0.05)

    @agent.tool(durable=False)
    async def add(ctx) -> None:
        await asyncio.sleep(0.02)
        ctx.deps.append("milk")

    async def job():
        await agent.run("Go", deps=(found := []))
        await wf.ask("go on")
        return found

    assert value_of(answer_all(job, execute(job))) == ["milk"]


async def by_run(agent):
    await agent.run("Go")


async def by_stream(agent):
    async with agent.run_stream("Go") as result:
        await result.get_output()


async def by_iter(agent):
    async with agent.iter("Go") as run:
        async for _ in run:
            pass


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("use", [by_run, by_stream, by_iter])
def test_an_agent_without_durability_is_refused_before_its_first_request(use):
    script = Script("done")

    async def job():
        await wf.foreach(range(5), lambda _: use(Agent(script.model, name="writer")), max_active=5)

    line = f"{__file__}:{use.__code__.co_firstlineno + 1}"
    assert f'{line}: the agent "writer" has no Durability' in execute(job).error
    assert script.requests == []


def test_an_agent_without_durability_may_run_inside_a_handler():
    agent = Agent(Script("done").model)

    async def job():
        return await wf.call(job_of(agent))

    assert value_of(execute(job)) == "done"


def refusing(error):
    def check(text: str) -> str:
        if text == "bad":
            raise error
        return text

    return check


@pytest.mark.parametrize("error", [ModelRetry("again"), ValueError("no")])
@pytest.mark.parametrize("replies", [["bad", "bad"], ["bad", "good"]])
def test_a_reply_that_the_agent_refused_leaves_the_cache(error, replies):
    left = iter(replies)
    script = Script(lambda _: next(left, "new"))
    agent = script.agent(durability=Durability(cache=DAY), output_type=TextOutput(refusing(error)))
    execute(job_of(agent))
    left = iter(())
    assert value_of(execute(job_of(agent))) == "new"
    script.requests.clear()
    assert value_of(execute(job_of(agent))) == "new"
    assert script.requests == []


def test_a_reply_stays_in_the_cache_when_its_tool_fails():
    script = Script([("broken", {})], "done")
    agent = script.agent(durability=Durability(cache=DAY))
    agent.tool_plain(name="broken")(lambda: 1 / 0)
    assert [execute(job_of(agent)).status for _ in range(2)] == ["failed"] * 2
    assert script.requests == [0]


def test_equal_runs_of_one_item_are_separate_samples_in_the_cache():
    replies = iter("abcdef")
    agent = Script(lambda _: next(replies)).agent(durability=Durability(cache=DAY))

    async def job():
        return [(await agent.run("Vote", deps=seed)).output for seed in (1, 1, 2)]

    assert [value_of(execute(job)) for _ in range(2)] == [[*"abc"]] * 2


def test_new_instructions_are_ordinary_misses():
    script, none = Script(lambda messages: messages[0].instructions), wf.RunLimits(max_repeats=0)
    for text in ("kind", "brief"):
        agent = script.agent(durability=Durability(cache=DAY), instructions=text)
        assert value_of(execute(job_of(agent), limits=none)) == text


def always(text):
    def output(_reply: str) -> str:
        return text

    return output


@pytest.mark.parametrize(
    "options_for",
    [
        lambda text: {"instructions": text},
        lambda text: {"instructions": lambda: text},
        lambda text: {"system_prompt": text},
        lambda text: {"model_settings": {"stop_sequences": [text]}},
        lambda text: {"capabilities": [Capability(id="tone", instructions=text)]},
        lambda text: {"toolsets": [FunctionToolset([], id="orders", instructions=text)]},
        lambda text: {"output_type": TextOutput(always(text))},
    ],
)
def test_each_part_of_an_agent_counts_for_a_cached_handler_that_runs_it(options_for):
    def fingerprint(text):
        return Inspector().fingerprint(job_of(Agent("test", **options_for(text))), None)

    assert fingerprint("kind") == fingerprint("kind")
    assert fingerprint("kind") != fingerprint("brief")


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_agent_with_deps_goes_on_and_its_cache_still_hits(version, monkeypatch):
    monkeypatch.setattr(advising, "made", [])
    sample = Path(advising.__file__).with_name(f"version-{version}") / "advising"
    shutil.copytree(sample, "copy")
    options = {"database": "copy/database.sqlite"}
    waiting = wf.execute_workflow(advising.advising, {}, store="copy/run", **options)
    answers = {question.id: wf.Answer("approve") for question in waiting.interrupts}
    wf.resume_workflow(advising.advising, waiting, answers=answers, **options)
    assert wf.execute_workflow(advising.advising, {}, **options).status == "interrupted"
    assert advising.made == ["refund north", "request 3"]


def test_a_models_client_counts_by_its_server_and_key_but_not_by_its_version():
    def fingerprint(base_url="http://127.0.0.1:1", api_key="a", version="1"):
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
        client._version = version
        return Inspector().fingerprint(lambda: client.models, None)

    assert fingerprint() == fingerprint(version="2")
    assert fingerprint() != fingerprint(base_url="http://127.0.0.1:2")
    assert fingerprint() != fingerprint(api_key="b")
