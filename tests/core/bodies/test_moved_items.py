"""An unchanged item of a list keeps its results, wherever it now stands."""

import pytest

import wf_core as wf
from tests.support.bodies import Service, execute, resume, value_of
from tests.support.sources import Stored, numbers
from tests.support.stores import MemoryStore
from wf_core.machine.limits import Shard
from wf_core.storage.browsing import Filter, Trace


def job_of(service, **options):
    async def job(items: list[str]):
        return (await wf.foreach(items, service.work, **options)).results

    return job


@pytest.mark.parametrize("options", [{}, {"max_active": 3}, {"key": "."}])
def test_no_item_is_paid_twice_however_the_list_changes(options):
    service, stored = Service(), Stored(MemoryStore())
    for items in ("abc", "xabc", "cyb", "abcxy", "", "yxcba"):
        assert value_of(stored.run(job_of(service, **options), {"items": [*items]})) == [*items]
    assert service.calls == [*"abcxy"]


def test_equal_items_stay_as_many_calls():
    service, stored = Service(), Stored(MemoryStore())
    for items in ("aab", "baaa"):
        stored.run(job_of(service), {"items": [*items]})
    assert service.calls == [*"aaba"]
    assert len(set(service.keys)) == 4


def test_a_retry_of_one_loop_repeats_nothing_of_the_next():
    extract, send = Service(down=[0], name="extract"), Service(name="send")

    async def job():
        found = await wf.foreach(range(5), extract.work, on_error="collect")
        return (await wf.foreach(found.results, send.work)).results

    run = execute(job)
    extract.down.clear()
    assert value_of(resume(job, run, retry_failed=True)) == [0, 1, 2, 3, 4]
    assert send.calls == [1, 2, 3, 4, 0]


def test_a_moved_item_keeps_its_inner_loops_and_its_idempotency_key():
    service, stored = Service(down=["b1"]), Stored(MemoryStore())

    async def each(name):
        await wf.foreach(numbers(2), lambda number: service.work(f"{name}{number}"))

    async def job(items: list[str]):
        await wf.foreach(items, each)

    stored.run(job, {"items": [*"ab"]})
    service.down.clear()
    assert stored.run(job, {"items": [*"ba"]}).error is None
    assert service.calls == ["a0", "a1", "b0", "b1", "b1"]
    assert service.keys[-1] == service.keys[-2]


def test_changed_items_count_against_max_repeats_on_each_resume_but_added_ones_do_not():
    service, stored = Service(), Stored(MemoryStore(), max_repeats=1)
    stored.run(job_of(service), {"items": [*"abcdef"]})
    assert stored.run(job_of(service), {"items": [*"uvwabcdef"]}).error is None
    for _ in range(2):
        assert "max_repeats" in stored.run(job_of(service), {"items": [*"ABCDEF"]}).error
    assert service.calls[9:] == ["A", "B"]


def test_an_item_that_has_left_its_list_is_no_longer_listed():
    service, stored = Service(), Stored(MemoryStore())

    def listed(items):
        stored.run(job_of(service), {"items": [*items]})
        found = Trace([stored.stored]).items(Filter(), stored.stored.summary(), set())
        return sorted(item["item"] for _, item in found)

    assert [listed("ab"), listed("cb"), listed("abc")] == [[*"ab"], [*"bc"], [*"abc"]]


def test_an_item_stays_with_its_shard():
    service = Service()
    job = job_of(service, max_active=2)
    plan = Stored(MemoryStore(), shard=Shard("work"))
    shards = [Stored(MemoryStore(), [plan], shard=Shard("work", n, 2)) for n in range(2)]
    merge = Stored(MemoryStore(), [plan, *shards])
    for items in ("abcd", "xdcbay"):
        for task in (plan, *shards):
            task.run(job, {"items": [*items]})
        assert value_of(merge.run(job, {"items": [*items]})) == [*items]
        assert merge.progress.calls_made == 0
    assert sorted(service.calls) == [*"abcdxy"]
