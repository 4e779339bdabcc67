"""What the engine raises, and what a handler raises to control it."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Final

_WAIT_WITHOUT_HEADER: Final = 1.0


class WorkflowExecutionError(Exception):
    """A run failed, or was refused before any call. `run` is its `RunState`, or None."""

    def __init__(self, message: str, run: Any = None) -> None:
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


class DatabaseError(StoreError):
    """The database for the cache and the rate limits cannot be used."""


class RuleError(Exception):
    """A value broke a rule of the workflow. The machine adds the step and the item."""

    # The hidden values that its message, or its cause's, may hold.
    hidden_texts: Sequence[str] = ()


class CallerError(WorkflowExecutionError):
    """A mistake in how the run was started. It would fail every item, so it stops the run."""


class MissingResourceError(CallerError, KeyError):
    """A handler asked for a resource that the run was not given."""

    def __str__(self) -> str:
        return str(self.args[0])


class PermanentError(Exception):
    """Raise from a handler to fail its call without using the step's retries."""


class RetryAfter(Exception):
    """Raise from a handler to be called again after `seconds`. It uses up no attempt.

    It also takes a duration, a time, or a `Retry-After` header as it comes: seconds or a date as
    text, or None for a reply that has no such header, which waits one second.
    """

    def __init__(self, seconds: float | timedelta | datetime | str | None) -> None:
        try:
            wait = _seconds_of(seconds)
        except (TypeError, ValueError, OverflowError):
            wait = math.nan
        if not math.isfinite(wait):
            raise ValueError(
                f"RetryAfter cannot wait for {seconds!r:.100}. Give it a finite number of seconds, "
                "a duration, a time, or the text of a Retry-After header."
            )
        super().__init__(wait)
        self.seconds = max(0.0, wait)

    def __str__(self) -> str:
        return f"asked to retry after {self.seconds:g} s"


def _seconds_of(wait: float | timedelta | datetime | str | None) -> float:
    if wait is None:
        return _WAIT_WITHOUT_HEADER
    if isinstance(wait, timedelta):
        return wait.total_seconds()
    if isinstance(wait, datetime):
        return wait.replace(tzinfo=wait.tzinfo or UTC).timestamp() - datetime.now(UTC).timestamp()
    if isinstance(wait, str) and ":" in wait:
        return _seconds_of(parsedate_to_datetime(wait))
    return float(wait)


class StopRun(Exception):
    """Raise from a handler for a fault that would hit every item. The run fails, resumable."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)


def suggest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the nearest right name, or else lists the first few."""
    known = list(dict.fromkeys(names))
    # Bounded, so that a document with thousands of faults is still reported quickly.
    folded = {other.lower()[:80]: other for other in known[:200]}
    near = difflib.get_close_matches(name.lower()[:80], folded, n=1)
    if near:
        return f'Did you mean "{folded[near[0]]}"?'
    if not known:
        return "None is declared: declare it first."
    listed = ", ".join(f'"{other}"' for other in known[:12])
    return f"Use one of {listed}{', …' if len(known) > 12 else ''}."
