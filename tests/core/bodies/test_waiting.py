"""Questions and waits, and how a body that only waits is put aside."""

import asyncio
import contextlib
import datetime
import time
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

import wf_core as wf
from tests.support.bodies import Service, answer_all, execute, resume, value_of


class Label(BaseModel):
    topic: str
    confidence: float = Field(le=1)


def test_a_draft_gives_the_answers_type_and_the_fields_that_it_leaves_out():
    replies = []

    async def job():
        draft = Label(topic="bug", confidence=0.4)
        replies.append(
            await wf.ask(
                "label", {"id": 1}, draft=draft, outcomes=["yes", "no"], assignees=["lead"]
            )
        )

    run = execute(job)
    question = run.interrupt
    assert (question.kind, question.payload, question.assignees) == ("label", {"id": 1}, ["lead"])
    assert question.draft == {"topic": "bug", "confidence": 0.4}
    with pytest.raises(wf.WorkflowExecutionError, match="confidence"):
        answer_all(job, run, {"confidence": 2}, "no")
    answer = wf.Answer("no", {"topic": "billing"}, "reviewer", "2030-01-01T00:00:00Z")
    resume(job, resume(job, run, answers={question.id: answer}))
    reply = wf.Reply(
        Label(topic="billing", confidence=0.4), "no", "reviewer", "2030-01-01T00:00:00Z"
    )
    assert replies == [reply] * 2


@pytest.mark.parametrize(
    ("options", "given", "expected"),
    [
        ({}, {"any": 1}, {"any": 1}),
        ({"draft": "Dear all"}, {}, "Dear all"),
        ({"draft": "Dear all"}, {"value": "Hello"}, "Hello"),
        ({"draft": {"a": 1, "b": 2}}, {"b": 3}, {"a": 1, "b": 3}),
        ({"answer": list[int]}, {"value": [1]}, [1]),
    ],
)
def test_an_answer_may_have_any_type(options, given, expected):
    async def job():
        return {"got": (await wf.ask("edit", "some text", **options)).payload}

    run = execute(job)
    assert run.interrupt.payload == {"value": "some text"}
    assert answer_all(job, run, given).output == {"got": expected}


def test_an_answer_that_its_model_refuses_is_refused_before_any_call():
    service = Service()

    class Even(BaseModel):
        number: Annotated[int, AfterValidator(lambda n: n if n % 2 == 0 else int("odd"))]

    async def job():
        return await service.work((await wf.ask("even", answer=Even)).payload.number)

    run = execute(job)
    with pytest.raises(wf.WorkflowExecutionError, match=r"is refused: payload\.number"):
        answer_all(job, run, {"number": 1})
    assert (value_of(answer_all(job, run, {"number": 2})), service.calls) == (2, [2])


def test_no_answer_reaches_another_item_or_a_changed_question():
    async def job(names: list[str], text: str = "old", draft: str = "old"):
        async def item(_):
            return (await wf.ask("check", text, draft=draft)).payload

        return (await wf.foreach(names, item, max_active=2)).results

    run = execute(job, {"names": ["a", "b"]})
    answers = {q.id: wf.Answer(payload={"value": q.frame_id}) for q in run.interrupts}
    run = resume(job, run, answers=answers)
    assert value_of(run) == ["root:item:0", "root:item:1"]
    moved = resume(job, run, workflow_input={"names": ["b", "a"]})
    assert value_of(moved) == ["root:item:1", "root:item:0"]
    for change in ({"names": ["c", "d"]}, {"text": "new"}, {"draft": "new"}):
        changed = resume(job, run, workflow_input={"names": ["a", "b"]} | change)
        assert len({q.id for q in changed.interrupts} - answers.keys()) == 2


def test_an_item_that_only_waits_is_outstanding_and_not_active():
    service = Service()

    async def item(number):
        async with asyncio.TaskGroup() as group:
            group.create_task(wf.ask("check", number))
            group.create_task(service.work(number))
        return await service.work(-number)

    async def job():
        return (await wf.foreach(range(1, 6), item, max_active=1, max_outstanding=3)).results

    run = execute(job)
    assert (run.status, len(run.interrupts), service.calls) == ("interrupted", 3, [1, 2, 3])
    run = answer_all(job, run)
    assert [question.payload["value"] for question in run.interrupts] == [4, 5]
    assert value_of(answer_all(job, run)) == [-1, -2, -3, -4, -5]


def test_a_body_is_not_put_aside_while_one_of_its_tasks_sleeps():
    service = Service()

    async def later():
        await asyncio.sleep(0.15)
        await asyncio.to_thread(time.sleep, 0.02)
        await service.work("late")

    async def job():
        await asyncio.gather(wf.ask("check"), later())

    assert (execute(job).status, service.calls) == ("interrupted", ["late"])


@contextlib.asynccontextmanager
async def holding(lock):
    async with lock:
        yield


@pytest.mark.parametrize("wrap", [lambda lock: lock, holding], ids=["bare", "wrapped"])
def test_items_that_wait_for_the_lock_of_one_that_asks_are_put_aside_too(wrap):
    async def job():
        lock = asyncio.Lock()

        async def item(number):
            async with wrap(lock):
                await wf.ask("check", number)
            return number

        return (await wf.foreach(range(3), item, max_active=2)).results

    run = execute(job)
    for number in range(3):
        assert [question.payload for question in run.interrupts] == [{"value": number}]
        run = answer_all(job, run)
    assert value_of(run) == [0, 1, 2]


def test_workers_that_wait_on_a_queue_are_put_aside_with_the_one_that_asks():
    async def job():
        queue = asyncio.Queue()
        worker = asyncio.create_task(queue.get())
        queue.put_nowait((await wf.ask("check")).outcome)
        return await worker

    assert value_of(answer_all(job, execute(job))) == "submitted"


def test_a_shielded_question_is_put_aside():
    async def job():
        return (await asyncio.shield(wf.ask("check"))).outcome

    assert value_of(answer_all(job, execute(job))) == "submitted"


def test_a_run_that_is_put_aside_starts_no_call_and_no_except_clause_sees_it():
    service, seen = Service(), []

    async def item(number):
        try:
            await wf.ask("check", number)
        except Exception:
            seen.append("caught")
        finally:
            seen.append("finally")
            await service.work(number)

    async def job():
        await wf.foreach([1, 2], item, max_active=2)

    async def execute_and_look():
        run = await wf.execute_workflow_async(wf.workflow(job), {})
        return run, len(asyncio.all_tasks()), asyncio.get_running_loop().get_task_factory()

    run, tasks, factory = asyncio.run(execute_and_look())
    assert (seen, service.calls, tasks, factory) == (["finally"] * 2, [], 1, None)
    assert (answer_all(job, run).status, sorted(service.calls)) == ("completed", [1, 2])


def test_a_question_that_the_body_gives_up_is_withdrawn():
    service = Service()

    async def job():
        return await next(asyncio.as_completed([wf.ask("check"), service.work("first")]))

    run = execute(job)
    assert (value_of(run), run.interrupts) == ("first", [])


def test_a_wait_lets_other_items_run_and_is_not_waited_for_again():
    service, lengths = Service(), {"a": 0.2, "b": 0}

    async def item(name):
        await wf.wait(datetime.timedelta(seconds=lengths[name]))
        await wf.wait(until=datetime.datetime(2020, 1, 1))
        return await service.work(name)

    async def job():
        return (await wf.foreach(list("ab"), item, max_active=1)).results

    run = execute(job)
    assert (value_of(run), service.calls) == (["a", "b"], ["b", "a"])
    lengths["a"] = 3600
    assert resume(job, run).status == "completed"


def test_a_wait_until_now_plus_a_delay_is_not_begun_again_and_an_inserted_wait_is_new():
    is_edited = False

    async def job():
        if is_edited:
            await wf.wait(0.01)
        await wf.wait(until=datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=0.02))
        await wf.wait(0)

    run, is_edited = execute(job), True
    waits = [entry.duration for entry in resume(job, run).trace]
    assert (len(waits), waits[-1] >= 0.009) == (3, True)


def test_a_resume_admits_no_item_past_max_outstanding():
    async def item(number):
        await wf.ask("check", number)

    @wf.workflow
    async def job():
        await wf.foreach(range(200), item, max_active=2, max_outstanding=50)

    run = wf.execute_workflow(job, {})
    run = wf.resume_workflow(job, run, answers={run.interrupts[0].id: wf.Answer()})
    assert len(run.interrupts) == 50
