"""The async runtime: a task for each place in the node-call budget that is in use."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import math
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

from wf_core.machine.journal import Answered
from wf_core.machine.work import Call
from wf_core.runtime.attempts import (
    Retries,
    await_within_timeout,
    hand_back,
    read_result,
    timed_out,
)
from wf_core.runtime.context import Environment, RuntimeContext
from wf_core.storage.recorder import Recorder
from wf_core.values import decode


class Gate(Protocol):
    """A platform's say in when each attempt starts. A call that waits here holds its place."""

    async def enter(self, call: Call) -> None: ...

    def leave(self, call: Call, error: BaseException | None) -> None: ...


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
        self._threads = ThreadPoolExecutor(sys.maxsize, "wf-handler")
        self._on_threads: set[asyncio.Future[Any]] = set()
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
                if not self._tasks and not self.places and (due is None or delay > max_sleep):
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
        if self._on_threads and not self._aborted:
            await asyncio.wait(self._on_threads)
        self._threads.shutdown(wait=not self._aborted)
        self._threads = ThreadPoolExecutor(sys.maxsize, "wf-handler")

    def _fill(self) -> None:
        machine = self._machine
        while self.places < self._budget:
            if self._returning:
                if (turn := self._returning.popleft()).done():
                    continue
                turn.set_result(None)
            elif self._admits and (call := machine.next_call()) is not None:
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
        is_free = self.recorder is None and self._gate is None
        try:
            if yields:
                await asyncio.sleep(0)
            self._last_begun = call
            while is_free or await self._may_start(call):
                started = time.time()
                call.started = call.started or started
                call.attempts += 1
                try:
                    call.result = await self._attempt(call, retries.used if retries else 0, started)
                except Exception as error:
                    machine.now = time.time()
                    retries = retries or Retries(machine, call)
                    delay = retries.delay_after(error)
                    if delay is not None and await self._back_off(call, delay):
                        continue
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
        self._crash = self._crash or crash
        self.stop()

    def _free_place(self) -> None:
        self.places -= 1
        self._fill()

    async def _may_start(self, call: Call) -> bool:
        if self.recorder is not None and (commit := self.recorder.awaited(self.peak)):
            await self._idly(call, self._wait_for(commit))
            if not self._machine.may_pay():
                return False
        if self._gate is not None:
            await self._idly(call, self._gate.enter(call))
            if not self._machine.may_pay():
                self._gate.leave(call, None)
                return False
        return True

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

    async def _attempt(self, call: Call, retry_count: int, started: float) -> tuple[str, Any]:
        handler, timeout = call.step.handler, call.step.timeout
        payload = decode(call.payload)
        context = RuntimeContext(self._environment, call, retry_count)
        if handler.threaded:
            return await self._on_thread(call, lambda: read_result(handler.call(payload, context)))
        failure: BaseException | None = None
        try:
            returned = handler.call(payload, context)
            if type(returned) is not dict and inspect.isawaitable(returned):
                returned = await (await_within_timeout(call, returned) if timeout else returned)
            elif timeout is not None and time.time() - started > timeout:
                raise timed_out(call)  # A blocking call cannot be cut short, only refused.
            return read_result(returned)
        except BaseException as error:
            failure = error
            raise
        finally:
            if self._gate is not None:
                self._gate.leave(call, failure)

    async def _on_thread(self, call: Call, work: Callable[[], tuple[str, Any]]) -> tuple[str, Any]:
        def guarded() -> tuple[str, Any]:
            try:
                return work()
            except StopIteration as error:  # A future cannot carry it, and would never finish.
                raise RuntimeError("the handler raised StopIteration") from error

        def ended(_: object) -> None:
            self._on_threads.discard(thread)
            if self._gate is not None:
                self._gate.leave(call, thread.exception())

        thread = self._loop.run_in_executor(self._threads, contextvars.copy_context().run, guarded)
        self._on_threads.add(thread)
        thread.add_done_callback(ended)
        thread.add_done_callback(lambda _: thread.exception())
        await asyncio.wait([thread], timeout=call.step.timeout)
        if thread.done():
            return thread.result()
        self.places += 1  # The thread keeps this place, while the call gives up its own.
        thread.add_done_callback(lambda _: self._free_place())
        raise timed_out(call)
