"""The pace: how many requests a second a service is found to take. There is no I/O or clock here.

1. **Each refusal lowers the pace a little.** While the pace is too high, refusals keep coming, so
   it falls until they stop. It ends just under the service's limit, however far away that was.
2. **The pace rises while calls wait for it**, slowly after a refusal and then ever faster. So it
   stays near the limit for some seconds before it meets it again, and soon finds a higher one.
3. **Headers can only lower it**, to what they say is the most that the service refills.

A limit on tokens needs no rule of its own. It refuses requests, and so lowers their pace.
"""

from __future__ import annotations

import math
from typing import Final

from msgspec import Struct

FIRST_RATE: Final = 10.0
_LOWEST_RATE: Final = 1 / 60
# Rule 1. A refusal takes off so many requests a second, kept within these shares of the pace.
_STEP: Final = 3.0
_SHARES: Final = (0.01, 0.12)
# Refusals may come late. Those of requests that were sent at twice the pace are old news.
_LOWEST_SHARE_OF_SENT: Final = 0.5
# Refusals also come in bunches. They do not take the pace far below what was lately served.
_LOWEST_SHARE_OF_SERVED: Final = 0.9
_SECONDS_AVERAGED: Final = 5.0
# Rule 2. The pace doubles in so many seconds after a refusal, and later on in the second number.
_FIRST_DOUBLING: Final = 12.0
_FASTEST_DOUBLING: Final = 1.5
_CURVE: Final = 4.0
# The usual gap between starts is an average over about so many. A longer gap is a pause.
_GAPS_AVERAGED: Final = 20
_LONGEST_GAP: Final = 1.0


class Refusal(Struct, frozen=True):
    """A request was refused that was sent at the pace `sent_at`. `most` is from its headers."""

    sent_at: float | None
    most: float | None = None


class Pace(Struct):
    """`rate` is None while a limit's own numbers are all that holds it back."""

    rate: float | None = None
    # For how many seconds calls have waited for it since the last refusal.
    climbed: float = 2 * _FIRST_DOUBLING
    last_start: float = 0.0
    usual_gap: float = 0.0
    # The requests a second that were not refused, on average over the last seconds.
    served: float = 0.0

    def refuse(self, refusal: Refusal, given: float | None) -> None:
        """`given` is the rate that the limit's own numbers allow, if they limit requests."""
        # A pace far above what was really sent would take many refusals to have any effect.
        sent = 1.25 / self.usual_gap if self.usual_gap else math.inf
        rate = min(self.rate or given or math.inf, max(sent, FIRST_RATE))
        rate = FIRST_RATE if rate == math.inf else rate
        lowered = rate - min(max(_STEP, rate * _SHARES[0]), rate * _SHARES[1])
        self.served = max(self.served - 1 / _SECONDS_AVERAGED, 0.0)
        floors = (
            _LOWEST_SHARE_OF_SENT * (refusal.sent_at or 0),
            _LOWEST_SHARE_OF_SERVED * self.served,
        )
        lowest = min(rate, max(floors))
        self.rate = max(min(max(lowered, lowest), refusal.most or math.inf), _LOWEST_RATE)
        self.climbed = 0.0

    def begin_run(self, now: float) -> None:
        """The last run may have ended just as it was about to be refused. So step back a little."""
        is_near_limit = self.climbed < 2 * _FIRST_DOUBLING
        if self.rate is not None and is_near_limit and now > self.last_start + _LONGEST_GAP:
            self.rate = min(self.rate, max(self.served, self.rate * (1 - _SHARES[1])))
            self.climbed = 0.0

    def note_start(self, start: float, *, has_waited: bool) -> float:
        """Gives the seconds until the next start."""
        if 0 <= (gap := start - self.last_start) <= _LONGEST_GAP:
            self.usual_gap += (gap - self.usual_gap) / (_GAPS_AVERAGED if self.usual_gap else 1)
        self.served = (
            self.served * math.exp(-max(gap, 0) / _SECONDS_AVERAGED) + 1 / _SECONDS_AVERAGED
        )
        self.last_start = start
        if self.rate is None:
            return 0.0
        gap = 1 / self.rate
        if has_waited:
            # A slow pace climbs by requests and not by seconds, or it would leap at each one.
            seconds = min(gap, _LONGEST_GAP)
            self.climbed = min(self.climbed + seconds, 2 * _FIRST_DOUBLING)
            slope = _CURVE / _FIRST_DOUBLING * (self.climbed / _FIRST_DOUBLING) ** (_CURVE - 1)
            self.rate *= 2 ** (min(slope, 1 / _FASTEST_DOUBLING) * seconds)
        return gap
