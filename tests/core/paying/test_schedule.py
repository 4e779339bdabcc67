"""The rules of a rate limit, on a clock of the test's own."""

import random
from itertools import pairwise

import pytest

from wf_core import RateLimit
from wf_core.database.schedule import HORIZON_SECONDS, Schedule, margin_of

START = 1_800_000_000.0


def simulate(limit, sizes, seconds, seed=0):
    """Each process always has calls waiting. Gives each start's time, tokens and process."""
    chance, schedule, now, starts = random.Random(seed), Schedule(), START, []
    waiting = [[size(chance) for _ in range(20_000)] for size in sizes]
    holds_until = [0.0] * len(sizes)
    while now < START + seconds:
        process = chance.randrange(len(sizes))
        wanted, has_one = waiting[process][:200], holds_until[process] > now
        reserved = schedule.reserve(limit, now, now, wanted, has_one=has_one)
        for reservation, tokens in zip(reserved, wanted, strict=False):
            starts.append((reservation.start, tokens, process))
            holds_until[process] = reservation.start
        del waiting[process][: len(reserved)]
        now += chance.uniform(0, 0.1 / len(sizes))
    return [start for start in starts if start[0] < START + seconds]


def busiest(starts, seconds, weight):
    return max(
        sum(weight(tokens) for at, tokens, _ in starts if first <= at < first + seconds)
        for first, _, _ in starts
    )


@pytest.mark.parametrize("seed", range(20))
def test_no_period_sees_more_than_the_limit_even_if_every_start_is_late(seed):
    chance = random.Random(seed)
    requests, per = chance.randint(1, 40), chance.choice([0.5, 1, 7])
    limit = RateLimit("api", requests=requests, tokens=1000, per=per)
    sizes = [lambda c: c.choice([0, 1, 30, 30, 400, 1000]), lambda c: c.randint(0, 60)]

    starts = simulate(limit, sizes, 8 * per, seed)

    stretched = per + margin_of(limit) * 0.99
    assert busiest(starts, stretched, lambda _: 1) <= requests
    assert busiest(starts, stretched, lambda tokens: tokens) <= 1000


@pytest.mark.parametrize(("requests", "per"), [(2, 1), (50, 1), (300, 60)])
def test_starts_are_evenly_spread_and_processes_take_turns(requests, per):
    starts = simulate(RateLimit("api", requests=requests, per=per), [lambda _: 0] * 3, 30)

    gaps = [later[0] - earlier[0] for earlier, later in pairwise(starts)]
    assert per / requests < min(gaps) <= max(gaps) < per / requests / 0.93
    for process in range(3):
        assert sum(start[2] == process for start in starts) > len(starts) / 4


def test_a_limit_on_tokens_is_used_up_and_a_large_call_is_not_starved():
    limit = RateLimit("api", tokens=10_000, per=1)

    even = simulate(limit, [lambda chance: chance.randint(50, 150)] * 3, 20)
    mixed = simulate(limit, [lambda _: 100, lambda _: 9000], 20)

    assert sum(tokens for _, tokens, _ in even) > 0.9 * 20 * 10_000
    assert sum(tokens == 9000 for _, tokens, _ in mixed) >= 8


def test_a_process_that_dies_has_held_only_the_next_moment_or_one_start():
    fast, slow = RateLimit("fast", requests=100, per=1), RateLimit("slow", requests=1, per=60)
    for limit, lost in ((fast, HORIZON_SECONDS + 0.011), (slow, 62)):
        schedule = Schedule()
        schedule.reserve(limit, START, START, [0] * 1000, has_one=False)
        (mine, *_) = schedule.reserve(limit, START, START, [0], has_one=False)
        assert mine.start <= START + lost


@pytest.mark.parametrize(("used", "wait"), [(100, 0.1), (500, 0.5), (2500, 2.5)])
def test_a_correction_moves_the_next_start(used, wait):
    limit, schedule = RateLimit("api", tokens=1000, per=1), Schedule()
    (first,) = schedule.reserve(limit, START, START, [500], has_one=False)

    schedule.correct(limit, START, [(first.bucket, used - 500)])

    (second,) = schedule.reserve(limit, START, START, [500], has_one=False)
    assert second.start - START == pytest.approx(wait * 1.06, abs=0.001)
