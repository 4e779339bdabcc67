"""Running a few items of a long loop, to forecast what all of them would cost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class HandlerCapacity:
    """A platform's own limit on one handler."""

    max_active: int | None
    per_second: float | None


@dataclass(frozen=True)
class Sample:
    """Run `size` items of each loop that has more, and then stop.

    The other fields describe the full run, for the forecast of its time.
    """

    size: int
    shards: int = 1
    capacities: Mapping[str, HandlerCapacity] = field(default_factory=dict)

    def of(self, length: int, *, is_serial: bool) -> Sequence[int]:
        """The indices to run. A serial loop runs its first, as an item may need the one before."""
        if is_serial:
            return range(self.size)
        return [(2 * number + 1) * length // (2 * self.size) for number in range(self.size)]


@dataclass
class SampledLoop:
    """A loop of which only the items with these frame ids run."""

    key: str
    length: int
    max_active: int
    frame_ids: list[str]
    has_ended: bool = False
