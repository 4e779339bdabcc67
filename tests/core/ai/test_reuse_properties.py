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
import inspect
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
from wf_core.bodies.loops import feeding, sources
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
async def reserve(item: str, value: str, seat: str) -> str:
    fetched("booked").add(booking := f"{item} {value} {seat}")
    return booking


@wf.node(undoes=reserve)
async def release() -> None:
    item = wf.context().foreach["each"].item
    fetched("booked").discard(f"{getattr(item, 'name', None) or item} u x")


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

    @property
    def world(self):
        return globals()["WORLD"]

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

    async def welcome(self, item, value):
        """The loop's body sends it, once for all items."""
        return item, item

    async def unclear_undo(self, item, value):
        """Its item fails until it is retried. A retry must not get the booking that has gone."""
        bookings = [await reserve(item, value, seat) for seat in "xy"]
        if fetched("sessions_of_run") < 5:
            await release()
            raise ConnectionError
        return [each in fetched("booked") for each in bookings], [True, True]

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
        tasks = fetched("tasks")
        if value not in tasks:
            tasks[value] = asyncio.ensure_future(wf.call(blocking, "all", value))
        return await tasks[value], f"blocking {value} all"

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
KINDS = [name for name, step in vars(Steps).items() if inspect.iscoroutinefunction(step)]
RECORDED = [name for name in KINDS if name not in (*UNRECORDED, "unclear_undo", "welcome")]
CACHED = ("cached method", "in order")


class Row(BaseModel):
    name: str
    number: int


class World:
    def __init__(self, focus, seed, folder):
        self.random = rng = random.Random(f"{focus} {seed}")
        self.paid, self.requests, self.numbers = Counter(), Counter(), itertools.count()
        self.booked, self.refused_in, self.shops = set(), {}, {}
        self.runs = self.sessions = self.calls_left = 0
        self.key, self.format, self.file = "key", "a", folder / "items.csv"
        self.items, self.is_source = rng.sample("abcdef", rng.randint(2, 6)), rng.random() < 0.5
        self.max_active, self.bad_row = rng.choice([None, 1, 3]), rng.choice("abcdef")
        kinds = [*rng.sample(RECORDED, 2), "question"]
        self.steps = list({(kind, rng.choice("uv")): None for kind in kinds * 2})
        self.steps = [step for step in self.steps if step[0] != focus]
        self.steps += [(focus, value) for value in ("uv" if focus in RECORDED else "u")]
        self.focus, self.tone, self.sessions_of_run = focus, "s", 0
        if focus == "welcome":  # Which item comes first must not change.
            self.is_source, self.bad_row = True, None
        if focus == "shared_task":  # It is refused only once a second item uses it.
            self.is_source, self.max_active = False, 3
        self.shuffle_steps()
        self.database = DatabaseSettings.of("database=", folder / "cache.sqlite")

    def pay(self, kind, value, item):
        self.calls_left -= 1
        if self.calls_left == 0:
            raise wf.StopRun("the test stops it")
        self.paid[kind, value, item, 0 if kind in CACHED else self.runs] += 1
        return f"{kind} {value} {item}"

    def shop(self, value):
        return self.shops.setdefault(value, Shop(value, self.key))

    def shuffle_steps(self):
        self.random.shuffle(self.steps)
        self.steps.sort(key=lambda step: step[0] != "shared_task")

    def edit(self):
        rng, steps = self.random, self.steps
        self.shuffle_steps()
        match rng.choice(["value", "format", "key", "items", "items"]):
            case "value":
                at, value = rng.randrange(len(steps)), rng.choice("uvw")
                if steps[at][0] in RECORDED and (steps[at][0], value) not in steps:
                    steps[at] = steps[at][0], value
            case "format":
                self.format = rng.choice("abc")
            case "key":
                self.key += "'"
            case "items" if not self.is_source:
                self.items = rng.sample("abcdef", rng.randint(2, 6))

    def job(self):
        rows = (f"{name},{'N/A' if name == self.bad_row else 1}\n" for name in self.items)
        self.file.write_text("name,number\n" + "".join(rows))
        self.shops, self.tasks, self.sessions = {}, {}, self.sessions + 1
        steps, welcomed = Steps(), set()

        async def each(row):
            item = row.name if self.is_source else row
            pairs = [await getattr(steps, kind)(item, value) for kind, value in self.steps]
            return [self.format, item, [pair for pair in pairs if pair[0] != pair[1]]]

        async def each_after_a_welcome(row):
            if not welcomed:
                welcomed.add(row.name)
                return [await wf.call(blocking, "all", "welcome"), self.format, row.name, []][1:]
            return await each(row)

        async def job():
            body = each_after_a_welcome if self.focus == "welcome" else each
            items = wf.read(self.file, Row) if self.is_source else self.items
            options = {"max_active": self.max_active, "on_error": "collect", "max_failures": 9}
            done = await wf.foreach(items, body, name="each", **options)
            await wf.ask("publish", outcomes=["approve"])
            return [list(done.results), [failure["message"] for failure in done.failures]]

        return job

    def run_to_its_end(self):
        """Gives the run's last state. It is edited and stopped in its first sessions."""
        self.runs += 1
        stored, questions = Stored(MemoryStore(), database=self.database), []
        for session in range(60):
            is_calm, self.sessions_of_run = session >= 5, session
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

    def pays_unasked(self):
        """Whether a new run that may repeat nothing makes a cached method's call."""
        self.runs += 1
        stored = Stored(MemoryStore(), database=self.database, max_repeats=0)
        before, run = set(self.paid), stored.run(self.job())
        while run.interrupts:
            run = stored.run(self.job(), answer=run.interrupts, outcome="approve")
        return any(call[0] == "cached method" for call in self.paid.keys() - before)


@pytest.fixture
def _small_parts(monkeypatch):
    monkeypatch.setattr(sources, "PART_ITEMS", 2)
    monkeypatch.setattr(feeding, "_MAX_UNSAVED_WHILE_WAITING", 1)
    yield
    gc.collect()  # An agent that is stopped as it starts leaves a coroutine, which warns.


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.filterwarnings("ignore:Exception ignored in. <coroutine object AbstractCapability")
@pytest.mark.usefixtures("_small_parts")
@pytest.mark.parametrize("focus", KINDS)
@settings(examples(3), phases=[Phase.generate])  # A smaller seed is no simpler.
@given(seed=st.integers(0, 10**6))
@pytest.mark.slow
def test_a_resumed_run_gives_what_a_fresh_one_does_and_pays_for_nothing_twice(
    tmp_path_factory, focus, seed
):
    world = globals()["WORLD"] = World(focus, seed, Path(tmp_path_factory.mktemp("world")))
    globals()["PROMPT"] = "p0"
    for night in range(2):
        run = world.run_to_its_end()
        assert {call: times for call, times in world.paid.items() if times > 1} == {}
        if run.error is not None:
            assert focus in UNRECORDED, run.error
            assert f"{__file__}:" in run.error
            return
        results, failures = run.output["value"]
        expected = [[world.format, item, []] for item in world.items]
        assert results == [each for each in expected if each in results]
        assert len(results) + len(failures) == len(expected)
        assert all("this undid one of 2 calls" in failure for failure in failures)
        if night == 0:
            globals()["PROMPT"] = "p1"
            assert not world.pays_unasked()
            globals()["PROMPT"], world.tone = world.random.choice([("p0", "t"), ("p1", "s")])
