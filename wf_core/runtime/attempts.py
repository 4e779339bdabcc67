"""What both drivers do with one attempt: read its result, and decide whether another follows."""

from __future__ import annotations

import asyncio
import contextvars
import random
import signal
import traceback
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Final

from wf_core.compiler.plan import CallStep
from wf_core.compiler.redaction import masked
from wf_core.errors import RetryAfter
from wf_core.errors.reading import (
    ENDS_CALL,
    STOPS_RUN,
    deciding,
    members_of,
    requested_wait,
    text_of,
)
from wf_core.handlers.results import NodeResult
from wf_core.machine.failures import describe_error, hidden_from, place_of
from wf_core.machine.limits import Stop
from wf_core.machine.machine import Machine
from wf_core.machine.work import Call
from wf_core.runtime.context import Environment
from wf_core.values import Json, decode, shorten
from wf_core.values.conversion import to_json
from wf_core.values.notes import with_notes

FIRST_BACKOFF: Final = 0.2
MAX_BACKOFF: Final = 30.0
MIN_RETRY_AFTER: Final = 0.1
_ATTEMPTS_TRACED: Final = 20
_ENVELOPE: Final = frozenset({"outcome", "output"})

# Its own generator, so that retries leave a program's seeded `random` as it was.
_jitter: Final = random.Random()


def payload_of(call: Call) -> Json:
    """A fresh copy for each attempt. Only a handler with type hints can use the notes."""
    payload: Json = decode(call.payload)
    return with_notes(payload, call.notes) if call.notes and call.step.handler.typed else payload


def read_result(step: CallStep, returned: Any) -> tuple[str, Any]:
    """The outcome, and the output in its JSON form."""
    outcome, output = "ok", returned
    if isinstance(returned, dict):
        if "outcome" in returned and _routes(step, returned):
            outcome, output = returned["outcome"], returned.get("output", {})
    elif isinstance(returned, NodeResult):
        outcome, output = returned.outcome, returned.output
    if step.handler.typed is not None:
        return str.__str__(outcome), step.handler.typed.store(output)
    return str.__str__(outcome), {} if output is None else to_json(output, "output")


def _routes(step: CallStep, returned: Json) -> bool:
    """Whether a dict that has the key `outcome` picks an edge, and is not just data."""
    outcome, typed = returned["outcome"], step.handler.typed
    if not isinstance(outcome, str) or not returned.keys() <= _ENVELOPE:
        return False
    if typed is not None and typed.wraps_result:
        return False
    is_whole_envelope = "output" in returned
    if outcome in step.links:
        return is_whole_envelope or typed is None or list(step.links) != ["ok"]
    # It fails as an undeclared outcome if it cannot be meant as data, or if data could not go on.
    return (is_whole_envelope and typed is None) or "ok" not in step.links


def timed_out(call: Call) -> TimeoutError:
    return TimeoutError(
        f'the handler "{call.step.handler_name}" took over {call.step.timeout:g} s. '
        "Raise timeout_seconds, or give the step retries."
    )


async def await_within_timeout(call: Call, awaitable: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(call.step.timeout) as timeout:
            return await awaitable
    except TimeoutError as error:
        if timeout.expired():
            raise timed_out(call) from error
        raise


@types.coroutine
def with_variables(
    variables: contextvars.Context, coroutine: Coroutine[Any, Any, Any]
) -> Generator[Any, Any, Any]:
    """Await a coroutine with its own context variables. A task for each would cost more."""
    resume: Callable[[Any], Any] = coroutine.send
    given: Any = None
    while True:
        try:
            awaited = variables.run(resume, given)
        except StopIteration as done:
            return done.value
        try:
            resume, given = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, given = coroutine.throw, error


def interrupts_process(error: BaseException) -> bool:
    """Whether it is no fault of the handler's: Ctrl-C, or what a signal raised inside its code."""
    if isinstance(error, Exception):
        return False
    if any(isinstance(member, KeyboardInterrupt) for member in members_of(error)):
        return True
    on_signal = {getattr(signal.getsignal(s), "__code__", None) for s in signal.valid_signals()}
    return any(frame.f_code in on_signal for frame, _ in traceback.walk_tb(error.__traceback__))


class Retries:
    """The attempts of one call, from its first error on."""

    def __init__(self, environment: Environment, call: Call) -> None:
        self._machine = environment.machine
        self._interpret = environment.interpret
        self._call = call
        self.last_error: BaseException | None = None

    def delay_after(self, error: BaseException) -> float | None:
        """How long to wait for the next attempt. None if the call has failed or the run stops."""
        machine, call, members = self._machine, self._call, members_of(error)
        self.last_error, hidden = error, hidden_from(call)
        main = deciding(list(map(self._interpret, members)) if self._interpret else members)
        if isinstance(main, STOPS_RUN):
            reason = shorten(masked(text_of(main), hidden), 2000)
            place = place_of(call.frame, call.step.id)
            machine.stop(Stop("stop_run", f"{place} stopped it: {reason}", error, hidden))
            return None
        if isinstance(main, RetryAfter):
            delay = max(main.seconds, MIN_RETRY_AFTER)
            call.waited += delay
            if call.waited > (most := machine.limits.max_retry_wait):
                call.error = TimeoutError(
                    f"the handler {main}, which makes over {most:g} s of waiting in all. "
                    "Call it less often, or raise max_retry_wait."
                )
                call.error.__cause__ = error
                return None
        elif isinstance(main, ENDS_CALL) or call.retries_used >= call.step.retries:
            call.error = error
            return None
        else:
            delay = min(FIRST_BACKOFF * 2 ** min(call.retries_used, 20), MAX_BACKOFF)
            delay *= _jitter.uniform(0.5, 1)
            delay = max(delay, min(requested_wait(error), machine.limits.max_retry_wait))
            call.retries_used += 1
        text = shorten(": ".join(describe_error(error, hidden, machine.mask)), 300)
        call.earlier_errors = (*call.earlier_errors[1 - _ATTEMPTS_TRACED :], text)
        call.due = machine.now + delay
        return delay


def hand_back(machine: Machine, call: Call, retries: Retries | None) -> None:
    if call.result is not None or call.error is not None:
        machine.finish_call(call)
    else:
        machine.drop_call(call, retries.last_error if retries else None)
