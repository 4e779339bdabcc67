"""The limits of a run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Final

from wf_core.values import seconds_of

MAX_REPEATS_OF_BODY: Final = 100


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
