"""A limit that finds itself: its rules on a clock of the test's own, and its fit with a run."""

import heapq
import random

import pytest

import wf_core as wf
from dev.hidden_limits import Bucket, Window
from tests.support.bodies import execute
from tests.support.paying import each_of
from wf_core.cli.inspecting import stored_run
from wf_core.database.pace import FIRST_RATE, Pace, Refusal
from wf_core.database.schedule import Schedule

START = 1_800_000_000.0
FOUND = wf.RateLimit("api")


class Night:
    """Calls are always waiting. `requests` has the share of a second's limit that each got."""

    def __init__(self, service, limit=FOUND, sizes=(1, 1)):
        self.service, self.limit, self.sizes = service, limit, sizes
        self.schedule, self.now, self.requests = Schedule(), START, []
        self._chance, self._reserved = random.Random(0), []

    def run(self, seconds):
        """Gives the share of the limit that was used, and the share of requests refused."""
        end, self.requests = self.now + seconds, []
        while self.now < end:
            while self._reserved and self._reserved[0][0] <= self.now:
                self._send(*heapq.heappop(self._reserved))
            has_one = bool(self._reserved)
            for each in self.schedule.reserve(
                self.limit, self.now, self.now, [0] * 300, has_one=has_one
            ):
                heapq.heappush(self._reserved, (each.start, each.rate))
            self.now += 0.1
        return sum(self.requests) / seconds, self.requests.count(0) / len(self.requests)

    def _send(self, at, rate):
        size = self._chance.randint(*self.sizes)
        is_refused = self.service.take(at, size)
        self.requests.append(0 if is_refused else size / self.service.rate)
        self.schedule.refuse(self.limit, [Refusal(rate)] if is_refused else [])


def assert_fits(used, refused):
    assert used >= 0.85
    assert refused <= 0.03


@pytest.mark.parametrize("rate", [40, 100, 500])
@pytest.mark.parametrize(
    ("kind", "sizes"), [(Bucket, (1, 1)), (Window, (1, 1)), (Bucket, (20, 180))]
)
def test_a_hidden_limit_is_found_and_followed_and_remembered(kind, sizes, rate):
    night = Night(kind(rate * sum(sizes) / 2), sizes=sizes)
    night.run(30)
    assert_fits(*night.run(20))
    for factor in (0.5, 2):
        night.service.rate *= factor
        night.run(20)
        assert_fits(*night.run(20))
    night.run(1)
    night.now += 86400
    night._reserved.clear()
    night.schedule.pace.begin_run(night.now)
    assert night.run(1)[0] >= 0.75  # Its last tenth of a second is not sent yet.


def test_a_limit_with_numbers_goes_lower_and_then_back_to_them():
    night = Night(Bucket(40), wf.RateLimit("api", requests=100, per=1))
    night.run(20)
    assert_fits(*night.run(20))
    night.service.rate = 1000
    night.run(30)
    assert night.schedule.pace.rate is None
    assert night.run(10)[0] * 1000 == pytest.approx(100 / 1.06, rel=0.02)


def test_a_pace_that_nothing_waits_for_does_not_rise():
    schedule = Schedule()
    for second in range(100):
        schedule.reserve(FOUND, START + second, START + second, [0], has_one=False)
    assert schedule.pace.rate == FIRST_RATE


def test_headers_lower_the_pace_at_once_and_never_raise_it():
    for most, rate in [(5, 5), (5000, 97)]:
        pace = Pace(rate=100)
        pace.refuse(Refusal(100, most), None)
        assert pace.rate == rate


def rate_after(database, store, refusals, limit=FOUND):
    """`refusals` says how often each item is refused."""
    left = dict(enumerate(refusals))

    @wf.node(limit=limit)
    async def work(item: int) -> None:
        left[item] -= 1
        if left[item] >= 0:
            raise wf.RetryAfter(0)

    assert execute(each_of(work, list(left)), database=database, store=store).error is None
    return stored_run(store).summary().rates["api"][-1][1]


@pytest.mark.slow
def test_what_one_run_has_found_holds_for_the_next(database):
    lowered = rate_after(database, "first", [1] * 4)
    assert lowered < 0.8 * FIRST_RATE
    assert rate_after(database, "second", [0]) == pytest.approx(lowered, rel=0.15)


@pytest.mark.slow
def test_one_call_that_is_refused_again_and_again_does_not_slow_the_others_to_a_halt(database):
    assert rate_after(database, "run", [12]) > 0.6 * FIRST_RATE
