"""A sample runs a few items and forecasts the rest. The full run then reuses its calls."""

import pytest

import wf_core as wf
from tests.support.bodies import Service
from tests.support.documents import Calls, call, document, loop
from tests.support.paying import DAY, each_of, run_stored
from tests.support.stores import MemoryStore
from wf_core.calls.call import CallStep
from wf_core.journal.progress import Progress
from wf_core.journal.trace import Row
from wf_core.machine.context import Stats
from wf_core.machine.limits import HandlerLimit, Sample, SampledLoop
from wf_core.runtime.forecast import forecast_of
from wf_core.storage.wording import amount, describe_forecast


def priced(**options):
    calls = []

    @wf.node(**options)
    async def price(value: int) -> int:
        calls.append(value)
        wf.context().charge(value, tokens=10)
        return value

    return price, calls


def test_a_sample_is_spread_over_the_list_and_the_full_run_reuses_its_calls():
    (price, calls), store, after = priced(), MemoryStore(), Service()

    async def job():
        await price(1000)
        done = await wf.foreach(range(100), price, max_active=4)
        return await after.work(sum(done.results))

    sampled, head = run_stored(job, store, 5)
    assert (sampled.status, head.stopped_by) == ("pending", "sample")
    assert (calls, after.calls) == ([1000, 10, 30, 50, 70, 90], [])
    forecast = head.forecast
    assert (forecast.loops, forecast.items, forecast.sampled) == (["root:price"], 100, 5)
    assert (forecast.cost, forecast.tokens) == (1000 + 100 * 50, 1010)
    assert forecast.cost_range == pytest.approx((6000 - 2702, 6000 + 2702), abs=1)

    assert (run_stored(job, store, 5)[1].forecast.cost, len(calls)) == (6000, 6)
    full, head = run_stored(job, store, limits=wf.RunLimits(max_repeats=0))
    assert (full.output, sorted(calls)) == ({"value": 4950}, [*range(100), 1000])
    assert (head.forecast, head.stopped_by) == (None, None)


@pytest.mark.parametrize(("active", "sampled"), [(4, [2, 7]), (None, [0, 1])])
def test_a_document_is_sampled_and_a_serial_loop_runs_its_first_items(active, sampled):
    calls, store, given = Calls(), MemoryStore(), {"items": list(range(10))}
    workflow = document(loop("each", [call("work", to="state.seen")], active=active))
    assert run_stored(workflow, store, 2, given, {"work": calls})[0].status == "pending"
    assert list(calls) == sampled
    assert (
        run_stored(workflow, store, None, given, {"work": calls})[0].output["seen"]
        == given["items"]
    )
    assert len(calls) == 10


def test_long_loops_inside_a_short_one_are_sampled_and_those_inside_a_sampled_item_are_not():
    price, calls = priced()

    async def row(_number):
        await wf.foreach(range(5), price)

    async def table(_name):
        await wf.foreach(range(300), row, max_active=8)

    async def job():
        await wf.foreach(["a", "b"], table, max_active=2)

    forecast = run_stored(job, MemoryStore(), 3)[1].forecast
    assert (len(calls), forecast.items, forecast.cost) == (2 * 3 * 5, 600, 600 * 10)
    assert "of root:table:0:row and 1 more loop" in describe_forecast(forecast)[0]


def test_a_run_with_no_longer_loop_completes():
    state, head = run_stored(each_of(Service().work, range(3)), MemoryStore(), 3)
    assert (state.status, head.forecast) == ("completed", None)


def test_failed_items_are_counted_and_the_full_run_tries_them_again():
    service, store = Service(down=[5]), MemoryStore()
    job = each_of(service.work, range(20), on_error="collect")
    assert "and 1 of those failed" in describe_forecast(run_stored(job, store, 2)[1].forecast)[0]
    service.down.clear()
    assert run_stored(job, store)[0].output == {"results": list(range(20)), "failed": []}


def test_a_failure_that_would_fail_the_run_fails_the_sample():
    state, head = run_stored(each_of(Service(down=[5]).work, range(20)), MemoryStore(), 2)
    assert (state.status, "5 is down" in state.error, head.forecast) == ("failed", True, None)


def test_a_sample_that_the_cache_answered_says_what_the_rest_may_cost():
    price, _ = priced(cache=DAY)
    job = each_of(price, range(100))
    run_stored(job, MemoryStore(), 5)
    forecast = run_stored(job, MemoryStore(), 5)[1].forecast
    assert (forecast.cost, forecast.cost_without_cache) == (0, 95 * 50)
    assert "It is 4,750 if the cache has none" in describe_forecast(forecast)[1]


@pytest.mark.parametrize(
    ("given", "seconds", "limited_by"),
    [
        ({}, 1000 * 3 / 10, "max_active of root:each"),
        ({"shards": 2}, 1000 * 3 / 20, "max_active of root:each"),
        ({"batch": 100}, 1000 * 4 / 100 / 10, "max_active of root:each"),
        ({"max_active": 5000}, 3, "the slowest item"),
        ({"budget": 2}, 1000 * 4 / 2, "the call budget"),
        ({"limit": wf.RateLimit("a", requests=60)}, 2000, 'the requests of "a"'),
        ({"limit": wf.RateLimit("a", tokens=600)}, 20_000, 'the tokens of "a"'),
        ({"own": HandlerLimit(1, None)}, 4000, 'max_active of "work"'),
        ({"own": HandlerLimit(None, 0.5)}, 4000, 'per_second of "work"'),
    ],
)
def test_the_time_is_set_by_the_tightest_limit(given, seconds, limited_by):
    """Each item makes two calls of 2 s, which overlap by 1 s."""
    unused = dict.fromkeys(
        ["hidden_in_payload", "hidden_in_output", "is_threaded", "timeout", "subgraph"]
    )
    step = CallStep(
        **dict.fromkeys(["id", "label", "handler_name"], "work"),
        **unused,
        **{name: given.get(name) for name in ("limit", "batch")},
        type="node",
        signature=b"",
        retries=0,
    )
    item, stats = "root:each:0", Stats()
    stats.visits[step] = 2
    stats.sampled_loops = [
        SampledLoop("root:each", 1001, given.get("max_active", 10), [item], has_ended=True)
    ]
    rows = [
        Row(f"{item}:work", 0, item, "work", "node", None, "ok", None, start, 2 * 10**6)
        for start in (0, 10**6)
    ]
    for row in rows:
        row.attempts, row.tokens = 1, 100
    sample = Sample(1, given.get("shards", 1), {"work": given.get("own")})

    forecast = forecast_of(sample, stats, Progress(), rows, given.get("budget"))
    assert (forecast.seconds, forecast.limited_by) == (pytest.approx(seconds), limited_by)


def test_amounts_have_no_exponent_and_keep_their_cents():
    costs = [0, 1.5e-7, 0.30000000000000004, 12.3456, 99.999, 1234.5, 2e7]
    shown = ["0", "0.00000015", "0.3", "12.35", "100", "1,234.50", "20,000,000"]
    assert list(map(amount, costs)) == shown


def test_a_sample_waits_for_the_loops_that_calls_in_flight_lead_to():
    (price, calls), fetch = priced(), Service(delays={1: 0.05, 2: 0.1})

    async def one_day(day):
        await fetch.work(day)
        await wf.foreach([1] * 10, price, max_active=2)

    async def job():
        await wf.foreach(range(3), one_day, max_active=3)

    forecast = run_stored(job, MemoryStore(), 4)[1].forecast
    assert (len(calls), forecast.sampled, forecast.items, forecast.cost) == (12, 12, 30, 30)


def test_a_cached_call_that_every_item_makes_is_forecast_once():
    (shared, _), (own, _) = priced(cache=DAY, name="shared"), priced()

    async def handle(_value):
        return await shared(5) + await own(1)

    forecast = run_stored(each_of(handle, range(100)), MemoryStore(), 4)[1].forecast
    assert (forecast.cost, forecast.cost_without_cache) == (105, 105)
