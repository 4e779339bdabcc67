"""Counts of what an execution has done, replayed steps included."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from wf_core.machine.failures import FailedItem
from wf_core.plan.steps import Step


@dataclass(slots=True)
class Tally:
    """The items counted are those of the outermost loops."""

    items: int = 0
    items_done: int = 0
    items_failed: int = 0
    calls_made: int = 0
    calls_reused: int = 0
    visits: defaultdict[Step, int] = field(default_factory=lambda: defaultdict(int))
    errors: defaultdict[Step, int] = field(default_factory=lambda: defaultdict(int))
    failures: list[FailedItem] = field(default_factory=list)
