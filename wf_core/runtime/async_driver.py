"""The async runtime: a task for each place in the node-call budget that is in use."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Awaitable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from types import CoroutineType
from typing import Any, Final, Protocol

from wf_core.journal.records import Answered
from wf_core.machine.work import Call
from wf_core.runtime.attempts import (
    Retries,
    await_within_timeout,
    hand_back,
    interrupts_process,
    payload_of,
    read_result,
    timed_out,
    with_variables,
)
from wf_core.runtime.context import Environment, RuntimeContext
from wf_core.runtime.threads import CallThreads
from wf_core.storage.recorder import Recorder

log = logging.getLogger(__name__)

# A thread that has timed out keeps its place for as long again as its timeout, and at least this.
MIN_THREAD_GRACE_SECONDS: Final = 2.0
_THREAD_POLL_SECONDS: Final = 0.005


class Gate(Protocol):
    """A platform's say in when each attempt starts. A call that waits here holds its place."""

    async def enter(self, call: Call) -> None: ...

    def leave(self, call: Call, error: BaseException | None) -> None: ...

    def paused_until(self, call: Call) -> float:
        """The time before which the call's handler has asked not to be called."""


class AsyncDriver:
    def __init__(self, environment: Environment, gate: Gate | None = None) -> None:
        self.places = 0
        self.peak = 0
        self.is_running = False
        self._environment = environment
        self._machine = environment.machine
        self._budget = self._machine.limits.max_active_calls or sys.maxsize
        self.recorder: Recorder | None = None
        self._gate = gate
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._tasks: dict[Call, asyncio.Task[None]] = {}
        # Calls that are between attempts, which a run that is ending need not wait for.
        self._idle: set[Call] = set()
        self._returning: deque[asyncio.Future[None]] = deque()
        self._threads = CallThreads()
        self._line_for_thread = asyncio.Lock()
        self._timed_out: set[asyncio.Future[Any]] = set()
        self._variables = contextvars.copy_context()
        self._flushing: tuple[Future[None], asyncio.Future[None]] | None = None
        self._last_begun: Call | None = None
        self._wakes_at = math.inf
        self._crash: BaseException | None = None
        self._admits = True
        self._aborted = False

    async def run(self, max_sleep: float = math.inf) -> None:
        """Drive the machine until nothing can move, or only after more than `max_sleep` seconds."""
        machine = self._machine
        self.is_running = True
        try:
            while not self._aborted:
                if self._crash is not None:
                    raise self._crash
                machine.now = time.time()
                machine.tick()
                self._fill()
                due = machine.next_due()
                self._wakes_at = math.inf if due is None else due
                delay = self._wakes_at - time.time()
                is_idle = not self._tasks and machine.scheduler.first_call() is None
                if is_idle and (due is None or delay > max_sleep):
                    return
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if due is None else delay):
                        await self._changed.wait()
        finally:
            self.is_running = False
            await self._cancel_calls()

    def answer(self, answers: Iterable[Answered]) -> None:
        self._machine.now = time.time()
        for answer in answers:
            self._machine.answer(answer)
        self._changed.set()

    def idle_until(self) -> float | None:
        """If all that the run does is wait for times, the first of those. Otherwise None."""
        machine, gate = self._machine, self._gate
        if not self.is_running or machine.scheduler.closed or len(self._idle) < len(self._tasks):
            return None
        dues = [max(call.due, gate.paused_until(call) if gate else 0) for call in self._tasks]
        if (due := machine.next_due()) is not None:
            dues.append(due)
        return min(dues) if dues and min(dues) > time.time() and not self._timed_out else None

    def put_aside(self, until: float) -> None:
        self._machine.put_aside(until)
        self._changed.set()

    def stop(self) -> None:
        """Start nothing more, and let the calls in flight finish."""
        self._machine.stop()
        self._changed.set()

    def drain(self) -> None:
        """Start no new call, and stop once those that have begun have had all their attempts."""
        self._admits = False
        self._changed.set()

    def abort(self) -> None:
        """Give up the calls in flight too. A handler on a thread cannot be, so it is left."""
        self._aborted = True
        self.stop()

    async def _cancel_calls(self) -> None:
        if self._tasks:
            self._machine.stop()
            for task in self._tasks.values():
                task.cancel()
            await asyncio.wait(list(self._tasks.values()))
        for thread in self._timed_out:
            thread.cancel()
        self._threads.shutdown()
        self._threads = CallThreads()

    def _fill(self) -> None:
        machine = self._machine
        while self.places < self._budget:
            if self._returning:
                if (turn := self._returning.popleft()).done():
                    continue
                turn.set_result(None)
            elif self._admits and self.is_running and (call := machine.next_call()) is not None:
                self._tasks[call] = self._loop.create_task(self._work(call))
            else:
                break
            self.places += 1
        if self.places > self.peak:
            self.peak = self.places
        if not self._admits and not self._tasks:
            machine.stop()
        while self._idle and machine.scheduler.closed:
            self._tasks[self._idle.pop()].cancel()
        if not self._tasks or (machine.next_due() or math.inf) < self._wakes_at:
            self._changed.set()

    async def _work(self, call: Call) -> None:
        """Keeps its place from one call to the next, which then starts with no delay."""
        task, machine = self._tasks[call], self._machine
        await self._make(call, yields=False)
        while True:
            del self._tasks[call]
            keeps_place = self._admits and self.places <= self._budget and not self._returning
            if task.cancelling() or not keeps_place or (following := machine.next_call()) is None:
                return self._free_place()
            # If no call has begun since the last one here, that may never have let the loop run.
            yields, call = self._last_begun is call, following
            self._tasks[call] = task
            self._fill()
            await self._make(call, yields=yields)

    async def _make(self, call: Call, *, yields: bool) -> None:
        """Holds a place in the budget, except during back-off."""
        machine = self._machine
        retries: Retries | None = None
        threaded = call.step.handler.threaded
        attempt = self._attempt_on_thread if threaded else self._attempt
        is_free = self.recorder is None and self._gate is None and not threaded
        try:
            if yields:
                await asyncio.sleep(0)
            self._last_begun = call
            while is_free or await self._may_start(call):
                started = time.time()
                call.started = call.started or started
                call.attempts += 1
                context = RuntimeContext(self._environment, call)
                if (error := await attempt(call, context, started)) is None:
                    break
                machine.now = time.time()
                retries = retries or Retries(self._environment, call)
                delay = retries.delay_after(error)
                if delay is None or not await self._back_off(call, delay):
                    break
        except asyncio.CancelledError:
            if not machine.scheduler.closed:
                call.error = RuntimeError("the handler was cancelled. Let it finish, or raise.")
        except BaseException as crash:
            self._abandon(crash)
        try:
            machine.now = time.time()
            hand_back(machine, call, retries)
        except BaseException as crash:
            self._abandon(crash)

    def _abandon(self, crash: BaseException) -> None:
        self._crash = crash if self._crash is None else self._crash
        self.stop()

    def _free_place(self) -> None:
        self.places -= 1
        self._fill()

    async def _may_start(self, call: Call) -> bool:
        """Wait for the store, the gate and a thread. Says whether the run still wants the call."""
        machine, recorder, gate = self._machine, self.recorder, self._gate
        while True:
            if recorder is not None and (commit := recorder.awaited(self.peak)):
                await self._idly(call, self._wait_for(commit))
                if not machine.may_pay():
                    return False
            if gate is not None:
                await self._idly(call, gate.enter(call))
            has_thread = not call.step.handler.threaded or self._threads.has_free_thread()
            is_stalled = recorder is not None and recorder.is_stalled
            is_wanted = machine.may_pay()
            if is_wanted and has_thread and not is_stalled:
                return True
            self._leave_gate(call, None)
            if not is_wanted:
                return False
            if not has_thread:
                await self._idly(call, self._wait_for_thread())

    async def _wait_for_thread(self) -> None:
        """The limit on threads may be the whole container's, so nothing says when there is room."""
        async with self._line_for_thread:
            while not self._threads.has_free_thread():
                await asyncio.sleep(_THREAD_POLL_SECONDS)

    def _leave_gate(self, call: Call, error: BaseException | None) -> None:
        if self._gate is not None:
            self._gate.leave(call, error)

    async def flush(self) -> None:
        """Wait until all that has happened so far is stored."""
        if self.recorder is not None:
            await self._wait_for(self.recorder.flush())

    async def _wait_for(self, commit: Future[None]) -> None:
        if self._flushing is None or self._flushing[0] is not commit:
            self._flushing = commit, asyncio.wrap_future(commit)
        await asyncio.shield(self._flushing[1])

    async def _idly(self, call: Call, awaitable: Awaitable[None]) -> None:
        self._idle.add(call)
        if self._machine.scheduler.closed:
            self._changed.set()
        try:
            await awaitable
        finally:
            self._idle.discard(call)

    async def _back_off(self, call: Call, delay: float) -> bool:
        """Wait without a place, then take one ahead of new calls. Says whether to try again."""
        if not self._machine.may_pay():
            return False
        turn = self._loop.create_future()

        def queue_up() -> None:
            self._returning.append(turn)
            self._fill()

        timer = self._loop.call_later(delay, queue_up)
        self._free_place()
        try:
            await self._idly(call, turn)
        finally:
            timer.cancel()
            if turn.cancelled():
                self.places += 1  # So that it leaves as every call does.
        return self._machine.may_pay() and not call.frame.abandoned

    async def _attempt(
        self, call: Call, context: RuntimeContext, started: float
    ) -> BaseException | None:
        """Sets the call's result, or gives what the handler raised."""
        timeout, variables = call.step.timeout, self._variables.copy()
        failure: BaseException | None = None
        try:
            returned = variables.run(call.step.handler.call, payload_of(call), context)
            if type(returned) is not dict and inspect.isawaitable(returned):
                if timeout is not None or not isinstance(returned, CoroutineType):
                    returned = await_within_timeout(call, returned)
                returned = await with_variables(variables, returned)
            elif timeout is not None and time.time() - started > timeout:
                raise timed_out(call)  # A blocking call cannot be cut short, only refused.
            call.result = read_result(call.step, returned)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and self._tasks[call].cancelling():
                raise
            if interrupts_process(error):
                raise
            failure = error
        finally:
            self._leave_gate(call, failure)
        return failure

    async def _attempt_on_thread(
        self, call: Call, context: RuntimeContext, started: float
    ) -> BaseException | None:
        def work() -> tuple[str, Any] | BaseException:
            try:
                return read_result(call.step, call.step.handler.call(payload_of(call), context))
            except BaseException as error:  # An asyncio future cannot carry every kind.
                return error

        timeout, job = call.step.timeout, self._threads.submit(self._variables.copy().run, work)
        ended = asyncio.wrap_future(job)
        try:
            await asyncio.wait([ended], timeout=timeout)
        except asyncio.CancelledError:
            # A thread cannot be cancelled, so its call is paid for, and its result is wanted.
            if not self._aborted:
                await asyncio.wait([ended], timeout=timeout and started + timeout - time.time())
            if not job.done():
                ended.cancel()
                raise
        if not job.done():
            self._hold_place_for(call, ended)
            return timed_out(call)
        if isinstance(result := job.result(), BaseException):
            self._leave_gate(call, result)
            return result
        self._leave_gate(call, None)
        call.result = result
        return None

    def _hold_place_for(self, call: Call, thread: asyncio.Future[Any]) -> None:
        """A thread that has timed out is still in flight. It may never end, so it is given up."""

        def release(_thread: object) -> None:
            timer.cancel()
            self._timed_out.discard(thread)
            if thread.cancelled():
                log.warning(
                    'A thread of "%s" has timed out and still runs. The run goes on without it. '
                    "Give the handler's own requests a timeout.",
                    call.step.handler_name,
                )
            self._leave_gate(call, None)
            self._free_place()

        self.places += 1
        self._timed_out.add(thread)
        grace = max(call.step.timeout or 0, MIN_THREAD_GRACE_SECONDS)
        timer = self._loop.call_later(grace, thread.cancel)
        thread.add_done_callback(release)
