"""Reading an exception that a handler raised, which may be a group or may not be printable."""

from __future__ import annotations

import signal
import traceback
from typing import Final

from wf_core.errors import CallerError, PermanentError, RetryAfter, RuleError, StopRun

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
    return max(members, key=requested_wait)


def requested_wait(error: BaseException) -> float:
    """The longest wait that a `RetryAfter` in the error asks for."""
    waits = [member.seconds for member in members_of(error) if isinstance(member, RetryAfter)]
    return max(waits, default=0.0)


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
