"""`limit=` on a handler. A slow machine only delays a start, so these check the least gaps."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

import wf_core as wf
from dev.private_airflow import ROOT, wait_for
from tests.support.bodies import Service, execute
from tests.support.documents import call, document, loop
from tests.support.paying import DAY, each_of, results_of, sql
from tests.support.stores import MemoryStore
from wf_core import retrying, testing
from wf_core.errors import InvalidWorkflowError
from wf_core.journal.records import Called
from wf_core.runtime.api import stores_in


def timed(starts, **options):
    @wf.node(**options)
    async def work(value: int) -> int:
        starts.append(time.time())
        return value

    return work


def shortest_span(starts, count):
    """The least time in which so many calls started."""
    starts = sorted(starts)
    return min(last - first for first, last in zip(starts, starts[count - 1 :], strict=False))


WORKER = """
import sys, time
import wf_core as wf
from tests.support.paying import results_of

@wf.node(limit=wf.RateLimit("api", requests=20, per=1))
async def work(value: int) -> int:
    print(time.time(), file=open(sys.argv[2], "a"))
    return value

results_of(work, range(int(sys.argv[3])), sys.argv[1])
"""


@pytest.mark.slow
def test_processes_share_a_limit_and_go_on_when_one_is_killed(database, tmp_path):
    logs = [tmp_path / name for name in ("killed", "one", "two")]
    killed, *others = (
        subprocess.Popen([sys.executable, "-c", WORKER, database, log, count], cwd=ROOT)
        for log, count in zip(logs, ("1000", "20", "20"), strict=True)
    )
    wait_for(lambda: all(log.exists() for log in logs), "a call of each process", every=0.01)
    killed.kill()

    assert [process.wait(60) for process in (killed, *others)] == [-9, 0, 0]
    starts = [float(line) for log in logs for line in log.read_text().split()]
    assert shortest_span(starts, 21) >= 1
    assert shortest_span(starts, 6) >= 0.2


@pytest.mark.slow
def test_a_document_is_held_to_the_limit_in_both_runtimes_and_so_are_its_retries(runtime, database):
    starts, limit = [], wf.RateLimit("api", requests=100, tokens=40, per=1)

    @wf.node(limit=limit, tokens=lambda value: value, retry=1)
    def work(value: int) -> int:
        starts.append(time.time())
        if len(starts) == 1:
            raise ConnectionError
        return value

    workflow = document(loop("each", [call("work", to="state.seen")], active=4))
    run = runtime.execute(workflow, {"items": [10] * 3}, [work], database=database)

    assert (run.output["seen"], len(starts)) == ([10] * 3, 4)
    assert shortest_span(starts, 2) >= 0.2


def test_a_start_that_a_blocked_event_loop_has_missed_is_not_made_up_for(database):
    starts = []

    @wf.node(limit=wf.RateLimit("api", requests=10, per=0.5))
    async def work(value: int) -> int:
        starts.append(time.time())
        if value == 1:
            time.sleep(0.3)
        return value

    results_of(work, range(8), database)
    assert shortest_span(starts, 3) >= 0.08


def test_a_charge_corrects_the_estimate_in_both_directions(database):
    def gaps(name, estimate, used, per):
        starts, limit = [], wf.RateLimit(name, tokens=1000, per=per)

        @wf.node(limit=limit, tokens=lambda: estimate)
        async def work(value: int) -> int:
            starts.append(time.time())
            wf.context().charge(0, tokens=used)
            return value

        assert execute(each_of(work, range(3), max_active=None), database=database).error is None
        return [later - earlier for earlier, later in pairwise(starts)]

    assert min(gaps("too low", 1, 300, per=1)) >= 0.3
    # Without the correction, each call would wait for an hour.
    assert len(gaps("too high", 1000, 0, per=3600)) == 2


@pytest.mark.slow
def test_a_retry_after_pauses_all_who_share_the_limit(database):
    limit, refused, starts = wf.RateLimit("api", requests=50, per=1), [], []

    @wf.node(limit=limit)
    async def refusing(value: int) -> int:
        if not refused:
            refused.append(time.time())
            raise wf.RetryAfter(1.5)
        return value

    def is_paused():
        return refused and '"paused_until":0.0' not in str(
            sql(database, "SELECT * FROM wf_rate_limits")
        )

    with ThreadPoolExecutor() as pool:
        first = pool.submit(results_of, refusing, [1], database)
        wait_for(is_paused, "the pause", every=0.01)
        results_of(timed(starts, limit=limit), [1, 2], database)

    assert (first.result(), min(starts) >= refused[0] + 1.49) == ([1], True)


def test_a_hit_takes_nothing_from_the_limit(database):
    service = Service(cache=DAY, limit=wf.RateLimit("api", requests=1, per=DAY))
    for _ in range(2):
        assert results_of(service.work, [1, 1], database) == [1, 1]
    assert service.calls == [1]


def test_a_run_that_fails_does_not_wait_for_its_limit(database):
    limited, failing = Service(limit=wf.RateLimit("api", requests=1, per=DAY)), Service(name="no")

    @wf.node
    async def revoked() -> None:
        while not limited.calls:
            await asyncio.sleep(0.01)
        raise wf.StopRun("the key is revoked")

    async def job():
        await asyncio.gather(limited.work(1), limited.work(2), revoked(), failing.work(1))

    assert ("revoked" in execute(job, database=database).error, limited.calls) == (True, [1])


def test_no_call_starts_while_the_database_is_down(runtime, monkeypatch, tmp_path):
    monkeypatch.setattr(retrying, "DEFAULT_RETRY_SECONDS", 0.1)
    starts, workflow = [], document(loop("each", [call("work")], active=4))
    work = timed(starts, limit=wf.RateLimit("api", requests=5))

    run = runtime.execute(workflow, {"items": [1, 2]}, [work], database=tmp_path)

    assert (run.status, "database=" in run.error, starts) == ("failed", True, [])


def test_a_name_that_was_used_with_other_numbers_is_reported(database, caplog):
    for requests in (100, 100, 200):
        assert caplog.messages == []
        results_of(timed([], limit=wf.RateLimit("api", requests=requests, per=1)), [1, 2], database)
    (warning,) = caplog.messages
    assert "last used with other numbers (requests=100, tokens=None, per=1)" in warning


def test_a_unit_test_does_not_wait_for_a_limit():
    work = timed([], limit=wf.RateLimit("api", requests=1, per=DAY))
    assert testing.run(wf.workflow(each_of(work, [1, 2]))).output["results"] == [1, 2]


@pytest.mark.parametrize(
    "tokens",
    [
        lambda text, model: len(text) + len(model),
        lambda model, text: len(text) + len(model) * 1.0,
        lambda a, b: len(a + b),
        lambda text: len(text) + 5,
        lambda **given: len("".join(given.values())),
        lambda *given: len("".join(given)),
    ],
)
def test_the_estimate_gets_the_handlers_arguments_and_must_fit_the_limit(tokens):
    @wf.node(limit=wf.RateLimit("api", tokens=6), tokens=tokens)
    async def classify(text: str, model: str = "small") -> None:
        raise AssertionError

    error = execute(each_of(classify, ["abc"])).error
    assert 'it needs 8 tokens, and the rate limit "api" allows only 6' in error


@pytest.mark.parametrize(
    ("tokens", "cause"), [(lambda: None, "gave None"), (lambda: 1 / 0, "raised ZeroDivisionError")]
)
def test_an_estimate_that_fails_fails_its_call(tokens, cause):
    service = Service(limit=wf.RateLimit("api", tokens=6), tokens=tokens)
    assert f"its tokens function {cause}" in execute(each_of(service.work, [1])).error
    assert service.calls == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 5}, "limit is 5. Give a wf.RateLimit"),
        ({"tokens": len}, "Give it a limit too"),
        ({"limit": wf.RateLimit("api", tokens=9), "tokens": 5}, "tokens is 5. Give a function"),
        ({"limit": wf.RateLimit("api", tokens=9), "tokens": lambda a, b: 1}, r"takes \(a, b\)"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(InvalidWorkflowError, match=f"The handler work: .*{message}"):
        Service(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requests": 0.5}, "requests is 0.5"),
        ({"tokens": 0}, "tokens is 0"),
        ({"requests": 1, "per": 0}, "per is 0"),
    ],
)
def test_a_wrong_limit_is_refused(options, message):
    with pytest.raises(ValueError, match=f"RateLimit.'api'.: {message}"):
        wf.RateLimit("api", **options)


@pytest.mark.parametrize("unit", ["requests", "tokens"])
def test_a_limit_that_was_corrected_does_not_wait_by_its_old_numbers(database, unit):
    starts = []
    for per in (3600, 0.05):
        limit = wf.RateLimit("api", per=per, **{unit: 1})
        assert results_of(timed(starts, limit=limit, tokens=lambda value: 1), [1], database) == [1]


@pytest.mark.slow
def test_when_strict_no_call_starts_behind_a_limit_while_a_finished_one_is_unsaved():
    class Slow(MemoryStore):
        def write(self, name, data):
            time.sleep(0.05 if started else 0)
            super().write(name, data)

    store, started = Slow(), []

    @wf.node(limit=wf.RateLimit("api", requests=50, per=0.5))
    async def work(number: int) -> int:
        started.append(dict(store.blobs))
        return number

    execute(each_of(work, range(6)), store=store, strict=True)
    for finished, blobs in enumerate(started):
        (copy := MemoryStore()).blobs.update(blobs)
        saved = [each for each in stores_in(copy).open().journal({}) if isinstance(each, Called)]
        assert len(saved) == finished
