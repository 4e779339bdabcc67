"""The mapping between the node-call budget and the slots of an Airflow pool."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Final

from wf_core.platform import require_count

DEFAULT_POOL: Final = "default_pool"


def is_pooled(pool: str | None) -> bool:
    return pool not in (None, DEFAULT_POOL)


@dataclass(frozen=True)
class Budget:
    """How many calls a task may have in flight, and how many of those one pool slot allows."""

    calls: int | None
    calls_per_slot: int

    def __post_init__(self) -> None:
        if self.calls is not None:
            require_count("call_budget", self.calls)
        require_count("calls_per_slot", self.calls_per_slot)

    def slots_to_reserve(self, pool: str | None, pool_slots: int | None) -> int:
        if not is_pooled(pool) or self.calls is None:
            return 1 if pool_slots is None else pool_slots
        needed = math.ceil(self.calls / self.calls_per_slot)
        if pool_slots is not None and pool_slots < needed:
            raise ValueError(
                f'call_budget={self.calls} needs {needed} slots of the pool "{pool}", but '
                f"pool_slots is {pool_slots}. Leave pool_slots out, or lower call_budget."
            )
        return pool_slots or needed

    def within(self, pool: str | None, pool_slots: int) -> int | None:
        """The calls that may be in flight, given the slots that the task has in the end."""
        if not is_pooled(pool):
            return self.calls
        allowed = pool_slots * self.calls_per_slot
        return min(allowed, self.calls or allowed)
