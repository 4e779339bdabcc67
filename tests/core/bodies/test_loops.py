"""`wf.foreach`: its options, its window and its rules for failures."""

import asyncio
import contextlib

import pytest

import wf_core as wf
from tests.support.bodies import Service, answer_all, execute, line_with, resume, value_of


def test_results_are_in_item_order_and_the_window_and_the_budget_hold():
    service, under_way, peaks = Service(delays={0: 0.03}), set(), []

    async def item(number):
        under_way.add(number)
        peaks.append(len(under_way))
        await service.work(number)
        await asyncio.sleep(0.001)
        await service.work(-number)
        under_way.remove(number)
        return number

    async def job():
        done = await wf.foreach(range(20), item, max_active=5)
        return [done.results, done.count, done.failures]

    run = execute(job, limits=wf.RunLimits(max_active_calls=3))
    assert (value_of(run), max(peaks), service.peak) == ([list(range(20)), 20, []], 5, 3)
    peaks.clear()
    assert (resume(job, run).output, max(peaks), len(service.calls)) == (run.output, 5, 40)


def test_a_loop_is_serial_by_default():
    service = Service(delays={0: 0.01})

    async def job():
        return (await wf.foreach(iter(range(3)), service.work)).results

    assert (value_of(execute(job)), service.peak) == ([0, 1, 2], 1)


def test_a_keyed_list_may_be_reordered_and_a_loop_is_known_by_its_name():
    service = Service()

    async def handle(row):
        return await service.work(row["id"])

    async def renamed(row):
        return await handle(row)

    async def first():
        await wf.foreach([{"id": "a"}, {"id": "b"}], handle, key="id")

    async def edited():
        rows = [{"id": name} for name in "cba"]
        return (await wf.foreach(rows, renamed, key="id", name="handle")).results

    run = resume(edited, execute(first))
    assert (value_of(run), service.calls) == (list("cba"), list("abc"))
    assert "root:handle:c" in run.frames


def test_loops_nest_and_run_side_by_side():
    service = Service()

    async def outer(number):
        inner = [wf.foreach([number, sign], service.work, max_active=2) for sign in "+-"]
        return [done.results for done in await asyncio.gather(*inner)]

    async def job():
        return (await wf.foreach([1, 2], outer, max_active=1)).results

    run = execute(job)
    assert value_of(run) == [[[n, "+"], [n, "-"]] for n in (1, 2)]
    assert (resume(job, run).output, len(service.calls)) == (run.output, 8)


def test_a_loop_raises_its_first_failed_items_exception_and_that_stands_once_caught():
    service = Service(down=[1, 2], delays={1: 0.02})

    async def job():
        try:
            await wf.foreach(range(9), service.work, max_active=3)
        except ConnectionError as error:
            return str(error)

    run = execute(job)
    made = len(service.calls)
    service.down.clear()
    assert [value_of(run), value_of(resume(job, run))] == ["1 is down"] * 2
    assert len(service.calls) == made < 9


def test_a_failed_loop_does_not_wait_for_the_answers_of_earlier_items():
    async def item(number):
        return await wf.ask("check") if number == 0 else 1 / 0

    async def job():
        await wf.foreach([0, 1], item, max_active=2)

    assert "ZeroDivisionError" in execute(job).error


@pytest.mark.parametrize(
    ("count", "works", "limit", "error", "calls"),
    [
        (500, [], {}, "the first 100 items have failed", 100),
        (3, [], {}, "all 3 items have failed", 3),
        (150, [99], {}, None, 150),
        (150, [], {"max_failure_ratio": 1}, None, 150),
        (150, [], {"max_failures": 120}, "more than max_failures allows", 121),
        (0, [], {}, None, 0),
    ],
)
def test_a_loop_in_which_nothing_succeeds_fails_unless_it_has_a_limit(
    count, works, limit, error, calls
):
    service = Service(down=set(range(count)) - set(works), error=ValueError)

    async def job():
        return (await wf.foreach(range(count), service.work, on_error="collect", **limit)).count

    run = execute(job)
    assert (error in run.error if error else run.error is None, len(service.calls)) == (True, calls)
    service.down.clear()
    assert value_of(resume(job, run)) == (count if error else len(works))


def test_a_replay_does_not_fail_a_loop_whose_first_item_to_end_had_succeeded():
    async def item(number):
        if number < 100:
            await wf.ask("check", number)
            raise ValueError(number)

    async def job():
        return (await wf.foreach(range(101), item, max_active=4, on_error="collect")).count

    run = answer_all(job, execute(job))
    assert [value_of(run), value_of(resume(job, run))] == [1, 1]


def test_an_item_that_never_ends_fails_at_max_steps():
    service = Service()

    async def item(number):
        while number:
            with contextlib.suppress(Exception):
                await service.work(number)  # here

    async def job():
        return (await wf.foreach([0, 1], item, on_error="collect")).failures[0]["message"]

    message = value_of(execute(job, limits=wf.RunLimits(max_steps=5)))
    assert message.startswith(f"{line_with('here')}: its body has taken 5 steps")
