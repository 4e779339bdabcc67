"""A body's call that skips the scheduler's queue keeps every rule of one that waits there."""

import asyncio
import time
from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator, Field

import wf_core as wf
import wf_core.testing
from tests.support.bodies import Service, answer_all, execute, resume, value_of
from tests.support.documents import ASYNC, ask, call, document, fork, loop
from wf_core.machine.frames import Frame, PauseScope, Turn
from wf_core.machine.limits import Shard
from wf_core.machine.scheduler import Scheduler
from wf_core.runtime.plans import compile_plan
from wf_core.runtime.session import Session, SessionOptions
from wf_core.values.hiding import Hiding


def drive(job, steer, earlier=None, **options):
    """`steer` runs beside the driver, and is given it."""
    plan = compile_plan(wf.workflow(job), ())
    session = Session(plan, {}, SessionOptions(**options), earlier and earlier._history)

    async def run():
        async with asyncio.timeout(30), session.driving() as driver:
            steering = asyncio.create_task(steer(driver))
            await driver.run()
            steering.cancel()

    asyncio.run(run())
    return session.run_state()


async def let_be(_driver):
    pass


def test_an_item_that_comes_back_from_a_wait_calls_only_when_the_window_has_room():
    service = Service(delays={"slow": 0.3})

    async def item(name):
        if name == "waits":
            await wf.wait(0.15)
        return await service.work(name)

    async def job():
        return (await wf.foreach(["waits", "slow"], item, max_active=1)).results

    assert value_of(execute(job)) == ["waits", "slow"]
    assert service.calls == ["slow", "waits"]
    assert service.peak == 1


def test_a_documents_open_question_pauses_the_calls_of_a_body_beside_it():
    service = Service()

    @wf.workflow
    async def child():
        return await service.work(1)

    inner = {"id": "inner", "type": "subgraph", "workflow": "child"}
    parent = document(fork("both", one=[ask("check", read="input.n")], two=[inner]))
    run = ASYNC.execute(parent, {"n": 1}, subgraphs={"child": wf.PreparedSubgraph(child, ())})
    assert run.status == "interrupted"
    assert service.calls == []


def test_no_new_call_starts_once_the_driver_drains():
    service = Service(delays={"slow": 0.1})

    async def later():
        await asyncio.sleep(0.03)
        await service.work("later")

    async def job():
        await asyncio.gather(service.work("slow"), later())

    async def drain(driver):
        while not service.calls:
            await asyncio.sleep(0)
        driver.drain()

    assert drive(job, drain).status == "running"
    assert service.calls == ["slow"]


def test_a_shard_makes_no_call_outside_its_loop():
    service = Service()

    async def job():
        await asyncio.sleep(0.01)
        await service.work("before")
        await wf.foreach([1], service.work, max_active=2, name="each")

    run = drive(job, let_be, shard=Shard("each", 0, 1))
    assert "a shard reached this before its loop" in run.error
    assert service.calls == []


def test_a_call_that_was_left_between_two_attempts_waits_for_the_rest_of_its_time():
    starts = []

    @wf.node
    async def busy() -> int:
        starts.append(time.time())
        if len(starts) == 1:
            raise wf.RetryAfter(0.3)
        return 1

    async def job():
        return await busy()

    async def suspend_when_waiting(driver):
        while not starts:
            await asyncio.sleep(0)
        driver.suspend(time.time() + 0.3)

    left = drive(job, suspend_when_waiting)
    assert len(starts) == 1
    assert value_of(drive(job, let_be, left)) == 1
    assert starts[1] - starts[0] >= 0.3


def test_a_refusal_that_the_body_has_caught_stands_although_the_result_fits_later():
    def job_with(hint):
        @wf.node
        async def count() -> hint:
            return "many"

        async def job():
            try:
                counted = await count()
            except Exception:
                counted = "fallback"
            await wf.ask("go on")
            return counted

        return job

    assert value_of(answer_all(job_with(str), execute(job_with(int)))) == "fallback"


def test_what_a_body_does_to_a_result_does_not_reach_the_recorded_result():
    @wf.node
    async def fetch():
        return {"tags": ["a"]}

    async def job():
        first = await fetch()
        first["tags"].append("changed")
        return first

    run = wf_core.testing.run(wf.workflow(job), check_resume=True)
    assert run.output == {"tags": ["a", "changed"]}


def test_a_hidden_argument_that_is_plain_text_is_hidden_in_later_calls_too():
    @wf.node
    async def sign_in(password: Annotated[str, Field(json_schema_extra={"trace": False})]) -> int:
        return 1

    service = Service()

    async def job():
        password = "hunter" + "22"
        await sign_in(password)
        await service.work(password)

    run = execute(job)
    assert run.status == "completed"
    assert "hunter22" not in repr(run.trace)


def test_a_lone_task_takes_its_own_number_among_equal_calls_that_several_tasks_had_made():
    tokens = iter(range(10))

    @wf.node
    async def draw() -> int:
        return next(tokens)

    service = Service(delays={"slow": 0.02})

    async def chain(name):
        await service.work(name)
        return await draw()

    async def together():
        drawn = await asyncio.gather(chain("slow"), chain("fast"))
        await wf.ask("go on")
        return drawn

    async def in_turn():
        drawn = [await chain("slow"), await chain("fast")]
        await wf.ask("go on")
        return drawn

    assert value_of(answer_all(in_turn, execute(together))) == [1, 0]


def test_no_two_calls_share_an_asyncio_task():
    tasks = []

    @wf.node
    async def note(value: int = 0) -> None:
        tasks.append(asyncio.current_task())

    async def job():
        await note()
        await wf.foreach(range(4), note, max_active=4)

    execute(job, limits=wf.RunLimits(max_active_calls=1))
    ASYNC.execute(document(loop("each", [call("note")])), {"items": [1, 2, 3]}, [note])
    assert len(set(tasks)) == 8


def test_a_handler_that_cancels_its_task_later_harms_no_other_call():
    service = Service(delays={1: 0.05})

    @wf.node
    async def careless() -> None:
        asyncio.get_running_loop().call_later(0.01, asyncio.current_task().cancel)

    async def job():
        await careless()
        return await service.work(1)

    assert value_of(execute(job)) == 1


@pytest.mark.parametrize("misuse", [wf.wait, lambda text: wf.ask("go on", cache=text)])
def test_a_message_about_a_mistake_masks_a_hidden_text(misuse):
    class Person(BaseModel):
        phone: str = Field(json_schema_extra={"trace": False})

    async def job(person: Person):
        await misuse(person.phone)

    error = execute(job, {"person": {"phone": "555-0100"}}).error
    assert "***" in error
    assert "555-0100" not in error


def test_a_call_that_is_cancelled_before_its_handler_has_begun_is_not_made():
    service = Service()

    async def job():
        task = asyncio.create_task(service.work(1))
        await asyncio.sleep(0)
        task.cancel()
        return await service.work(2)

    assert value_of(execute(job)) == 2
    assert service.calls == [2]


def test_no_call_skips_a_queue_that_has_another():
    scheduler = Scheduler(on_end=print)
    first, second = (Frame(name, "await", None, 0, PauseScope(None), Hiding()) for name in "ab")
    scheduler.enqueue(Turn(first))
    assert not scheduler.start_now(Turn(second))


def test_a_result_is_kept_and_fails_only_its_item_if_a_validator_raises_any_exception():
    calls = []

    def job_with(clean):
        class Person(BaseModel):
            name: Annotated[str, BeforeValidator(clean)]

        @wf.node
        async def fetch(name: str | None) -> Person:
            calls.append(name)
            return {"name": name}

        async def job():
            done = await wf.foreach(["Ann", None], fetch, on_error="collect")
            return [[each.name for each in done.results], [f["message"] for f in done.failures]]

        return job

    run = execute(job_with(lambda name: name.strip()))
    names, (message,) = value_of(run)
    assert names == ["Ann"]
    assert "its model raised AttributeError" in message
    fixed = resume(job_with(lambda name: name or "?"), run, retry_failed=True)
    assert value_of(fixed) == [["Ann", "?"], []]
    assert calls == ["Ann", None]
