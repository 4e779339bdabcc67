"""A race goes the same way on a resume."""

import asyncio
import contextlib
import time

import anyio
import pytest

import wf_core as wf
from tests.support.bodies import Service, answer_all, execute, resume, value_of
from tests.support.sources import Stored, numbers
from tests.support.stores import MemoryStore
from wf_core.journal.records import LostRace

LIMIT = 0.05


class Slow:
    """Its calls end only once the body has given up on them."""

    def __init__(self):
        self.calls, self.given_up = [], asyncio.Event()

    @wf.node
    async def work(self, value: str) -> str:
        self.calls.append(value)
        await self.given_up.wait()
        return value


async def with_wait_for(work):
    return await asyncio.wait_for(work, LIMIT)


async def with_timeout(work):
    async with asyncio.timeout(LIMIT):
        return await work


async def with_anyio(work):
    with anyio.fail_after(LIMIT):
        return await work


async def with_shield(work):
    return await asyncio.wait_for(asyncio.shield(work), LIMIT)


async def with_wait(work):
    done, _ = await asyncio.wait([asyncio.ensure_future(work)], timeout=LIMIT)
    return await _first_of(done)


async def against_a_sleep(work):
    task, sleep = asyncio.ensure_future(work), asyncio.ensure_future(asyncio.sleep(LIMIT))
    done, _ = await asyncio.wait([task, sleep], return_when=asyncio.FIRST_COMPLETED)
    task.cancel()
    return await _first_of(done - {sleep})


async def _first_of(done):
    if not done:
        raise TimeoutError
    return done.pop().result()


RACES = [with_wait_for, with_timeout, with_anyio, with_shield, with_wait, against_a_sleep]


def racing(race, slow, email, work=None):
    async def job():
        try:
            label = await race(work() if work else slow.work("large"))
        except TimeoutError:
            slow.given_up.set()
            label = "small"
        await email.work(label)
        await wf.ask("go on")
        return label

    return job


@pytest.mark.parametrize("race", RACES)
def test_a_call_that_has_lost_to_a_timer_loses_again(race):
    slow, email = Slow(), Service()
    job = racing(race, slow, email)
    assert value_of(answer_all(job, resume(job, execute(job)))) == "small"
    assert email.calls == ["small"]
    assert slow.calls == ["large"]


@pytest.mark.parametrize("race", RACES)
def test_a_call_that_has_won_wins_again(race):
    quick, email = Service(name="quick"), Service()
    job = racing(race, Slow(), email, lambda: quick.work("large"))
    run = execute(job)
    assert value_of(answer_all(job, run)) == email.calls[0]
    assert len(email.calls) == 1


def test_a_loop_that_has_timed_out_replays_what_had_ended_and_starts_nothing_more():
    slow, quick = Slow(), Service(name="quick")

    async def job():
        ended = []

        async def each(number):
            await quick.work(number)
            if number == 2:
                timeout.reschedule(asyncio.get_running_loop().time() + LIMIT)
                await slow.work("late")
                await quick.work("after")
            ended.append(number)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                await wf.foreach(range(6), each, max_active=1)
        slow.given_up.set()
        await wf.ask("go on")
        return ended

    assert value_of(answer_all(job, execute(job))) == [0, 1]
    assert quick.calls == [0, 1, 2]


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_timeout_that_has_failed_its_item_or_the_run_is_not_kept(in_loop):
    slow = Slow()

    async def each(value):
        try:
            return await with_wait_for(slow.work(value))
        finally:
            slow.given_up.set()

    async def job():
        if in_loop:
            return (await wf.foreach(["a"], each, on_error="collect", max_failures=1)).results[:1]
        return [await each("a")]

    run = execute(job)
    assert run.output.get("value", []) == []
    assert value_of(resume(job, run, retry_failed=in_loop)) == ["a"]
    assert slow.calls == ["a"]


def test_a_timeout_stands_when_its_item_is_retried_for_a_later_failure():
    slow, email, last = Slow(), Service(name="email"), Service(name="last", down=["a"])

    async def each(value):
        label = "small"
        with contextlib.suppress(TimeoutError):
            label = await with_wait_for(slow.work("large"))
        slow.given_up.set()
        await email.work(label)
        return await last.work(value)

    async def job():
        return (await wf.foreach(["a"], each)).results

    run = execute(job)
    last.down.clear()
    assert value_of(resume(job, run)) == ["a"]
    assert email.calls == ["small"]


def test_an_edit_that_takes_the_timeout_out_gets_the_recorded_result():
    async def with_no_limit(work):
        return await work

    slow, email = Slow(), Service()
    run = execute(racing(with_wait_for, slow, email))
    assert value_of(answer_all(racing(with_no_limit, slow, email), run)) == "large"
    assert slow.calls == ["large"]


def test_a_question_in_an_anyio_task_group_puts_the_run_aside():
    async def job():
        replies = []

        async def review():
            replies.append((await wf.ask("check")).outcome)

        async with anyio.create_task_group() as group:
            group.start_soon(review)
        return replies

    assert value_of(answer_all(job, execute(job))) == ["submitted"]


@pytest.mark.parametrize("race", [with_wait_for, with_timeout])
def test_a_call_that_has_won_wins_again_when_its_replay_is_slow(race, monkeypatch):
    service = Service()

    async def block():
        await asyncio.sleep(0)
        time.sleep(0.1 if LIMIT < 1 else 0)

    async def job():
        results = await asyncio.gather(race(service.work(1)), race(service.work(2)), block())
        await wf.ask("go on")
        return results[:2]

    with monkeypatch.context() as patch:
        patch.setitem(globals(), "LIMIT", 60)
        run = execute(job)
    assert value_of(answer_all(job, run)) == [1, 2]


async def is_late_for_wait(task):
    return bool((await asyncio.wait([task], timeout=LIMIT))[1])


async def is_late_for_shield(task):
    with contextlib.suppress(TimeoutError):
        return not await asyncio.wait_for(asyncio.shield(task), LIMIT)
    return True


@pytest.mark.parametrize("calls_before", [0, 3])
@pytest.mark.parametrize("is_late", [is_late_for_wait, is_late_for_shield])
def test_a_call_that_was_late_is_late_again_although_the_body_then_awaits_it(is_late, calls_before):
    slow, invoice = Slow(), Service()

    async def job():
        task = asyncio.create_task(slow.work("large"))
        for number in range(calls_before):
            await invoice.work(number)
        late = await is_late(task)
        slow.given_up.set()
        await task
        await invoice.work(late)
        await wf.ask("check")
        return late

    assert value_of(answer_all(job, execute(job))) is True
    assert invoice.calls == [*range(calls_before), True]


@pytest.mark.parametrize("items", [range, numbers], ids=["list", "source"])
def test_items_come_to_a_variable_that_they_share_in_the_same_order_again(items):
    prepare, customers = Service(delays={0: 0.1, 1: 0.06, 3: 0.03}), Service()

    async def job():
        memo, order, lock = {}, [], asyncio.Lock()

        async def each(number):
            order.append(await prepare.work(number))
            async with lock:
                if "acme" not in memo:
                    memo["acme"] = await customers.work("acme")

        await wf.foreach(items(6), each, max_active=3)
        return order

    stored = Stored(MemoryStore())
    first = value_of(stored.run(job))
    assert first != sorted(first)
    assert value_of(stored.run(job)) == first
    assert customers.calls == ["acme"]


def test_items_that_wait_for_a_task_of_the_body_around_them_make_it_lose_no_race():
    slow, stored = Service(delays={"all": 0.1}), Stored(MemoryStore())

    async def job():
        task = asyncio.create_task(slow.work("all"))

        async def each(_):
            return await task

        await wf.foreach(range(3), each, max_active=3)

    assert stored.run(job).status == "completed"
    assert [each for each in stored.stored.journal({}) if isinstance(each, LostRace)] == []
