"""What bounds a run, and the stop that comes of reaching a bound."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from wf_core.values import seconds_of


@dataclass(frozen=True)
class RunLimits:
    """What bounds a run.

    `max_active_calls` is the node-call budget, and `max_steps` is per frame. `max_retry_wait` is
    how many seconds in all one call may wait on `RetryAfter`.
    """

    max_active_calls: int | None = None
    max_steps: int = 10_000
    max_cost: float | None = None
    max_retry_wait: float = 3600.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_retry_wait", seconds_of(self.max_retry_wait))
        if self.max_active_calls is not None:
            require_count("max_active_calls", self.max_active_calls)
        require_count("max_steps", self.max_steps)
        if self.max_cost is not None:
            require_amount("max_cost", self.max_cost)
        require_amount("max_retry_wait", self.max_retry_wait)


def require_count(name: str, given: object) -> None:
    if type(given) is not int or given < 1:
        raise ValueError(f"{name} is {given!r}. Give a whole number of at least 1.")


def require_amount(name: str, given: object) -> None:
    if not isinstance(given, int | float) or not 0 <= given < math.inf:
        raise ValueError(f"{name} is {given!r}. Give a finite number of at least 0.")


@dataclass(frozen=True)
class Stop:
    """Why a run was stopped. It is resumable, but trying again unchanged would not help."""

    kind: Literal["stop_run", "max_cost", "max_repeats"]
    message: str
    cause: BaseException | None = None
    hidden_texts: Sequence[str] = ()

    @classmethod
    def at_max_cost(cls, cost: float, max_cost: float) -> Self:
        message = f"it has spent {cost:g}, and max_cost is {max_cost:g}. Raise max_cost to go on."
        return cls("max_cost", message)

    @classmethod
    def at_max_repeats(cls, changed: int, max_repeats: int) -> Self:
        return cls(
            "max_repeats",
            f"the workflow or its input has changed, so at least {changed:,} recorded calls would "
            f"be paid for again, and max_repeats is {max_repeats:,}. Undo the change, or give the "
            "loop a key if its list was reordered. To pay for them, clear the task with this same "
            "input, or raise max_repeats.",
        )
