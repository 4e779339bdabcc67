import asyncio
import datetime
import time

import pytest

import wf_core as wf
from tests.support.documents import (
    ASYNC,
    Calls,
    ask,
    call,
    document,
    echo,
    fork,
    loop,
    through_json,
)
from wf_core.questions.answers import record_of
from wf_core.runtime.api import Invocation

PARK = {"active": 2, "interrupt": "park"}


def answers(run, value):
    return {q.id: wf.Answer(payload={"value": value(q)}) for q in reversed(run.interrupts)}


def test_equal_questions_have_their_own_ids_and_answers(runtime):
    workflow = document(loop("each", [ask("review", to="state.seen")], **PARK))
    run = runtime.execute(workflow, {"items": ["same"] * 3})
    loaded = through_json(run)
    assert len({q.id for q in run.interrupts}) == 3
    assert loaded.interrupts == run.interrupts

    done = runtime.resume(workflow, loaded, answers=answers(loaded, lambda q: q.frame_id[-1]))
    assert done.output["seen"] == ["0", "1", "2"]


def test_a_second_round_of_review_is_a_new_question(runtime):
    review = ask("review", read=None, outcomes=["approved", "rejected"])
    workflow, draft = document(call("draft", read=None), review), Calls()
    workflow["edges"][-1]["to"] = "draft"

    first = runtime.execute(workflow, {}, {"draft": draft})
    second = runtime.resume(
        workflow, through_json(first), {"draft": draft}, resume_outcome="rejected"
    )
    assert second.status == "interrupted"
    assert second.interrupt.id != first.interrupt.id

    done = runtime.resume(
        workflow, through_json(second), {"draft": draft}, resume_outcome="approved"
    )
    assert (done.status, len(draft)) == ("completed", 2)


def test_a_question_quiesces_the_run_and_its_item_goes_first_on_resume():
    calls = []

    async def work(payload, ctx):
        await asyncio.sleep(0.01 * payload["value"])
        calls.append((ctx.current_node_id, payload["value"]))
        return payload

    body = [call("before", "work"), ask("review"), call("after", "work", to="state.seen")]
    workflow, limits = document(loop("each", body, active=2)), wf.RunLimits(max_active_calls=2)
    run = ASYNC.execute(workflow, {"items": [0, 1, 2]}, [work], limits=limits)
    assert calls == [("before", 0), ("before", 1)]
    assert ([q.payload for q in run.interrupts], "seen" in run.state) == ([{"value": 0}], False)

    ASYNC.resume(workflow, run, [work], resume_payload={})
    assert calls[2:] == [("after", 0)]


def test_an_item_that_was_just_answered_goes_before_others_that_come_back():
    calls = []
    workflow = document(loop("each", [ask("review"), call("work")], active=1, interrupt="park"))

    async def work(payload, ctx):
        calls.append(payload["value"])
        return payload

    async def answer_in_order():
        session = Invocation.to_execute(workflow, {"items": [0, 1, 2]}, [work], {}).open()
        async with session.driving() as driver:
            await driver.run()
            driver.answer([record_of(q.id, wf.Answer()) for q in session.monitor.questions()])
            await driver.run()

    asyncio.run(answer_in_order())
    # The first answer takes the only place in the window. Of the others, the latest is next.
    assert calls == [0, 2, 1]


def test_an_open_question_pauses_the_waits_of_other_branches(runtime):
    pause = {"id": "pause", "type": "wait", "seconds": 0.05}
    workflow = document(fork("both", a=[pause], b=[ask("review", read=None)]))
    run = runtime.execute(workflow, {})
    assert (run.status, "pause" in [entry.node_id for entry in run.trace]) == ("interrupted", False)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (wf.Answer("sumbitted", {"value": 1}), 'Did you mean "submitted"'),
        (wf.Answer(payload={"value": "one"}), "payload.value does not fit"),
        (wf.Answer(payload={}), "payload.value is missing"),
        (wf.Answer(payload={"value": 99}), "state.small does not fit"),
        (wf.Answer(payload={"value": float("inf")}), "JSON cannot hold"),
    ],
)
def test_a_bad_answer_is_refused_and_leaves_the_run_resumable(runtime, answer, cause):
    schema = {"type": "object", "properties": {"value": {"type": "number"}}}
    review = ask("review", to="state.small", read=None, resume_schema=schema)
    workflow = document(review, state={"small": {"maximum": 9}})
    run = runtime.execute(workflow, {})
    with pytest.raises(wf.WorkflowExecutionError, match=cause):
        runtime.resume(workflow, run, answers={run.interrupt.id: answer})
    assert runtime.resume(workflow, run, resume_payload={"value": 1}).output == {"small": 1}


def test_the_first_answer_stands(runtime):
    workflow = document(loop("each", [ask("review")], **PARK))
    run = runtime.execute(workflow, {"items": [1, 2]})
    first = {run.interrupt.id: wf.Answer(payload={"n": 1}, answered_by="reviewer")}
    later = runtime.resume(workflow, run, answers=first)
    assert runtime.resume(workflow, later, answers=first).interrupts == later.interrupts
    with pytest.raises(wf.WorkflowExecutionError, match="by reviewer at 20"):
        runtime.resume(workflow, later, answers={run.interrupt.id: wf.Answer(payload={"n": 2})})
    with pytest.raises(wf.WorkflowExecutionError, match="no such question"):
        runtime.resume(workflow, later, answers={"other": wf.Answer()})


def test_later_steps_read_who_answered_and_when(runtime):
    both = fork("both", a=[ask("review", read=None)], b=[{"id": "skip", "type": "join"}])
    after = [
        call(f, "echo", "state.seen", read=f"context.{f}") for f in ("answered_by", "answered_at")
    ]
    workflow = document(both, *after)
    run = runtime.execute(workflow, {}, [echo])
    answer = wf.Answer(answered_by="reviewer", answered_at=datetime.datetime(2030, 1, 1))
    done = runtime.resume(workflow, run, [echo], answers={run.interrupt.id: answer})
    assert done.output["seen"] == ["reviewer", "2030-01-01T00:00:00"]


@pytest.mark.parametrize("key", [".", None])
def test_no_approval_reaches_another_item_when_the_list_changes(runtime, key):
    body = [call("work"), ask("review", to="state.seen", read=None)]
    workflow, calls = document(loop("each", body, key=key, **PARK)), Calls()
    run = runtime.execute(workflow, {"items": ["a", "b", "c"]}, {"work": calls})
    run = runtime.resume(workflow, run, {"work": calls}, resume_payload={"value": "approved"})
    calls.clear()

    changed = {"items": ["new", "c", "a", "b"]}
    run = runtime.resume(workflow, through_json(run), {"work": calls}, workflow_input=changed)
    assert calls == ["new"]

    done = runtime.resume(workflow, run, {"work": calls}, answers=answers(run, lambda _: "late"))
    assert done.output["seen"] == ["late", "late", "approved", "late"]


def test_the_questions_of_a_failed_run_are_withdrawn_until_it_is_resumed(runtime):
    workflow = document(loop("each", [call("work"), ask("review")], active=1, interrupt="park"))
    failed = runtime.execute(workflow, {"items": [0, 1]}, {"work": Calls({1})})
    assert (failed.status, failed.interrupts) == ("failed", [])
    assert len(runtime.resume(workflow, failed, {"work": Calls()}).interrupts) == 2


def test_a_resume_does_not_restart_a_wait(runtime):
    wait = {"id": "pause", "type": "wait", "seconds": 0.3}
    workflow = document(fork("both", a=[wait], b=[ask("review", read=None)]))
    run = runtime.execute(workflow, {})
    due = time.time() + 0.3
    done = runtime.resume(workflow, through_json(run), resume_payload={})
    (waited,) = [entry for entry in done.trace if entry.step_type == "wait"]
    assert waited.started_at.timestamp() + 0.3 <= due


def test_a_waiting_item_gives_up_its_active_place(runtime):
    calls, wait = Calls(), {"id": "pause", "type": "wait", "seconds": 0.2}
    workflow = document(loop("each", [call("a", "work"), wait, call("b", "work")], active=1))
    runtime.execute(workflow, {"items": [0, 1, 2]}, {"work": calls})
    assert calls == [0, 1, 2, 0, 1, 2]


def test_until_must_be_an_iso_time(runtime):
    workflow = document({"id": "pause", "type": "wait", "until": "input.at"})
    assert runtime.execute(workflow, {"at": "2001-01-01T00:00:00Z"}).status == "completed"
    assert "not an ISO time" in runtime.execute(workflow, {"at": "soon"}).error
