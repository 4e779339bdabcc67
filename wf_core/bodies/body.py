"""A body while it runs, and what all its awaits have in common."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

from wf_core.bodies.activity import Activity
from wf_core.bodies.awaits import (
    LEFT_RUNNING,
    RECENT_AWAITS,
    SHARED_TASK,
    TOO_LATE,
    Await,
    Branch,
    FailedAwait,
    never_awaited,
)
from wf_core.bodies.host import Host
from wf_core.bodies.looking import Look
from wf_core.bodies.ordering import Ordering, Races, Samples, name_of_sample
from wf_core.bodies.repeats import NEVER_THE_SAME, UNREPEATABLE
from wf_core.bodies.scope import Line, at_line, users_line
from wf_core.bodies.steps import StepTable
from wf_core.bodies.tasks import OwnedTask, has_listener, has_timer, has_unseen_exception, when_done
from wf_core.bodies.undoing import UndoLog, Visit
from wf_core.bodies.unrecorded import agent_without_durability
from wf_core.calls.call import Call
from wf_core.errors import RuleError
from wf_core.identity.findings import Carried
from wf_core.journal.records import LoopFact
from wf_core.loops.loop import Loop
from wf_core.machine.cache import CachedCall
from wf_core.machine.frames import AWAIT, Frame, InJob, Step, Steps
from wf_core.machine.groups import abandon, is_with_driver

T = TypeVar("T")


class Body(Activity):
    """One run of a workflow's function, or of a loop's function for one item."""

    def __init__(
        self, host: Host, steps: StepTable, frame: Frame, outer: Body | None, line: Line
    ) -> None:
        super().__init__(frame)
        self.host = host
        self.context = host.context
        self.steps = steps
        self.outer = outer
        self.hiding = frame.hiding
        # Where its function is defined, or where its loop is awaited.
        self.line = line
        # Counts its awaits and its new tasks.
        self.time = 0
        self.visits: list[Visit] = []
        self.failures: list[FailedAwait] = []
        # Calls whose results have led to these errors. If one fails the body, a retry redoes it.
        self.refused_results: list[tuple[str, BaseException]] = []
        self.undo_log: UndoLog | None = None
        # By the id of the file.
        self.looks: dict[int, Look] = {}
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
        self.on_replayed: Callable[[Frame], None] | None = None
        # In a shard, only the items of the sharded loop start anything new.
        self.is_outside_shard = False
        # Until these are done, the body only replays. See `hold_back`.
        self.gates: tuple[asyncio.Future[None], ...] = ()
        # Hands back the recorded results of all the items that share a variable with this one.
        self.shared_ordering: Ordering | None = None
        # Whether the body around it has cancelled its loop.
        self.is_given_up: Callable[[], bool] = bool
        # Whether it leaves memory when it only waits for jobs.
        self.may_be_set_aside: Callable[[], bool] = bool
        self._began_at = time.monotonic()
        self._races: Races | None = None
        self._long_awaits: dict[Await, None] = {}
        # Whether it has only ever had one task, and no number of an await was claimed before.
        self._is_alone = True
        # How many equal awaits it has begun, for as long as it had only one task.
        self._counts: dict[str, int] = {}
        self._ordering: Ordering | None = None
        self._samples: Samples | None = None
        self._failed_tasks: list[asyncio.Future[Any]] = []

    def new_await(self, step: Step, line: Line) -> Await:
        # The body may catch a failure, so it counts as handled, and the run does not stop for it.
        own = self.frame
        awaited = Await(
            own.id, AWAIT, own, 0, own.pause_scope, own.hiding, own.item, own.item_digest,
            own.item_labels, own.salt, own.entry, True, own.part, step,
        )  # fmt: skip
        awaited.line = line
        return awaited

    def expect(self, awaited: Await, coroutine: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """Remember a coroutine that is handed to the user's code, in case it is never awaited."""
        self.not_awaited[awaited] = coroutine
        return coroutine

    async def assign_key(
        self, awaited: Await, name: str, renumber: Callable[[str, int], int] | None = None
    ) -> None:
        """Begin an await. Its key is the frame, `name`, and its number among equal ones."""
        host, context, task = self.host, self.context, asyncio.current_task()
        self.not_awaited.pop(awaited, None)
        branch = self.branches.get(task) if task else None
        if branch is None or self.is_over or host.is_closed:
            branch = await self._unusual_branch(task, awaited.line)
        if len(self.visits) >= context.max_steps:
            self._fail_at_max_steps(awaited.line)
        key = f"{awaited.id}:{branch.prefix}{name}"
        if self._is_alone and key not in context.journal.claims:
            number = self._counts[key] = self._counts.get(key, 0) + 1
        else:
            number = await self._number(key, branch)
        if renumber is not None:
            number = renumber(key, number)
        if number != 1:
            key, name = f"{key}#{number}", f"{name}#{number}"
        self.time = now = self.time + 1
        awaited.key, awaited.branch, awaited.time = key, branch, now
        if key in context.journal.salts:
            awaited.salt += context.journal.salts[key]
        self.visits.append((now, key, branch))
        step = awaited.step
        for source, outcome in branch.joined or branch.ends:
            context.stats.edges[source, outcome, step] = None
        branch.recent, branch.children_since = (*branch.recent[-RECENT_AWAITS:], name), 0
        branch.ends, branch.joined, branch.has_awaited = ((step, "ok"),), (), True
        self._note_move(branch)
        if branch.parent is not None:
            self._require_not_shared(branch)

    async def hold_back(self, awaited: Await, *, has_ended: bool) -> None:
        """Hold an await that has begun, if it has lost a race or must wait for the body's gates.

        `has_ended` says that an earlier session has taken its result.
        """
        lost = self.context.journal.lost_race(awaited.key)
        try:
            is_new = not has_ended or (lost is not None and lost.moves is None)
            for gate in self.gates if is_new else ():
                if not gate.done():
                    self.end_replay()
                    await asyncio.shield(gate)
            hold = None if lost is None else self.races().hold(awaited, lost)
            if hold is not None:
                self.end_replay()
                await hold
        except asyncio.CancelledError as error:
            self.note_cancelled(awaited, error, has_started=has_ended)
            raise

    def note_cancelled(self, awaited: Await, error: BaseException, *, has_started: bool) -> None:
        """If the body's own code has cancelled this await, a replay must let it do so again.

        That does not hold for one that could not start because the run was stopping.
        """
        self.not_awaited.clear()  # The task may have been about to await them.
        is_own_doing = not self.is_over or self.is_given_up()
        if (
            is_own_doing
            and not self.host.is_closed
            and (has_started or self.context.scheduler.stopped is None)
        ):
            self.races().give_up(awaited, self.time, error)

    def races(self) -> Races:
        if self._races is None:
            self._races = Races(self.context, self._began_at, self._mark_busy)
        return self._races

    @property
    def given_up(self) -> list[FailedAwait]:
        return [] if self._races is None else self._races.given_up

    def _note_move(self, branch: Branch) -> None:
        branch.moves += 1
        if branch.awaits_below or self._races is not None:
            self.races().note_move(branch, self.awaited)

    async def _number(self, base: str, branch: Branch) -> int:
        """An await's number among equal ones. While several tasks run, `Ordering` gives it."""
        is_alone = branch.parent is None and len(self.branches) == 1
        ordering, taken = self._ordering, self._counts.get(base, 0)
        is_claimed = base in self.context.journal.claims or (
            ordering and ordering.has_numbered(base)
        )
        if is_alone and not is_claimed:
            self._counts[base] = taken + 1
            return taken + 1
        self._is_alone = False
        return await self.ordering().number(base, taken, branch, is_alone=is_alone)

    async def number_sample(self, asked: CachedCall, branch: Branch) -> None:
        """Count a cached call among equal ones. A replay gives each task the same numbers."""
        base = f"{self.frame.id}:{branch.prefix}{(name := name_of_sample(asked))}"
        number = await self._number(base, branch)
        asked.number = number if self._samples is None else self._samples.take(name, number)

    def samples(self) -> Samples:
        if self._samples is None:
            self._samples = Samples()
        return self._samples

    def ordering(self) -> Ordering:
        if self._ordering is None:
            self._ordering = Ordering(self.context, self._mark_busy)
        return self._ordering

    def succeeded(self, awaited: Await) -> None:
        if awaited.time > awaited.branch.last_success_at:
            awaited.branch.last_success_at = awaited.time
        self.context.stats.visits[awaited.step] += 1

    def failed(self, awaited: Await) -> FailedAwait:
        """Note a failure, even one that the body no longer awaits."""
        self.failures.append(FailedAwait(awaited.key, awaited.branch, self.time))
        return self.failures[-1]

    def raising(self, awaited: Await, failed: FailedAwait, error: BaseException) -> BaseException:
        """Note what the body is about to be given for a failure."""
        failed.error = error
        awaited.branch.ends = ((awaited.step, "failed"),)
        return error

    def start(
        self, awaited: Await, steps: Steps[Any] | Call, *, is_long: bool
    ) -> asyncio.Future[None]:
        """Run an await's steps. Call `give_up` if the wait for them is cancelled.

        A call that is given in place of its steps starts at once if it can.
        `is_long` says that the await may leave the body blocked.
        """
        host = self.host
        future: asyncio.Future[None] = asyncio.Future(loop=host.loop)
        awaited.future, awaited.on_end = future, self._deliver
        self.awaited[future] = awaited
        if awaited.branch.parent is not None:
            for above in awaited.branch.ancestry()[1:]:
                above.awaits_below.append(awaited)
        if is_long:
            self._long_awaits[awaited] = None
        if is_long or self.has_returned:
            host.watcher.mark_busy(self, check=True)
        if not isinstance(steps, Call) or self.is_outside_shard or not host.start_now(steps):
            steps = steps.make() if isinstance(steps, Call) else steps
            awaited.steps = (
                host.only_replay(steps, awaited.line) if self.is_outside_shard else steps
            )
            self.context.scheduler.add_frame(awaited)
            host.run_machine()
        if self.on_replayed is not None and not future.done():
            self.end_replay()
        return future

    async def perform(self, awaited: Await, steps: Steps[T]) -> T:
        """Run the steps of a question, a wait or a loop, and give what they return."""
        try:
            await self.start(awaited, steps, is_long=True)
        except asyncio.CancelledError as error:
            self.give_up(awaited, error)
            raise
        result: T = awaited.result
        return result

    def _deliver(self, awaited: Await) -> None:
        future = awaited.future
        if awaited.is_abandoned:
            future.cancel()
        elif not future.cancelled():
            future.set_result(None)
            if self._races is not None and awaited not in self._long_awaits:
                self._races.note_end(awaited)
        del self.awaited[future]
        if self._long_awaits:
            self._long_awaits.pop(awaited, None)
        if self.is_over:
            self._end_if_done()
        else:
            self._mark_busy()

    def give_up(self, awaited: Await, error: BaseException) -> None:
        is_open = awaited.future in self.awaited
        self.note_cancelled(awaited, error, has_started=not is_open or is_with_driver(awaited))
        if is_open and not self.host.is_closed:
            self._withdraw(awaited)
            self._mark_busy()
            self.host.run_machine()

    def _withdraw(self, frame: Frame) -> None:
        """Give an await up. A call that has started still runs to its end."""
        if self.frame.is_abandoned or not is_with_driver(frame):
            abandon(self.context.scheduler, [frame])

    def can_move(self) -> bool:
        return not self.is_over and not self.host.is_closed

    def _mark_busy(self) -> None:
        if self.is_over or self.host.is_closed:
            return
        check = False
        if self._long_awaits or self.has_returned or self._ordering or self._races:
            is_held = (self._ordering and self._ordering.contests) or (
                self._races and self._races.holds
            )
            # While it has calls to wait for, its item is active whether it is busy or not.
            has_no_calls = len(self.awaited) == len(self._long_awaits)
            check = has_no_calls and bool(self._long_awaits or self.has_returned or is_held)
        self.host.watcher.mark_busy(self, check=check)

    def wake(self, _waiter: object) -> None:
        if self.can_move():
            self.host.watcher.mark_busy(self, check=True)

    def held_back(self) -> Collection[asyncio.Future[Any]] | None:
        holds = () if self._races is None else self._races.holds
        if self._ordering is None:
            return holds
        return None if self._ordering.is_handing_back else {*self._ordering.contests, *holds}

    def has_rivals(self, branch: Branch) -> bool:
        """Whether another task may be given a recorded result at the same time as this one."""
        if self.shared_ordering is not None:
            return True
        if len(self.branches) == 1:
            return False
        is_handing_back = self._ordering is not None and self._ordering.is_handing_back
        return is_handing_back or not set(branch.ancestry()).issuperset(self.branches.values())

    def end_replay(self) -> None:
        on_replayed, self.on_replayed = self.on_replayed, None
        if on_replayed is not None:
            on_replayed(self.frame)
            self.host.run_machine()

    # Tasks.

    def add_task(self, task: asyncio.Future[Any], parent: Branch | None = None) -> None:
        """Make it a branch: by default, of the task that is running."""
        running = asyncio.current_task()
        if task in self.branches or self.frame.waiting_for is None:
            return
        if parent is None and running is not None:
            parent = self.branches.get(running)
        parent = parent or Branch(((self.steps.start, "ok"),))
        self.time, self._is_alone = self.time + 1, False
        self._note_move(parent)
        self.branches[task] = branch = parent.child(self.time)
        if isinstance(task, OwnedTask):
            task.branch = branch
        when_done(task, self._task_ended)
        self._mark_busy()

    def before_task(self) -> None:
        name = agent_without_durability()
        if name is not None:
            raise self.host.mistake(
                users_line(sys._getframe()) or self.line,
                f'the agent "{name}" has no Durability, so each resume would pay for it again. '
                "Give it capabilities=[Durability()], or run it inside a @wf.node handler.",
            )

    def note_use(self, task: OwnedTask) -> None:
        """Refuse a task that items share. On a resume, the other one may come to it first."""
        owner, branch = task.owner, task.branch
        if not isinstance(owner, Body) or branch is None or not self._is_beside(owner):
            return
        if asyncio.current_task(self.host.loop) in self.branches and self.can_move():
            branch.shared_at = users_line(sys._getframe()) or self.line
            for each in (branch, *owner.branches.values()):
                if each.has_awaited:
                    self._require_not_shared(each)

    def note_left(self, task: OwnedTask) -> None:
        if task.branch is not None and self.can_move():
            self._note_move(task.branch.parent)

    def _require_not_shared(self, branch: Branch) -> None:
        for each in branch.ancestry():
            if each.shared_at is not None:
                raise self.host.mistake(each.shared_at, SHARED_TASK)

    def _is_beside(self, other: Body) -> bool:
        """Whether the two belong to different items of one loop."""
        pairs = zip(reversed(self._outward()), reversed(other._outward()), strict=False)
        own, others = next(((a, b) for a, b in pairs if a is not b), (self, self))
        return own is not others and own.frame.parent is others.frame.parent

    def _outward(self) -> list[Body]:
        return [self, *(self.outer._outward() if self.outer else ())]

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
        branch = self.branches.pop(task, None)
        if not self.can_move():
            return
        if branch is not None:
            self._note_move(branch)
        self.has_returned = True
        if self.error is not None or not (self.branches or self.awaited):
            self.cancel()
        else:
            self.host.watcher.mark_busy(self, check=True)
        self._end_if_done()
        self.host.run_machine()

    def on_quiet(self, outside: list[asyncio.Future[Any]], *, is_blocked: bool) -> bool:
        if is_blocked and self._ordering is not None and self._ordering.contests:
            self._ordering.end_contests()
            return True
        if self._races is not None and self._races.holds:
            if is_blocked and self._is_stuck(self._races):
                self._races.release_one()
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
        return is_blocked and self.host.has_jobs and self._note_if_away()

    def _note_if_away(self) -> bool:
        """Call this when it is blocked. Says whether this has set it aside."""
        waits = [frame.waiting_for for frame in self.awaited.values()]
        self.frame.is_away = bool(waits) and all(
            type(each) is InJob or (isinstance(each, Loop) and each.only_waits_for_jobs())
            for each in waits
        )
        self._require_repeatable_requests()
        if self.frame.is_away and self.may_be_set_aside() and not self._must_stay_in_memory():
            self.frame.is_set_aside = True
            abandon(self.context.scheduler, [self.frame])
            return True
        outer = self.outer
        if self.frame.is_away and outer and outer.outer and outer not in self.host.watcher.busy:
            outer.wake(None)
        return False

    def _must_stay_in_memory(self) -> bool:
        """A timeout needs that. Looking for one takes long if all items have one."""
        host = self.host
        host.has_timed_jobs = host.has_timed_jobs or has_timer(host.loop, (self,))
        return host.has_timed_jobs

    def _require_repeatable_requests(self) -> None:
        for frame in self.awaited.values() if self.context.journal.has_records else ():
            if not isinstance(frame, Await) or type(frame.waiting_for) is not InJob:
                continue
            if self.host.repeats.never_takes_results(frame.key):
                self.context.record(LoopFact(UNREPEATABLE, repr(time.time())))
                self.host.mistake(frame.line, NEVER_THE_SAME)

    def _is_stuck(self, races: Races) -> bool:
        """Whether nothing is under way that could win a race against the awaits that are held."""
        waiting = [each for each in self._long_awaits if each.step.type != "foreach"]
        held_loops = sum(races.holds_back(each) for each in self._long_awaits)
        is_working = len(self.awaited) > len(waiting) + held_loops
        return not is_working and not has_timer(self.host.loop, self._outward())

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
        self.context.scheduler.wake(self.frame)
        return True
