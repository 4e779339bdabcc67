"""Whatever a handler raises is its call's failure."""

import asyncio
import email.utils
import signal
import sys
from datetime import UTC, datetime, timedelta

import pendulum
import pytest

import wf_core as wf
from tests.support.documents import ASYNC, SYNC, call, document, loop

COLLECTING = document(loop("each", [call("work", to="state.seen", retry=1)], on_error="collect"))


class UnprintableError(Exception):
    def __str__(self):
        return self.detail


class EmptyError(Exception):
    def __len__(self):
        return 0


class Abort(BaseException):
    pass


def raising(error, style):
    """A handler that raises for the item 0, and counts its attempts."""

    def blocking(payload, _ctx):
        attempts.append(payload["value"])
        if payload["value"] == 0:
            raise error
        return payload

    async def awaiting(payload, ctx):
        await asyncio.sleep(0)
        return blocking(payload, ctx)

    attempts = []
    handler = {"blocking": blocking, "async": awaiting, "threaded": wf.threaded(blocking)}[style]
    return {"work": handler}, attempts


@pytest.fixture(autouse=True)
def _quick_back_off(monkeypatch):
    monkeypatch.setattr("wf_core.runtime.attempts.FIRST_BACKOFF", 0.001)


@pytest.mark.parametrize("style", ["blocking", "async", "threaded"])
@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (SystemExit(3), "SystemExit", "the handler called exit(3)"),
        (Abort("given up"), "Abort", "given up"),
        (asyncio.CancelledError("inner"), "CancelledError", "inner"),
        (
            UnprintableError("HTTP", 500),
            "UnprintableError",
            "HTTP 500 (its __str__ raised AttributeError)",
        ),
        (EmptyError("no rows"), "EmptyError", "no rows"),
        (ExceptionGroup("", [ExceptionGroup("", [OSError("down")])]), "OSError", "down"),
        (
            BaseExceptionGroup("", [OSError("down"), Abort("late")]),
            "OSError",
            "down (raised with Abort: late)",
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_it_fails_one_item_with_its_real_cause(runtime, style, error, kind, message):
    handlers, attempts = raising(error, style)
    run = runtime.execute(COLLECTING, {"items": [0, 1]}, handlers)
    (record,) = run.output["errors"]
    assert (record["error_type"], record["message"]) == (kind, message)
    assert (attempts, run.output["seen"]) == ([0, 0, 1], [1])


@pytest.mark.parametrize("style", ["blocking", "threaded"])
def test_stop_iteration_is_shown_as_itself(runtime, style):
    run = runtime.execute(COLLECTING, {"items": [0]}, raising(StopIteration(), style)[0])
    assert run.output["errors"][0]["error_type"] == "StopIteration"


def grouped(*errors):
    return raising(ExceptionGroup("unhandled errors in a TaskGroup", list(errors)), "async")


def test_a_permanent_error_in_a_group_is_not_retried(runtime):
    handlers, attempts = grouped(OSError("reset"), wf.PermanentError("no such company"))
    run = runtime.execute(COLLECTING, {"items": [0]}, handlers)
    assert (attempts, run.output["errors"][0]["error_type"]) == ([0], "PermanentError")


def test_stop_run_in_a_group_stops_the_run(runtime):
    handlers, attempts = grouped(wf.PermanentError("401"), wf.StopRun("key revoked"))
    run = runtime.execute(COLLECTING, {"items": [0, 1]}, handlers)
    assert (attempts, run.error.endswith("stopped it: key revoked")) == ([0], True)


def test_a_group_of_retry_afters_uses_no_attempt_and_waits_for_the_longest(runtime):
    handlers, attempts = grouped(wf.RetryAfter(0), wf.RetryAfter(0.125))
    limits = wf.RunLimits(max_retry_wait=0.3)
    run = runtime.execute(COLLECTING, {"items": [0]}, handlers, limits=limits)
    assert attempts == [0, 0, 0]
    assert "retry after 0.125 s" in run.output["errors"][0]["message"]


def test_retry_after_beside_another_error_uses_an_attempt(runtime):
    handlers, attempts = grouped(wf.RetryAfter(0), OSError("reset"))
    run = runtime.execute(COLLECTING, {"items": [0]}, handlers)
    assert (attempts, run.output["errors"][0]["error_type"]) == ([0, 0], "OSError")


def test_ctrl_c_is_no_failure_of_an_item():
    with pytest.raises(KeyboardInterrupt):
        SYNC.execute(COLLECTING, {"items": [0]}, raising(KeyboardInterrupt(), "blocking")[0])


@pytest.mark.parametrize("runtime", [SYNC, ASYNC], ids=["sync", "async"])
def test_what_a_signal_raises_inside_a_handler_ends_the_run(runtime):
    def work(_payload, _ctx):
        signal.raise_signal(signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, lambda *_: sys.exit("terminated"))
    try:
        with pytest.raises(SystemExit, match="terminated"):
            runtime.execute(COLLECTING, {"items": [0]}, [work])
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_retry_after_takes_a_header_as_it_comes_a_duration_or_a_time():
    soon = datetime.now(UTC) + timedelta(seconds=100)
    given = ["100", " 100.0 ", timedelta(seconds=100), pendulum.duration(seconds=100)]
    given += [soon, pendulum.instance(soon), email.utils.format_datetime(soon, usegmt=True)]
    assert [wf.RetryAfter(wait).seconds for wait in given] == [pytest.approx(100, abs=5)] * 7
    assert (
        wf.RetryAfter(None).seconds,
        wf.RetryAfter("Wed, 21 Oct 2015 07:28:00 GMT").seconds,
    ) == (1, 0)
    for wrong in ("soon", "nan", "at 12:00", [1]):
        with pytest.raises(ValueError, match="RetryAfter cannot wait for"):
            wf.RetryAfter(wrong)
