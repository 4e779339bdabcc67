"""The async driver: it overlaps calls, and keeps the number in flight within the budget.

Each call runs in an asyncio task of its own. It is not the task of the body that awaits the call,
so a call that has started runs to its end and is recorded, even if that body is cancelled. No task
is used for a second call: handlers tie things to their task, such as a timeout or a session.
"""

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
from typing import Any, Final

from wf_core.calls.call import Call
from wf_core.calls.contents import watched
from wf_core.jobs.client import JobClient
from wf_core.journal.records import Answered
from wf_core.loops.loop import Loop
from wf_core.machine.stops import Stop, StopReason
from wf_core.runtime.attempts import CallExecutor, await_within_timeout, timed_out
from wf_core.runtime.context import Environment, RuntimeContext, running_drivers
from wf_core.runtime.event_loop import CallThreads, Collector, with_variables
from wf_core.runtime.notices import Notices
from wf_core.storage.background import BackgroundWriter

log = logging.getLogger(__name__)

# A thread that has timed out counts as in flight for its timeout again, and at least this long.
MIN_THREAD_GRACE_SECONDS: Final = 2.0
# How long a batch that has stopped growing waits for anything but a call in flight.
BATCH_PATIENCE_SECONDS: Final = 1.0
# It waits for calls in flight until none has begun or ended for so many times as long as an attempt
# usually takes. That wait is kept within these seconds.
_STUCK_AFTER_ATTEMPTS: Final = 3
STUCK_SECONDS: Final = (2.0, 60.0)
REPLAY_PATIENCE_SECONDS: Final = 30.0
_THREAD_POLL_SECONDS: Final = 0.005
# With more calls in flight than this, the garbage collector runs less often.
MANY_CALLS: Final = 500


class AsyncDriver(CallExecutor):
    """A call in back-off keeps its task, but is not in flight."""

    def __init__(self, environment: Environment, writer: BackgroundWriter | None) -> None:
        super().__init__(environment, writer)
        # The calls that count against the budget: those that run, or wait for a limit or the store.
        self.in_flight = 0
        self.peak = 0
        self.is_running = False
        self._budget = environment.limits.max_active_calls or sys.maxsize
        self._last_wait = self._wait_until_saved if writer and writer.is_strict else None
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._tasks: dict[Call, asyncio.Task[None]] = {}
        # Calls that are between attempts, which a run that is ending need not wait for.
        self._idle: set[Call] = set()
        self._backing_off = 0
        self._returning: deque[asyncio.Future[None]] = deque()
        self._threads = CallThreads()
        self._line_for_thread = asyncio.Lock()
        self._timed_out: set[asyncio.Future[Any]] = set()
        self._commits: dict[Future[None], asyncio.Event] = {}
        self._wakes_at = math.inf
        self._sends_at: float | None = None
        self._crash: BaseException | None = None
        self._admits = True
        self._collector = Collector()
        self._notices = Notices(environment.context.stats, environment.mask)
        self._aborted = False
        self._now = environment.clock
        self._database, self._cache = environment.database, environment.cache
        if self._database is not None:
            self._database.on_change = self._database_has_answered
        self._bodies = environment.bodies
        self._jobs: JobClient | None = None if self._bodies is None else self._bodies.jobs
        self._replays_at = math.inf
        if self._bodies is not None:
            self._bodies.on_change, self._bodies.start_now = self._fill, self._start_now

    async def run(self, max_sleep: float = math.inf) -> None:
        """Drive the run until nothing can move, or only after more than `max_sleep` seconds."""
        context, scheduler = self._context, self._scheduler
        self.is_running = True
        self._notices.start(self._loop)
        running_drivers.add(self)
        try:
            while not self._aborted:
                self._raise_crash()
                context.tick(self._now())
                self._fill()
                self._serve_jobs()
                self._stop_if_replay_is_due()
                due = context.next_due()
                self._sends_at = send_at = self._time_to_send_batches(due)
                if send_at is not None and send_at <= self._now():
                    self._dispatcher.batches.send_all()
                    continue
                if send_at is None and self._has_run_sample() and not self._has_live_work():
                    if self._bodies is None or not await self._bodies.settle():
                        scheduler.stop(Stop(StopReason.SAMPLE))
                    continue
                is_idle = not self._has_live_work() and not self._bodies_may_move()
                if send_at is not None:
                    is_idle, due = False, min(send_at, due or send_at)
                self._wakes_at = math.inf if due is None else due
                delay = self._wakes_at - self._now()
                # However soon a poll is due, its job may take hours.
                is_polling = (
                    max_sleep < math.inf and self._jobs is not None and self._jobs.is_waiting
                )
                if is_idle and (due is None or delay > max_sleep or is_polling):
                    break
                self._changed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if due is None else delay):
                        await self._changed.wait()
            if self._bodies is not None and scheduler.stopped:
                await self._bodies.settle()  # They take the results of the last calls.
            self._raise_crash()
            await self._finish_in_database()
        finally:
            self.is_running = False
            self._notices.stop()
            self._collector.restore()
            try:
                await self._cancel_calls()
            finally:
                running_drivers.discard(self)

    def _has_run_sample(self) -> bool:
        """Whether the sampled loops have ended. Work that is under way may still reach more."""
        loops = self._context.stats.sampled_loops
        return bool(loops) and not self._scheduler.stopped and all(each.has_ended for each in loops)

    def _has_live_work(self) -> bool:
        return self._has_calls() or (self._jobs is not None and self._jobs.is_busy)

    def _has_calls(self) -> bool:
        return bool(self._tasks or self._scheduler.first_call() or self._is_reading_cache())

    def _serve_jobs(self) -> None:
        if self._jobs is not None and self._jobs.is_used and self._bodies is not None:
            may_grow = self._has_calls() or self._dispatcher.batches.grew_at() is not None
            self._jobs.serve(is_quiet=not may_grow and not self._bodies.is_busy())

    def _stop_if_replay_is_due(self) -> None:
        """What is under way ends first. A body that never rests is waited for only so long."""
        if not self._context.wants_replay or self._has_live_work():
            return
        if self._dispatcher.batches.grew_at() is not None or (
            self._jobs and self._jobs.jobs.filling
        ):
            return
        self._replays_at = min(self._replays_at, self._now() + REPLAY_PATIENCE_SECONDS)
        if self._bodies is None or not self._bodies.is_busy() or self._now() >= self._replays_at:
            self._context.stop_if_replay_is_wanted()

    def _time_to_send_batches(self, next_due: float | None) -> float | None:
        """When the batches that are filling should start, unless they grow before that.

        A call in flight may add to them, but may also hang. So may a back-off, a wait or a sleep.
        """
        grew_at = self._dispatcher.batches.grew_at()
        if grew_at is None:
            return None
        if self.in_flight or self._is_reading_cache():
            shortest, longest = STUCK_SECONDS
            patience = max(_STUCK_AFTER_ATTEMPTS * self._usual_seconds, shortest)
            is_waiting = (
                self._is_reading_cache()
                or len(self._context.stats.running) < len(self._tasks) - self._backing_off
            )
            quiet = 0 if is_waiting else time.time() - self._moved_at
            return min(max(grew_at, self._now() - quiet) + patience, grew_at + longest)
        latest = grew_at + BATCH_PATIENCE_SECONDS
        is_body_busy = self._bodies is not None and self._bodies.is_busy()
        may_grow = self._tasks or is_body_busy or (next_due is not None and next_due < latest)
        return latest if may_grow else grew_at

    def _is_reading_cache(self) -> bool:
        return self._cache is not None and self._cache.is_busy

    def _database_has_answered(self) -> None:
        self._fill()
        self._changed.set()

    async def _finish_in_database(self) -> None:
        """An aborted run has no time to wait for the database. Its resume writes the rest."""
        self.is_running = False
        if self._database is None or self._cache is None or self._aborted:
            return
        self._cache.serve(is_last=True)
        while self._database.is_busy and not self._aborted:
            self._changed.clear()
            await self._changed.wait()
        self._raise_crash()

    def _bodies_may_move(self) -> bool:
        return self._bodies is not None and not self._scheduler.stopped and self._bodies.find_work()

    def _raise_crash(self) -> None:
        if self._crash is not None:
            raise self._crash
        if self._bodies is not None and self._bodies.crash is not None:
            raise self._bodies.crash
        if self._database is not None and self._database.crash is not None:
            raise self._database.crash

    def answer(self, answers: Iterable[Answered]) -> None:
        for answer in answers:
            self._context.answer(answer, self._now())
        self._changed.set()

    def held_back_by(self) -> list[str]:
        """What keeps further calls from starting, if any are ready to. Each hides the next."""
        if self._writer is not None and self._writer.holds_calls_back:
            return ["store"]
        if self.limiter.waiting:
            return ["limit"]
        if self.in_flight >= self._budget and (self._returning or self._scheduler.first_call()):
            return ["budget"]
        loops = (frame.waiting_for for frame in self._context.stats.open_frames)
        windows = (loop.window for loop in loops if isinstance(loop, Loop) and loop.window)
        is_full = (
            w.active >= w.max_active and (w.returning or w.has_item_to_add()) for w in windows
        )
        return ["max_active"] if any(is_full) else []

    def idle_until(self) -> float | None:
        """If all that the run does is wait for times, the first of those. Otherwise None."""
        if not self.is_running or self._scheduler.stopped or len(self._idle) < len(self._tasks):
            return None
        if self._is_reading_cache() or (self._bodies is not None and self._bodies.is_busy()):
            return None
        if self._dispatcher.batches.grew_at() is not None or (
            self._jobs and self._jobs.jobs.filling
        ):
            return None
        dues = [max(call.due, self.limiter.paused_until(call)) for call in self._tasks]
        due = self._context.next_due()
        if due is not None:
            dues.append(due)
        return min(dues) if dues and min(dues) > time.time() and not self._timed_out else None

    def suspend(self, until: float) -> None:
        """Stop, as nothing can move before this time. Calls between attempts go on after it."""
        self._scheduler.stop(Stop(StopReason.IDLE, until=until))
        self._changed.set()

    def stop(self) -> None:
        """Start nothing more, and let the calls in flight finish."""
        self._scheduler.stop(Stop(StopReason.REQUESTED))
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
            self._scheduler.stop(Stop(StopReason.REQUESTED))
            for task in self._tasks.values():
                task.cancel()
            await asyncio.wait(list(self._tasks.values()))
        if self._database is not None:
            await self._database.cancel()
        for thread in self._timed_out:
            thread.cancel()
        self._threads.shutdown()
        self._threads = CallThreads()

    def _fill(self) -> None:
        """Start calls up to the budget: first those that come back from back-off."""
        scheduler, may_admit = self._scheduler, self._admits and self.is_running
        while self.in_flight < self._budget:
            if self._returning:
                if not (turn := self._returning.popleft()).done():
                    turn.set_result(None)
                    self.in_flight += 1
                    self.peak = max(self.peak, self.in_flight)
            elif (
                may_admit and scheduler.live and (call := self._dispatcher.next_call()) is not None
            ):
                self._start_task(call)
            else:
                break
        if self._cache is not None and self._cache.run.is_used and self.is_running:
            self._cache.serve(is_last=False)
        if not self._admits and not self._tasks:
            scheduler.stop(Stop(StopReason.REQUESTED))
        while self._idle and scheduler.stopped is not None:
            self._tasks[self._idle.pop()].cancel()
        has_earlier_wait = bool(
            scheduler.timers and (self._context.next_due() or math.inf) < self._wakes_at
        )
        has_new_batch = self._sends_at is None and self._dispatcher.batches.is_filling
        if self._jobs is not None and self._jobs.is_used and not has_earlier_wait:
            has_earlier_wait = (self._jobs.next_due() or math.inf) < self._wakes_at
        if not self.in_flight or not self._tasks or has_earlier_wait or has_new_batch:
            self._changed.set()

    def _start_now(self, call: Call) -> bool:
        has_room = self.in_flight < self._budget and not self._returning
        if has_room and self._admits and self.is_running and self._dispatcher.start_now(call):
            self._start_task(call)
            return True
        return False

    def _start_task(self, call: Call) -> None:
        variables = self._variables.copy()
        self._tasks[call] = asyncio.Task(self._make(call), loop=self._loop, context=variables)
        self.in_flight += 1
        if self.in_flight > self.peak:
            self.peak = self.in_flight
            if self.peak > MANY_CALLS:
                self._collector.slow_down()

    async def _make(self, call: Call) -> None:
        try:
            await self._execute(call)
        except asyncio.CancelledError:
            for each in call.unfinished() if self._scheduler.stopped is None else ():
                each.error = RuntimeError("the handler was cancelled. Let it finish, or raise.")
        except BaseException as crash:
            self._stop_for_crash(crash)
        try:
            if self._spans is not None:
                self._spans.end_call(call)
            self._dispatcher.end_call(call, self._now())
        except BaseException as crash:
            self._stop_for_crash(crash)
        del self._tasks[call]
        self._leave_budget()

    def _stop_for_crash(self, crash: BaseException) -> None:
        self._crash = crash if self._crash is None else self._crash
        self.stop()

    def _leave_budget(self) -> None:
        self.in_flight -= 1
        self._fill()

    def _may_have_to_wait(self, call: Call) -> bool:
        step, writer = call.step, self._writer
        if step.is_threaded or self.limiter.applies_to(step):
            return True
        if writer is None:
            return False
        return writer.commit_to_wait_for(self.peak) is not None or not self._dispatcher.may_pay()

    async def _may_start(self, call: Call) -> bool:
        dispatcher, writer = self._dispatcher, self._writer
        while True:
            commit = None if writer is None else writer.commit_to_wait_for(self.peak)
            if commit is not None:
                await self._wait_as_idle(call, self._wait_for(commit))
                if not dispatcher.may_pay():
                    return False
            if self.limiter.applies_to(call.step):
                await self._wait_as_idle(call, self.limiter.enter(call, self._last_wait))
            has_thread = not call.step.is_threaded or self._threads.has_free_thread()
            is_stalled = writer is not None and writer.is_stalled
            is_wanted = dispatcher.may_pay()
            if is_wanted and has_thread and not is_stalled:
                return True
            self._attempt_ended(call, None)
            if not is_wanted:
                return False
            if not has_thread:
                await self._wait_as_idle(call, self._wait_for_thread())

    async def _wait_until_saved(self) -> None:
        """Other calls may have ended while this one waited for a limit."""
        commit = None if self._writer is None else self._writer.commit_to_wait_for(self.peak)
        if commit is not None:
            await self._wait_for(commit)

    async def _wait_for_thread(self) -> None:
        """Poll for a free thread. The limit may be the container's, so no event says when."""
        async with self._line_for_thread:
            while not self._threads.has_free_thread():
                await asyncio.sleep(_THREAD_POLL_SECONDS)

    async def flush(self) -> None:
        """Wait until all that has happened so far is stored, and readers see it."""
        if self._writer is not None:
            await self._wait_for(self._writer.flush(publish=True))

    async def _wait_for(self, commit: Future[None]) -> None:
        stored = self._commits.get(commit)
        if stored is None:
            stored = self._commits[commit] = asyncio.Event()
            asyncio.wrap_future(commit).add_done_callback(lambda _: self._commits.pop(commit).set())
        await stored.wait()

    async def _wait_as_idle(self, call: Call, awaitable: Awaitable[None]) -> None:
        self._idle.add(call)
        if self._scheduler.stopped:
            self._changed.set()
        try:
            await awaitable
        finally:
            self._idle.discard(call)

    async def _back_off(self, call: Call, delay: float) -> None:
        """Wait outside the budget, and then come back ahead of new calls."""
        turn = self._loop.create_future()

        def queue_up() -> None:
            self._returning.append(turn)
            self._fill()

        timer = self._loop.call_later(delay, queue_up)
        self._backing_off += 1
        self._leave_budget()
        try:
            await self._wait_as_idle(call, turn)
        finally:
            self._backing_off -= 1
            timer.cancel()
            if turn.cancelled():
                self.in_flight += 1  # So that it leaves as every call does.

    def _await_handler(
        self, call: Call, returned: Awaitable[Any], variables: contextvars.Context
    ) -> Awaitable[Any]:
        if call.step.timeout is not None or not isinstance(returned, CoroutineType):
            return with_variables(variables, await_within_timeout(call, returned))
        return with_variables(variables, returned)

    def _is_cancellation(self, call: Call, error: BaseException) -> bool:
        return isinstance(error, asyncio.CancelledError) and bool(self._tasks[call].cancelling())

    async def _attempt_on_thread(
        self, call: Call, context: RuntimeContext, started: float
    ) -> BaseException | None:
        def work() -> tuple[str, Any] | Awaitable[Any] | BaseException:
            try:
                returned = call.invoke(context)
                if inspect.isawaitable(returned):
                    return returned
                watched.set(())  # What the engine reads of a result is no use of its files.
                return call.result_of(returned)
            except BaseException as error:  # An asyncio future cannot carry every kind.
                return error

        timeout = call.step.timeout
        job = self._threads.submit(self._variables_for(call, context).run, work)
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
            self._count_timed_out(call, ended)
            return timed_out(call)
        result = job.result()
        if isinstance(result, BaseException):
            self._attempt_ended(call, result)
            return result
        if not isinstance(result, tuple):
            return await self._attempt_here(call, context, started, result)
        self._attempt_ended(call, None)
        call.result = result
        return None

    def _count_timed_out(self, call: Call, thread: asyncio.Future[Any]) -> None:
        """Count a thread that has timed out as in flight, but not for ever: it may never end."""

        def release(_thread: object) -> None:
            timer.cancel()
            self._timed_out.discard(thread)
            if thread.cancelled():
                log.warning(
                    'A thread of "%s" has timed out and still runs. The run goes on without it. '
                    "Give the handler's own requests a timeout.",
                    call.step.handler_name,
                )
            self._attempt_ended(call, None)
            self._leave_budget()

        self.in_flight += 1
        self._timed_out.add(thread)
        grace = max(call.step.timeout or 0, MIN_THREAD_GRACE_SECONDS)
        timer = self._loop.call_later(grace, thread.cancel)
        thread.add_done_callback(release)
