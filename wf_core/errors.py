"""What the engine raises, and what a handler raises to steer it."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wf_core.runtime.run_state import RunState


class WorkflowExecutionError(Exception):
    """A run failed, or was refused before any call. `run` is the run, where there is one."""

    def __init__(self, message: str, run: RunState | None = None) -> None:
        super().__init__(message)
        self.run = run


class InvalidWorkflowError(WorkflowExecutionError, ValueError):
    """A workflow, or the file or code that describes it, breaks the format's rules."""


class StoreError(WorkflowExecutionError, ValueError):
    """A stored run cannot be read or written."""


class DamagedError(StoreError):
    """What a store holds is not what was written, so trying again would not help."""


class FencedError(StoreError):
    """Another process has taken the run over."""


class RuleError(Exception):
    """A value broke a rule of the workflow. The machine adds the step and the item."""


class PermanentError(Exception):
    """Raise from a handler to fail its call without using the step's retries."""


class RetryAfter(Exception):
    """Raise from a handler to be called again after `seconds`. It uses up no attempt."""

    def __init__(self, seconds: float) -> None:
        if not math.isfinite(seconds):
            raise ValueError(f"RetryAfter needs a finite number of seconds, not {seconds}.")
        super().__init__(seconds)
        self.seconds = max(0.0, float(seconds))

    def __str__(self) -> str:
        return f"asked to retry after {self.seconds:g} s"


class StopRun(Exception):
    """Raise from a handler for a fault that would hit every item. The run fails, resumable."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)


def suggest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the nearest right name, or else lists the first few."""
    known = list(dict.fromkeys(names))
    # Bounded, so that a document with thousands of faults is still reported quickly.
    folded = {other.lower()[:80]: other for other in known[:200]}
    if near := difflib.get_close_matches(name.lower()[:80], folded, n=1):
        return f'Did you mean "{folded[near[0]]}"?'
    if not known:
        return "None is declared: declare it first."
    listed = ", ".join(f'"{other}"' for other in known[:12])
    return f"Use one of {listed}{', …' if len(known) > 12 else ''}."
