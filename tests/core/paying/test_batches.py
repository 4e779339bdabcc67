"""`batch=` on a handler."""

import asyncio
import functools
import random
import time

import pytest
from pydantic import BaseModel, Field

import wf_core as wf
from tests.support.bodies import Service, answer_all, execute, resume, value_of
from tests.support.documents import call, document
from tests.support.paying import DAY, each_of, results_of
from wf_core import testing
from wf_core.errors import InvalidWorkflowError
from wf_core.runtime import async_driver


class Doubler:
    """A paid service that takes batches. It gives an error for each value that is `down`."""

    def __init__(self, size=4, down=(), delay=0.0, **options):
        self.batches, self.keys, self.down = [], [], set(down)
        self.in_flight = self.peak = 0

        @wf.node(batch=size, **options)
        async def double(values: list[int], scale: int = 2) -> list[int | Exception]:
            self.batches.append(values)
            self.keys.append((wf.context().idempotency_key, wf.context().idempotency_keys))
            wf.context().charge(1, tokens=10)
            self.in_flight += 1
            self.peak = max(self.peak, self.in_flight)
            await asyncio.sleep(delay)
            self.in_flight -= 1
            return [
                ConnectionError(f"{v} is down") if v in self.down else v * scale for v in values
            ]

        self.double = double

    @property
    def sizes(self):
        return list(map(len, self.batches))


@pytest.fixture(autouse=True)
def _never_out_of_patience(monkeypatch):
    """A batch that wrongly waits for more then fails its test."""
    monkeypatch.setattr(async_driver, "BATCH_PATIENCE_SECONDS", 1000)


@pytest.mark.parametrize("max_active", [1, 3, 64])
def test_batches_fill_up_whatever_max_active_is_as_their_items_are_blocked(max_active):
    service = Doubler(size=10, delay=0.01)

    run = execute(each_of(service.double, range(105), max_active=max_active))

    assert run.output["results"] == list(range(0, 210, 2))
    assert (service.sizes, service.peak <= max_active) == ([10] * 10 + [5], True)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({"max_active": None}, [1] * 5), ({"max_active": 2, "max_outstanding": 3}, [3, 2])],
)
def test_a_batch_goes_early_when_its_loop_admits_no_more_items(options, sizes):
    service = Doubler()
    execute(each_of(service.double, range(5), **options))
    assert service.sizes == sizes


def test_a_batch_waits_for_calls_in_flight_but_not_for_questions_or_long_waits():
    service, fetch = Doubler(size=100), Service(delays={1: 0.2})

    async def handle(number):
        await fetch.work(number)
        if number == 2:
            await wf.ask("check")
        return await service.double(number)

    async def job():
        waiting = asyncio.ensure_future(wf.wait(3600))
        done = await wf.foreach(range(4), handle, max_active=4)
        waiting.cancel()
        return done.results

    async def until_asked():
        workflow = wf.workflow(job)
        running = asyncio.ensure_future(wf.execute_workflow_async(workflow, {}))
        while not service.batches:
            await asyncio.sleep(0.01)
        running.cancel()

    asyncio.run(asyncio.wait_for(until_asked(), 30))
    assert service.batches == [[0, 3, 1]]


def test_a_body_that_never_rests_holds_a_batch_up_only_for_a_moment(monkeypatch):
    monkeypatch.setattr(async_driver, "BATCH_PATIENCE_SECONDS", 0.05)
    service = Doubler()

    async def job():
        doubling = asyncio.ensure_future(service.double(1))
        while not doubling.done():
            await asyncio.sleep(0.01)
        return doubling.result()

    assert value_of(execute(job)) == 2


def test_only_calls_whose_other_arguments_are_equal_go_together():
    service = Doubler()

    async def job():
        double = service.double
        return await asyncio.gather(double(1), double(2, 3), double(3, scale=2), double(4, 3))

    assert (value_of(execute(job)), service.batches) == ([2, 6, 6, 12], [[1, 3], [2, 4]])


def test_a_batch_is_one_call_of_the_budget_and_of_a_limit(database):
    estimates, limit = [], wf.RateLimit("api", requests=50, tokens=10_000, per=1)
    service = Doubler(
        50, delay=0.1, limit=limit, tokens=lambda values: estimates.append(values) or 1
    )

    job = each_of(service.double, range(300))
    run = execute(job, database=database, limits=wf.RunLimits(max_active_calls=2))

    assert (run.cost, service.sizes, service.peak) == (6, [50] * 6, 2)
    assert set(map(tuple, estimates)) == set(map(tuple, service.batches))
    calls = [entry for entry in run.trace if entry.step_type == "node"]
    assert ({entry.cost for entry in calls}, sum(entry.tokens for entry in calls)) == ({0.02}, 60)


def test_a_batch_that_raises_is_retried_whole_with_the_same_key_and_then_fails_each_element():
    attempts = []

    @wf.node(batch=3, retry=1)
    async def broken(values: list[int]) -> list[int]:
        context = wf.context()
        attempts.append((values.copy(), context.idempotency_key, context.retry_count))
        values.clear()
        raise ConnectionError("it is down")

    async def handle(number):
        try:
            return await broken(number)
        except ConnectionError as error:
            return str(error)

    assert results_of(handle, range(3), None) == ["it is down"] * 3
    assert attempts == [([0, 1, 2], attempts[0][1], 0), ([0, 1, 2], attempts[0][1], 1)]


def test_an_exception_in_the_list_fails_its_element_and_only_that_is_sent_again():
    service = Doubler(down=[1, 2], retry=1)
    job = each_of(service.double, range(4), on_error="collect")

    run = execute(job)
    assert run.output == {"results": [0, 6], "failed": ["1 is down", "2 is down"]}
    service.down = set()
    assert resume(job, run, retry_failed=True).output["results"] == [0, 2, 4, 6]

    assert service.batches == [[0, 1, 2, 3], [1, 2], [1, 2]]
    (whole, of_all), (part, of_two), _ = service.keys
    assert (whole != part, of_all[1:3], len(set(of_all))) == (True, of_two, 4)


def test_a_retry_after_in_the_list_delays_its_element_and_pauses_the_limit(database):
    starts = []

    @wf.node(batch=2, limit=wf.RateLimit("api", requests=100, per=1))
    async def work(values: list[int]) -> list[int | Exception]:
        starts.append(time.time())
        return [wf.RetryAfter(0.5) if len(starts) == 1 and v == 0 else v for v in values]

    limits = wf.RunLimits(max_active_calls=1)
    assert results_of(work, range(4), database, limits=limits) == [0, 1, 2, 3]
    assert (len(starts), min(starts[1:]) - starts[0] >= 0.5) == (3, True)


def test_a_resume_sends_only_the_elements_that_have_no_result():
    service = Doubler()

    async def handle(number):
        if number % 2:
            await wf.ask("check")
        return await service.double(number)

    job = each_of(handle, range(6))
    assert answer_all(job, execute(job)).output["results"] == [0, 2, 4, 6, 8, 10]
    assert list(map(sorted, service.batches)) == [[0, 2, 4], [1, 3, 5]]


def test_each_element_is_cached_on_its_own_and_an_equal_one_is_sent_once(database):
    service = Doubler(cache=DAY)

    assert results_of(service.double, [1, 2, 1], database) == [2, 4, 2]
    assert results_of(service.double, range(7), database) == [0, 2, 4, 6, 8, 10, 12]
    assert service.batches == [[1, 2], [0, 3, 4, 5], [6]]


@pytest.mark.parametrize(
    ("returned", "cause"),
    [([1], "a list of 1"), ([1, 2, 3], "a list of 3"), (None, "a NoneType"), ("ab", "a str")],
)
def test_a_list_of_the_wrong_length_fails_every_element_without_a_retry(returned, cause):
    calls = []

    @wf.node(batch=2, retry=3)
    async def work(values):
        calls.append(values)
        return returned

    failed = execute(each_of(work, [1, 2], on_error="collect", max_failures=2)).output["failed"]
    assert [f"a batch of 2, and returned {cause}." in text for text in failed] == [True, True]
    assert len(calls) == 1


def test_a_result_that_breaks_the_hint_fails_only_its_element():
    @wf.node(batch=3)
    async def work(values: list[int]) -> list[float]:
        return [1.5, "wrong", float("nan")]

    output = execute(each_of(work, range(3), on_error="collect")).output
    assert (output["results"], len(output["failed"])) == ([1.5], 2)


def test_an_element_that_is_given_up_is_not_sent_unless_its_batch_has_started(monkeypatch):
    service, slow = Doubler(size=2, delay=0.1), Service(delays={1: 0.2})

    async def job():
        blocking = asyncio.ensure_future(slow.work(1))
        first, second = (asyncio.ensure_future(service.double(number)) for number in (1, 2))
        await asyncio.sleep(0.05)
        first.cancel()  # Its batch is full, and waits for the budget.
        await blocking
        started = asyncio.ensure_future(service.double(3, 5))
        while len(service.batches) < 2 and not started.done():
            await asyncio.sleep(0.005)
        started.cancel()
        return await second

    monkeypatch.setattr(async_driver, "BATCH_PATIENCE_SECONDS", 0.02)
    run = execute(job, limits=wf.RunLimits(max_active_calls=1))
    assert (value_of(run), sorted(service.batches)) == (4, [[2], [3]])
    assert {entry.output["value"] for entry in run.trace if entry.node_id == "double"} == {4, 15}


class Ticket(BaseModel):
    text: str
    owner: str = Field(json_schema_extra={"trace": False})


def test_a_batch_gets_models_and_its_error_shows_no_elements_hidden_field():
    @wf.node(batch=2)
    async def work(tickets: list[Ticket]) -> list[str]:
        raise ValueError(" ".join(ticket.owner for ticket in tickets))

    tickets = [Ticket(text="a", owner="first-owner"), Ticket(text="b", owner="second-owner")]
    run = execute(each_of(work, tickets, on_error="collect", max_failures=2))
    assert run.output["failed"] == ["*** ***"] * 2


def test_a_blocking_method_is_batched_for_each_object():
    class Table:
        def __init__(self):
            self.written = []

        @wf.node(batch=10)
        def insert(self, rows: list[int], ctx: wf.RuntimeContext) -> list[None]:
            self.written.append((rows, ctx.foreach))
            return [None] * len(rows)

    tables = Table(), Table()
    results_of(lambda number: wf.call(tables[number % 2].insert, number), range(4), None)
    assert [table.written for table in tables] == [[([0, 2], {})], [([1, 3], {})]]


def test_outside_a_run_it_is_a_function_of_one_element():
    @wf.node(batch=5)
    async def invert(numbers: list[int]) -> list[float | Exception]:
        return [1 / number if number else ZeroDivisionError() for number in numbers]

    assert asyncio.run(invert(4)) == 0.25
    with pytest.raises(ZeroDivisionError):
        asyncio.run(invert(0))


def test_a_unit_tests_fake_takes_the_list_and_the_resume_check_passes():
    service = Doubler()
    workflow = wf.workflow(each_of(service.double, range(6)))
    fakes = {service.double: lambda values, scale: [len(values)] * len(values)}

    run = testing.run(workflow, fakes=fakes, check_resume=True)
    assert (run.output["results"], service.batches) == ([4, 4, 4, 4, 2, 2], [])


def test_mistakes_are_refused_before_any_call():
    async def single(value: int) -> int: ...

    async def nothing_back(values: list[int]) -> None: ...

    async def takes_nothing() -> list[int]: ...

    for function, batch, message in (
        (single, 2, "its return hint is int. Write list"),
        (nothing_back, 2, "its return hint is NoneType"),
        (single, 0, "batch is 0"),
        (takes_nothing, 2, "its first parameter gets a list"),
    ):
        with pytest.raises(InvalidWorkflowError, match=message):
            wf.node(batch=batch)(function)

    double = Doubler().double
    with pytest.raises(InvalidWorkflowError, match="only an `async def` workflow"):
        wf.execute_workflow(document(call("double", read=None)), {}, [double])

    @functools.wraps(double)
    async def logged(value):
        return await double(value)

    assert "a wrapper around double()" in execute(each_of(lambda v: wf.call(logged, v), [1])).error


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.slow
def test_each_element_is_sent_once_whatever_the_timing_the_limits_and_the_stops(seed, monkeypatch):
    monkeypatch.setattr(async_driver, "BATCH_PATIENCE_SECONDS", 0.01)
    chance = random.Random(seed)
    cache = chance.choice([None, DAY])
    first, second = (
        Doubler(chance.randint(1, 7), delay=chance.random() / 200, name=name, cache=cache)
        for name in ("first", "second")
    )
    fetch = Service(delays={number: chance.random() / 100 for number in range(30)})
    values = [chance.randrange(20) for _ in range(30)]

    async def handle(number):
        await fetch.work(number)
        inner = await wf.foreach([number, number + 100], first.double, max_active=1 + seed % 2)
        return await second.double(sum(inner.results))

    job = each_of(handle, values, max_active=chance.randint(1, 9), max_outstanding=9)
    budget, run, cap = chance.choice([1, 3, None]), None, 0
    while run is None or run.error:
        cap += chance.randint(1, 9)
        limits = wf.RunLimits(max_active_calls=budget, max_cost=cap, max_repeats=0)
        run = execute(job, limits=limits) if run is None else resume(job, run, limits=limits)
        assert run.error is None or "max_cost" in run.error

    assert run.output["results"] == [8 * value + 400 for value in values]
    paid = len(set(values)) if cache else len(values)
    assert (sum(first.sizes), sum(second.sizes)) == (2 * paid, paid)


def test_a_batch_with_more_tokens_than_its_limit_is_split():
    limit = wf.RateLimit("api", tokens=30, per=0.01)
    doubler = Doubler(8, limit=limit, tokens=lambda values: 10 * len(values))
    assert results_of(doubler.double, range(8), None) == list(range(0, 16, 2))
    assert sorted(value for batch in doubler.batches for value in batch) == list(range(8))
    assert max(map(len, doubler.batches)) == 3


def refusing(bad, size=50, charges=0):
    """A service that refuses a whole request for one bad element."""
    batches = []

    @wf.node(batch=size)
    async def embed(values: list[int]) -> list[int]:
        batches.append(values)
        if charges:
            wf.context().charge(charges)
        if not set(bad).isdisjoint(values):
            raise wf.PermanentError("an input is empty")
        return values

    return each_of(embed, list(range(size)), on_error="collect", max_failure_ratio=1), batches


@pytest.mark.parametrize("bad", [[0], [49], [3, 40], range(0, 50, 2), range(30)])
def test_a_refused_batch_is_split_until_only_the_bad_elements_fail(bad):
    job, batches = refusing(bad)
    good = [value for value in range(50) if value not in bad]
    assert execute(job).output["results"] == good
    assert sorted(v for batch in batches if set(bad).isdisjoint(batch) for v in batch) == good
    assert len(batches) <= 1 + 12 * len(bad)


def test_a_request_that_is_wrong_as_a_whole_is_found_out_in_a_few_tries():
    job, batches = refusing(range(1000), size=1000)
    assert len(execute(job).output["failed"]) == 1000
    assert len(batches) == 9


def test_a_refusal_that_was_paid_for_is_not_split():
    job, batches = refusing([3], charges=1)
    assert len(execute(job).output["failed"]) == 50
    assert len(batches) == 1


def test_a_stop_in_the_middle_of_a_split_loses_no_element():
    sent = []

    @wf.node(batch=8)
    async def embed(values: list[int]) -> list[int]:
        sent.append(values)
        if len(sent) == 3:
            raise wf.StopRun("the key is revoked")
        if 7 in values:
            raise wf.PermanentError("an input is empty")
        return values

    job = each_of(embed, list(range(8)), on_error="collect")
    assert resume(job, execute(job)).output["results"] == list(range(7))
    assert sent[3] == [4, 5, 6, 7]


def test_a_call_that_hangs_holds_the_batch_of_the_others_up_only_for_a_moment(monkeypatch):
    monkeypatch.setattr(async_driver, "STUCK_SECONDS", (0.05, 1000))
    doubler = Doubler(size=100)

    @wf.node
    async def fetch(value: int) -> int:
        while value == 0 and not doubler.batches:
            await asyncio.sleep(0.01)
        return value

    async def handle(value):
        return await doubler.double(await fetch(value))

    assert execute(each_of(handle, list(range(20)))).error is None
    assert doubler.sizes == [19, 1]
