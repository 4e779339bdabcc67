"""The rules of a rate limit: when each call may start. Nothing here does I/O or reads a clock.

A process reserves start times for the calls that wait. It gets those of the next moment, or else
one, however late that is. So processes take turns, and one that dies wastes only those.

A call starts a little after its time, and requests do not all travel alike. So the limit's period
is stretched by a margin, and a call that has used half of that margin gives its time up.

Starts also keep to the limit's pace, which `pace.py` learns from the service's refusals.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Final

from msgspec import Struct, field

from wf_core.database.pace import FIRST_RATE, Pace, Refusal
from wf_core.handlers.policies import RateLimit

# How far ahead a process may reserve.
HORIZON_SECONDS: Final = 0.25
_BUCKETS_IN_PERIOD: Final = 100


def margin_of(limit: RateLimit) -> float:
    return min(max(limit._seconds * 0.06, 0.01), 2.0)


class Reservation(Struct, frozen=True):
    """When a call may start, the bucket that holds its tokens, and the pace at that time."""

    start: float
    bucket: int
    rate: float | None


class Schedule(Struct):
    """What is stored for one limit. Its times are Unix times, by the database's clock."""

    # The next start that keeps requests, and tokens, evenly spread.
    next_request: float = 0.0
    next_tokens: float = 0.0
    paused_until: float = 0.0
    # The tokens of recent starts, by the millisecond at which they no longer count.
    buckets: dict[int, int] = {}
    # The numbers of the `RateLimit` that last used it.
    definition: str = ""
    pace: Pace = field(default_factory=Pace)

    def refuse(self, limit: RateLimit, refusals: Iterable[Refusal]) -> None:
        for refusal in refusals:
            self.pace.refuse(refusal, _given_rate(limit))

    def rate_of(self, limit: RateLimit) -> float | None:
        """The requests a second that may start now. None if only tokens are limited."""
        return self.pace.rate or _given_rate(limit)

    def pause(self, until: float) -> None:
        self.paused_until = max(self.paused_until, until)

    def shorten_waits(self, limit: RateLimit, now: float) -> None:
        """After the limit's numbers have changed: let nothing wait longer than the new period."""
        latest, self.pace = now + _period_of(limit), Pace()
        self.next_request = min(self.next_request, latest)
        self.next_tokens = min(self.next_tokens, latest)
        later = sum(self.buckets.pop(end) for end in list(self.buckets) if end > latest * 1000)
        if later:
            self.buckets[math.ceil(latest * 1000)] = later

    def correct(self, limit: RateLimit, now: float, corrections: Iterable[tuple[int, int]]) -> None:
        """Each correction is a bucket, and how many more tokens than estimated a call used."""
        for bucket, difference in corrections:
            if bucket in self.buckets:
                self.buckets[bucket] = max(self.buckets[bucket] + difference, 0)
            if limit.tokens is not None:
                seconds = difference * _period_of(limit) / limit.tokens
                self.next_tokens = max(self.next_tokens, now) + seconds

    def reserve(
        self, limit: RateLimit, now: float, earliest: float, tokens: Sequence[int], *, has_one: bool
    ) -> list[Reservation]:
        """Reserve for the first of some calls, given each one's tokens.

        `has_one` says that the process still holds a reservation.
        """
        self.buckets = {end: used for end, used in sorted(self.buckets.items()) if end > now * 1000}
        if self.pace.rate is None and limit.requests is None and limit.tokens is None:
            self.pace.rate = FIRST_RATE
        reservations: list[Reservation] = []
        for wanted in tokens if self.paused_until <= now else ():
            start = max(earliest, self.next_request, self.next_tokens)
            start = self._first_time_with_room(limit, start, wanted)
            if start > earliest + HORIZON_SECONDS and (has_one or reservations):
                break
            has_waited = earliest < start == self.next_request
            reservations.append(self._add(limit, start, wanted, has_waited=has_waited))
        return reservations

    def _first_time_with_room(self, limit: RateLimit, start: float, wanted: int) -> float:
        """Even spacing is not enough for tokens: a large call may follow many small ones."""
        if limit.tokens is None:
            return start
        excess = sum(self.buckets.values()) + wanted - limit.tokens
        for end, used in sorted(self.buckets.items()) if excess > 0 else ():
            start, excess = max(start, end / 1000), excess - used
            if excess <= 0:
                break
        return start

    def _add(self, limit: RateLimit, start: float, tokens: int, *, has_waited: bool) -> Reservation:
        period, pace, rate = _period_of(limit), self.pace, self.rate_of(limit)
        gap = pace.note_start(start, has_waited=has_waited)
        self.next_request = start + max(gap, period / limit.requests if limit.requests else 0)
        if pace.rate is not None and pace.rate >= (_given_rate(limit) or math.inf):
            pace.rate = None
        if limit.tokens is None:
            return Reservation(start, 0, rate)
        self.next_tokens = start + tokens * period / limit.tokens
        width = math.ceil(limit._seconds * 1000 / _BUCKETS_IN_PERIOD)
        bucket = math.ceil((start + period) * 1000 / width) * width
        self.buckets[bucket] = self.buckets.get(bucket, 0) + tokens
        return Reservation(start, bucket, rate)


def _given_rate(limit: RateLimit) -> float | None:
    return None if limit.requests is None else limit.requests / limit._seconds


def _period_of(limit: RateLimit) -> float:
    return limit._seconds + margin_of(limit)
