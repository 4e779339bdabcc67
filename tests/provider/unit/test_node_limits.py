import asyncio
import time
from bisect import bisect_left
from types import SimpleNamespace

import pytest

from tests.support.documents import Gauge, call, document, loop
from wf_airflow import NodeLimit
from wf_core import RateLimit, RetryAfter, RunLimits, node, workflow
from wf_core.database.settings import DatabaseSettings
from wf_core.machine.context import Stats
from wf_core.machine.limits import HandlerLimit
from wf_core.runtime.limiter import Limiter
from wf_core.runtime.plans import compile_plan
from wf_core.runtime.session import Session, SessionOptions


def limits_of(limit):
    return {"work": HandlerLimit(limit.max_active, limit.per_second)} if limit else {}


def new_limiter(limit=None):
    environment = SimpleNamespace(
        handler_limits=limits_of(limit),
        limits=RunLimits(),
        database=None,
        context=SimpleNamespace(stats=Stats()),
    )
    return Limiter(environment)


class Attempt:
    step = SimpleNamespace(handler_name="work", limit=None)
    tokens = 0

    def signals_of(self, error):
        return [error]


def execute(work, limit, count, max_cost=None, begin=lambda driver: None, **step):
    made = document(loop("each", [call("work", **step)], active=16))
    plan = compile_plan(made, {"work": work}, None, None)
    options = SessionOptions(
        limits=RunLimits(12, max_cost=max_cost), handler_limits=limits_of(limit)
    )
    session = Session(plan, {"items": list(range(count))}, options)

    async def drive():
        async with session.driving() as driver:
            begin(driver)
            await driver.run()
        return driver.peak

    return session, asyncio.run(drive())


def run_limited(*arguments, **step):
    session, peak = execute(*arguments, **step)
    assert (session.monitor.status, session.error()) == ("completed", None)
    return peak


@pytest.mark.slow
def test_twenty_a_second_is_never_exceeded_and_nearly_reached(record_property):
    starts = []
    run_limited(lambda *_: starts.append(time.monotonic()), NodeLimit(per_second=20), 70)
    most = max(bisect_left(starts, start + 1) - number for number, start in enumerate(starts))
    record_property("most and mean", (most, 69 / (starts[-1] - starts[0])))
    assert 18 <= most <= 20


@pytest.mark.slow
def test_a_call_that_waits_on_its_limit_counts_against_the_budget_and_its_timeout_has_not_begun():
    gauge = Gauge()

    async def work(_payload, _ctx):
        with gauge:
            await asyncio.sleep(0.2)

    peak = run_limited(work, NodeLimit(max_active=2), 14, timeout_seconds=0.9)
    assert (gauge.peak, peak) == (2, 12)


def test_retry_after_from_one_call_pauses_its_handlers_other_calls():
    starts = []

    async def work(_payload, _ctx):
        starts.append(time.monotonic())
        if len(starts) == 1:
            raise RetryAfter(0.5)

    run_limited(work, None, 20)
    assert min(starts[1:]) - starts[0] >= 0.5


def test_max_cost_stops_the_calls_that_wait_on_a_limit():
    async def work(_payload, ctx):
        await asyncio.sleep(0)
        ctx.charge(1)

    session, _ = execute(work, NodeLimit(max_active=1), 20, max_cost=3)
    assert (session.monitor.progress().cost, session.monitor.progress().calls_made) == (3, 3)


def test_the_end_of_a_time_slice_lets_a_call_have_its_retries():
    attempts = []

    async def work(payload, _ctx):
        attempts.append(payload["value"])
        if len(attempts) == 1:
            raise RetryAfter(0.1)

    def drain_soon(driver):
        asyncio.get_running_loop().call_soon(driver.drain)

    session, _ = execute(work, None, 40, begin=drain_soon)
    assert (session.monitor.status, sorted(attempts)) == ("running", [0, *range(12)])


def test_a_pause_can_be_carried_over_to_the_next_limiter():
    first, second, before = new_limiter(), new_limiter(), time.time()
    call = Attempt()
    first.leave(call, RetryAfter(300))
    for name, until in first.pauses().items():
        second.pause(name, until - time.time())
    assert second.paused_until(call) == pytest.approx(before + 300, abs=5)


@pytest.mark.parametrize("limit", [NodeLimit(max_active=1), NodeLimit(per_second=50)])
def test_a_call_that_has_waited_for_its_turn_waits_for_the_store_last(limit):
    limiter, events = new_limiter(limit), []
    attempt = Attempt()

    async def saved():
        events.append("saved")

    async def two_calls():
        await limiter.enter(attempt)
        second = asyncio.create_task(limiter.enter(Attempt(), saved))
        await asyncio.sleep(0)
        events.append("the first ends")
        limiter.leave(attempt, None)
        await second

    asyncio.run(two_calls())
    assert events == ["the first ends", "saved"]


def test_a_retry_beside_its_thread_that_has_timed_out_gives_both_places_back():
    limiter, attempt = new_limiter(NodeLimit(max_active=2)), Attempt()

    async def twice():
        async with asyncio.timeout(5):
            for _ in range(2):
                await limiter.enter(attempt)
                await limiter.enter(attempt)
                limiter.leave(attempt, None)
                limiter.leave(attempt, None)

    asyncio.run(twice())
    assert limiter.entered == {}


def test_calls_that_a_shared_limit_has_held_back_still_keep_to_their_own_rate(tmp_path):
    starts, shared = [], RateLimit("service", requests=100, per=1)

    @node(limit=shared)
    async def other(value: int) -> None:
        if not starts:
            starts.append(None)
            raise RetryAfter(0.6)

    @node(limit=shared)
    async def work(value: int) -> None:
        starts.append(time.monotonic())

    @workflow
    async def job():
        pausing = asyncio.create_task(other(0))
        while not starts:
            await asyncio.sleep(0.01)
        await asyncio.gather(pausing, *map(work, range(4)))

    database = DatabaseSettings.of("database=", tmp_path / "limits.sqlite")
    options = SessionOptions(database=database, handler_limits={"work": HandlerLimit(None, 5)})

    async def drive():
        async with Session(compile_plan(job, ()), {}, options).driving() as driver:
            await driver.run()

    asyncio.run(drive())
    assert starts[4] - starts[1] >= 0.55
