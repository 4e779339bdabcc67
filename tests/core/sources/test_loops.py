"""Loops over sources: what is read, what is kept, and what a resume runs again."""

import asyncio
import gc
import json
import sqlite3
import threading
from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field

import wf_core as wf
from tests.support.bodies import Service, answer_all, execute, resume, value_of
from tests.support.paying import DAY, sql
from tests.support.sources import Stored, numbers, values_in
from tests.support.stores import MemoryStore
from wf_core import testing
from wf_core.bodies.loops import sources
from wf_core.bodies.loops.items import StoredItem
from wf_core.database.cache import Cache
from wf_core.errors import DatabaseError, InvalidWorkflowError
from wf_core.journal.records import Called
from wf_core.machine.frames import Frame
from wf_core.machine.limits import Sample, Shard
from wf_core.storage import writer
from wf_core.storage.background import SaveOptions
from wf_core.storage.browsing import Filter, Trace


def job_of(work, count=20, asks=(), **options):
    async def each(number):
        value = await work(number)
        if number in asks:
            await wf.ask("check", number)
        return value

    async def job():
        defaults = {"max_active": 3, "on_error": "collect"}
        done = await wf.foreach(numbers(count), each, **defaults | options)
        return {"results": done.results, "failed": [f["item"] for f in done.failures]}

    return job


def all_but(*missing, count=20):
    return {"results": [n for n in range(count) if n not in missing], "failed": list(missing)}


class Event(BaseModel):
    at: datetime


@pytest.mark.parametrize("store", [None, "run"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_source_is_read_whole_before_any_item_starts_and_never_again(is_async, store):
    table, seen = [datetime(2026, 1, d, tzinfo=ZoneInfo("Asia/Tokyo")) for d in range(1, 11)], []
    threads = set()

    def rows() -> Iterator[Event]:
        for at in table:
            threads.add(threading.current_thread())
            seen.append("read")
            yield Event(at=at)

    async def rows_async() -> AsyncIterator[Event]:
        for event in rows():
            yield event

    source = wf.node(rows_async if is_async else rows)

    @wf.node
    async def zone(event: Event) -> str:
        seen.append("call")
        return f"{event.at.day} {event.at.tzinfo}"

    async def job():
        events = source()
        first = await wf.foreach(events, zone, max_active=4)
        await wf.ask("go on")
        return [*first.results, (await wf.foreach(events, zone, name="again")).count]

    run = execute(job, store=store)
    table.clear()
    assert value_of(answer_all(job, run)) == [*(f"{d} Asia/Tokyo" for d in range(1, 11)), 10]
    assert seen == ["read"] * 10 + ["call"] * 20
    assert (threads == {threading.current_thread()}, len(threads)) == (is_async, 1)


def test_a_source_is_a_call_with_retries_resources_and_a_cost():
    @wf.node(retry=1)
    def names():
        context = wf.context()
        context.charge(1)
        for (name,) in sqlite3.connect(":memory:").execute(context.resources["query"]):
            yield name
            if not context.retry_count and name == 5:
                raise ConnectionError

    async def job():
        return (await wf.foreach(names(), Service().work)).results

    query = "VALUES (1), (2), (3), (4), (5), (6)"
    run = execute(job, resources={"query": query}, store="run")
    assert (value_of(run), run.cost) == ([1, 2, 3, 4, 5, 6], 2)


def test_outside_a_body_a_source_is_an_ordinary_generator_and_inside_one_it_is_for_foreach():
    async def awaits():
        await numbers(3)

    async def iterates():
        return list(numbers(3))

    async def calls():
        await wf.call(numbers, 3)

    assert list(numbers(3)) == [0, 1, 2]
    for job in (awaits, iterates, calls):
        assert f"{__file__}:" in (error := execute(job).error)
        assert "numbers() is a source" in error
    with pytest.raises(InvalidWorkflowError, match="a generator is read once"):
        wf.node(cache=DAY)(numbers.__wrapped__)


def test_results_and_failures_are_sequences_and_results_feed_the_next_loop(stored):
    first, second = Service(down={3, 4, 5, 6, 7, 9}), Service(name="second")

    async def job():
        done = await wf.foreach(numbers(14), first.work, on_error="skip", max_active=3)
        results, failures = done.results, done.failures
        if failures:
            assert (len(results), results[3], results[-1], results[2:5]) == (8, 8, 13, [2, 8, 10])
            assert (done.count, len(failures), failures[5]["item"]) == (8, 6, 9)
            assert failures[0] == {
                "index": 3,
                "frame_id": "root:work:3",
                "node_id": "work (call)",
                "error_type": "ConnectionError",
                "message": "3 is down",
                "item": 3,
            }
            with pytest.raises(IndexError):
                results[8]
        again = await wf.foreach(results, second.work, max_active=3, into="out.jsonl")
        return await wf.call(sum, again.results)

    assert value_of(stored.run(job)) == 57
    first.down.clear()
    assert value_of(stored.run(job, retry=True)) == 91
    assert sorted(second.calls) == values_in("out.jsonl") == list(range(14))


def test_an_item_that_waits_holds_back_no_other_and_its_answer_replays_only_what_waits(stored):
    service = Service()
    job = job_of(service.work, 40, asks={1, 22}, max_outstanding=4, into="out.jsonl")

    first, second = stored.run(job).interrupts
    assert (sorted(service.calls), stored.progress.items_done) == (list(range(40)), 38)
    assert values_in("out.jsonl") == all_but(1, 22, count=40)["results"]

    assert stored.run(job, answer=[second]).interrupts == [first]
    assert stored.progress.calls_reused == 3  # The source, and the two items.
    assert stored.run(job, answer=[first]).output == all_but(count=40)
    assert (stored.progress.calls_reused, len(service.calls)) == (41, 40)
    assert values_in("out.jsonl") == list(range(40))


def test_with_a_version_a_resume_reads_only_the_parts_that_are_unfinished(monkeypatch):
    monkeypatch.setattr(writer, "FULL_BYTES", 2000)

    class Counting(MemoryStore):
        reads = 0

        def read(self, name):
            self.reads += name not in ("owner", "head-0", "head-1")
            return super().read(name)

    async def job():
        return (await wf.foreach(numbers(200), each, max_active=3, version=1)).count

    async def each(number):
        if await work(number) == 100:
            await wf.ask("check")

    work, stored = Service().work, Stored(store := Counting())
    questions = stored.run(job).interrupts
    store.reads = 0
    assert value_of(stored.run(job, answer=questions)) == 200
    assert store.reads < len(store.blobs) / 3


@pytest.mark.parametrize("key", [None, "."])
def test_a_retry_or_a_restart_runs_only_its_items(stored, key):
    service = Service(down={2, 13})
    job = job_of(service.work, key=key, version=1)
    assert (stored.run(job).output, stored.listed_failures()) == (all_but(2, 13), [2, 13])
    assert (stored.run(job).output, stored.listed_failures(1)) == (all_but(2, 13), [13])
    (cause,) = stored.stored.summary().causes.values()
    assert (cause.count, "ConnectionError" in cause.traceback, stored.progress.failures) == (
        2,
        1,
        2,
    )

    service.down, first_keys = {13}, dict(zip(service.calls, service.keys, strict=True))
    del service.calls[:], service.keys[:]
    assert (stored.run(job, retry=True).output, stored.listed_failures()) == (all_but(13), [13])
    assert stored.run(job, restart=["root:each:9"]).output == all_but(13)
    assert (stored.run(job).output, stored.progress.calls_reused) == (all_but(13), 1)
    assert service.calls == [2, 13, 9]
    assert [key in first_keys.values() for key in service.keys] == [True, True, False]
    progress = stored.progress
    assert (progress.items, progress.items_done, progress.items_failed) == (20, 20, 1)


def test_a_restart_and_a_retry_hold_when_their_part_is_later_replayed(stored):
    answers, down = iter(range(100)), {1}

    @wf.node
    async def work(number: int) -> int:
        if number in down:
            raise ValueError
        return next(answers)

    stored.run(job_of(work, 3, max_active=None))
    down.clear()
    stored.run(job_of(work, 3, max_active=None), retry=True)
    stored.run(job_of(work, 3, max_active=None), restart=["root:each:0"])
    assert stored.run(job_of(work, 3, asks={99})).output["results"] == [3, 2, 1]
    assert (stored.progress.calls_reused, stored.progress.calls_made) == (4, 0)


@pytest.mark.parametrize("max_active", [None, 3])
def test_with_fail_the_first_failed_item_is_raised_and_a_resume_goes_on(stored, max_active):
    service = Service(down={9, 10}, delays={9: 0.02})
    job = job_of(service.work, on_error="fail", max_active=max_active)
    assert "9 is down" in stored.run(job).error
    assert stored.listed_failures() == [9]
    service.down.clear()
    assert stored.run(job).output == all_but()
    assert {n for n in service.calls if service.calls.count(n) > 1} <= {9, 10}


def test_the_limit_on_failures_counts_those_of_earlier_sessions(stored):
    service = Service(down={1, 6, 18})
    job = job_of(service.work, asks={10}, max_failures=2, max_active=None)
    run = stored.run(job, answer=stored.run(job).interrupts)
    assert "3 of 20 items have failed" in run.error
    service.down = {1}
    assert stored.run(job).output == all_but(1)
    assert "all 5 items" in execute(job_of(Service(down=range(5)).work, 5)).error


def test_inner_loops_list_and_retry_their_failures(stored):
    service = Service(down={(5, 1)})

    @wf.node
    async def work(outer: int, inner: int) -> int:
        return (await service.work((outer, inner)))[1]

    async def each(outer):
        done = await wf.foreach(numbers(6), lambda inner: work(outer, inner), on_error="collect")
        return done.count

    async def job():
        return (await wf.foreach(numbers(7), each, max_active=2, version=1)).results

    assert (value_of(stored.run(job)), stored.listed_failures()) == ([6] * 5 + [5, 6], [1])
    assert (stored.run(job).error, stored.progress.failures) == (None, 1)
    service.down.clear()
    assert (value_of(stored.run(job, retry=True)), stored.listed_failures()) == ([6] * 7, [])
    assert (len(service.calls), stored.progress.calls_reused) == (43, 7)


def test_each_item_of_a_list_may_loop_over_a_source(stored):
    service = Service()

    async def one_day(day):
        return (await wf.foreach(numbers(day), service.work, into=f"{day}.jsonl")).count

    async def job():
        return (await wf.foreach([5, 9], one_day, max_active=2)).results

    assert value_of(stored.run(job)) == value_of(stored.run(job)) == [5, 9]
    assert value_of(stored.run(job, restart=["root:one_day:0"])) == [5, 9]
    assert (len(service.calls), values_in("5.jsonl")) == (19, list(range(5)))


def test_batches_span_parts_and_the_cost_and_the_cache_outlast_the_items(stored):
    sizes = []

    @wf.node(batch=10, cache=DAY)
    async def work(values: list[int]) -> list[int]:
        sizes.append(len(values))
        wf.context().charge(0.1, tokens=10)
        return values

    job, second = job_of(work, 30), Stored(MemoryStore())
    assert (stored.run(job).output, sizes) == (all_but(count=30), [10] * 3)
    assert (stored.run(job).cost, stored.progress.tokens) == (0.3, 30)
    assert second.run(job).cost == second.run(job).cost == 0
    assert (second.progress.cache_hits, len(sizes)) == (30, 3)
    assert (
        "max_cost"
        in stored.run(job, restart=["root:each:3"], limits=wf.RunLimits(max_cost=0.3)).error
    )


def test_results_that_the_cache_could_not_take_reach_it_although_their_items_have_ended(
    stored, monkeypatch
):
    service, write = Service(cache=DAY), Cache.write

    def refuse(self, entries, *others):
        if entries:
            raise DatabaseError("it is full")
        return write(self, entries, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Cache, "write", refuse)
        assert "it is full" in stored.run(job_of(service.work)).error
    assert stored.stored.head.parts_to_cache != []
    assert (stored.run(job_of(service.work)).error, stored.stored.head.parts_to_cache) == (None, [])
    assert sql("sqlite:///.wf-runs/database.sqlite", "SELECT count(*) FROM wf_cache") == [(20,)]
    assert len(service.calls) == 20


def test_a_sample_is_spread_over_the_parts_writes_nothing_and_is_reused(stored, tmp_path):
    service = Service()
    job = job_of(service.work, into="out.jsonl")
    assert stored.run(job, sample=Sample(2)).status == "pending"
    assert (service.calls, stored.stored.head.forecast.items) == ([5, 15], 20)
    assert not (tmp_path / "out.jsonl").exists()
    assert (stored.run(job).output, len(service.calls)) == (all_but(), 20)


def sharded(job, count):
    plan = Stored(MemoryStore(), shard=Shard("each"))
    shards = [Stored(MemoryStore(), [plan], shard=Shard("each", n, count)) for n in range(count)]
    for each in (plan, *shards):
        assert each.run(job).status == "completed"
    return plan, shards, Stored(MemoryStore(), [plan, *shards])


def test_shards_divide_the_parts_and_the_merge_replays_nothing(tmp_path):
    service = Service(down={7, 30})
    job = job_of(service.work, 60, key=".", into="out.jsonl")
    plan, shards, merge = sharded(job, 3)
    assert [19 <= shard.progress.items_done <= 21 for shard in shards] == [True] * 3
    assert not (tmp_path / "out.jsonl/_SUCCESS").exists()

    assert (merge.run(job).output, merge.listed_failures()) == (all_but(7, 30, count=60), [7, 30])
    assert (merge.progress.calls_reused, merge.progress.items_done) == (1, 60)
    steps = {step.node_id: (step.visits, step.errors) for step in merge.stored.summary().steps}
    assert (steps["work"], "work" in str(merge.stored.graph())) == ((58, 2), True)
    service.down = {30}
    assert merge.run(job, retry=True).output == all_but(30, count=60)
    assert (len(service.calls), merge.listed_failures()) == (62, [30])

    for each in (plan, *shards, merge):
        each.run(job)
    assert (tmp_path / "out.jsonl/_SUCCESS").exists()
    assert values_in("out.jsonl") == all_but(30, count=60)["results"]


def test_a_shard_that_runs_again_after_the_merge_does_not_leave_its_own_file():
    service = Service(down={0})
    job = job_of(service.work, into="out.jsonl")
    _, shards, merge = sharded(job, 2)
    service.down = set()
    merge.run(job, retry=True)
    service.down = {0}
    shards[0].run(job, retry=True)
    assert merge.run(job).output["results"] == values_in("out.jsonl") == list(range(20))


def test_the_merge_holds_the_failures_of_all_shards_to_the_limit():
    job = job_of(Service(down={0, 1}).work, max_failures=1)
    assert "2 of 20 items have failed" in sharded(job, 2)[2].run(job).error


def test_the_trace_lists_each_item_once_and_can_be_searched(stored):
    job = job_of(Service(down={2}).work, asks={11})
    stored.run(job)
    stored.run(job, restart=["root:each:5"])
    run = stored.stored
    items = [item for _, item in Trace([run]).items(Filter(), run.summary(), {"root:each:2"})]
    assert sorted(item["index"] for item in items) == list(range(20))
    statuses = {item["index"]: item["status"] for item in items if item["status"] != "completed"}
    assert statuses == {2: "failed", 11: "waiting"}
    found = Trace([run]).rows(Filter(node_id="work", text="each:17"))
    assert [json.loads(bytes(row.output)) for _, row in found] == [{"value": 17}]


class Customer(BaseModel):
    name: str
    phone: str = Field(json_schema_extra={"trace": False})


@pytest.mark.parametrize("key", [None, "phone"])
def test_hidden_fields_stay_hidden_in_both_loops_and_after_a_resume(stored, tmp_path, key):
    (tmp_path / "in.csv").write_text("name,phone\na,5550100\nb,5550101\n")

    @wf.node
    async def send(to: str) -> None:
        if to.endswith("1"):
            raise ValueError(f"{to} is busy")

    async def first(customer):
        return {"to": customer.phone}

    async def second(row):
        await send(row["to"])

    async def job():
        done = await wf.foreach(wf.read("in.csv", Customer), first, key=key)
        await wf.ask("go on")
        await wf.foreach(done.results, second, on_error="collect")
        await send(done.results[0]["to"])

    run = stored.run(job, answer=stored.run(job).interrupts)
    shown = [
        run.trace,
        stored.stored.summary(),
        *map(stored.stored.named_blob, failure_lists(stored)),
    ]
    assert (run.error, "*** is busy" in str(shown), "55501" in str(shown)) == (None, True, False)


def failure_lists(stored):
    return [entry for name, entry in stored.stored.catalog().items() if name.startswith("failures")]


@pytest.mark.slow
def test_ended_items_leave_nothing_in_memory(stored):
    def count_alive():
        gc.collect()
        return sum(issubclass(type(o), Frame | Called | StoredItem) for o in gc.get_objects())

    counts, of_other_tests = [], count_alive()

    @wf.node
    async def work(number: int) -> int:
        wf.context().charge(1)
        if number == 299:
            await asyncio.sleep(0.2)
            counts.append(count_alive() - of_other_tests)
        if number % 2:
            raise ValueError
        return number

    patient = SaveOptions()  # Counting holds up all threads, and the store's too.
    stored.run(job_of(work, 300), saving=patient)
    run = stored.run(job_of(work, 300, asks={-1}), retry=True, saving=patient)
    assert (len(counts), max(counts) < 50, len(run.frames)) == (2, True, 1)


def test_a_part_ends_early_when_its_items_are_large(stored, monkeypatch):
    monkeypatch.setattr(sources, "PART_BYTES", 20)
    assert stored.run(job_of(Service().work, 8)).output == all_but(count=8)
    assert list(stored.stored.summary().loops.values()) == [4]


def test_a_stored_run_goes_on_from_its_dump_and_is_removed_whole():
    service, stored = Service(down={2}), Stored(store := MemoryStore())
    job = job_of(service.work, asks={9})
    run = stored.run(job)
    service.down.clear()
    run = answer_all(job, resume(job, run, retry_failed=True))
    assert (run.output, len(service.calls)) == (all_but(), 21)
    stored.stored.remove()
    assert store.blobs == {}


def test_a_unit_test_can_fake_a_source_and_check_the_resume():
    job = wf.workflow(job_of(Service().work, asks={7}))
    fakes, answers = {numbers: lambda count: [7, 8, 9, 1, 2]}, {"check": wf.Answer()}
    run = testing.run(job, fakes=fakes, answers=answers, check_resume=True)
    assert run.output["results"] == [7, 8, 9, 1, 2]
