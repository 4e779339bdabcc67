"""When the items of a source that have ended are replayed."""

import functools
import logging
import queue
from pathlib import Path

import pytest

import wf_core as wf
from tests.support.bodies import Service, value_of
from tests.support.sources import Stored, numbers, values_in
from tests.support.stores import MemoryStore
from wf_core.bodies.loops import feeding
from wf_core.machine.limits import Shard

log = logging.getLogger(__name__)


def job_of(service, shown=str, asks=(), **options):
    """Each item logs its number, which the loop does not see as a change."""

    async def each(number):
        log.warning("%d", number)
        if number in asks:
            await wf.ask("check", number)
        return shown(await service.work(number))

    async def job():
        done = await wf.foreach(numbers(10), each, **{"max_active": 3} | options)
        return done.results

    return job


def items_run(caplog):
    found = [int(record.message) for record in caplog.records if record.name == __name__]
    caplog.clear()
    return found


def test_unfinished_items_go_first_and_the_others_are_replayed_once_before_the_end(stored, caplog):
    service = Service()
    job = job_of(service, asks={5, 9})
    first, second = stored.run(job).interrupts
    caplog.clear()
    stored.run(job, answer=[first])
    assert items_run(caplog) == [5, 9]
    assert value_of(stored.run(job, answer=[second])) == list(map(str, range(10)))
    assert items_run(caplog) == [9, 0, 1, 2, 3, 4, 5, 6, 7, 8]
    assert sorted(service.calls) == list(range(10))
    assert stored.progress.items_done == 10


def test_a_serial_loop_replays_its_ended_items_first(stored, caplog):
    job = job_of(Service(), asks={9}, max_active=None)
    questions = stored.run(job).interrupts
    caplog.clear()
    stored.run(job, answer=questions)
    assert items_run(caplog) == list(range(10))


@pytest.mark.parametrize("max_active", [None, 3])
def test_results_and_files_are_those_of_todays_code(stored, max_active):
    service, options = Service(), {"max_active": max_active, "into": "out.jsonl"}
    stored.run(job_of(service, **options))
    written = {path: path.stat().st_ino for path in Path("out.jsonl").glob("[p_][aS]*")}
    stored.run(job_of(service, **options))
    assert {path: path.stat().st_ino for path in written} == written

    edited = job_of(service, lambda number: "edited" if number == 6 else str(number), **options)
    assert value_of(stored.run(edited)) == values_in("out.jsonl") == [*"012345", "edited", *"789"]
    assert Path("out.jsonl/_SUCCESS").exists()
    assert len(service.calls) == 10


def test_a_replay_that_comes_to_a_new_question_leaves_the_files_and_goes_on_later(stored):
    service = Service()
    stored.run(job_of(service, into="out.jsonl"))
    edited = job_of(service, asks={1, 8}, into="out.jsonl")
    questions = stored.run(edited).interrupts
    assert stored.run(edited).interrupts == questions
    assert len(list(wf.read("out.jsonl"))) == 10
    assert len(value_of(stored.run(edited, answer=questions))) == len(values_in("out.jsonl")) == 10


@pytest.mark.parametrize("max_active", [None, 3])
def test_ended_items_stand_while_the_version_is_the_same(stored, caplog, max_active):
    service = Service()

    def run(shown, version):
        return value_of(stored.run(job_of(service, shown, version=version, max_active=max_active)))

    assert run(str, {"prompt": 1})[0] == "0"
    caplog.clear()
    assert run(int, {"prompt": 1})[0] == "0"
    assert items_run(caplog) == []
    assert run(int, 2)[0] == 0
    assert run(float, None) == list(map(float, range(10)))
    assert run(str, 2)[0] == "0"
    assert len(service.calls) == 10


def test_a_part_that_two_versions_have_made_stands_under_neither(stored):
    service, asks = Service(), {1, 9}
    first, second = stored.run(job_of(service, str, asks, version=1)).interrupts
    stored.run(job_of(service, int, asks, version=2), answer=[first])
    done = stored.run(job_of(service, str, asks, version=1), answer=[second])
    assert value_of(done) == list(map(str, range(10)))


def test_the_log_suggests_a_version_when_a_replay_is_slow(stored, caplog, monkeypatch):
    job = job_of(Service())
    stored.run(job)
    stored.run(job)
    assert "give the loop version=" not in caplog.text
    monkeypatch.setattr(feeding, "_SLOW_REPLAY_SECONDS", 0)
    stored.run(job)
    assert caplog.text.count("give the loop version=") == 1


def test_what_items_write_to_a_file_or_a_queue_is_there_after_a_resume(stored):
    service = Service()

    async def job():
        found = queue.Queue()
        with Path("report").open("w") as report:

            async def each(number):
                print(await service.work(number), file=report)
                found.put(number)

            await wf.foreach(numbers(10), each, max_active=3)
        await wf.ask("publish")
        return found.qsize()

    assert value_of(stored.run(job, answer=stored.run(job).interrupts)) == 10
    assert sorted(Path("report").read_text().split()) == list(map(str, range(10)))


def test_items_before_a_failed_one_are_replayed_before_the_loop_raises(stored, caplog):
    job = job_of(Service(down={9}))
    stored.run(job)
    caplog.clear()
    assert "9 is down" in stored.run(job).error
    assert sorted(items_run(caplog)) == list(range(10))


@pytest.mark.parametrize("writes_first", [False, True])
def test_items_that_share_a_set_do_not_write_to_a_customer_twice(stored, writes_first):
    """Items 1 and 9 have one customer, and item 1 waits for an answer."""
    email = Service()

    async def job():
        written = set()

        async def write_once(customer):
            if customer not in written:
                written.add(customer)
                await email.work(customer)

        async def each(number):
            if number == 1 and writes_first:
                await write_once(1)
            if number == 1:
                await wf.ask("check")
            await write_once(number % 8)

        await wf.foreach(numbers(10), each, max_active=3)

    assert stored.run(job, answer=stored.run(job).interrupts).status == "completed"
    assert sorted(email.calls) == list(range(8))


def test_each_shard_replays_its_own_items_and_the_merge_none(caplog):
    service = Service()
    plan = Stored(MemoryStore(), shard=Shard("each"))
    shards = [Stored(MemoryStore(), [plan], shard=Shard("each", n, 2)) for n in range(2)]
    merge = Stored(MemoryStore(), [plan, *shards])
    for shown in (str, int):
        job = job_of(service, shown)
        for task in (plan, *shards):
            task.run(job)
        assert sorted(items_run(caplog)) == list(range(10))
        assert value_of(merge.run(job)) == list(map(shown, range(10)))
        assert items_run(caplog) == []
    assert len(service.calls) == 10


def for_each_language(service, languages, items, **options):
    async def translate(language, number):
        return await service.work(f"{number} {language}")

    async def job():
        found = {}
        for language in languages:
            done = await wf.foreach(items(2), functools.partial(translate, language), **options)
            found[language] = list(done.results)
        return found

    return job


@pytest.mark.parametrize("version", [None, 1])
@pytest.mark.parametrize("items", [numbers, range], ids=["source", "list"])
def test_loops_of_one_name_keep_their_results_in_any_order(items, version):
    service, stored = Service(), Stored(MemoryStore())
    first = stored.run(for_each_language(service, ["de", "fr", "es"], items, version=version))
    again = stored.run(for_each_language(service, ["es", "de", "fr"], items, version=version))
    assert again.output == first.output
    assert len(service.calls) == 6


def test_with_a_version_a_new_loop_of_a_name_gets_no_results_of_the_others():
    service, stored = Service(), Stored(MemoryStore())
    stored.run(for_each_language(service, ["de", "fr"], numbers, version=1))
    run = stored.run(for_each_language(service, ["es", "de", "fr"], numbers, version=1))
    assert run.output == {name: [f"0 {name}", f"1 {name}"] for name in ("es", "de", "fr")}


def test_a_new_loop_that_was_taken_for_the_only_one_of_its_name_stops_the_run_once():
    service, stored = Service(), Stored(MemoryStore())
    stored.run(for_each_language(service, ["de"], numbers, version=1))
    job = for_each_language(service, ["es", "de"], numbers, version=1)
    assert "The two are now told apart" in stored.run(job).error
    assert stored.run(job).output == {name: [f"0 {name}", f"1 {name}"] for name in ("es", "de")}
    assert len(service.calls) == 4
