"""What is recorded survives edits to the workflow, failures and roll-backs."""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import wf_core as wf
from tests.support.documents import (
    ASYNC,
    SYNC,
    Calls,
    ask,
    call,
    document,
    fork,
    loop,
    through_json,
    typed,
    typed_document,
)
from tests.support.generated import examples
from wf_core import node
from wf_core.journal.records import Restarted
from wf_core.runtime.plans import compile_plan
from wf_core.runtime.session import Session, SessionOptions

ITEMS = ["a", "b", "a"]


@dataclass(frozen=True)
class Edition:
    """Loops over `ITEMS`, each with its tasks. The steps are numbered as they come."""

    loops: tuple[tuple[str, ...], ...]
    in_branches: bool
    # The task whose result is bound wrongly, and the one whose result its handler's schema refuses.
    typo: str | None
    misfit: str | None

    def build(self):
        numbers = Counter()

        def numbered(name):
            numbers[name] += 1
            return name if numbers[name] == 1 else f"{name}_{numbers[name]}"

        def step(task, loop_id):
            given = [{"target": "task", "value": task}]
            given.append({"target": "item", "path": f"context.foreach.{loop_id}.item"})
            step_id = numbered("review" if task.startswith("ask") else "work")
            state[step_id] = {"scope": {"foreach": loop_id}}
            taken = [
                {"source": "vaule" if task == self.typo else ".", "target": f"state.{step_id}"}
            ]
            if task.startswith("ask"):
                return ask(step_id, request=given, resume=taken)
            return call(step_id, "work", input=given, output=taken)

        state, loops = {}, []
        for tasks in self.loops:
            loop_id = numbered("each")
            body = [step(task, loop_id) for task in tasks]
            if self.in_branches:
                branches = {f"branch_{number}": [each] for number, each in enumerate(body)}
                body = [fork(numbered("parallel"), **branches)]
            window = {"active": 2, "interrupt": "park", "max_outstanding": 1000}
            loops.append(loop(loop_id, body, on_error="skip", **window))
        refuses = {"not": {"const": {"task": self.misfit}}}
        definitions = [{"name": "work", "output_schema": refuses}]
        return document(*loops, state=state, node_defs=definitions, output_schema={})


@st.composite
def editions(draw):
    tasks = draw(st.permutations(["one", "two", "three", "ask one", "ask two"]))[
        : draw(st.integers(1, 5))
    ]
    cut = draw(st.integers(0, len(tasks)))
    loops = tuple(tuple(part) for part in (tasks[:cut], tasks[cut:]) if part)
    sometimes = st.sampled_from([None, None, None, *tasks])
    return Edition(loops, draw(st.booleans()), draw(sometimes), draw(sometimes))


@examples(80)
@given(
    st.lists(editions(), min_size=2, max_size=3),
    st.lists(
        st.tuples(st.integers(0, 2), st.sets(st.integers(0, 9), max_size=2), st.booleans()),
        min_size=2,
        max_size=6,
    ),
)
@pytest.mark.slow
def test_no_sequence_of_edits_failures_and_roll_backs_repeats_a_successful_call(editions, tries):
    paid, answered, run, has_retried = Counter(), Counter(), None, False

    async def work(payload, ctx):
        started.append(payload)
        if len(started) - 1 in failing:
            raise wf.StopRun("stopped") if len(started) % 2 else OSError("down")
        await asyncio.sleep(0)
        (item,) = ctx.foreach.values()
        is_excused = payload["task"] in (edition.misfit, has_retried and edition.typo)
        paid[payload["task"], item.index] += not (is_excused and paid[payload["task"], item.index])
        return {"task": payload["task"]}

    healthy = replace(editions[0], typo=None, misfit=None)
    plan = [(editions[number % len(editions)], *rest) for number, *rest in tries]
    for edition, failing, retrying in [*plan, (healthy, (), True)]:  # noqa: B007 - `work` reads it
        started, workflow, has_retried = [], edition.build(), has_retried or retrying
        if run is None:
            run = ASYNC.execute(workflow, {"items": ITEMS}, [work])
        else:
            run = ASYNC.resume(workflow, through_json(run), [work], retry_failed=retrying)
        while asked := [q for q in run.interrupts if q.payload["task"] != edition.typo]:
            answered.update((q.payload["task"], q.frame_id.split(":")[2]) for q in asked)
            run = ASYNC.resume(workflow, run, [work], answers={q.id: wf.Answer() for q in asked})

    assert (run.status, [f for f in run.frames.values() if f.status == "failed"]) == (
        "completed",
        [],
    )
    assert set((paid + answered).values()) == {1}
    assert len(paid + answered) >= len(ITEMS) * sum(map(len, healthy.loops))


def test_equal_calls_stay_separate_calls_when_nothing_was_edited(runtime):
    workflow = document(
        fork("both", a=[call("a", "work", read=None)], b=[call("b", "work", read=None)])
    )
    called = []

    async def work(_payload, ctx):
        called.append(ctx.current_node_id)
        await asyncio.sleep(0)
        if called == ["a", "b"] and ctx.current_node_id == "a":
            raise OSError("down")

    runtime.resume(workflow, ASYNC.execute(workflow, {}, [work]), [work])
    assert called == ["a", "b", "a"]


def test_a_moved_call_keeps_its_idempotency_key_and_a_new_equal_one_gets_another(runtime):
    calls, old = Calls({1}), call("old", "work", read="input.n")
    run = runtime.execute(document(old), {"n": 1}, {"work": calls})
    calls.refuses.clear()
    run = runtime.resume(document(call("new", "work", read="input.n"), old), run, {"work": calls})
    failed, moved, added = calls.keys
    assert failed == moved != added


def test_a_moved_question_keeps_its_id_and_no_answer_reaches_an_equal_item(runtime):
    def reviewing(loop_id, step_id):
        return document(loop(loop_id, [ask(step_id, to="state.seen")], active=2, interrupt="park"))

    run = runtime.execute(reviewing("each", "review"), {"items": ["same", "same"]})
    first, second = run.interrupts
    run = runtime.resume(
        reviewing("each", "review"), run, answers={second.id: wf.Answer(payload={"value": 2})}
    )
    run = runtime.resume(reviewing("renamed", "moved"), run)
    assert [(q.id, q.frame_id) for q in run.interrupts] == [(first.id, "root:renamed:0")]


def test_a_moved_wait_does_not_start_again(runtime):
    def pausing(step_id):
        return document({"id": step_id, "type": "wait", "seconds": 0.05}, ask("last", read=None))

    run = runtime.resume(pausing("renamed"), runtime.execute(pausing("pause"), {}))
    first, second = (entry.started_at for entry in run.trace)
    assert first == second


def test_giving_a_loop_a_key_and_rolling_that_back_repeats_nothing(runtime):
    calls, given = Calls(), {"items": ["a", "b"]}
    run = runtime.execute(document(loop("each", [call("work")])), given, {"work": calls})
    keyed = document(loop("each", [call("work")], key="."))
    run = runtime.resume(keyed, run, {"work": calls})
    runtime.resume(keyed, through_json(run), {"work": calls}, workflow_input={"items": ["b", "a"]})
    runtime.resume(document(loop("each", [call("work")])), run, {"work": calls})
    assert calls == ["a", "b"]


def test_a_result_that_a_wrong_binding_refused_is_used_once_that_is_fixed(runtime):
    calls, right = Calls(), call("work", to="state.seen", read="input.n")
    wrong = right | {"output": [{"source": "vaule", "target": "state.seen"}]}
    failed = runtime.execute(document(wrong), {"n": 1}, {"work": calls})
    run = runtime.resume(document(right), failed, {"work": calls})
    assert (calls, run.output, run.trace[-1].output) == ([1], {"seen": [1]}, {"value": 1})
    assert (runtime.resume(document(wrong), run, {"work": calls}).status, calls) == ("failed", [1])


def test_a_result_that_lacks_a_newly_bound_field_is_paid_for_again_only_when_asked(runtime):
    calls, before = Calls(), call("work", read="input.n")
    after = document(before | {"output": [{"source": "added", "target": "state.seen"}]})
    run = runtime.execute(document(before), {"n": 1}, {"work": calls})
    newer = {"work": lambda payload, ctx: calls(payload, ctx) | {"added": "new"}}
    for _ in range(2):
        run = runtime.resume(after, run, newer)
        assert (calls, "retry the failed items" in run.error) == ([1], True)
    assert runtime.resume(after, run, newer, retry_failed=True).output == {"seen": ["new"]}


class Old(BaseModel):
    text: str


class Required(Old):
    language: str


class Defaulted(Old):
    language: str = "unknown"


@pytest.mark.parametrize(
    ("model", "calls", "language"), [(Required, 2, "en"), (Defaulted, 1, "unknown")]
)
def test_a_result_is_paid_for_again_only_if_it_no_longer_fits_its_model(model, calls, language):
    paid = []

    def build(result):
        @node
        def summarise(page: str) -> result:
            paid.append(page)
            return result(text=page, language="en")

        @node
        def read(summary: result) -> str:
            return summary.text if result is Old else summary.language

        return [summarise, read]

    steps = (
        typed("summarise", whole=True, page="input.page"),
        typed("read", payload="state.summarise"),
    )
    job = typed_document(*steps)
    first = wf.execute_workflow(
        document(steps[0], state={"summarise": {}}), {"page": "a"}, build(Old)
    )
    run = wf.resume_workflow(job, first, build(model))
    assert run.output["read"] == language
    assert len(paid) == calls
    assert wf.resume_workflow(job, run, build(Old)).output["summarise"]["text"] == "a"
    assert len(paid) == calls


def test_items_keep_their_results_when_their_model_gains_a_default_and_their_list_grows():
    paid = []

    def build(model):
        @node
        def translate(page: model) -> None:
            paid.append(page.text)

        return [translate]

    step = typed("translate", whole=True, payload="context.loop_item")
    job = typed_document(loop("each", [step], key="text"))
    run = through_json(wf.execute_workflow(job, {"items": [{"text": "a"}]}, build(Old)))
    grown = {"items": [{"text": "a"}, {"text": "b"}]}
    wf.resume_workflow(job, run, build(Defaulted), workflow_input=grown)
    assert paid == ["a", "b"]


def resumed(workflow, run, calls, *resets, max_repeats=None):
    """A resume with the options that only a platform has."""
    plan, options = compile_plan(workflow, {"work": calls}), SessionOptions(max_repeats=max_repeats)
    session = Session(plan, run.workflow_input, options, run._history, resets=resets)
    session.run_sync()
    return session.run_state()


def test_max_repeats_stops_changed_calls_but_not_a_step_that_was_put_before():
    calls, work = Calls(), call("work")
    changed = call("work", read="context.loop_index")
    run = SYNC.execute(
        document(loop("each", [work], active=2)), {"items": list("abcde")}, {"work": calls}
    )

    stopped = resumed(document(loop("each", [changed], active=2)), run, calls, max_repeats=3)
    assert (len(calls), "at least 5 recorded calls" in stopped.error) == (5, True)

    inserted = document(loop("each", [changed, call("work_2", "work")], active=2))
    assert resumed(inserted, run, calls, max_repeats=3).status == "completed"
    assert calls == [*"abcde", *range(5)]


def test_a_restarted_item_is_called_with_a_new_key_and_keeps_that_result_when_its_loop_moves():
    calls, workflow = Calls(), document(loop("each", [call("work")]))
    run = SYNC.execute(workflow, {"items": ["a", "b"]}, {"work": calls})
    run = resumed(workflow, run, calls, Restarted(["root:each:1"], "salt"))
    SYNC.resume(document(loop("renamed", [call("work")])), run, {"work": calls})
    assert (calls, len(set(calls.keys))) == (["a", "b", "b"], 3)
