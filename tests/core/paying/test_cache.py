"""`cache=` on a handler."""

import asyncio
import functools
import sqlite3
import threading
import time
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field

import wf_core as wf
from tests.support.bodies import Service, execute, resume, value_of
from tests.support.documents import call, document, loop
from tests.support.paying import DAY, each_of, results_of, sql
from wf_core import testing
from wf_core.cli.inspecting import stored_run
from wf_core.database.cache import Cache
from wf_core.errors import InvalidWorkflowError
from wf_core.journal.progress import HandlerSpending


def test_a_second_run_pays_only_for_the_arguments_that_are_new(database):
    service = Service(cache=DAY)

    assert results_of(service.work, [1, 2, 3], database) == [1, 2, 3]
    assert results_of(service.work, [4, 3, "3", 1], database) == [4, 3, "3", 1]
    assert service.calls == [1, 2, 3, 4, "3"]


def test_a_new_version_repeats_its_handler_and_the_calls_whose_arguments_it_changes(database):
    calls = []

    def run(prompt):
        @wf.node(cache=DAY)
        async def fetch(number: int) -> int:
            calls.append(("fetch", number))
            return number

        @wf.node(cache=DAY, version={"prompt": prompt})
        async def classify(number: int) -> str:
            calls.append(("classify", number))
            return prompt if number == 2 else "same"

        @wf.node(cache=DAY)
        async def explain(label: str) -> str:
            calls.append(("explain", label))
            return label

        async def chain(number):
            return await explain(await classify(await fetch(number)))

        calls.clear()
        return results_of(chain, [1, 2], database)

    assert (run("old"), len(calls)) == (["same", "old"], 6)
    assert run("new") == ["same", "new"]
    assert calls == [("classify", 1), ("classify", 2), ("explain", "new")]
    assert (run("old"), calls) == (["same", "old"], [])


def test_entries_belong_to_one_workflow_name_unless_they_have_a_name_of_their_own(database):
    own, shared = Service(cache=DAY, name="own"), Service(cache=DAY, cache_name="topics")

    for name in ("one", "two"):

        async def job():
            return [await own.work(1), await shared.work(1)]

        job.__name__ = name
        wf.execute_workflow(wf.workflow(job), {}, database=database)

    assert (own.calls, shared.calls) == ([1, 1], [1])


def test_an_entry_is_used_only_while_its_writer_and_its_reader_both_allow_it(database):
    def calls_with(seconds):
        service = Service(cache=seconds)
        results_of(service.work, [1], database)
        return len(service.calls)

    def let_pass(seconds):
        ages = f"created_at = created_at - {seconds}, expires_at = expires_at - {seconds}"
        sql(database, f"UPDATE wf_cache SET {ages}")

    assert calls_with(1000) == 1
    let_pass(500)
    assert (calls_with(1000), calls_with(100)) == (0, 1)
    let_pass(200)
    assert calls_with(1000) == 1


def test_an_entry_expires_within_a_run_too(database):
    service = Service(cache=0.05)

    async def job():
        await service.work(1)
        await wf.wait(0.06)
        await service.work(1)

    execute(job, database=database)
    assert service.calls == [1, 1]


def test_a_hit_takes_no_room_in_the_budget(database):
    service, hits_are_done = Service(cache=DAY), asyncio.Event()
    results_of(service.work, range(20), database)

    @wf.node
    async def slow() -> None:
        await hits_are_done.wait()

    async def hits():
        await each_of(service.work, range(20))()
        hits_are_done.set()

    async def job():
        await asyncio.gather(slow(), slow(), hits())

    run = execute(job, database=database, limits=wf.RunLimits(max_active_calls=1))
    assert (run.status, len(service.calls)) == ("completed", 20)


def test_a_hit_costs_nothing_and_the_run_says_what_it_saved(database, tmp_path):
    @wf.node(cache=DAY)
    async def classify(number: int) -> int:
        wf.context().charge(0.5, tokens=10)
        return number

    job = each_of(classify, range(4))
    assert execute(job, database=database).cost == 2

    run = execute(job, database=database, store=tmp_path / "run", limits=wf.RunLimits(max_cost=0))

    assert (run.status, run.cost) == ("completed", 0)
    assert [entry.from_cache for entry in run.trace if entry.step_type == "node"] == [True] * 4
    spending = stored_run(str(tmp_path / "run")).summary().spending
    assert spending == {"classify": HandlerSpending(cache_hits=4, saved=2)}


def test_a_hit_goes_into_the_journal_so_a_resume_needs_no_cache(database):
    service = Service(cache=DAY)

    async def job():
        value = await service.work(1)
        await wf.ask("check")
        return value

    execute(job, database=database)
    run = execute(job, database=database)
    sql(database, "DELETE FROM wf_cache")

    assert value_of(resume(job, run, database=database, resume_payload={})) == 1
    assert service.calls == [1]


@pytest.mark.parametrize("budget", [1, None])
def test_equal_calls_in_flight_are_made_once_and_each_gets_its_own_copy(database, budget):
    calls = []

    @wf.node(cache=DAY)
    async def tags(number: int) -> list[int]:
        calls.append(number)
        await asyncio.sleep(0.02)
        return [number]

    async def handle(number):
        found = await tags(number)
        found.append(0)
        return found

    limits = wf.RunLimits(max_active_calls=budget)
    assert results_of(handle, [1, 2] * 30, database, limits=limits) == [[1, 0], [2, 0]] * 30
    assert calls == [1, 2]


def test_equal_calls_share_a_failure_but_it_is_never_kept(database):
    calls, errors = [], [ConnectionError("1 is down")]

    @wf.node(cache=DAY)
    async def work(number: int) -> int:
        calls.append(number)
        await asyncio.sleep(0.2)
        if number == 1 and errors:
            raise errors.pop()
        return number

    job = each_of(work, [1, 1, 1, 2], on_error="collect")

    assert execute(job, database=database).output == {"results": [2], "failed": ["1 is down"] * 3}
    assert execute(job, database=database).output == {"results": [1, 1, 1, 2], "failed": []}
    assert calls == [1, 2, 1]


def test_an_equal_call_is_made_when_the_one_that_it_waited_for_is_given_up(database):
    calls, happened = [], set()

    async def after(condition):
        while not condition():
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.05)

    @wf.node(cache=DAY, retry=1)
    async def work(number: int) -> int:
        calls.append(wf.context().frame_id)
        if len(calls) == 1:
            await after(lambda: "abandoned" in happened)
            raise ConnectionError
        return number

    async def inner(number):
        if number == 0:
            await after(lambda: "equal call" in happened)
            happened.add("abandoned")
            raise ValueError("so the item after this one is abandoned")
        return await work(7)

    async def failing():
        with pytest.raises(ValueError, match="abandoned"):
            await wf.foreach([0, 1], inner, max_active=2)

    async def later():
        await after(lambda: calls)
        happened.add("equal call")
        return await work(7)

    async def job():
        return (await asyncio.gather(failing(), later()))[1]

    results_of(Service(cache=DAY).work, [0], database)  # The tables are there from the start.
    assert (value_of(execute(job, database=database)), calls) == (7, ["root:inner:1", "root"])


def test_a_result_that_breaks_its_hint_is_not_kept(database):
    returned = ["wrong", 1]

    @wf.node(cache=DAY)
    async def work(number: int) -> int:
        return returned.pop(0)

    assert execute(each_of(work, [1]), database=database).status == "failed"
    assert results_of(work, [1], database) == [1]


class Old(BaseModel):
    topic: str


class New(Old):
    confidence: float


def test_an_entry_that_no_longer_fits_the_hint_is_replaced(database):
    calls = []

    @wf.node(cache=DAY, name="classify")
    async def before(number: int) -> Old:
        return Old(topic="old")

    @wf.node(cache=DAY, name="classify")
    async def after(number: int) -> New:
        calls.append(number)
        return New(topic="new", confidence=1)

    results_of(before, [1], database)
    for _ in range(2):
        assert results_of(after, [1], database) == [{"topic": "new", "confidence": 1}]
    assert calls == [1]


def test_a_hit_gives_the_exact_value_and_tells_close_arguments_apart(database):
    calls = []

    @wf.node(cache=DAY)
    async def echo(at: datetime, odd: str = "\0") -> tuple[datetime, str, int]:
        calls.append(at)
        return at, odd, 2**70

    times = [datetime(2030, 1, 1, tzinfo=ZoneInfo(f"Europe/{city}")) for city in ("Paris", "Rome")]

    async def job():
        found = [await echo(at) for at in times]
        found += (await wf.foreach([0], lambda _: echo(odd="\0", at=times[0]))).results
        return [[str(at.tzinfo), odd, number] for at, odd, number in found]

    wanted = [[f"Europe/{city}", "\0", 2**70] for city in ("Paris", "Rome", "Paris")]
    assert [value_of(execute(job, database=database)) for _ in range(2)] == [wanted] * 2
    assert len(calls) == 2


def test_a_run_that_refreshes_replaces_the_entries_even_after_a_resume(database):
    made = []

    @wf.node(cache=DAY)
    async def draw(_: int) -> int:
        made.append(len(made))
        return made[-1]

    async def job():
        first = await draw(1)
        await wf.ask("check")
        return [first, *(await wf.foreach([1, 2], draw)).results]

    def run(**options):
        asked = execute(job, database=database, **options)
        return value_of(resume(job, asked, database=database, resume_payload={}))

    assert [run(), run(refresh_cache=True), run()] == [[0, 0, 1], [2, 2, 3], [2, 2, 3]]


def test_the_retry_after_an_undo_does_not_take_what_was_undone_from_the_cache(database):
    booked, pay = [], Service(down=[1], name="pay")

    @wf.node(cache=DAY)
    async def reserve(number: int) -> int:
        booked.append(number)
        return len(booked)

    @wf.node(undoes=reserve)
    async def cancel(booking: int) -> None:
        pass

    async def book(number):
        booking = await reserve(number)
        try:
            await pay.work(number)
        except ConnectionError:
            await cancel(booking)
            raise
        return booking

    run = execute(each_of(book, [1]), database=database)
    pay.down.clear()
    assert resume(each_of(book, [1]), run, database=database).output["results"] == [2]


@pytest.mark.slow
def test_look_ups_go_together_on_a_thread_of_their_own(database, monkeypatch):
    service, reads, read = Service(cache=DAY), [], Cache.look_up
    job = each_of(service.work, range(640), max_active=64)
    execute(job, database=database)

    def slow_read(self, keys, now):
        reads.extend([threading.current_thread()] * bool(keys))
        time.sleep(0.01)
        return read(self, keys, now)

    monkeypatch.setattr(Cache, "look_up", slow_read)
    assert execute(job, database=database).output["results"] == list(range(640))
    assert (len(reads) <= 25, threading.main_thread() in reads) == (True, False)


def test_a_document_uses_the_cache_too(runtime, database):
    calls = []

    @wf.node(cache=DAY)
    def work(value: int) -> int:
        calls.append(value)
        return value

    workflow = document(loop("each", [call("work", to="state.seen")], active=4))
    for items in ([1, 1, 2], [3, 2, 1]):
        run = runtime.execute(workflow, {"items": items}, [work], database=database)
        assert run.output["seen"] == items
    assert calls == [1, 2, 3]


def test_a_unit_test_neither_reads_the_cache_nor_writes_its_fakes_there():
    service = Service(cache=DAY)
    job = each_of(service.work, [1])
    execute(job)

    fakes = {service.work: lambda value: "fake"}
    assert testing.run(wf.workflow(job), fakes=fakes).output["results"] == ["fake"]
    assert (execute(job).output["results"], service.calls) == ([1], [1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": True}, "cache is True. Say for how long"),
        ({"cache": -DAY}, "Say for how long"),
        ({"cache": "1d"}, "cache is '1d'"),
        ({"cache_name": "topics"}, "it has a cache_name, but no cache"),
        ({"cache": DAY, "cache_name": ""}, "cache_name is ''"),
    ],
)
def test_a_wrong_option_is_refused_with_the_handlers_name(options, message):
    with pytest.raises(InvalidWorkflowError, match=f"The handler work: .*{message}"):
        Service(**options)


def test_a_cached_handler_may_read_its_bodys_variables():
    async def handle(number):
        @wf.node(cache=DAY)
        async def double() -> int:
            return 2 * number

        return await double()

    assert execute(each_of(handle, [1, 2])).output["results"] == [2, 4]


def test_each_object_has_its_own_entries():
    class Client:
        def __init__(self, model):
            self.model = model

        @wf.node(cache=DAY)
        async def ask(self, number: int) -> str:
            return self.model

    job = each_of(lambda model: Client(model).ask(1), ["small", "large"], max_active=1)
    assert execute(job).output["results"] == ["small", "large"]


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Letter(BaseModel):
    body: str = Field(exclude=True)


@pytest.mark.parametrize(
    "pair", [(Cat(name="a"), Dog(name="a")), (Letter(body="a"), Letter(body="b"))]
)
def test_arguments_with_the_same_json_share_neither_an_entry_nor_a_batch(pair):
    calls = []

    @wf.node(cache=DAY)
    async def show(value: Cat | Dog | Letter) -> str:
        calls.append(value)
        return repr(value)

    @wf.node(batch=10)
    async def show_each(numbers: list[int], value: Cat | Dog | Letter) -> list[str]:
        return [repr(value)] * len(numbers)

    async def job():
        together = await asyncio.gather(show_each(1, pair[0]), show_each(2, pair[1]))
        return [await show(pair[0]), await show(pair[1]), *together]

    assert value_of(execute(job)) == value_of(execute(job)) == [*map(repr, pair)] * 2
    assert calls == list(pair)


async def complete(model: str, text: str) -> str:
    return model


def closure_for(model):
    async def complete(text: str) -> str:
        return model

    return complete


@dataclass(frozen=True)
class Model:
    name: str = ""

    @wf.node(cache=DAY)
    async def complete(self, text: str) -> str:
        return self.name or type(self).__name__

    async def __call__(self, text: str) -> str:
        return self.name


@pytest.mark.parametrize(
    "make",
    [
        lambda name: wf.node(cache=DAY)(functools.partial(complete, name)),
        lambda name: wf.node(cache=DAY)(closure_for(name)),
        lambda name: wf.node(cache=DAY)(Model(name)),
        lambda name: type(name, (Model,), {})().complete,
    ],
)
def test_handlers_that_were_made_with_other_values_do_not_share_entries(make, database):
    runs = [execute(each_of(make(name), ["x"]), database=database) for name in ("a", "b", "a")]
    assert [run.output["results"] for run in runs] == [["a"], ["b"], ["a"]]
    assert [any(entry.from_cache for entry in run.trace) for run in runs] == [False, False, True]


class Chat:
    def __init__(self):
        self.history = []

    @wf.node(cache=DAY)
    async def say(self, text: str) -> str:
        self.history.append(text)
        return " ".join(self.history)


class Table:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    @wf.node(cache=DAY)
    async def say(self, text: str) -> str:
        return self.connection.execute("SELECT ?", [text]).fetchone()[0]


@pytest.mark.parametrize(("make", "difference"), [(Chat, "history"), (Table, "connection")])
def test_objects_that_the_cache_cannot_tell_apart_are_refused(make, difference):
    async def handle(document):
        client = make()
        await client.say(document)
        return await client.say("Sum it up.")

    error = execute(each_of(handle, ["one", "two"], max_active=1)).error
    assert f'two cached handlers named "say" differ only in self.{difference}' in error


def test_equal_calls_share_a_result_that_breaks_its_hint():
    calls = []

    @wf.node(cache=DAY)
    async def count(text: str) -> int:
        calls.append(text)
        await asyncio.sleep(0.05)
        return "many"

    run = execute(each_of(count, ["a"] * 5, on_error="collect", max_failures=5))
    assert (calls, len(run.output["failed"])) == (["a"], 5)
