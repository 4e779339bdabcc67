"""What a task has spent on each day, in all its runs. `docs/costs.md` has the rules."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple

from wf_core.journal.progress import HandlerSpending


class Use(Struct, array_like=True, frozen=True):
    """`calls` counts each attempt. `saved` is what the cache and batch jobs have saved."""

    cost: float = 0.0
    tokens: int = 0
    calls: int = 0
    cache_hits: int = 0
    saved: float = 0.0
    unpriced: int = 0

    @classmethod
    def of(cls, spent: HandlerSpending) -> Self:
        """It has no `calls`, as those are counted apart."""
        return cls(spent.cost, spent.tokens, 0, spent.cache_hits, spent.saved, spent.unpriced)

    def __add__(self, other: Use) -> Self:
        return type(self)(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: Use) -> Self:
        return type(self)(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Ledger(Struct):
    """It only grows, and passes from a run to the one that replaces it. So a copy can be renewed.

    `days` has each handler's use, by the day in UTC.
    """

    id: str
    days: dict[str, dict[str, Use]] = {}

    def add(self, now: float, uses: Mapping[str, Use], before: Mapping[str, Use]) -> None:
        """Add what has been used since `before`."""
        for handler, use in uses.items():
            if use != (earlier := before.get(handler, Use())):
                of_day = self.days.setdefault(day_of(now), {})
                of_day[handler] = of_day.get(handler, Use()) + (use - earlier)


def day_of(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).date().isoformat()
