"""The attempts of a call, as both drivers make them, and the waits between two attempts."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import math
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from numbers import Real
from types import CoroutineType
from typing import Any, Final

from wf_core.bodies.scope import current
from wf_core.calls.batches import Batch
from wf_core.calls.call import Call
from wf_core.calls.contents import watched
from wf_core.errors import (
    ENDS_CALL,
    STOPS_RUN,
    PermanentError,
    RetryAfter,
    RuleError,
    deciding,
    interrupts_process,
    requested_wait,
    text_of,
    type_and_text,
)
from wf_core.handlers.policies import RateLimit
from wf_core.machine.stops import Stop, StopReason, describe_error, describe_step
from wf_core.runtime.context import Environment, RuntimeContext
from wf_core.runtime.limiter import Limiter
from wf_core.services.errors import Busy, Unusable, signals_of
from wf_core.storage.background import BackgroundWriter, CallCounts
from wf_core.values import shorten
from wf_core.values.hidden import masked
from wf_core.values.hiding import Hiding

FIRST_BACKOFF: Final = 0.2
MAX_BACKOFF: Final = 30.0
MIN_RETRY_AFTER: Final = 0.1
# A busy service that names no time is given as long again as the call has waited, within these.
BUSY_BACKOFF: Final = (1.0, 60.0)
_ATTEMPTS_TRACED: Final = 20
_ATTEMPTS_AVERAGED: Final = 10

# Its own generator, so that retries leave a program's seeded `random` as it was.
_jitter: Final = random.Random()


class CallExecutor(ABC):
    """Makes the attempts of a call. A driver supplies only its way of waiting."""

    def __init__(self, environment: Environment, writer: BackgroundWriter | None) -> None:
        self._environment = environment
        self._context, self._dispatcher = environment.context, environment.dispatcher
        self._scheduler = environment.context.scheduler
        self._writer = writer
        self._counts = None if writer is None else writer.calls
        self._spans = environment.spans
        self._variables = contextvars.copy_context()
        self.limiter = Limiter(environment)
        # When an attempt last began or ended, and how long the latest ones have taken on average.
        self._moved_at = self._usual_seconds = 0.0

    async def _execute(self, call: Call) -> None:
        """Set the call's `result` or `error`, or neither if the run stops first."""
        if call.errand is not None:
            await call.errand(RuntimeContext(self._environment, call))
            return
        step, counts, stats = call.step, self._counts, self._context.stats
        while True:
            try:
                if step.limit is not None:
                    call.estimated_tokens = _estimated_tokens(call, step.limit)
            except RuleError as error:
                if self._after_attempt(call, error, was_paid=False) is None:
                    return
                continue
            if self._may_have_to_wait(call) and not await self._may_start(call):
                return
            if not call.attempts and self._is_given_up(call):
                self._attempt_ended(call, None)
                return
            started = time.time()
            call.started = call.started or started
            call.attempts += 1
            stats.attempts = call.last_attempt = stats.attempts + 1
            stats.attempts_of[step] += call.is_counted
            call.first_attempt = call.first_attempt or call.last_attempt
            attempt = self._attempt_on_thread if step.is_threaded else self._attempt_here
            attempting = attempt(call, RuntimeContext(self._environment, call), started)
            cost_before = call.cost, call.tokens
            stats.running[call] = self._moved_at = started
            try:
                failure = await (attempting if counts is None else _counted(attempting, counts))
            finally:
                del stats.running[call]
            self._moved_at = time.time()
            self._usual_seconds += (
                self._moved_at - started - self._usual_seconds
            ) / _ATTEMPTS_AVERAGED
            if failure is None and step.batch is None:
                return
            delay = self._after_attempt(
                call, failure, was_paid=cost_before != (call.cost, call.tokens)
            )
            if delay is None or not self._dispatcher.may_pay():
                return
            if delay:
                await self._back_off(call, delay)
            if not self._dispatcher.may_pay() or (step.batch is None and call.frame.is_abandoned):
                return

    async def _attempt_here(
        self, call: Call, context: RuntimeContext, started: float, begun: Any = None
    ) -> BaseException | None:
        """Call the handler on this thread. Sets the call's result, or gives what was raised.

        `begun` is the awaitable that the handler has returned already, on another thread.
        """
        timeout, variables = call.step.timeout, self._variables_for(call, context)
        failure: BaseException | None = None
        try:
            returned = variables.run(call.invoke, context) if begun is None else begun
            is_coroutine = type(returned) is CoroutineType
            if is_coroutine or (type(returned) is not dict and inspect.isawaitable(returned)):
                returned = await self._await_handler(call, returned, variables)
            elif timeout is not None and time.time() - started > timeout:
                raise timed_out(call)  # A blocking call cannot be cut short, only refused.
            call.result = call.result_of(returned)
        except BaseException as error:
            if self._is_cancellation(call, error) or interrupts_process(error):
                raise
            failure = error
        finally:
            if failure is not None or call in self.limiter.entered:
                self._attempt_ended(call, failure)
        return failure

    def _variables_for(self, call: Call, context: RuntimeContext) -> contextvars.Context:
        variables = self._variables.copy()
        variables.run(current.set, context)
        if call.contents is not None or call.step.batch is not None:
            variables.run(watched.set, tuple(c.contents for c in call.members() if c.contents))
        if self._spans is not None:
            self._spans.enter_attempt(call, variables)
        return variables

    def _is_given_up(self, call: Call) -> bool:
        """Whether its caller no longer waits for a call. Such elements are taken out of a batch."""
        if type(call) is Batch:
            self._end_elements(call, self._is_given_up)
            return not call.elements
        if call.is_wanted():
            return False
        call.frame.is_abandoned = True
        return True

    def _after_attempt(
        self, call: Call, error: BaseException | None, *, was_paid: bool
    ) -> float | None:
        """The seconds until the next attempt, if there is to be one."""
        if not isinstance(call, Batch):
            assert error is not None
            call.last_error = error
            return _delay_after(self._environment, call, error)
        for element in call.elements if call.attempts else ():
            element.started = element.started or call.started
            element.attempts += 1
            element.first_attempt = element.first_attempt or call.last_attempt
            element.last_attempt = call.last_attempt
        if error is None:
            call.note_success()
        elif not was_paid and _is_refusal(error) and call.split():
            return 0.0
        delay = _delay_after_batch(self._environment, call, error)
        for element in call.elements:
            if element.last_error and error is None:
                self.limiter.pause_shared_limit(element, element.last_error)
        self._end_elements(call, _has_ended)
        if call.elements:
            return delay
        call.take_next_part()
        return 0.0 if call.elements else None

    def _end_elements(self, batch: Batch, is_over: Callable[[Call], bool]) -> None:
        ended = {call: None for call in batch.elements if is_over(call)}
        batch.elements = [call for call in batch.elements if call not in ended]
        self._dispatcher.end_elements(list(ended), self._environment.clock())

    # What a driver supplies.

    def _may_have_to_wait(self, call: Call) -> bool:
        """A quick test. If it says no, the attempt starts at once."""
        return True

    @abstractmethod
    async def _may_start(self, call: Call) -> bool:
        """Wait until an attempt may start. Says whether the run still wants the call."""

    @abstractmethod
    async def _back_off(self, call: Call, delay: float) -> None: ...

    @abstractmethod
    def _await_handler(
        self, call: Call, returned: Awaitable[Any], variables: contextvars.Context
    ) -> Awaitable[Any]:
        """Await what a handler returned, within its timeout and with its context variables."""

    async def _attempt_on_thread(
        self, call: Call, context: RuntimeContext, started: float
    ) -> BaseException | None:
        """Call a threaded handler. A driver that makes one call at a time needs no thread."""
        return await self._attempt_here(call, context, started)

    def _attempt_ended(self, call: Call, error: BaseException | None) -> None:
        self.limiter.leave(call, error)

    def _is_cancellation(self, call: Call, error: BaseException) -> bool:
        """Whether the driver itself has cancelled the call."""
        return False


async def _counted(
    attempt: Awaitable[BaseException | None], counts: CallCounts
) -> BaseException | None:
    began = time.monotonic()
    counts.running += 1
    try:
        failure = await attempt
    finally:
        counts.running -= 1
    if failure is None:
        counts.add_result(time.monotonic() - began)
    return failure


def _is_refusal(error: BaseException) -> bool:
    """Whether the request was wrong as it stood. A part of its batch may then be right."""
    main = deciding(signals_of(error))
    return isinstance(main, PermanentError) and not isinstance(main, Unusable)


def _has_ended(call: Call) -> bool:
    return call.result is not None or call.error is not None or call.frame.is_abandoned


def _estimated_tokens(call: Call, limit: RateLimit) -> int:
    """Raises `RuleError` if the handler's `tokens` function fails, or asks for too many."""
    if limit.tokens is None:
        return 0
    try:
        estimate = call.estimate_tokens()
    except Exception as error:
        raise RuleError(f"its tokens function raised {': '.join(type_and_text(error))}") from error
    if not isinstance(estimate, Real) or not 0 <= float(estimate) < math.inf:
        raise RuleError(f"its tokens function gave {estimate!r:.80}. Have it give a count.")
    tokens = math.ceil(float(estimate))
    if tokens > limit.tokens:
        raise RuleError(
            f'it needs {tokens:,} tokens, and the rate limit "{limit.name}" allows only '
            f"{limit.tokens:,} at once. Send less in one call, or raise the limit."
        )
    return tokens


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


# Decides whether a failed attempt is followed by another, and when.


def _delay_after(environment: Environment, call: Call, error: BaseException) -> float | None:
    """The seconds until the next attempt. None if the call has failed, or has stopped the run."""
    if call.is_final(error):
        call.error = error
        return None
    signals = call.signals_of(error)
    max_wait = environment.limits.max_retry_wait
    main = deciding(list(map(environment.interpret, signals)) if environment.interpret else signals)
    if isinstance(main, STOPS_RUN):
        hidden = call.hidden_in(error)
        reason = shorten(masked(text_of(main), hidden), 2000)
        message = f"{describe_step(call.frame, call.step.id)} stopped it: {reason}"
        environment.context.scheduler.stop(Stop(StopReason.STOP_RUN, message, error, hidden))
        return None
    if isinstance(main, RetryAfter):
        delay = max(main.seconds, MIN_RETRY_AFTER)
        if isinstance(main, Busy) and not main.is_timed:
            shortest, longest = BUSY_BACKOFF
            delay = min(max(call.waited, shortest), longest) * _jitter.uniform(0.5, 1)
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
        delay = max(delay, min(requested_wait(signals), max_wait))
        call.retries_used += 1
    text = shorten(": ".join(describe_error(error, call.hidden_in(error), environment.mask)), 300)
    call.earlier_errors = (*call.earlier_errors[1 - _ATTEMPTS_TRACED :], text)
    call.due = time.time() + delay
    return delay


def _delay_after_batch(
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
        if isinstance(output, BaseException):
            call.last_error, call.hidden_in_batch = output, in_batch.texts_in(output)
            delays.append(_delay_after(environment, call, output))
        else:
            call.last_error, call.result = None, ("ok", output)
    batch.retries_used = max(call.retries_used for call in batch.elements)
    delay = next(filter(None, delays), None)
    if delay is not None:
        # Each element drew its own jitter. The longest of those would always be the same.
        errors = {id(call.last_error): call.last_error for call in batch.elements}.values()
        asked = (requested_wait(batch.signals_of(error)) for error in errors if error)
        delay = max(delay, *(s for s in asked if s <= environment.limits.max_retry_wait), 0)
        batch.due = time.time() + delay
    return delay
