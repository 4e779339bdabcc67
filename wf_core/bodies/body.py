"""A body while it runs, and what all its awaits have in common."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from wf_core.bodies.activity import Activity
from wf_core.bodies.branches import Branch
from wf_core.bodies.host import Host
from wf_core.bodies.numbering import Numbers
from wf_core.bodies.scope import Line
from wf_core.bodies.steps import StepTable
from wf_core.bodies.tasks import has_listener
from wf_core.bodies.undoing import UndoLog, Visit
from wf_core.compiler.plan import Step
from wf_core.errors import RuleError
from wf_core.journal.records import Claimed
from wf_core.machine.effects import Call, External, Question, Steps, Turn
from wf_core.machine.failures import AbandonedError, Failure
from wf_core.machine.frames import AWAIT, Frame, FrameStatus

T = TypeVar("T")

# How long a call waits for another branch to take its own record, if the body is never blocked.
CONTEST_SECONDS: Final = 5.0


@dataclass(eq=False)
class FailedAwait:
    """An await that has failed, and how its item fails if the body does not catch `error`."""

    key: str
    branch: Branch
    time: int
    error: BaseException | None = None
    failure: Failure | None = None

    def is_dealt_with(self) -> bool:
        """Whether the body has gone on from it, to something that succeeded."""
        return any(branch.last_success_at > self.time for branch in self.branch.ancestry())


class Await:
    """One call, question, wait or loop that a body has asked for."""

    __slots__ = ("branch", "future", "key", "line", "step", "time")

    # These are set when the body begins to await it.
    key: str
    branch: Branch
    time: int
    future: asyncio.Future[Any]

    def __init__(self, step: Step, line: Line) -> None:
        self.step = step
        self.line = line


class Body(Activity):
    """One run of a workflow's function, or of a loop's function for one item."""

    def __init__(self, host: Host, steps: StepTable, frame: Frame, outer: Body | None) -> None:
        super().__init__(frame)
        self.host = host
        self.steps = steps
        self.outer = outer
        # Counts its awaits and its new tasks.
        self.time = 0
        self.visits: list[Visit] = []
        self.failures: list[FailedAwait] = []
        self.undo_log: UndoLog | None = None
        self.not_awaited: dict[Await, Coroutine[Any, Any, Any]] = {}
        self.result: Any = None
        self.error: BaseException | None = None
        # Its function has returned or raised. It ends once its other tasks have no calls left.
        self.has_returned = False
        self.is_cancelled = False
        # Called once it has nothing left to replay.
        self.on_replayed: Callable[[], None] | None = None
        # In a shard, only the items of the sharded loop start anything new.
        self.is_outside_shard = False
        self._long_awaits: dict[Await, None] = {}
        self._numbers: dict[str, Numbers | int] = {}
        self._contests: list[asyncio.Future[None]] = []

    def expect(self, awaited: Await, coroutine: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """Remember a coroutine that is handed to the user's code, in case it is never awaited."""
        self.not_awaited[awaited] = coroutine
        return coroutine

    async def begin(self, awaited: Await, name: str) -> None:
        """Give an await its key: the frame, `name`, and its number among equal ones."""
        host, task = self.host, asyncio.current_task()
        self.not_awaited.pop(awaited, None)
        branch = self.branches.get(task) if task else None
        if branch is None or self.is_cancelled or host.is_closed:
            branch = await self._unusual_branch(task, awaited.line)
        if len(self.visits) >= host.context.max_steps:
            self._fail_at_max_steps(awaited.line)
        base = f"{self.frame.id}:{name}"
        taken = self._numbers.get(base, 0)
        is_alone = branch.parent is None and len(self.branches) == 1
        if is_alone and type(taken) is int and base not in host.context.journal.claims:
            number = self._numbers[base] = taken + 1
        else:
            number = await self._claim_number(base, branch)
        suffix = "" if number == 1 else f"#{number}"
        self.time += 1
        awaited.key, awaited.branch, awaited.time = base + suffix, branch, self.time
        self.visits.append((self.time, awaited.key, branch))
        for source, outcome in branch.joined or branch.ends:
            host.context.stats.edges[source, outcome, awaited.step] = None
        branch.after, branch.children_since = name + suffix, 0
        branch.ends, branch.joined, branch.has_awaited = ((awaited.step, "ok"),), (), True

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
        future: asyncio.Future[T] = host.loop.create_future()
        awaited.future, self.awaited[future] = future, frame
        if is_long:
            self._long_awaits[awaited] = None
        if self.is_outside_shard:
            steps = self._only_replay(steps, awaited.line)
        frame.steps = self._deliver(awaited, steps)
        host.watcher.mark_busy(self, check=is_long or self.has_returned)
        host.bridge.add(frame)
        host.run_machine()
        if self.on_replayed is not None and not future.done():
            self.end_replay()
        try:
            return await future
        except asyncio.CancelledError:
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
        self._mark_busy()
        self._end_if_done()

    def _only_replay(self, steps: Steps[T], line: Line) -> Steps[T]:
        """Hold these steps where they would start something. The merge goes on from there."""
        while True:
            try:
                effect = next(steps)
            except StopIteration as end:
                result: T = end.value
                return result
            if isinstance(effect, Call | Turn | Question):
                self.host.held_outside_shard = line
                effect = External(effect.frame)
            yield effect

    def _withdraw(self, frame: Frame) -> None:
        """Give an await up. A call that has started still runs to its end."""
        has_started = type(frame.waiting_for) is Call and frame.status is FrameStatus.RUNNING
        if self.frame.is_abandoned or not has_started:
            self.host.bridge.abandon(frame)

    def can_move(self) -> bool:
        return not self.is_cancelled and not self.host.is_closed

    def _mark_busy(self) -> None:
        if self.can_move():
            # While it has calls to wait for, its item is active whether it is busy or not.
            others = len(self._long_awaits) + len(self._contests)
            check = (others > 0 or self.has_returned) and len(self.awaited) <= others
            self.host.watcher.mark_busy(self, check=check)

    def end_replay(self) -> None:
        on_replayed, self.on_replayed = self.on_replayed, None
        if on_replayed is not None:
            on_replayed()

    # Equal calls.

    async def _claim_number(self, base: str, branch: Branch) -> int:
        context, numbers = self.host.context, self._numbers.get(base, 0)
        if isinstance(numbers, int):
            taken, numbers = numbers, Numbers(context.journal.claims.get(base, {}))
            self._numbers[base] = numbers
            for _ in range(taken):
                numbers.take_next()
        number = numbers.take_own(branch.after)
        if number is not None:
            return number
        if numbers.is_contested() and len(self.branches) > 1:
            await self._let_others_go_first()
        number = numbers.take_next()
        context.log.append(Claimed(base, number, branch.after))
        return number

    async def _let_others_go_first(self) -> None:
        turn = self.host.loop.create_future()
        timer = self.host.loop.call_later(CONTEST_SECONDS, self._end_contests)
        self._contests.append(turn)
        self.awaited[turn] = None
        self.host.watcher.mark_busy(self, check=True)
        try:
            await turn
        finally:
            timer.cancel()
            del self.awaited[turn]

    def _end_contests(self) -> None:
        contests, self._contests = self._contests, []
        for turn in contests:
            if not turn.done():
                turn.set_result(None)
        self._mark_busy()

    # Tasks.

    def add_task(self, task: asyncio.Future[Any]) -> None:
        running = asyncio.current_task()
        if task in self.branches or self.frame.waiting_for is None:
            return
        parent = (running and self.branches.get(running)) or Branch(((self.steps.start, "ok"),))
        self.time += 1
        self.branches[task] = parent.child(self.time)
        task.add_done_callback(self._task_ended)
        self._mark_busy()

    def _task_ended(self, task: asyncio.Future[Any]) -> None:
        branch = self.branches.pop(task, None)
        if branch is not None:
            branch.join_parent()
            self._mark_busy()
            if self._end_if_done():
                self.host.run_machine()

    async def _unusual_branch(self, task: asyncio.Task[Any] | None, line: Line) -> Branch:
        """Refuse an await in a body that is over, or adopt a task that no factory reported."""
        if asyncio.get_running_loop() is not self.host.loop or task is None:
            raise self.host.mistake(line, "this runs on another event loop. Await it in the body.")
        if self.is_cancelled or self.host.is_closed:
            if self.has_returned and self.error is None and task not in self.host.cancelled_tasks:
                self.host.mistake(line, _TOO_LATE)
            await asyncio.sleep(0)  # A body that catches this in a loop must not block the others.
            raise asyncio.CancelledError
        self.add_task(task)
        return self.branches[task]

    def _fail_at_max_steps(self, line: Line) -> None:
        self.error = RuleError(
            f"{line[0]}:{line[1]}: its body has taken {len(self.visits):,} steps, the limit set by "
            "max_steps. Give the cycle an exit, use wf.foreach, or raise max_steps."
        )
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

    def on_quiet(self, *, is_blocked: bool) -> bool:
        if self._contests and is_blocked:
            self._end_contests()
            return True
        if self.has_returned and len(self.awaited) == len(self._long_awaits):
            self._refuse_left_behind()
            self.cancel()
            self._end_if_done()
            return True
        if is_blocked:
            self.end_replay()
        return False

    def _refuse_left_behind(self) -> None:
        """A question or a loop must not be dropped without a word. One that lost a race may be."""
        tasks = {branch: task for task, branch in self.branches.items()}
        for awaited in self._long_awaits:
            outermost = awaited.branch.ancestry()[:-1][-1:]
            is_awaited = any(
                branch in tasks and has_listener(tasks[branch]) for branch in outermost
            )
            if awaited.step.type != "wait" and not is_awaited and not awaited.future.done():
                cause = f'"{awaited.step.id}" was never awaited. Await its task, or cancel it.'
                self.host.mistake(awaited.line, cause)

    def cancel(self) -> None:
        """Start nothing more. A task that has awaited nothing of ours may be a library's."""
        self.is_cancelled = True
        self.host.watcher.forget(self)
        for task, branch in list(self.branches.items()):
            if branch.has_awaited or self.error is not None or not self.has_returned:
                self.host.cancel(task)
        for future, frame in list(self.awaited.items()):
            future.cancel()
            if frame is not None:
                self._withdraw(frame)

    def has_frames_left(self) -> bool:
        return any(frame is not None for frame in self.awaited.values())

    def _end_if_done(self) -> bool:
        if not self.is_cancelled or self.frame.waiting_for is None or self.host.is_closed:
            return False
        if self.awaited and self.has_frames_left():
            return False
        self.host.bridge.wake(self.frame)
        return True

    def forgotten_await(self) -> Await | None:
        """An await that the body asked for and then left."""
        for awaited, coroutine in self.not_awaited.items():
            if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
                return awaited
        return None


_TOO_LATE: Final = (
    "this was reached after its body had returned. Await the task that it is in, or start that "
    "task in an asyncio.TaskGroup."
)
