"""Work that each resume would pay for again is refused before that can happen."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import wf_core as wf
from tests.support.bodies import Service, answer_all, execute, line_with, value_of

paid = []


@pytest.fixture(autouse=True)
def _nothing_paid():
    paid.clear()


@wf.node
def charge(card: str) -> str:
    paid.append(card)
    return card


def by_helper(card):
    return charge(card)


async def in_executor():
    await asyncio.get_running_loop().run_in_executor(None, charge, "card")


async def by_to_thread():
    await asyncio.to_thread(charge, "card")


async def in_own_pool():
    with ThreadPoolExecutor() as pool:
        list(pool.map(by_helper, ["card"]))


async def on_own_thread():
    (thread := threading.Thread(target=quietly)).start()
    thread.join()


def quietly():
    with contextlib.suppress(Exception):
        charge("card")


@pytest.mark.parametrize("body", [in_executor, by_to_thread, in_own_pool, on_own_thread])
@pytest.mark.parametrize("on_own_loop", [False, True])
def test_a_handler_on_a_thread_of_the_body_is_refused_with_the_line(body, on_own_loop):
    async def job():
        await wf.foreach(range(5), lambda _: body(), max_active=5)

    if on_own_loop:
        with pytest.raises(wf.WorkflowExecutionError) as raised:
            wf.execute_workflow(wf.workflow(job), {})
    error = str(raised.value) if on_own_loop else execute(job).error
    lines = [f"{__file__}:{body.__code__.co_firstlineno + down}: charge()" for down in (1, 2)]
    assert any(line in error for line in lines)
    assert paid == []


def test_a_handler_may_call_another_on_a_thread_that_the_body_has_used_too():
    pool = ThreadPoolExecutor(1)

    @wf.node
    async def outer() -> str:
        return await asyncio.get_running_loop().run_in_executor(pool, charge, "card")

    async def job():
        await asyncio.get_running_loop().run_in_executor(pool, len, "")
        return await outer()

    assert value_of(execute(job)) == "card"


def test_a_thread_that_has_nothing_to_do_with_the_run_may_call_a_handler():
    is_running = threading.Event()
    thread = threading.Thread(target=lambda: is_running.wait() and charge("card"))
    thread.start()

    async def job():
        is_running.set()
        thread.join()

    assert execute(job).error is None
    assert paid == ["card"]


async def awaited(task):
    return await task


async def gathered(task):
    return (await asyncio.gather(task))[0]


async def read(task):
    while not task.done():
        await asyncio.sleep(0.001)
    return task.result()


@pytest.mark.parametrize("use", [awaited, gathered, read])
@pytest.mark.parametrize("max_active", [None, 2])
def test_a_task_that_items_share_is_refused(use, max_active):
    company = Service()

    async def job():
        tasks = []

        async def each(_):
            tasks[:] = tasks or [asyncio.ensure_future(company.work("acme"))]
            return await use(tasks[0])

        await wf.foreach([0, 1], each, max_active=max_active)

    error = execute(job).error
    assert f"{__file__}:" in error
    assert "this uses a task of another item" in error
    assert len(company.calls) <= 1


def test_items_may_share_a_task_of_the_body_around_them_or_one_that_makes_no_call():
    company = Service()

    async def job():
        before, own = asyncio.ensure_future(company.work("acme")), []

        async def each(_):
            own[:] = own or [asyncio.ensure_future(asyncio.sleep(0.01, "!"))]
            return await before + await own[0]

        done = await wf.foreach([0, 1], each, max_active=2)
        await wf.ask("go on")
        return done.results

    assert value_of(answer_all(job, execute(job))) == ["acme!"] * 2
    assert company.calls == ["acme"]


def booking_job(undo, down):
    @wf.node
    async def book(who: str) -> int:
        paid.append(who)
        return len(paid)

    @wf.node(undoes=book)
    async def cancel(what: object = None) -> None:
        paid.append("cancel")

    async def each(_):
        bookings = [await book("north"), await book("south")]
        if down:
            for argument in undo(bookings):
                await cancel(argument)  # the undo
            raise ConnectionError
        return bookings

    async def job():
        done = await wf.foreach([0], each, on_error="collect", max_failures=1)
        return [*done.results, *(failure["message"] for failure in done.failures)]

    job.line = line_with("the undo")
    return job


@pytest.mark.parametrize("undo", [lambda _: [None], lambda bookings: [bookings]])
def test_an_undo_that_could_mean_several_calls_runs_but_its_item_is_not_retried(undo):
    run = execute(booking_job(undo, down=True))
    job = booking_job(undo, down=False)
    (message,) = value_of(answer_all(job, run, retry_failed=True))
    assert f"{job.line}: this undid one of 2 calls of book()" in message
    assert "restart the item" in message
    assert paid == ["north", "south", "cancel"]


@pytest.mark.parametrize(
    ("undo", "again"),
    [
        (lambda bookings: bookings[:1], ["north"]),
        (lambda _: ["south"], ["south"]),
        (lambda bookings: bookings[:1] * 2, ["north"]),
        (lambda _: [None, None], ["north", "south"]),
    ],
)
def test_undos_that_leave_no_doubt_have_just_their_calls_made_again(undo, again):
    run = execute(booking_job(undo, down=True))
    before = len(paid)
    answer_all(booking_job(undo, down=False), run, retry_failed=True)
    assert paid[before:] == again


class Hotel:
    def __init__(self, name):
        self.name = name

    @wf.node
    async def book(self, guest: str) -> None:
        paid.append(self.name)

    @wf.node(undoes=book)
    async def cancel(self, guest: str) -> None:
        paid.append(f"not {self.name}")


@pytest.mark.parametrize("times", [1, 2])
def test_an_undo_is_matched_by_its_object_too_also_when_it_is_repeated(times):
    down = [True]

    async def job():
        north, south = Hotel("north"), Hotel("south")
        await north.book("a"), await south.book("a")
        for _ in range(times * len(down)):
            await north.cancel("a")
        assert not down

    run = execute(job)
    down.clear(), paid.clear()
    assert answer_all(job, run).error is None
    assert paid == ["north"]
