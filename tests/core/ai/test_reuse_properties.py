"""Generated jobs are edited, reordered and stopped, and no result reaches another call.

A job is a loop, and each of its items takes some steps. A step's result says which call has made
it, so the right output is known without running anything. This is beside the tests of agents
because it needs the extra `ai`.
"""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import itertools
import random
from collections import Counter
from pathlib import Path

import anyio
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, SecretStr
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import wf_core as wf
from tests.support.generated import examples
from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core.ai import Durability
from wf_core.bodies import feeding, sources
from wf_core.database.settings import DatabaseSettings

PROMPT = "p0"
WORLD = None


def pay(*what):
    """The world is fetched, so that it is none of a handler's constants."""
    return globals()["WORLD"].pay(*what)


def fetched(name):
    return getattr(globals()["WORLD"], name)


class Shop:
    def __init__(self, value, api_key=""):
        self.value, self.api_key, self.calls = value, api_key, 0

    def method(self, item: str) -> str:
        self.calls += 1
        return pay("method", self.value + self.api_key[:0] + "" * self.calls, item)

    @wf.node(cache=3600)
    async def cached(self, item: str, value: str) -> str:
        return pay("cached method", f"{value} {self.value['tone']} {PROMPT}", item)


async def translate(item: str, value: str) -> str:
    return pay("partial", value, item)


@wf.node(cache=3600)
async def sample(item: str, value: str) -> int:
    pay("sample", value, f"{item} {next(fetched('numbers'))}")
    return next(fetched("numbers"))


@wf.node(cache=3600)
async def in_order(item: str, order: dict[str, int]) -> str:
    return pay("in order", "".join(order), item)


@wf.node(batch=4)
async def in_batch(items: list[str], order: dict[str, int]) -> list[str]:
    return ["".join(order)] * len(items)


@wf.node
async def slow(item: str, value: str) -> str:
    await asyncio.sleep(0.03)
    return "large"


@wf.node
async def email(item: str, value: str, text: str) -> str:
    pay("email", value, item)
    return text


@wf.node(cache=3600)
async def book(item: str, value: str) -> int:
    fetched("booked").add(booking := next(fetched("numbers")))
    return booking


@wf.node(undoes=book)
async def cancel(booking: int) -> None:
    fetched("booked").remove(booking)


@wf.node
async def confirm(booking: int) -> bool:
    return booking in fetched("booked")


@wf.node
def blocking(item: str, value: str) -> str:
    return pay("blocking", value, item)


async def use_tool(messages, _info):
    last = messages[-1].parts[0]
    if len(messages) == 1:
        return ModelResponse([ToolCallPart("refund", {"item": last.content})])
    return ModelResponse([TextPart(last.content)])


refunder = Agent(FunctionModel(use_tool), name="refunder", capabilities=[Durability()])


@refunder.tool(requires_approval=True)
async def refund(ctx, item: str) -> str:
    result = pay("agent", ctx.deps.value, item)
    if ctx.deps.notes is not None:
        ctx.deps.notes.append(result)
    return result


@dataclasses.dataclass
class Deps:
    value: str
    notes: list[str] | None = None


async def first_reply_is_bad(messages, _info):
    prompt = messages[0].parts[0].content
    fetched("requests")[prompt] += 1
    return ModelResponse([TextPart("bad" if fetched("requests")[prompt] == 1 else "good")])


checker = Agent(
    FunctionModel(first_reply_is_bad), name="checker", capabilities=[Durability(cache=3600)]
)


@checker.output_validator
def check(text: str) -> str:
    if text == "bad":
        raise ValueError(text)
    return text


async def pays_directly(messages, _info):
    return ModelResponse([TextPart(pay("plain agent", *messages[0].parts[0].content.split()))])


class Steps:
    """Each step gives `(what it got, what it should get)`."""

    def __init__(self, world):
        self.world, self.tasks = world, {}

    async def closure(self, item, value):
        secret = SecretStr(self.world.key)

        def fetch() -> str:
            return pay("closure", value + secret.get_secret_value()[:0], item)

        return await wf.call(fetch), f"closure {value} {item}"

    async def method(self, item, value):
        return await wf.call(self.world.shop(value).method, item), f"method {value} {item}"

    async def partial(self, item, value):
        handler = wf.node(functools.partial(translate, value=value))
        return await handler(item), f"partial {value} {item}"

    async def a_lambda(self, item, value):
        row = {"value": value}
        return await wf.call(lambda: pay("lambda", row["value"], item)), f"lambda {value} {item}"

    async def cached_method(self, item, value):
        wanted = f"cached method {value} {self.world.tone} {PROMPT} {item}"
        return await Shop({"tone": self.world.tone}).cached(item, value), wanted

    async def vote(self, item, value):
        return len({await sample(item, value) for _ in range(3)}), 3

    async def orders(self, item, value):
        order = dict.fromkeys([value, "x"] if item < "c" else ["x", value], 0)
        return [await in_order("", order), await in_batch(item, order)], [
            f"in order {''.join(order)} ",
            "".join(order),
        ]

    async def question(self, item, value):
        replies = []

        async def ask():
            replies.append(await wf.ask("check", f"{value} {item}", outcomes=["approve"]))

        async with anyio.create_task_group() as group:
            group.start_soon(ask)
        return replies[0].outcome, "approve"

    async def race(self, item, value):
        text = "small"
        with contextlib.suppress(TimeoutError):
            text = await asyncio.wait_for(slow(item, value), 0.005)
        return await email(item, value, text), text

    async def undone(self, item, value):
        booking = await book(item, value)
        was_there = await confirm(booking)
        await cancel(booking)
        return was_there, True

    async def agent(self, item, value):
        return (await refunder.run(item, deps=Deps(value))).output, f"agent {value} {item}"

    async def refused_reply(self, item, value):
        """A run may be given the bad reply once. A later run must not be given it again."""
        prompt, world = f"{value} {item}", self.world
        try:
            await checker.run(prompt)
        except ValueError:
            return world.refused_in.setdefault(prompt, world.runs), world.runs
        return "good", "good"

    # These cannot be recorded, so they must stop the run.

    async def held_list(self, item, value):
        results = []
        for held in sorted([[value], [value + "'"]], reverse=self.world.sessions % 2 == 0):

            def fetch(held=held) -> str:
                return pay("held list", held[0], item)

            results.append([held[0], await wf.call(calling(fetch))])
        return results, [[each, f"held list {each} {item}"] for each, _ in results]

    async def own_thread(self, item, value):
        got = await asyncio.get_running_loop().run_in_executor(None, blocking, item, value)
        return got, got

    async def shared_task(self, item, value):
        if value not in self.tasks:
            self.tasks[value] = asyncio.ensure_future(wf.call(blocking, "all", value))
        return await self.tasks[value], f"blocking {value} all"

    async def plain_agent(self, item, value):
        got = (await Agent(FunctionModel(pays_directly)).run(f"{value} {item}")).output
        return got, got

    async def writes_to_deps(self, item, value):
        deps = Deps(value + "'", [])
        await refunder.run(item, deps=deps)
        return len(deps.notes), 1


def calling(helper):
    return lambda: helper()


UNRECORDED = ["held_list", "own_thread", "shared_task", "plain_agent", "writes_to_deps"]
RECORDED = [name for name in vars(Steps) if not name.startswith("_") and name not in UNRECORDED]
CACHED = ("cached method", "in order")


class Row(BaseModel):
    name: str
    number: int


class World:
    def __init__(self, seed, folder):
        self.random = rng = random.Random(seed)
        self.paid, self.requests, self.numbers = Counter(), Counter(), itertools.count()
        self.booked, self.refused_in, self.shops = set(), {}, {}
        self.runs = self.sessions = self.calls_left = 0
        self.key, self.format, self.file = "key", "a", folder / "items.csv"
        self.items, self.is_source = rng.sample("abcdef", rng.randint(2, 6)), rng.random() < 0.5
        self.max_active, self.bad_row = rng.choice([None, 1, 3]), rng.choice("abcdef")
        kinds = rng.sample(RECORDED, 3) + ["question"] * (rng.random() < 0.7)
        self.steps = list({(kind, rng.choice("uv")): None for kind in kinds * 2})
        self.steps += [(rng.choice(UNRECORDED), "u")] * (rng.random() < 0.25)
        rng.shuffle(self.steps)
        self.database = DatabaseSettings.of("database=", folder / "cache.sqlite")

    def pay(self, kind, value, item):
        self.calls_left -= 1
        if self.calls_left == 0:
            raise wf.StopRun("the test stops it")
        self.paid[kind, value, item, 0 if kind in CACHED else self.runs] += 1
        return f"{kind} {value} {item}"

    def shop(self, value):
        return self.shops.setdefault(value, Shop(value, self.key))

    def edit(self):
        rng, steps = self.random, self.steps
        match rng.choice(["steps", "value", "format", "key", "items", "items"]):
            case "steps":
                rng.shuffle(steps)
            case "value":
                at, value = rng.randrange(len(steps)), rng.choice("uvw")
                steps[at] = steps[at] if (steps[at][0], value) in steps else (steps[at][0], value)
            case "format":
                self.format = rng.choice("abc")
            case "key":
                self.key += "'"
            # A task is refused once a second item uses it. Until then, it is its first item's own.
            case "items" if not self.is_source and "shared_task" not in dict(steps):
                self.items = rng.sample("abcdef", rng.randint(2, 6))

    def job(self):
        rows = (f"{name},{'N/A' if name == self.bad_row else 1}\n" for name in self.items)
        self.file.write_text("name,number\n" + "".join(rows))
        self.shops, self.sessions = {}, self.sessions + 1
        steps = Steps(self)

        async def each(row):
            item = row.name if self.is_source else row
            pairs = [await getattr(steps, kind)(item, value) for kind, value in self.steps]
            return [self.format, item, [pair for pair in pairs if pair[0] != pair[1]]]

        async def job():
            items = wf.read(self.file, Row) if self.is_source else self.items
            done = await wf.foreach(items, each, max_active=self.max_active, on_error="collect")
            await wf.ask("publish", outcomes=["approve"])
            return [list(done.results), [failure["message"] for failure in done.failures]]

        return job

    def run_to_its_end(self):
        """Gives the run's last state. It is edited and stopped in its first sessions."""
        self.runs += 1
        stored, questions = Stored(MemoryStore(), database=self.database), []
        for session in range(60):
            is_calm = session >= 5
            self.calls_left = 0 if is_calm else self.random.randrange(12)
            answers = [each for each in questions if is_calm or self.random.random() < 0.7]
            retry = session == 5
            if retry:
                self.bad_row = None
            run = stored.run(self.job(), answer=answers, outcome="approve", retry=retry)
            questions = run.interrupts
            if is_calm and not questions:
                return run
            if not is_calm:
                self.edit()
        raise AssertionError("The run does not end.")


@pytest.fixture
def _small_parts(monkeypatch):
    monkeypatch.setattr(sources, "PART_ITEMS", 2)
    monkeypatch.setattr(feeding, "_MAX_UNSAVED_WHILE_WAITING", 1)
    yield
    gc.collect()  # An agent that is stopped as it starts leaves a coroutine, which warns.


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.filterwarnings("ignore:Exception ignored in. <coroutine object AbstractCapability")
@pytest.mark.usefixtures("_small_parts")
@settings(examples(24), phases=[Phase.generate])  # A smaller seed is no simpler.
@given(seed=st.integers(0, 10**6))
def test_a_resumed_run_gives_what_a_fresh_one_does_and_pays_for_nothing_twice(
    tmp_path_factory, seed
):
    world = globals()["WORLD"] = World(seed, Path(tmp_path_factory.mktemp("world")))
    for night in range(2):
        globals()["PROMPT"] = f"p{night * world.random.randrange(2)}"
        world.tone = world.random.choice("st")
        run = world.run_to_its_end()
        assert {call: times for call, times in world.paid.items() if times > 1} == {}
        if run.error is None:
            assert run.output["value"] == [[[world.format, item, []] for item in world.items], []]
        else:
            assert any(kind in UNRECORDED for kind, _ in world.steps), run.error
            assert f"{__file__}:" in run.error
