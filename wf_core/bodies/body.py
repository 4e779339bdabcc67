"""A body while it runs, and what all its awaits have in common."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

from wf_core.bodies.activity import Activity
from wf_core.bodies.awaits import Await, FailedAwait
from wf_core.bodies.branches import Branch
from wf_core.bodies.hiding import Hiding
from wf_core.bodies.host import Host
from wf_core.bodies.leftovers import LEFT_RUNNING, TOO_LATE, never_awaited
from wf_core.bodies.ordering import Ordering
from wf_core.bodies.samples import Samples
from wf_core.bodies.scope import Line, at_line
from wf_core.bodies.steps import StepTable
from wf_core.bodies.tasks import has_listener, has_unseen_exception
from wf_core.bodies.undoing import UndoLog, Visit
from wf_core.errors import RuleError
from wf_core.identity.findings import Carried
from wf_core.machine.effects import Call, Steps
from wf_core.machine.failures import AbandonedError
from wf_core.machine.frames import AWAIT, Frame, FrameStatus

T = TypeVar("T")


class Body(Activity):
    """One run of a workflow's function, or of a loop's function for one item."""

    def __init__(
        self, host: Host, steps: StepTable, frame: Frame, outer: Body | None, line: Line
    ) -> None:
        super().__init__(frame)
        self.host = host
        self.steps = steps
        self.outer = outer
        self.hiding: Hiding = host.hiding if outer is None else outer.hiding
        # Where its function is defined, or where its loop is awaited.
        self.line = line
        # Counts its awaits and its new tasks.
        self.time = 0
        self.visits: list[Visit] = []
        self.failures: list[FailedAwait] = []
        # Calls whose results have led to these errors. If one fails the body, a retry redoes it.
        self.refused_results: list[tuple[str, BaseException]] = []
        self.undo_log: UndoLog | None = None
        self.not_awaited: dict[Await, Coroutine[Any, Any, Any]] = {}
        # The first callable of each call, and what it carried, by the call's digest.
        self.callables: dict[str, tuple[Callable[..., Any], Carried]] = {}
        self.result: Any = None
        self.error: BaseException | None = None
        # Its function has returned or raised. It ends once its other tasks have no calls left.
        self.has_returned = False
        # It starts nothing more: it has finished, or was abandoned.
        self.is_over = False
        # Called once it has nothing left to replay.
        self.on_replayed: Callable[[], None] | None = None
        # In a shard, only the items of the sharded loop start anything new.
        self.is_outside_shard = False
        self._long_awaits: dict[Await, None] = {}
        # How many equal awaits it has begun, for as long as it had only one task.
        self._counts: dict[str, int] = {}
        self._ordering: Ordering | None = None
        self._samples: Samples | None = None
        self._failed_tasks: list[asyncio.Future[Any]] = []

    def expect(self, awaited: Await, coroutine: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """Remember a coroutine that is handed to the user's code, in case it is never awaited."""
        self.not_awaited[awaited] = coroutine
        return coroutine

    async def begin(self, awaited: Await, name: str) -> None:
        """Give an await its key: the frame, `name`, and its number among equal ones."""
        host, task = self.host, asyncio.current_task()
        self.not_awaited.pop(awaited, None)
        branch = self.branches.get(task) if task else None
        if branch is None or self.is_over or host.is_closed:
            branch = await self._unusual_branch(task, awaited.line)
        if len(self.visits) >= host.context.max_steps:
            self._fail_at_max_steps(awaited.line)
        base = f"{self.frame.id}:{branch.prefix}{name}"
        number = self._number_if_alone(base, branch) or await self._number(base, branch)
        suffix = "" if number == 1 else f"#{number}"
        self.time += 1
        awaited.key, awaited.branch, awaited.time = base + suffix, branch, self.time
        self.visits.append((self.time, awaited.key, branch))
        for source, outcome in branch.joined or branch.ends:
            host.context.stats.edges[source, outcome, awaited.step] = None
        branch.begin(name + suffix, awaited.step)

    def _number_if_alone(self, base: str, branch: Branch) -> int:
        """The usual case, which needs no `await`. Otherwise this gives 0."""
        if branch.parent is not None or len(self.branches) > 1:
            return 0
        ordering = self._ordering
        if base in self.host.context.journal.claims or (ordering and ordering.has_numbered(base)):
            return 0
        number = self._counts[base] = self._counts.get(base, 0) + 1
        return number

    async def _number(self, base: str, branch: Branch) -> int:
        is_alone = branch.parent is None and len(self.branches) == 1
        taken = self._counts.get(base, 0)
        return await self.ordering().number(base, taken, branch, is_alone=is_alone)

    async def number(self, name: str, branch: Branch) -> int:
        """Count something else than awaits. A replay gives each task the same numbers."""
        base = f"{self.frame.id}:{branch.prefix}{name}"
        return self._number_if_alone(base, branch) or await self._number(base, branch)

    def samples(self) -> Samples:
        if self._samples is None:
            self._samples = Samples(self.number)
        return self._samples

    def ordering(self) -> Ordering:
        if self._ordering is None:
            self._ordering = Ordering(self.host.context, self._mark_busy)
        return self._ordering

    def succeeded(self, awaited: Await) -> None:
        awaited.branch.last_success_at = awaited.time
        self.host.context.stats.visits[awaited.step] += 1

    def failed(self, awaited: Await) -> FailedAwait:
        """Note a failure, even one that the body no longer awaits."""
        self.failures.append(FailedAwait(awaited.key, awaited.branch, self.time))
        return self.failures[-1]

    def raising(self, awaited: Await, failed: FailedAwait, error: BaseException) -> BaseException:
        """Note what the body is about to be given for a failure."""
        failed.error = error
        awaited.branch.ends = ((awaited.step, "failed"),)
        return error

    def frame_for(self, awaited: Await) -> Frame:
        frame = self.frame.child(self.frame.id, AWAIT, 0)
        frame.step = awaited.step
        # The body may catch a failure, so the machine must not stop the run for one.
        frame.failure_is_handled = True
        salts = self.host.context.journal.salts
        if salts:
            frame.salt += salts.get(awaited.key, b"")
        return frame

    async def perform(self, awaited: Await, frame: Frame, steps: Steps[T], *, is_long: bool) -> T:
        """Have the machine run these steps. `is_long` says that they may leave the body blocked."""
        host = self.host
        future: asyncio.Future[T] = asyncio.Future(loop=host.loop)
        awaited.future, self.awaited[future] = future, frame
        if is_long:
            self._long_awaits[awaited] = None
        if self.is_outside_shard:
            steps = host.only_replay(steps, awaited.line)
        frame.steps = self._deliver(awaited, steps)
        if is_long or self.has_returned:
            host.watcher.mark_busy(self, check=True)
        host.bridge.add(frame)
        host.run_machine()
        if self.on_replayed is not None and not future.done():
            self.end_replay()
        try:
            return await future
        except asyncio.CancelledError:
            self.not_awaited.clear()  # The task may have been about to await them.
            if future in self.awaited and not host.is_closed:
                self._withdraw(frame)
                self._mark_busy()
                host.run_machine()
            raise

    def _deliver(self, awaited: Await, steps: Steps[T]) -> Steps[None]:
        future = awaited.future
        try:
            result = yield from steps
        except AbandonedError:
            future.cancel()
        else:
            if not future.cancelled():
                future.set_result(result)
        del self.awaited[future]
        self._long_awaits.pop(awaited, None)
        if self.is_over:
            self._end_if_done()
        else:
            self._mark_busy()

    def _withdraw(self, frame: Frame) -> None:
        """Give an await up. A call that has started still runs to its end."""
        has_started = type(frame.waiting_for) is Call and frame.status is FrameStatus.RUNNING
        if self.frame.is_abandoned or not has_started:
            self.host.bridge.abandon(frame)

    def can_move(self) -> bool:
        return not self.is_over and not self.host.is_closed

    def _mark_busy(self) -> None:
        if self.is_over or self.host.is_closed:
            return
        check = False
        if self._long_awaits or self.has_returned or (self._ordering and self._ordering.contests):
            # While it has calls to wait for, its item is active whether it is busy or not.
            check = len(self.awaited) == len(self._long_awaits)
        self.host.watcher.mark_busy(self, check=check)

    def wake(self, _waiter: object) -> None:
        if self.can_move():
            self.host.watcher.mark_busy(self, check=True)

    def held_back(self) -> Collection[asyncio.Future[Any]] | None:
        if self._ordering is None:
            return ()
        return None if self._ordering.is_handing_back else self._ordering.contests

    def end_replay(self) -> None:
        on_replayed, self.on_replayed = self.on_replayed, None
        if on_replayed is not None:
            on_replayed()

    # Tasks.

    def add_task(self, task: asyncio.Future[Any], parent: Branch | None = None) -> None:
        """Make it a branch: by default, of the task that is running."""
        running = asyncio.current_task()
        if task in self.branches or self.frame.waiting_for is None:
            return
        if parent is None and running is not None:
            parent = self.branches.get(running)
        parent = parent or Branch(((self.steps.start, "ok"),))
        self.time += 1
        self.branches[task] = parent.child(self.time)
        task.add_done_callback(self._task_ended)
        self._mark_busy()

    def _task_ended(self, task: asyncio.Future[Any]) -> None:
        branch = self.branches.pop(task, None)
        if branch is not None:
            branch.join_parent()
            if task.cancelled():
                self.not_awaited.clear()  # The task may have been about to await them.
            elif branch.has_awaited and has_unseen_exception(task):
                self._failed_tasks.append(task)
            self._mark_busy()
            if self._end_if_done():
                self.host.run_machine()

    async def _unusual_branch(self, task: asyncio.Task[Any] | None, line: Line) -> Branch:
        """Refuse an await in a body that is over, or adopt a task that no factory reported."""
        if asyncio.get_running_loop() is not self.host.loop or task is None:
            raise self.host.mistake(line, "this runs on another event loop. Await it in the body.")
        if not self.can_move():
            if self.has_returned and self.error is None and task not in self.host.cancelled_tasks:
                self.host.mistake(line, TOO_LATE)
            await asyncio.sleep(0)  # A body that catches this in a loop must not block the others.
            raise asyncio.CancelledError
        self.add_task(task)
        return self.branches[task]

    def _fail_at_max_steps(self, line: Line) -> None:
        cause = (
            f"its body has taken {len(self.visits):,} steps, the limit set by max_steps. "
            "Give the cycle an exit, use wf.foreach, or raise max_steps."
        )
        self.error = RuleError(at_line(line, cause))
        self.has_returned = True
        self.cancel()
        self._end_if_done()
        self.host.run_machine()
        raise asyncio.CancelledError

    # Its end.

    def function_ended(self, task: asyncio.Future[Any]) -> None:
        """Tasks that the function leaves behind are cancelled, at once if it has raised."""
        self.branches.pop(task, None)
        if not self.can_move():
            return
        self.has_returned = True
        if self.error is not None or not (self.branches or self.awaited):
            self.cancel()
        else:
            self.host.watcher.mark_busy(self, check=True)
        self._end_if_done()
        self.host.run_machine()

    def on_quiet(self, outside: list[asyncio.Future[Any]], *, is_blocked: bool) -> bool:
        if is_blocked and self.held_back():
            self.ordering().end_contests()
            return True
        has_calls = len(self.awaited) > len(self._long_awaits)
        # A chain that `gather` has left behind goes on, as it would in plain asyncio.
        if self.has_returned and not has_calls and not any(map(has_listener, outside)):
            forgotten = never_awaited(self._long_awaits, self.branches)
            if forgotten is not None:
                cause = f'"{forgotten.step.id}" was never awaited. Await its task, or cancel it.'
                self.host.mistake(forgotten.line, cause)
            if any(self.branches[task].has_awaited for task in outside):
                self.host.mistake(self.line, LEFT_RUNNING)
            self.cancel()
            self._end_if_done()
            return True
        if is_blocked:
            self.end_replay()
        return False

    def unseen_exception(self) -> BaseException | None:
        """What a task of the body has raised, if nothing has asked for that task's result."""
        for task in self._failed_tasks:
            if has_unseen_exception(task):
                return task.exception()
        return None

    def cancel(self) -> None:
        """Start nothing more. A task that has awaited nothing of ours may be a library's."""
        self.is_over = True
        self.host.watcher.forget(self)
        if not self.branches and not self.awaited:
            return
        for task, branch in list(self.branches.items()):
            if branch.has_awaited or self.error is not None or not self.has_returned:
                self.host.cancel(task)
        for future, frame in list(self.awaited.items()):
            future.cancel()
            self._withdraw(frame)

    def _end_if_done(self) -> bool:
        if not self.is_over or self.frame.waiting_for is None or self.host.is_closed:
            return False
        if self.awaited:
            return False
        self.host.bridge.wake(self.frame)
        return True
