"""What both drivers do with one attempt: read its result, and decide whether another follows."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable
from typing import Any, Final

from wf_core.errors import PermanentError, RetryAfter, RuleError, StopRun
from wf_core.machine.failures import describe_error, place_of
from wf_core.machine.limits import Stop
from wf_core.machine.machine import Machine
from wf_core.machine.work import Call
from wf_core.models.results import NodeResult
from wf_core.values import shorten, to_json

FIRST_BACKOFF: Final = 0.2
MAX_BACKOFF: Final = 30.0
MIN_RETRY_AFTER: Final = 0.1
_ATTEMPTS_TRACED: Final = 20
_ENVELOPE: Final = frozenset({"outcome", "output"})

# Its own generator, so that retries leave a program's seeded `random` as it was.
_jitter: Final = random.Random()


def read_result(returned: Any) -> tuple[str, Any]:
    """The outcome, and the output in its JSON form."""
    outcome, output = "ok", returned
    if isinstance(returned, dict):
        if isinstance(returned.get("outcome"), str) and returned.keys() <= _ENVELOPE:
            outcome, output = returned["outcome"], returned.get("output")
    elif isinstance(returned, NodeResult):
        outcome, output = returned.outcome, returned.output
    return str.__str__(outcome), {} if output is None else to_json(output, "output")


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


class Retries:
    """The attempts of one call, from its first error on."""

    def __init__(self, machine: Machine, call: Call) -> None:
        self._machine = machine
        self._call = call
        self._waited = 0.0
        self.used = 0
        self.last_error: Exception | None = None

    def delay_after(self, error: Exception) -> float | None:
        """How long to wait for the next attempt. None if the call has failed or the run stops."""
        machine, call = self._machine, self._call
        self.last_error = error
        if isinstance(error, StopRun):
            reason = shorten(str(error), 2000)
            place = place_of(call.frame, call.step.id)
            machine.stop(Stop("stop_run", f"{place} stopped it: {reason}", error))
            return None
        if isinstance(error, RetryAfter):
            delay = max(error.seconds, MIN_RETRY_AFTER)
            self._waited += delay
            if self._waited > (most := machine.limits.max_retry_wait):
                call.error = TimeoutError(
                    f"the handler {error}, which makes over {most:g} s of waiting in all. "
                    "Call it less often, or raise max_retry_wait."
                )
                call.error.__cause__ = error
                return None
        elif isinstance(error, PermanentError | RuleError) or self.used >= call.step.retries:
            call.error = error
            return None
        else:
            delay = min(FIRST_BACKOFF * 2 ** min(self.used, 20), MAX_BACKOFF)
            delay *= _jitter.uniform(0.5, 1)
            self.used += 1
        text = shorten(": ".join(describe_error(error)), 300)
        call.earlier_errors = (*call.earlier_errors[1 - _ATTEMPTS_TRACED :], text)
        return delay


def hand_back(machine: Machine, call: Call, retries: Retries | None) -> None:
    if call.result is not None or call.error is not None:
        machine.finish_call(call)
    else:
        machine.drop_call(call, retries.last_error if retries else None)
