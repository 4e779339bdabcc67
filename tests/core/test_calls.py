import asyncio
import dataclasses
import datetime
import decimal
import threading
import time
import uuid

import pytest

import wf_core as wf
from tests.support.documents import ASYNC, Calls, call, document, loop, through_json


def single(**fields):
    return document(call("work", to="state.value", read=None, **fields), state={"value": {}})


def failing(*errors):
    """A handler that raises each of these in turn, and then succeeds."""

    def work(_payload, ctx):
        work.contexts.append(ctx)
        if len(work.contexts) <= len(errors):
            raise errors[len(work.contexts) - 1]
        return {"value": "done"}

    work.contexts = []
    return work


def test_retries_keep_the_idempotency_key_and_are_traced(runtime):
    work = failing(OSError("one"), OSError("two"))
    run = runtime.execute(single(retry=2), {}, [work])
    assert [ctx.retry_count for ctx in work.contexts] == [0, 1, 2]
    assert len({ctx.idempotency_key for ctx in work.contexts}) == 1
    assert (run.status, run.trace[0].attempts) == ("completed", 3)


def test_a_steps_retry_overrides_its_definitions(runtime):
    workflow = single(retry=0) | {"node_defs": [{"name": "work", "retry": 5}]}
    assert "OSError: one" in runtime.execute(workflow, {}, [failing(OSError("one"))]).error


def test_idempotency_keys_differ_between_calls_and_runs_but_not_resumes(runtime):
    workflow, first, other, resumed = (
        document(loop("each", [call("work")])),
        Calls({1}),
        Calls(),
        Calls(),
    )
    failed = runtime.execute(workflow, {"items": [0, 0, 1]}, {"work": first})
    runtime.execute(workflow, {"items": [0, 0, 1]}, {"work": other})
    runtime.resume(workflow, through_json(failed), {"work": resumed})
    assert len({*first.keys, *other.keys}) == 6
    assert resumed.keys == first.keys[-1:]


@pytest.mark.slow
def test_retry_after_waits_and_uses_no_attempt_while_a_permanent_error_is_not_retried(runtime):
    limited, began = failing(wf.RetryAfter(2)), time.monotonic()
    assert runtime.execute(single(), {}, [limited]).status == "completed"
    assert time.monotonic() - began >= 2

    refused = failing(wf.PermanentError("HTTP 400"))
    assert "HTTP 400" in runtime.execute(single(retry=3), {}, [refused]).error
    assert len(refused.contexts) == 1


def test_a_call_waits_on_retry_after_only_so_long(runtime):
    assert "max_retry_wait" in runtime.execute(single(), {}, [failing(wf.RetryAfter(4000))]).error


def test_a_call_in_back_off_holds_no_place():
    order = []

    def work(payload, _ctx):
        order.append(payload["value"])
        if order == [0]:
            raise wf.RetryAfter(0.2)

    workflow = document(loop("each", [call("work")], active=3))
    ASYNC.execute(workflow, {"items": [0, 1, 2]}, [work], limits=wf.RunLimits(max_active_calls=1))
    assert order == [0, 1, 2, 0]


def test_a_failing_run_does_not_wait_out_a_back_off():
    async def work(payload, _ctx):
        await asyncio.sleep(0)
        raise wf.RetryAfter(3000) if payload["value"] == 0 else ValueError("broken")

    workflow = document(loop("each", [call("work")], active=2))
    assert "broken" in ASYNC.execute(workflow, {"items": [0, 1]}, [work]).error


@pytest.mark.parametrize("blocking", [True, False])
def test_a_timeout_bounds_one_attempt(runtime, blocking):
    def work(_payload, ctx):
        if ctx.retry_count:
            return {"value": "second"}
        return time.sleep(0.1) if blocking else asyncio.sleep(30)

    assert runtime.execute(single(retry=1, timeout_seconds=0.05), {}, [work]).output == {
        "value": "second"
    }
    assert "took over 0.05 s" in runtime.execute(single(timeout_seconds=0.05), {}, [work]).error


def test_a_thread_that_outlives_its_timeout_holds_its_place_and_its_result_is_dropped():
    events, threads = [], threading.active_count()

    @wf.threaded
    def work(payload, _ctx):
        events.append(f"start {payload['value']}")
        time.sleep(0.5 if payload["value"] == 0 else 0)
        events.append(f"end {payload['value']}")
        return payload

    body = [call("work", to="state.seen", timeout_seconds=0.2)]
    workflow = document(loop("each", body, active=2, on_error="skip"))
    run = ASYNC.execute(
        workflow, {"items": [0, 1]}, [work], limits=wf.RunLimits(max_active_calls=1)
    )
    assert events == ["start 0", "end 0", "start 1", "end 1"]
    assert (run.state["seen"], threading.active_count()) == ([1], threads)


@pytest.mark.slow
def test_a_revoked_key_stops_the_run_within_one_window_and_it_goes_on_once_mended(runtime):
    workflow = document(loop("each", [call("work", to="state.seen")], active=8, on_error="collect"))
    given, tried, mended = {"items": list(range(10_000))}, [], Calls()

    def work(payload, _ctx):
        tried.append(payload["value"])
        if payload["value"] >= 100:
            raise wf.StopRun("the key is revoked")
        return payload

    stopped = runtime.execute(workflow, given, [work])
    assert "the key is revoked" in stopped.error
    assert len(tried) <= 108

    run = runtime.resume(workflow, through_json(stopped), {"work": mended})
    assert (run.output, min(mended)) == ({"seen": given["items"], "errors": []}, 100)


def test_charges_add_up_over_failed_attempts_and_resumes_until_max_cost(runtime):
    def work(payload, ctx):
        ctx.charge(0.1)
        if payload["value"] == 0 and not ctx.retry_count:
            raise OSError("flaky")

    workflow, given = document(loop("each", [call("work", retry=1)])), {"items": list(range(20))}
    capped = runtime.execute(workflow, given, [work], limits=wf.RunLimits(max_cost=1))
    assert (capped.cost, "max_cost" in capped.error) == (1.0, True)
    assert runtime.resume(workflow, through_json(capped), [work]).cost == 2.1


@dataclasses.dataclass
class Point:
    x: int


def test_a_result_takes_its_json_form_at_once(runtime):
    rich = (datetime.date(2030, 1, 2), decimal.Decimal("1.50"), uuid.UUID(int=1), Point(1), 2**70)
    run = runtime.execute(single(), {}, {"work": lambda _p, _c: {"value": rich}})
    assert run.output["value"] == ["2030-01-02", "1.50", str(uuid.UUID(int=1)), {"x": 1}, 2**70]


def deep(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"a": [float("nan")]}, "output.value.a.0 is nan"),
        ({1, 2}, "output.value is a set"),
        (deep(5000), "nested over 200 deep"),
    ],
    ids=["nan", "set", "deep"],
)
def test_what_is_not_json_is_refused_with_its_path_and_not_retried(runtime, value, cause):
    run = runtime.execute(single(retry=3), {}, {"work": lambda _p, _c: {"value": value}})
    assert 'step "work"' in run.error
    assert cause in run.error
    assert run.trace[0].attempts == 1


def test_a_result_that_broke_a_rule_is_asked_for_again_on_resume(runtime):
    failed = runtime.execute(single(), {}, {"work": lambda _p, _c: {"wrong": 1}})
    assert runtime.resume(single(), failed, [failing()]).output == {"value": "done"}


def test_nothing_a_handler_or_caller_does_to_an_object_changes_the_run(runtime):
    shared, given = [], {"items": [1, 2]}

    def work(payload, _ctx):
        given["items"].clear()
        shared.append(payload["value"])
        return {"value": [shared]}

    run = runtime.execute(document(loop("each", [call("work", to="state.seen")])), given, [work])
    run.state["seen"].clear()
    assert run.output["seen"] == [[1], [1, 2]]


def test_a_handler_gets_the_platform_and_resources(runtime):
    def work(_payload, ctx):
        return {"value": [ctx.platform, ctx.resources["db"], ctx.current_node_id]}

    run = runtime.execute(single(), {}, [work], platform="here", resources={"db": "client"})
    assert run.output["value"] == ["here", "client", "work"]
