"""Decides whether a failed attempt is followed by another, and when."""

from __future__ import annotations

import random
import time
from typing import Final

from wf_core.compiler.redaction import masked
from wf_core.errors import (
    ENDS_CALL,
    STOPS_RUN,
    RetryAfter,
    deciding,
    members_of,
    requested_wait,
    text_of,
)
from wf_core.machine.effects import Batch, Call
from wf_core.machine.failures import describe_error, describe_step
from wf_core.machine.hiding import Hiding
from wf_core.machine.stops import Stop, StopReason
from wf_core.runtime.context import Environment
from wf_core.values import shorten

FIRST_BACKOFF: Final = 0.2
MAX_BACKOFF: Final = 30.0
MIN_RETRY_AFTER: Final = 0.1
_ATTEMPTS_TRACED: Final = 20

# Its own generator, so that retries leave a program's seeded `random` as it was.
_jitter: Final = random.Random()


def delay_after(environment: Environment, call: Call, error: BaseException) -> float | None:
    """The seconds until the next attempt. None if the call has failed, or has stopped the run."""
    members = members_of(error)
    max_wait = environment.limits.max_retry_wait
    main = deciding(list(map(environment.interpret, members)) if environment.interpret else members)
    if isinstance(main, STOPS_RUN):
        hidden = call.hidden_in(error)
        reason = shorten(masked(text_of(main), hidden), 2000)
        message = f"{describe_step(call.frame, call.step.id)} stopped it: {reason}"
        environment.machine.stop(Stop(StopReason.STOP_RUN, message, error, hidden))
        return None
    if isinstance(main, RetryAfter):
        delay = max(main.seconds, MIN_RETRY_AFTER)
        call.waited += delay
        if call.waited > max_wait:
            call.error = TimeoutError(
                f"the handler {main}, which makes over {max_wait:g} s of waiting in all. "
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
        delay = max(delay, min(requested_wait(error), max_wait))
        call.retries_used += 1
    text = shorten(": ".join(describe_error(error, call.hidden_in(error), environment.mask)), 300)
    call.earlier_errors = (*call.earlier_errors[1 - _ATTEMPTS_TRACED :], text)
    call.due = time.time() + delay
    return delay


def delay_after_batch(
    environment: Environment, batch: Batch, error: BaseException | None
) -> float | None:
    """Give each element its part of an attempt. Those that are to be retried stay together."""
    outputs = [error] * len(batch.elements) if batch.result is None else batch.result[1]
    batch.result, delays = None, []
    has_errors = any(isinstance(output, BaseException) for output in outputs)
    in_batch = Hiding()
    for call in batch.elements if has_errors else ():
        in_batch.add(call.given_texts())
    for call, output in zip(batch.elements, outputs, strict=True):
        call.started, call.attempts = batch.started, batch.attempts
        if isinstance(output, BaseException):
            call.last_error, call.hidden_in_batch = output, in_batch.texts_in(output)
            delays.append(delay_after(environment, call, output))
        else:
            call.last_error, call.result = None, ("ok", output)
    batch.retries_used = max(call.retries_used for call in batch.elements)
    delay = next(filter(None, delays), None)
    if delay is not None:
        # Each element drew its own jitter. The longest of those would always be the same.
        asked = (requested_wait(call.last_error) for call in batch.elements if call.last_error)
        delay = max(delay, *(s for s in asked if s <= environment.limits.max_retry_wait), 0)
        batch.due = time.time() + delay
    return delay
