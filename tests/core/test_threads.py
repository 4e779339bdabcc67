"""Blocking handlers on threads, and the context variables of each call."""

import asyncio
import contextvars
import subprocess
import sys
import threading

import pytest

import wf_core as wf
from tests.support.documents import ASYNC, Calls, call, document, loop
from tests.support.stores import MemoryStore
from wf_core.runtime import async_driver
from wf_core.runtime.event_loop import CallThreads

TENANT = contextvars.ContextVar("tenant", default="nobody")


def fan_out(active, **fields):
    return document(loop("each", [call("work", to="state.seen", **fields)], active=active))


@pytest.mark.parametrize("style", ["blocking", "async", "threaded"])
def test_each_call_has_its_own_copy_of_the_callers_context_variables(runtime, style):
    def blocking(payload, _ctx):
        if payload["value"]:
            TENANT.set(payload["value"])
        return {"value": TENANT.get()}

    async def awaiting(payload, ctx):
        blocking(payload, ctx)
        await asyncio.sleep(0)
        return {"value": TENANT.get()}

    def caller():
        TENANT.set("house")
        work = {"blocking": blocking, "async": awaiting, "threaded": wf.threaded(blocking)}[style]
        run = runtime.execute(fan_out(2), {"items": ["a", "b", "", ""]}, {"work": work})
        return run.output["seen"], TENANT.get()

    assert contextvars.copy_context().run(caller) == (["a", "b", "house", "house"], "house")


@pytest.mark.parametrize("budget", [1, None])
def test_a_thread_that_never_returns_does_not_keep_the_run_from_ending(budget, monkeypatch, caplog):
    monkeypatch.setattr(async_driver, "MIN_THREAD_GRACE_SECONDS", 0.1 if budget else 600)
    release, returned = threading.Event(), []

    @wf.threaded
    def work(payload, ctx):
        if (payload["value"], ctx.retry_count) == (0, 0):
            returned.append(release.wait(30))
        return payload

    workflow, limits = fan_out(2, timeout_seconds=0.2, retry=1), wf.RunLimits(budget)
    run = ASYNC.execute(workflow, {"items": [0, 1]}, [work], limits=limits)
    assert (run.output["seen"], returned) == ([0, 1], [])
    assert '"work" has timed out and still runs' in caplog.text
    release.set()


@pytest.mark.slow
def test_threads_that_never_return_do_not_keep_the_process_from_ending():
    program = """
import asyncio, threading, wf_core as wf
from tests.support.documents import ASYNC, SYNC, call, document
workflow, hang = document(call("work", read=None, timeout_seconds=0.05)), threading.Event().wait
print(ASYNC.execute(workflow, {}, {"work": wf.threaded(lambda *_: hang())}).status)
print(SYNC.execute(workflow, {}, {"work": lambda *_: asyncio.to_thread(hang)}).status)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert done.stdout.split() == ["failed", "failed"]


def test_a_thread_that_ends_while_the_run_is_cancelled_has_its_result_stored():
    store, started, release = MemoryStore(), threading.Event(), threading.Event()

    @wf.threaded
    def work(payload, _ctx):
        started.set()
        release.wait(30)
        return payload

    async def cancel():
        run = asyncio.create_task(wf.execute_workflow_async(fan_out(1), given, [work], store=store))
        await asyncio.to_thread(started.wait, 30)
        run.cancel()
        for _ in range(10):
            await asyncio.sleep(0)
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await run

    given = {"items": [0, 1]}
    asyncio.run(cancel())
    ASYNC.execute(fan_out(1), given, {"work": (calls := Calls())}, store=store)
    assert calls == [1]


@pytest.fixture
def three_threads(monkeypatch):
    start, started = threading.Thread.start, []

    def limited(thread):
        if sum(other.is_alive() for other in started) >= 3:
            raise RuntimeError("can't start new thread")
        start(thread)
        started.append(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)


@pytest.mark.usefixtures("three_threads")
def test_calls_wait_for_a_thread_when_no_more_can_start():
    calls, three_at_once = Calls(), threading.Barrier(3)

    @wf.threaded
    def work(payload, ctx):
        if payload["value"] < 3:
            three_at_once.wait(30)
        return calls(payload, ctx)

    given = {"items": list(range(60))}
    run = ASYNC.execute(fan_out(30), given, [work])
    assert (run.output["seen"], sorted(calls)) == (given["items"], given["items"])


@pytest.mark.usefixtures("three_threads")
def test_a_job_that_finds_no_thread_runs_once_when_one_is_free():
    release, ran = threading.Event(), []
    with CallThreads() as threads:
        jobs = [threads.submit(lambda n: (release.wait(30), ran.append(n)), n) for n in range(9)]
        release.set()
        for job in jobs:
            job.result(30)
    assert sorted(ran) == list(range(9))
