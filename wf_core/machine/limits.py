"""What bounds a session: the limits of its run, and the sample or the shard that it runs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from wf_core.errors import RuleError, suggest
from wf_core.journal.keys import escape, key_in, label_of
from wf_core.journal.records import ROOT
from wf_core.values import seconds_of

MAX_REPEATS_OF_BODY: Final = 100
_KEYS_SUGGESTED: Final = 200


@dataclass(frozen=True)
class RunLimits:
    """The limits of a run.

    `max_active_calls` is the call budget, and `max_steps` is per frame. `max_retry_wait` is
    how many seconds in all one call may wait on `RetryAfter`.

    `max_repeats` is how many recorded calls a resume may pay for again. Without it, a body may
    repeat 100, and a document any number.
    """

    max_active_calls: int | None = None
    max_steps: int = 10_000
    max_cost: float | None = None
    max_retry_wait: float = 3600.0
    max_repeats: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_retry_wait", seconds_of(self.max_retry_wait))
        if self.max_active_calls is not None:
            require_count("max_active_calls", self.max_active_calls)
        require_count("max_steps", self.max_steps)
        if self.max_cost is not None:
            require_amount("max_cost", self.max_cost)
        require_amount("max_retry_wait", self.max_retry_wait)
        if self.max_repeats is not None:
            require_amount("max_repeats", self.max_repeats)


def require_count(name: str, given: object) -> None:
    if type(given) is not int or given < 1:
        raise ValueError(f"{name} is {given!r}. Give a whole number of at least 1.")


def require_amount(name: str, given: object) -> None:
    if not isinstance(given, int | float) or not 0 <= given < math.inf:
        raise ValueError(f"{name} is {given!r}. Give a finite number of at least 0.")


@dataclass(frozen=True)
class HandlerLimit:
    """A platform's own limit on one handler."""

    max_active: int | None
    per_second: float | None


@dataclass(frozen=True)
class Sample:
    """Run `size` items of each loop that has more, and then stop.

    With `item`, run only the item of the first loop that has this key. The other fields describe
    the full run, for the forecast of its time.
    """

    size: int
    shards: int = 1
    handler_limits: Mapping[str, HandlerLimit] = field(default_factory=dict)
    item: str | None = None

    def position_among(self, labels: Iterable[int | str | None]) -> int:
        """Where `item` is in a loop whose items have these labels."""
        wanted = {label_of(self.item, secret=is_secret) for is_secret in (False, True)}
        first: list[str] = []
        for position, label in enumerate(labels):
            if label is not None and str(label) in wanted:
                return position
            if label is not None and position < _KEYS_SUGGESTED:
                first.append(key_in(str(label)))
        remedy = suggest(self.item or "", first) if first else "It has no items."
        raise RuleError(f'the first loop has no item "{self.item}". {remedy}')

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


@dataclass(frozen=True)
class Shard:
    """The part of a top-level loop that one shard runs. With no `count`, it is none of it."""

    loop_id: str
    number: int = 0
    count: int = 0

    @property
    def loop_key(self) -> str:
        return f"{ROOT}:{escape(self.loop_id)}"


def spread_position(number: int, length: int) -> int:
    """A position in a list. Those for 1, 2, 3… lie far apart, and follow no period of the list."""
    golden_ratio = 0.6180339887
    return int(number * golden_ratio % 1 * length)
