"""A service goes down in the middle of a loop that goes on after failures."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager

import pytest

import wf_core as wf
from tests.support.bodies import answer_all, execute, resume
from tests.support.documents import APPEND, call, document, loop
from tests.support.sources import Stored, numbers
from tests.support.stores import MemoryStore
from wf_core import testing
from wf_core.loops import outages
from wf_core.runtime import attempts


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(outages, "PROBE_SECONDS", (0.01, 0.02))
    monkeypatch.setattr(attempts, "FIRST_BACKOFF", 0.001)


class Flaky:
    """It goes down after so many requests, and is back once it has refused so many."""

    def __init__(self, after=50, refusals=40, error=ConnectionRefusedError, dead=(), **options):
        self.served, self.refused = Counter(), Counter()
        self.after, self.refusals, self.error, self.dead = after, refusals, error, set(dead)

        @wf.node(**options)
        async def fetch(value: int) -> int:
            self.request(value)
            await asyncio.sleep(0.001)
            return value

        self.fetch = fetch

    def request(self, value):
        is_down = self.served.total() >= self.after and self.refused.total() < self.refusals
        if is_down or value in self.dead:
            self.refused[value] += 1
            raise self.error("down")
        self.served[value] += 1


def job_over(items, handle, **options):
    async def job():
        given = items() if callable(items) else range(items)
        done = await wf.foreach(given, handle, on_error="collect", **{"max_active": 8} | options)
        return {"results": list(done.results), "failed": [f["index"] for f in done.failures]}

    return job


def whole(count):
    return {"results": list(range(count)), "failed": []}


@pytest.mark.parametrize("store", [None, "run"])
@pytest.mark.parametrize("items", [300, lambda: numbers(300)], ids=["list", "source"])
@pytest.mark.parametrize("max_active", [None, 1, 8])
@pytest.mark.parametrize("retry", [0, 1])
def test_an_outage_fails_no_item_and_nothing_is_paid_for_twice(store, items, max_active, retry):
    service, earlier = Flaky(refusals=40 * (retry + 1), retry=retry), Flaky(refusals=0, name="a")

    async def handle(value: int) -> int:
        return await service.fetch(await earlier.fetch(value))

    job = job_over(items, handle, max_active=max_active)
    run = execute(job, store=store)
    assert run.output == whole(300)
    assert resume(job, run).output == whole(300)
    assert service.served == earlier.served == Counter(range(300))


@pytest.mark.parametrize("active", [None, 8])
def test_a_documents_loop_waits_too(runtime, active):
    service = Flaky()

    def fetch(payload, _context):
        service.request(payload["value"])
        return payload

    made = document(
        loop("each", [call("fetch", to="state.seen")], active=active, on_error="collect")
    )
    run = runtime.execute(made, {"items": list(range(200))}, {"fetch": fetch})
    assert run.output == {"seen": list(range(200)), "errors": []}
    assert service.served == Counter(range(200))


@pytest.mark.parametrize("items", [500, lambda: numbers(500)], ids=["list", "source"])
@pytest.mark.parametrize("max_active", [None, 8])
def test_after_max_retry_wait_the_run_stops_and_each_resume_waits_anew(items, max_active):
    service, stored = Flaky(refusals=10**6), Stored(MemoryStore())
    job = job_over(items, service.fetch, max_active=max_active)
    for _ in range(2):
        stopped = stored.run(job, limits=wf.RunLimits(max_retry_wait=0.1))
        assert "a service seems to be down" in stopped.error
    assert stored.stored.head.stopped_by is None  # So Airflow retries the task.
    assert stored.progress.failures == 0
    assert len(service.refused) < 60

    service.refused["and many more"] = service.refusals
    assert stored.run(job).status == "running"  # It has asked for a replay.
    assert stored.run(job).output == whole(500)
    assert service.served == Counter(range(500))


def test_a_failure_that_the_body_catches_holds_nothing_up(monkeypatch):
    monkeypatch.setattr(outages, "PROBE_SECONDS", (1000, 1000))
    service, spare = Flaky(refusals=10**6), Flaky(refusals=0, name="spare")

    async def handle(value):
        try:
            return await service.fetch(value)
        except ConnectionError:
            return await spare.fetch(value)

    assert execute(job_over(200, handle)).output == whole(200)


def test_a_fallback_that_has_worked_is_kept_when_its_item_is_tried_again():
    first, service = Flaky(dead=range(200), name="first"), Flaky()

    async def handle(value):
        with pytest.raises(ConnectionError):
            await first.fetch(value)
        await wf.call(abs, value)
        return await service.fetch(value)

    assert execute(job_over(200, handle)).output == whole(200)
    assert first.refused == Counter(range(200))


def test_all_the_calls_that_an_item_has_lost_are_made_again():
    service = Flaky(after=100, refusals=100)

    async def handle(value):
        return (await asyncio.gather(*(service.fetch(value + n) for n in (0, 1000, 2000))))[0]

    assert execute(job_over(200, handle)).output == whole(200)
    assert set(service.served.values()) == {1}


def test_an_item_that_is_tried_again_does_not_see_its_own_earlier_writes():
    service = Flaky()

    async def job():
        seen = []

        async def handle(value):
            seen.append(value)
            await service.fetch(value)

        await wf.foreach(range(200), handle, max_active=8, on_error="collect")
        return sorted(seen)

    assert execute(job).output == {"value": list(range(200))}


@pytest.mark.parametrize("max_active", [None, 4])
def test_items_that_depend_on_each_other_are_not_tried_again_and_so_nothing_is_paid_twice(
    max_active,
):
    service = Flaky(after=15)

    async def job():
        known = {}

        async def handle(value):
            if value % 50 not in known:
                known[value % 50] = await service.fetch(value % 50)

        done = await wf.foreach(range(300), handle, max_active=max_active, on_error="collect")
        return len(done.failures)

    assert execute(job).output == {"value": 40}
    assert service.served == Counter(range(50))


def test_the_same_holds_for_a_serial_document_that_reads_its_state(runtime):
    service = Flaky()

    def count(payload, _context):
        service.request(payload["value"])
        return {"value": payload["value"] + 1}

    steps = loop("each", [call("count", read="state.n", to="state.n")], on_error="collect")
    made = document(steps, state={"n": {"type": "integer", "default": 0}, "errors": APPEND})
    assert runtime.execute(made, {"items": list(range(200))}, {"count": count}).output["n"] == 160
    assert service.served == Counter(range(160))


def test_a_loop_that_begins_during_an_outage_waits_if_its_handler_has_worked():
    service = Flaky(after=100)

    async def handle(value):
        rows = range(100 * value, 100 * value + 100)
        return (await wf.foreach(rows, service.fetch, max_active=4, on_error="collect")).count

    assert execute(job_over(3, handle, max_active=None)).output["results"] == [100] * 3


def test_what_an_item_has_undone_is_done_again():
    service, made = Flaky(), Counter()

    @wf.node
    async def reserve(value: int) -> None:
        made[value] += 1

    @wf.node(undoes=reserve)
    async def release(value: int) -> None:
        made[value] -= 1

    async def handle(value):
        await reserve(value)
        try:
            return await service.fetch(value)
        except ConnectionError:
            await release(value)
            raise

    assert execute(job_over(200, handle)).output == whole(200)
    assert made == Counter(range(200))


@pytest.mark.parametrize(("retry", "stands"), [(0, True), (1, False)])
def test_a_call_that_may_have_run_is_made_again_only_if_its_handler_has_retry(retry, stands):
    service = Flaky(refusals=40 * (retry + 1), error=TimeoutError, retry=retry)
    failed = execute(job_over(300, service.fetch)).output["failed"]
    assert failed == (sorted(service.refused) if stands else [])


def test_when_no_untried_item_is_left_the_failures_stand():
    service = Flaky(refusals=10**6)
    assert execute(job_over(90, service.fetch)).output["failed"] == list(range(50, 90))
    assert set(service.refused.values()) == {1}


@pytest.mark.parametrize("max_active", [None, 8, 200])
@pytest.mark.parametrize("retry", [0, 1])
def test_dead_hosts_among_good_ones_are_no_outage(monkeypatch, max_active, retry):
    monkeypatch.setattr(outages, "PROBE_SECONDS", (1000, 1000))
    dead = sorted(random.Random(1).sample(range(400), 160))
    service = Flaky(refusals=0, dead=dead, retry=retry)
    assert execute(job_over(400, service.fetch, max_active=max_active)).output["failed"] == dead
    assert set(service.refused.values()) == {retry + 1}


def test_bad_rows_are_no_outage(monkeypatch):
    monkeypatch.setattr(outages, "PROBE_SECONDS", (1000, 1000))
    service = Flaky(refusals=0, dead=range(50, 150), error=ValueError)
    assert len(execute(job_over(200, service.fetch)).output["failed"]) == 100


@pytest.mark.parametrize("max_active", [None, 8])
def test_many_items_of_one_dead_host_in_a_row_are_each_tried_again_at_most_once(max_active):
    service = Flaky(refusals=0, dead=range(50, 120))
    run = execute(job_over(400, service.fetch, max_active=max_active))
    assert run.output["failed"] == list(range(50, 120))
    assert max(service.refused.values()) == 2


def test_items_that_need_no_call_and_bad_rows_do_not_hide_an_outage():
    service = Flaky(after=10)

    async def handle(value):
        return 1 // 0 if value % 5 == 1 else await service.fetch(value) if value % 5 == 0 else value

    assert execute(job_over(600, handle)).output["failed"] == list(range(1, 600, 5))


def test_a_loop_with_no_success_yet_fails_by_its_limit_and_does_not_wait():
    service = Flaky(after=0, refusals=10**6)
    assert "first 100 items" in execute(job_over(500, service.fetch)).error
    assert "max_failures" in execute(job_over(500, service.fetch, max_failures=30)).error


def test_the_failures_of_an_outage_do_not_count_against_max_failures():
    assert execute(job_over(200, Flaky().fetch, max_failures=3)).output == whole(200)


def test_an_outage_in_inner_loops_pauses_the_outer_one():
    service = Flaky(after=100, refusals=100)

    async def handle(value):
        pages = [value, value + 1000, value + 2000]
        return (await wf.foreach(pages, service.fetch, max_active=3)).results[0]

    assert execute(job_over(200, handle)).output == whole(200)
    assert set(service.served.values()) == {1}


def test_batches_wait_too():
    service = Flaky(after=5, refusals=8)

    @wf.node(batch=10)
    async def embed(values: list[int]) -> list[int]:
        service.request(values[0])
        return values

    assert execute(job_over(600, embed, max_outstanding=40)).output == whole(600)


def test_items_that_wait_for_people_end_an_outage_and_the_failed_ones_do_not_wait_for_them():
    service = Flaky()

    async def handle(value):
        await service.fetch(value)
        await wf.ask("check", value)
        return value

    async def job():
        done = await wf.foreach(range(200), handle, max_active=8, on_error="collect")
        return {"results": done.results, "failed": done.failures}

    run = execute(job)
    assert len(run.interrupts) == 200
    assert answer_all(job, run).output == whole(200)


def test_clients_are_opened_once_for_the_run_and_its_replay():
    events = []

    @asynccontextmanager
    async def client():
        events.append("opened")
        yield
        events.append("closed")

    assert execute(job_over(200, Flaky().fetch), open_resources={"api": client()}).error is None
    assert events == ["opened", "closed"]


def test_a_unit_test_skips_the_waits(monkeypatch):
    monkeypatch.setattr(outages, "PROBE_SECONDS", (1, 60))
    assert testing.run(wf.workflow(job_over(200, Flaky().fetch))).output == whole(200)


def test_the_log_names_the_loop_the_handler_and_the_error(caplog):
    job = job_over(500, Flaky(refusals=10**6).fetch, name="each")
    execute(job, limits=wf.RunLimits(max_retry_wait=0.05))
    assert 'The loop "each" has been paused' in caplog.text
    assert 'service of "fetch" seems to be down' in caplog.text
    assert "ConnectionRefusedError: down" in caplog.text


@pytest.mark.parametrize("seed", range(12))
def test_wherever_the_run_is_put_aside_no_item_fails_and_none_is_served_twice(seed):
    chance, stored = random.Random(seed), Stored(MemoryStore())
    service = Flaky(after=chance.randint(1, 60), refusals=chance.randint(30, 45))
    items = chance.choice([200, lambda: numbers(200)])

    @wf.node
    async def fetch(value: int) -> int:
        if chance.random() < 0.03:
            raise wf.StopRun("put aside")
        return await service.fetch(value) if value else value

    job = job_over(items, fetch, max_active=chance.choice([None, 1, 4]))
    runs = (stored.run(job) for _ in range(100))
    assert next(run for run in runs if run.status == "completed").output == whole(200)
    assert service.served == Counter(range(1, 200))
