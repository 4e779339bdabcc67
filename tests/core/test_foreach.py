import asyncio

import pytest

import wf_core as wf
from tests.support.documents import ASYNC, SYNC, Calls, Gauge, call, document, echo, fork, loop


def each(*body, **options):
    return document(loop("each", list(body), **options))


def items(count):
    return {"items": list(range(count))}


def test_the_barrier_commits_in_item_order_whichever_item_finishes_first():
    async def slow_first(payload, _ctx):
        await asyncio.sleep(0.002 * (5 - payload["value"]))
        return payload

    workflow = each(call("slow_first", to="state.seen"), active=5)
    assert ASYNC.execute(workflow, items(5), [slow_first]).state["seen"] == [0, 1, 2, 3, 4]


def test_an_item_never_sees_a_siblings_write(runtime):
    look = Calls()
    workflow = each(call("echo", to="state.seen"), call("look", read="state.seen"), active=2)
    runtime.execute(workflow, items(4), {"echo": echo, "look": look})
    assert sorted(look) == [[0], [1], [2], [3]]


def test_the_sync_runtime_interleaves_active_items_step_by_step():
    calls = Calls()
    SYNC.execute(each(call("a", "work"), call("b", "work"), active=2), items(3), {"work": calls})
    assert calls == [0, 1, 0, 1, 2, 2]


def test_a_free_place_is_refilled_while_a_slow_item_runs():
    async def scenario():
        last_started = asyncio.Event()

        async def work(payload, _ctx):
            if payload["value"] == 0:
                await asyncio.wait_for(last_started.wait(), 5)
            elif payload["value"] == 9:
                last_started.set()

        return await wf.execute_workflow_async(each(call("work"), active=2), items(10), [work])

    assert asyncio.run(scenario()).status == "completed"


def test_the_trace_shows_admissions_buffered_steps_and_the_barrier(runtime):
    run = runtime.execute(each(call("echo", to="state.seen"), active=2), items(3), [echo])
    admissions = [entry.resolved_input for entry in run.trace if entry.outcome == "loop"]
    assert admissions == [
        {"item": 0, "index": 0, "active_count": 0},
        {"item": 1, "index": 1, "active_count": 1},
        {"item": 2, "index": 2, "active_count": 1},
    ]
    assert [e.state_changes for e in run.trace if e.step_type == "node"] == [{}, {}, {}]
    assert run.trace[-1].state_changes == {"state.seen": [0, 1, 2]}
    assert run.frames["root:each:1"].parent_frame_id == "root"


def test_siblings_in_mid_call_finish_and_commit_when_an_item_is_collected():
    async def work(payload, _ctx):
        if payload["value"] == 1:
            raise KeyError("gone")
        await asyncio.sleep(0.01)
        return payload

    workflow = each(call("work", to="state.seen"), active=3, on_error="collect")
    run = ASYNC.execute(workflow, items(3), [work])

    assert run.state["seen"] == [0, 2]
    assert [(e["index"], e["frame_id"], e["error_type"]) for e in run.state["errors"]] == [
        (1, "root:each:1", "KeyError")
    ]
    assert run.frames["root:each:1"].status == "failed"


def test_under_fail_calls_in_flight_finish_and_the_lowest_index_is_reported():
    async def work(payload, _ctx):
        await asyncio.sleep({0: 0.02, 1: 0.01}.get(payload["value"], 0))
        if payload["value"]:
            raise ValueError(f"refused {payload['value']}")
        return payload

    with pytest.raises(
        wf.WorkflowExecutionError, match=r'step "work", item 1 .*refused 1'
    ) as raised:
        asyncio.run(
            wf.execute_workflow_async(
                each(call("work", to="state.seen"), active=3), items(9), [work]
            )
        )

    run = raised.value.run
    assert isinstance(raised.value.__cause__, ValueError)
    assert sorted(e.frame_id[-1] for e in run.trace if e.step_type == "node") == ["0", "1", "2"]
    assert (run.status, run.state) == ("failed", items(9))


def test_a_certain_conflict_fails_before_more_calls_are_paid_for(runtime):
    calls = Calls()
    workflow = document(loop("each", [call("work", to="state.last")], active=2), state={"last": {}})
    run = runtime.execute(workflow, items(100), {"work": calls})
    assert "items 0 and 1 both write state.last, which needs a mergeable reducer" in run.error
    assert len(calls) <= 3


@pytest.mark.parametrize("limit", [{"max_failures": 2}, {"max_failure_ratio": 0.2}])
def test_a_failure_limit_turns_the_policy_into_fail_and_a_resume_repeats_the_failures(
    runtime, limit
):
    workflow = each(call("work", to="state.seen"), on_error={"action": "skip", **limit})
    assert runtime.execute(workflow, items(10), {"work": Calls({1, 2})}).status == "completed"

    failed = runtime.execute(workflow, items(10), {"work": Calls({1, 2, 5})})
    assert f"more than {next(iter(limit))} allows" in failed.error

    mended = Calls()
    assert runtime.resume(workflow, failed, {"work": mended}).state["seen"] == list(range(10))
    assert mended == [1, 2, 5, 6, 7, 8, 9]


def test_a_handled_failure_stands_until_failed_items_are_retried(runtime):
    workflow = each(call("work", to="state.seen"), active=4, on_error="collect")
    run = runtime.execute(workflow, items(8), {"work": Calls({2, 6})})
    again = Calls()
    assert runtime.resume(workflow, run, {"work": again}).output == run.output
    retried = runtime.resume(workflow, run, {"work": again}, retry_failed=True)
    assert (again, retried.output) == ([2, 6], {"seen": list(range(8)), "errors": []})


def nested(threaded):
    inner = loop("inner", [call("work")], active=10)
    child = document(loop("outer", [inner], active=10), name="child")
    step = {"id": "sub", "type": "subgraph", "workflow": "child"}
    step["input"] = [{"target": "items", "path": "input.items"}]
    return document(step), {"child": wf.PreparedSubgraph(child, {"work": threaded})}


def test_one_budget_holds_across_loops_in_a_subgraph():
    gauge = Gauge()

    async def work(_payload, _ctx):
        with gauge:
            await asyncio.sleep(0.001)

    workflow, subgraphs = nested(work)
    ASYNC.execute(workflow, items(10), subgraphs=subgraphs, limits=wf.RunLimits(max_active_calls=5))
    assert gauge.peak == 5


def test_forty_threaded_handlers_block_at_once():
    import threading

    gauge, lock, full = Gauge(), threading.Lock(), threading.Event()

    def work(_payload, _ctx):
        with lock:
            gauge.__enter__()
            if gauge.now == 40:
                full.set()
        full.wait(10)
        with lock:
            gauge.__exit__()

    workflow, subgraphs = nested(wf.threaded(work))
    ASYNC.execute(
        workflow, items(10), subgraphs=subgraphs, limits=wf.RunLimits(max_active_calls=40)
    )
    assert gauge.peak == 40


@pytest.mark.slow
def test_max_steps_spares_a_long_foreach_and_stops_a_cycle(runtime):
    run = runtime.execute(each(call("echo", to="state.seen"), active=8), items(12_000), [echo])
    assert len(run.state["seen"]) == 12_000

    cycle = document({"id": "spin", "type": "join"})
    cycle["edges"][0]["to"] = "spin"
    error = runtime.execute(cycle, {}).error
    assert 'step "spin"' in error
    assert "max_steps" in error


def test_a_handler_sees_the_loops_around_it(runtime):
    seen = []

    def look(_payload, ctx):
        seen.append((ctx.frame_id, ctx.foreach["docs"].index, ctx.foreach["pages"].item))

    pages = loop("pages", [call("look")], over="context.docs.pages")
    workflow = document(loop("docs", [pages], active=1, key="id"))
    runtime.execute(workflow, {"items": [{"id": "a:b", "pages": ["p"]}]}, [look])
    assert seen == [("root:docs:a%3Ab:pages:0", 0, "p")]


def test_a_failed_branch_fails_its_item_after_the_others_drain():
    finished = []

    async def slow(payload, _ctx):
        await asyncio.sleep(0.01)
        finished.append(payload["value"])

    both = fork("both", a=[call("bad", "work")], b=[call("slow")])
    workflow = each(both, active=1, on_error="collect")
    run = ASYNC.execute(workflow, items(2), {"work": Calls({0}), "slow": slow})
    assert finished == [0, 1]
    assert [(e["index"], e["node_id"]) for e in run.state["errors"]] == [(0, "bad")]
