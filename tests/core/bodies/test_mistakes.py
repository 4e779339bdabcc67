"""Each mistake in a body names the user's line, and says what to write."""

import asyncio
import contextlib
import functools
import re
import threading
import uuid

import pytest

import wf_core as wf
from tests.support.bodies import Service, answer_all, execute, line_with, resume, value_of

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def test_a_blocking_handler_needs_wf_call_even_if_the_body_catches_the_error():
    calls = []

    @wf.node
    def pay():
        calls.append(1)

    async def job():
        with contextlib.suppress(Exception):
            pay()  # here

    async def as_loop_body():
        await wf.foreach([1], pay)  # loop

    async def on_thread():
        await asyncio.to_thread(lambda: pay())  # there

    assert f"{line_with('here')}: pay() is not async" in execute(job).error
    assert f"{line_with('loop')}: pay() is not async" in execute(as_loop_body).error
    assert "Write `await wf.call(pay, …)`." in execute(on_thread).error
    assert (line_with("there") in execute(on_thread).error, calls) == (True, [])


@pytest.mark.parametrize("use", [lambda result: None, lambda result: result.topic])
@pytest.mark.parametrize("name", ["work", "check", "wait"])
def test_a_call_or_a_question_that_is_never_awaited(name, use):
    make = {"work": (Service().work, 1), "check": (wf.ask, "check"), "wait": (wf.wait, 1)}

    async def item(_):
        function, argument = make[name]
        use(function(argument))  # here

    async def job():
        await wf.foreach([1], item, on_error="skip", max_failures=1)

    assert f'{line_with("here")}: "{name}" was never awaited. Put `await`' in execute(job).error


def test_a_question_in_a_task_that_nothing_awaits():
    async def job():
        task = asyncio.create_task(wf.ask("check"))  # here
        return task.done()

    assert f'{line_with("here")}: "check" was never awaited. Await its task' in execute(job).error


def test_a_field_that_is_read_before_await_shows_the_brackets():
    async def job():
        return await wf.ask("check").payload

    assert "write `(await …).payload`" in execute(job).error


def test_a_call_that_a_cancelled_task_had_yet_to_await_is_no_mistake():
    service = Service(delays={0: 0.05})

    async def job():
        lock = asyncio.Lock()

        async def limited(call):
            async with lock:
                return await call

        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(
                asyncio.gather(*(limited(service.work(n)) for n in (0, 1))), 0.01
            )

    assert (execute(job).error, service.calls) == (None, [0])


def test_a_task_that_still_makes_calls_when_its_body_returns():
    service = Service()

    async def heartbeat():
        while True:
            await service.work("ping")
            await asyncio.sleep(60)

    async def job():  # here
        return asyncio.create_task(heartbeat()).done()

    assert f"{line_with('here')}: the body has returned while a task" in execute(job).error


def test_two_handlers_of_one_name_may_not_make_equal_calls():
    @wf.node(name="work")
    async def other(value):
        return value

    @wf.node
    async def work(value):
        return -value

    async def job():
        await work(1)
        await other(1)  # here

    assert f'{line_with("here")}: two functions named "work"' in execute(job).error


def test_a_workflow_that_records_no_call_is_warned_of(caplog):
    async def job():  # here
        await asyncio.sleep(0)

    execute(job)
    assert f"{line_with('here')}: the workflow has recorded no call" in caplog.text


def test_random_keys_count_against_max_repeats():
    service = Service()

    async def item(row):
        await service.work(row["number"])

    async def job():
        await wf.foreach([{"id": uuid.uuid4(), "number": n} for n in range(150)], item, key="id")

    assert ("max_repeats is 100" in resume(job, execute(job)).error, len(service.calls)) == (
        True,
        250,
    )


def test_a_call_that_is_passed_on_without_await():
    service = Service()

    async def job():
        await service.work(service.work(1))  # here

    error = execute(job).error
    assert f"{line_with('here')}: work() cannot be called so" in error
    assert "its argument value is a coroutine. Put `await`" in error


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda work: work(threading.Lock()), "Reach a client from inside the function"),
        (lambda work: work(1, 2), "too many positional arguments"),
        (lambda work: wf.call(3), "Write `wf.call(function, argument)`"),
        (lambda work: wf.foreach({1, 2}, work), "Pass sorted(…)"),
        (lambda work: wf.foreach([1], work, max_active=0), "max_active: Input should be greater"),
        (lambda work: wf.foreach([1], work, on_error="ignore"), "on_error: Input should be"),
        (lambda work: wf.foreach([{"id": 1}] * 2, work, key="id"), "have the same key"),
        (lambda work: wf.foreach([1], str), "must be async"),
        (lambda work: wf.ask("check", outcomes="yes"), "are lists"),
        (lambda work: wf.ask("check", object()), "has no JSON form"),
        (lambda work: wf.wait(), "either seconds or until="),
        (lambda work: wf.wait(-1), "Give a finite number"),
    ],
)
def test_bad_arguments_stop_the_run_before_any_call(write, cause):
    service = Service()

    async def job():
        await write(service.work)

    error = execute(job).error
    assert (cause in error, service.calls) == (True, []), error
    assert f"{__file__}:{write.__code__.co_firstlineno}: " in error


@pytest.mark.parametrize("name", ["ask", "wait", "foreach"])
def test_ask_wait_and_foreach_belong_in_a_body(name):
    arguments = {"ask": ["check"], "wait": [1], "foreach": [[], print]}[name]

    @wf.node(retry=5)
    async def handler():
        await getattr(wf, name)(*arguments)  # here

    async def job():
        with contextlib.suppress(Exception):
            await handler()

    place = f"{line_with('here')}: wf.{name} cannot be used"
    assert f"{place} inside a handler" in execute(job).error
    with pytest.raises(wf.WorkflowExecutionError, match=re.escape(f"{place} outside a run")):
        asyncio.run(handler())


@pytest.mark.parametrize("use", [Service().work, functools.partial(wf.ask, "check")])
def test_a_value_that_cannot_be_stored_fails_only_its_item(use):
    async def item(text):
        return text if text == "1" else await use(float(text))

    async def job():
        return (await wf.foreach(["1", "nan"], item, on_error="collect")).failures[0]["message"]

    assert "is nan, which JSON cannot hold" in value_of(execute(job))


def test_context_belongs_in_a_handler():
    async def job():
        wf.context()  # here

    assert f"{line_with('here')}: wf.context() describes one call" in execute(job).error


def test_a_workflow_must_be_async():
    with pytest.raises(
        wf.WorkflowExecutionError, match=r"test_mistakes.py:\d+: <lambda> is not async"
    ):
        wf.workflow(lambda: None)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_body_that_is_not_repeatable_stops_at_max_repeats_and_shows_the_argument(
    is_stored, tmp_path, caplog
):
    service, now = Service(), "09:00"

    async def item(number):
        await service.work((number, now))  # here

    async def job():
        await wf.foreach(range(300), item, max_active=4)

    run = execute(job, store=tmp_path if is_stored else None)
    now = "09:05"
    error = (execute(job, store=tmp_path) if is_stored else resume(job, run)).error
    shown = f"{line_with('here')}: this call of work() is not the one that was recorded: "
    shown += 'value.1 was "09:00", and is now "09:05"'
    assert (shown in error, shown in caplog.text) == (True, True), error
    assert ("max_repeats is 100" in error, len(service.calls)) == (True, 400)


def test_a_question_that_is_not_repeatable_counts_too():
    now = "09:00"

    async def job():
        await wf.ask("check", {"at": now})  # here

    run, now = execute(job), "09:05"
    error = answer_all(job, run, limits=wf.RunLimits(max_repeats=0)).error
    assert (
        f'{line_with("here")}: the question "check" is not the one that was recorded: at was'
        in error
    )


def test_a_call_inserted_in_every_item_is_no_repeat():
    service, is_edited = Service(), False

    async def item(number):
        if is_edited:
            await service.work("new")
        await service.work(number)

    async def job():
        await wf.foreach(range(300), item, max_active=8)

    run, is_edited = execute(job), True
    assert (resume(job, run).status, len(service.calls)) == ("completed", 600)


@pytest.mark.parametrize("depth", [200, 201])
def test_loops_may_be_nested_only_so_deep(depth):
    async def descend(level):
        if level < depth:
            await wf.foreach([level + 1], descend, on_error="collect", max_failures=1)

    async def job():
        await descend(0)

    error = execute(job).error
    assert error is None if depth == 200 else "nested over 200 deep" in error
