"""The host: it runs the bodies of one session on the driver's event loop."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Final, Protocol, TypeVar

from wf_core.bodies.activity import QUIET_TURNS, Activity, Watcher
from wf_core.bodies.repeats import LoopNumbers, Repeats, ReplacedLoops
from wf_core.bodies.scope import Line, at_line, current
from wf_core.bodies.tasks import TaskFactory, when_done
from wf_core.bodies.unrecorded import THREAD_WATCH
from wf_core.calls.call import Call
from wf_core.calls.dispatcher import Dispatcher
from wf_core.errors import CallerError, StoreError
from wf_core.identity.carried import Inspector
from wf_core.identity.findings import Fingerprint
from wf_core.journal.parts import PartArchive
from wf_core.journal.trace import Row
from wf_core.machine.context import StepContext
from wf_core.machine.frames import Effect, Steps
from wf_core.machine.groups import Group
from wf_core.machine.stops import Stop, StopReason
from wf_core.values.hidden import masked

log = logging.getLogger(__name__)

T = TypeVar("T")

CHECK_SECONDS: Final = 0.1
# A replay waits this long for a body that awaits something of its own, such as a thread.
REPLAY_PATIENCE_SECONDS: Final = 2.0
# How long a cancelled body's `finally` blocks may take.
CLOSE_SECONDS: Final = 2.0
_MAX_CACHED_REMEMBERED: Final = 10_000


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    """`trace` reads the rows of earlier sessions. `fakes` replace functions, in tests."""

    trace: Callable[[], Iterable[Row]]
    clock: Callable[[], float]
    archive: PartArchive
    inspector: Inspector
    # How long a folder that fails is tried.
    retry_seconds: float
    fakes: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)


class BackgroundWork(Protocol):
    """A loop's reading and writing, which goes on beside its items."""

    def wake(self) -> None:
        """Start whatever is due."""

    def save_before_waiting(self) -> None:
        """Called when the run can do nothing but wait."""

    def has_replayed_all(self) -> bool:
        """Whether each item that an earlier session had begun has been started again."""


class Host:
    """What the bodies of one session share.

    The driver sets `on_change`, to hear of queued calls, and `start_now`, to take one at once.
    """

    loop: asyncio.AbstractEventLoop

    def __init__(self, context: StepContext, dispatcher: Dispatcher, options: HostOptions) -> None:
        self.context = context
        self.dispatcher = dispatcher
        self.options = options
        self.on_change: Callable[[], None] = lambda: None
        self.start_now: Callable[[Call], bool] = lambda _call: False
        self.watcher = Watcher(context.scheduler, self.run_machine)
        self.repeats = Repeats(context.journal, options.trace)
        self.replaced_loops = ReplacedLoops(context.journal, options.archive)
        self.open_bodies: dict[Activity, None] = {}
        self.open_loops: dict[Group, None] = {}
        # The loops that write to each folder, and those over sources that have not ended.
        self.folders: dict[str, str] = {}
        # By its URL: a digest of the results that a loop has finished a folder with.
        self.written: dict[str, str] = {}
        self.feeds: dict[BackgroundWork, None] = {}
        # The session's `JobClient`, and whether a call has waited for a job.
        self.jobs: Any = None
        self.has_jobs = False
        # Whether an item has waited for one with a timeout, so that no item is set aside any more.
        self.has_timed_jobs = False
        # Whether the replay is over, so that what is logged gets stored.
        self.is_live = False
        # Closes the clients that bodies share, once those have ended.
        self.clients = AsyncExitStack()
        self._own_tasks: set[asyncio.Future[Any]] = set()
        self._threads = 0
        self._first_thread = ThreadPoolExecutor(1, "wf-loop")
        self._has_gone_live = asyncio.Event()
        self._is_live_awaited = False
        self._cached: dict[Hashable, Fingerprint] = {}
        self._warnings: set[str] = set()
        self.loop_numbers = LoopNumbers(self.context)
        self.cancelled_tasks: set[asyncio.Future[Any]] = set()
        # Once it is closed, no body changes the run any more.
        self.is_closed = False
        # A fault of the engine or of the store, which no body may catch. The driver raises it.
        self.crash: BaseException | None = None
        # In a shard: whether its loop has begun, and where the body awaits work outside it.
        self.has_reached_shard = False
        self._held_outside_shard: Line | None = None
        self._to_start: list[Callable[[], None]] | None = []
        self._variables = contextvars.Context()

    def when_open(self, start: Callable[[], None]) -> None:
        """Start a workflow's body, as soon as there is an event loop."""
        if self._to_start is None:
            self._variables.copy().run(start)
        else:
            self._to_start.append(start)

    def open(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._variables = contextvars.copy_context()
        self._factory = TaskFactory.install(self.loop)
        THREAD_WATCH.enter()
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check_all)
        to_start, self._to_start = self._to_start or [], None
        for start in to_start:
            start()

    def go_live(self) -> None:
        self.is_live = True
        self._has_gone_live.set()
        for feed in list(self.feeds):
            feed.wake()

    async def until_live(self) -> None:
        """Wait for the replay to end, which it then does as soon as the other bodies are quiet."""
        self._is_live_awaited = True
        await self.start_task(self._has_gone_live.wait())

    async def until_replayed(self, left: Callable[[], int]) -> None:
        """Wait until no item is left to replay. One that awaits something of its own is let go."""
        count, moved_at = 0, 0.0
        while left() and (left() != count or time.monotonic() < moved_at + REPLAY_PATIENCE_SECONDS):
            if left() != count:
                count, moved_at = left(), time.monotonic()
            await asyncio.sleep(0.002)

    def start_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work of the engine's own. The run is not put aside until that has ended."""
        task = asyncio.Task(work, loop=self.loop, context=self._variables.copy())
        self._own_tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    async def on_thread(self, work: Callable[[], T]) -> T:
        """Block on a thread, as work of the engine's own. No body can catch a store's failure."""
        # Each thread keeps the memory that it has freed, so one does all that it can.
        pool = None if self._threads else self._first_thread
        self._threads += 1
        try:
            return await self.loop.run_in_executor(pool, contextvars.copy_context().run, work)
        except StoreError as error:
            self.stop_for_crash(error)
            raise
        finally:
            self._threads -= 1

    def _task_ended(self, task: asyncio.Future[Any]) -> None:
        self._own_tasks.remove(task)
        self.watcher.events += 1
        error = None if task.cancelled() else task.exception()
        if error is not None and not self.is_closed:
            self.stop_for_crash(error)
        self.run_machine()

    def _check_all(self) -> None:
        self.watcher.check_all()
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check_all)

    async def replay(self) -> None:
        """Let the bodies go as far as their records take them. No call is made meanwhile."""
        moved_at = time.monotonic()
        while time.monotonic() < moved_at + REPLAY_PATIENCE_SECONDS:
            if await self.settle() or self._threads:
                moved_at = time.monotonic()
            if not self.is_busy() or self._is_live_awaited:
                break
            await asyncio.sleep(0.005)
        # The merge after a failed shard makes no call, and only finds the failure that counts.
        while self.context.journal.keeps_failures and self.give_up_failed_loops():
            self.run_machine()
            await self.settle()
        if self.crash is not None:
            raise self.crash

    async def settle(self) -> bool:
        """Wait until nothing happens in any body. Says whether anything did."""
        first, has_checked = self.watcher.events, False
        while not self.is_closed:
            before = self.watcher.events
            for _ in range(QUIET_TURNS + 2):
                await asyncio.sleep(0)
            is_quiet = self.watcher.events == before
            if is_quiet and has_checked:
                break
            if is_quiet:
                self.watcher.check_all()
            has_checked = is_quiet
        return self.watcher.events != first

    def only_replay(self, steps: Steps[T], line: Line) -> Steps[T]:
        """Hold these steps where they would start something. A shard leaves that to the merge."""
        while True:
            try:
                effect = next(steps)
            except StopIteration as end:
                result: T = end.value
                return result
            if effect.is_new_work:
                self._held_outside_shard = line
                effect = Effect(effect.frame)
            yield effect

    def run_machine(self) -> None:
        """Let the frames move, after a body has changed one."""
        if self.is_closed:
            return
        try:
            self.context.now = self.options.clock()
            self.context.scheduler.run_ready()
        except BaseException as error:
            self.stop_for_crash(error)
        self.on_change()

    def is_busy(self) -> bool:
        return bool(self.watcher.busy or self._own_tasks) and not self.is_closed

    def find_work(self) -> bool:
        """Called when no call is left to make. Says whether the run may still move by itself."""
        if self.is_closed or not self.open_bodies:
            return False
        if self.is_busy():
            return True
        # The item that holds their lock may itself be waiting for a place in the window.
        locked_out, self.watcher.locked_out = self.watcher.locked_out, {}
        for body in locked_out:
            self.context.scheduler.release_item(body.frame)
        if self.give_up_failed_loops() or locked_out:
            self.loop.call_soon(self.run_machine)
            return True
        if self._held_outside_shard is not None and not self.has_reached_shard:
            self.mistake(self._held_outside_shard, _NOT_IN_PLAN)
            return False
        for feed in list(self.feeds):
            feed.save_before_waiting()
        is_waiting = self.context.scheduler.questions or self.context.next_due() is not None
        return self.is_busy() or not is_waiting

    def give_up_failed_loops(self) -> bool:
        """Have each loop that has failed stop waiting for its other items, which cannot move."""
        waiting = [loop for loop in self.open_loops if loop.frame.waiting_for is loop]
        return sum(loop.give_up_if_failed() for loop in waiting) > 0

    def first_cached(self, known_as: Hashable, fingerprint: Fingerprint) -> Fingerprint:
        """The first of the recent cached handlers that the cache would take for this one."""
        if len(self._cached) >= _MAX_CACHED_REMEMBERED:
            del self._cached[next(iter(self._cached))]
        return self._cached.setdefault((known_as, fingerprint), fingerprint)

    def warn_once(self, line: Line, message: str) -> None:
        if (text := at_line(line, message)) not in self._warnings:
            self._warnings.add(text)
            log.warning("%s", text)

    def mistake(self, line: Line, message: str) -> CallerError:
        """Stop the run for a mistake in a body's code, even if the body catches the error."""
        if isinstance(body := current.get(), Activity):
            message = masked(message, body.frame.hiding.texts_within(message))
        error = CallerError(at_line(line, message))
        self.stop(Stop(StopReason.STOP_RUN, str(error), error))
        return error

    def stop(self, stop: Stop) -> None:
        """Stop the run, and leave its bodies where they are. Any thread may call this."""
        if not self.is_closed:
            self.is_closed = True
            self.context.scheduler.stop(stop)
            self.loop.call_soon_threadsafe(self.on_change)

    def stop_for_crash(self, error: BaseException) -> None:
        self.crash = self.crash or error
        self.stop(Stop(StopReason.REQUESTED))

    def cancel(self, task: asyncio.Future[Any]) -> None:
        if task.cancel():
            self.cancelled_tasks.add(task)
            when_done(task, self.cancelled_tasks.discard)

    async def close(self) -> None:
        """Cancel the bodies that have not ended. The run stays as it is."""
        self.is_closed = True
        self.on_change = lambda: None
        self._timer.cancel()
        try:
            for own_task in list(self._own_tasks):
                self.cancel(own_task)
            for body in list(self.open_bodies):
                self.watcher.forget(body)
                for task in list(body.branches):
                    self.cancel(task)
            if self.cancelled_tasks:
                await asyncio.wait(self.cancelled_tasks, timeout=CLOSE_SECONDS)
        finally:
            self._factory.remove(self.loop)
            THREAD_WATCH.leave()
            await asyncio.to_thread(self._first_thread.shutdown)
            await self.clients.aclose()
        left = sum(not task.done() for task in self.cancelled_tasks)
        if left:
            log.warning(
                "%d tasks of bodies go on although they were cancelled. Let them end.", left
            )


_NOT_IN_PLAN: Final = (
    "a shard reached this before its loop, and the plan task has not recorded it. Make the code "
    "before the loop repeatable. If it has changed, clear the whole group."
)
