"""What the engine raises, what a handler raises to control it, and how an exception is read."""

from __future__ import annotations

import difflib
import math
import signal
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Passing:
    """A call has failed for a cause that may pass. `loops/outages.py` uses this.

    :param began: The number of its first attempt among all of its session. 0 if it was replayed.
    :param may_repeat: False if making it again could have a second effect.
    :param has_worked: Whether a call of this handler has succeeded in this run.
    """

    handler: str
    began: int
    may_repeat: bool
    has_worked: bool = True


class RuleError(Exception):
    """A value broke a rule of the workflow. The engine adds the step and the item."""

    # The hidden values that its message, or its cause's, may hold.
    hidden_texts: Sequence[str] = ()
    # If the cause is a type that has no JSON form: that type.
    refused_class: type | None = None
    # If it is the error of a loop: what its last item has failed of.
    passing: Passing | None = None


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


# Reading an exception that a handler raised, which may be a group or may not be printable.

STOPS_RUN: Final = (StopRun, CallerError)
ENDS_CALL: Final = (PermanentError, RuleError)

_MEMBERS_SHOWN: Final = 10


def members_of(error: BaseException) -> list[BaseException]:
    """The exceptions in a group, at any depth. Any other exception is its own only member."""
    members, pending = [], [error]
    while pending:
        member = pending.pop()
        if isinstance(member, BaseExceptionGroup):
            pending += reversed(member.exceptions)
        else:
            members.append(member)
    return members


def deciding(members: list[BaseException]) -> BaseException:
    """The member that decides what becomes of the call. `RetryAfter` does if it is all there is."""
    for kinds in (STOPS_RUN, ENDS_CALL):
        for member in members:
            if isinstance(member, kinds):
                return member
    for member in members:
        if not isinstance(member, RetryAfter):
            return member
    return max(members, key=lambda member: requested_wait([member]))


def requested_wait(members: Iterable[BaseException]) -> float:
    """The longest wait that a `RetryAfter` among these asks for."""
    return max((each.seconds for each in members if isinstance(each, RetryAfter)), default=0.0)


def type_and_text(error: BaseException) -> tuple[str, str]:
    """The name of an exception's class, and its message.

    A group goes by its deciding member, and its text then lists the others.
    """
    members = members_of(error)
    main = deciding(members)
    others = [f"{type(other).__name__}: {text_of(other)}" for other in members if other is not main]
    listed = "; ".join(list(dict.fromkeys(others))[:_MEMBERS_SHOWN])
    return type(main).__name__, text_of(main) + (f" (raised with {listed})" if others else "")


def text_of(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"the handler called exit({'' if error.code is None else error.code})"
    try:
        return str(error)
    except Exception as fault:
        given = [argument for argument in error.args if type(argument) in (str, int, float)]
        return " ".join([*map(str, given), f"(its __str__ raised {type(fault).__name__})"])


def interrupts_process(error: BaseException) -> bool:
    """Whether it is no fault of the handler's: Ctrl-C, or what a signal raised inside its code."""
    if isinstance(error, Exception):
        return False
    if any(isinstance(member, KeyboardInterrupt) for member in members_of(error)):
        return True
    on_signal = {getattr(signal.getsignal(s), "__code__", None) for s in signal.valid_signals()}
    return any(frame.f_code in on_signal for frame, _ in traceback.walk_tb(error.__traceback__))


def causes_of(error: BaseException | None) -> list[BaseException]:
    """An exception, its members, and those that they were raised from or while handling."""
    found: dict[int, BaseException] = {}
    pending = [error]
    for each in pending:
        if each is not None and id(each) not in found:
            found[id(each)] = each
            pending += [*members_of(each), each.__cause__, each.__context__]
    return list(found.values())
