"""The attempt loop, which both drivers use to make a call."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from wf_core.bodies.scope import current
from wf_core.errors import RuleError, interrupts_process
from wf_core.machine.effects import Batch, Call
from wf_core.runtime.context import Environment, RuntimeContext
from wf_core.runtime.payloads import call_handler, estimated_tokens, read_result
from wf_core.runtime.rate_limiter import RateLimiter
from wf_core.runtime.retries import delay_after, delay_after_batch
from wf_core.storage.background import BackgroundWriter, CallCounts

if TYPE_CHECKING:
    from wf_core.runtime.spans import Spans


class CallExecutor(ABC):
    """Makes the attempts of a call. A driver supplies only its way of waiting."""

    def __init__(self, environment: Environment, writer: BackgroundWriter | None) -> None:
        self._environment = environment
        self._machine = environment.machine
        self._writer = writer
        self._counts = None if writer is None else writer.calls
        self._spans = environment.spans
        self._variables = contextvars.copy_context()
        database, longest_pause = environment.database, environment.limits.max_retry_wait
        self._rate_limiter = None if database is None else RateLimiter(database, longest_pause)
        # Without anything to wait for, an attempt starts at once.
        self._may_have_to_wait = writer is not None

    def _execute(self, call: Call) -> Coroutine[Any, Any, None]:
        """Set the call's `result` or `error`, or neither if the run stops first."""
        if self._spans is None:
            return self._make_attempts(call)
        return self._make_attempts_in_span(call, self._spans)

    async def _make_attempts_in_span(self, call: Call, spans: Spans) -> None:
        try:
            await self._make_attempts(call)
        finally:
            spans.end_call(call)

    def _variables_for(self, call: Call) -> contextvars.Context:
        variables = self._variables.copy()
        if self._spans is not None:
            self._spans.enter_attempt(call, variables)
        return variables

    async def _make_attempts(self, call: Call) -> None:
        is_threaded, limit = call.step.handler.threaded, call.step.limit
        attempt = self._attempt_on_thread if is_threaded else self._attempt_here
        starts_at_once = not self._may_have_to_wait and not is_threaded and limit is None
        while True:
            try:
                call.estimated_tokens = 0 if limit is None else estimated_tokens(call, limit)
            except RuleError as error:
                self._after_attempt(call, error)
                return
            if not starts_at_once and not await self._may_start(call):
                return
            if not call.attempts and self._is_given_up(call):
                self._attempt_ended(call, None)
                return
            started = time.time()
            call.started = call.started or started
            call.attempts += 1
            attempting = attempt(call, RuntimeContext(self._environment, call), started)
            counts = self._counts
            failure = await (attempting if counts is None else _counted(attempting, counts))
            if failure is None and type(call) is Call:
                return
            delay = self._after_attempt(call, failure)
            if delay is None or not self._machine.may_pay():
                return
            await self._back_off(call, delay)
            if not self._machine.may_pay() or (type(call) is Call and call.frame.is_abandoned):
                return

    def _is_given_up(self, call: Call) -> bool:
        """Whether its body no longer awaits a call. Such elements are taken out of a batch."""
        if isinstance(call, Batch):
            self._end_elements(call, self._is_given_up)
            return not call.elements
        if call.direct is not None and not call.direct.is_wanted():
            call.frame.is_abandoned = True
            return True
        return False

    def _after_attempt(self, call: Call, error: BaseException | None) -> float | None:
        """The seconds until the next attempt, if there is to be one."""
        if not isinstance(call, Batch):
            assert error is not None
            call.last_error = error
            return delay_after(self._environment, call, error)
        delay = delay_after_batch(self._environment, call, error)
        for element in call.elements:
            if call.step.limit and self._rate_limiter and element.last_error and error is None:
                self._rate_limiter.pause_if_asked(call.step.limit, element.last_error)
        self._end_elements(call, _has_ended)
        return delay if call.elements else None

    def _end_elements(self, batch: Batch, is_over: Callable[[Call], bool]) -> None:
        ended = {call: None for call in batch.elements if is_over(call)}
        batch.elements = [call for call in batch.elements if call not in ended]
        self._machine.end_elements(list(ended), self._environment.clock())

    async def _attempt_here(
        self, call: Call, context: RuntimeContext, started: float, begun: Any = None
    ) -> BaseException | None:
        """Call the handler on this thread. Sets the call's result, or gives what was raised.

        `begun` is the awaitable that the handler has returned already, on another thread.
        """
        timeout, variables = call.step.timeout, self._variables_for(call)
        failure: BaseException | None = None
        try:
            variables.run(current.set, context)
            returned = variables.run(call_handler, call, context) if begun is None else begun
            is_coroutine = type(returned) is CoroutineType
            if is_coroutine or (type(returned) is not dict and inspect.isawaitable(returned)):
                returned = await self._await_handler(call, returned, variables)
            elif timeout is not None and time.time() - started > timeout:
                raise timed_out(call)  # A blocking call cannot be cut short, only refused.
            call.result = read_result(call, returned)
        except BaseException as error:
            if self._is_cancellation(call, error) or interrupts_process(error):
                raise
            failure = error
        finally:
            self._attempt_ended(call, failure)
        return failure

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
        return None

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


def _has_ended(call: Call) -> bool:
    return call.result is not None or call.error is not None or call.frame.is_abandoned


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
