"""What a body's loops have in common: each item runs a body of its own."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Generic, TypedDict, TypeVar

from wf_core.bodies.awaits import Branch
from wf_core.bodies.body import Body
from wf_core.bodies.functions import name_of_lambda
from wf_core.bodies.loops.corrections import with_corrected_rows
from wf_core.bodies.loops.items import Codec, RowCodec, StoredItem, StoredItems
from wf_core.bodies.loops.output import LoopOutput, fact_of_finish
from wf_core.bodies.loops.sources import Source
from wf_core.bodies.loops.tracing import trace_result
from wf_core.bodies.loops.variables import changes_variables, reads_what_it_changes
from wf_core.bodies.ordering import Ordering
from wf_core.bodies.repeats import id_of_loop
from wf_core.bodies.running import require_awaitable, run_body, start_task
from wf_core.bodies.scope import Line, at_line
from wf_core.bodies.undoing import UndoLog
from wf_core.data.files import same_for_one_place
from wf_core.data.writing import Table
from wf_core.errors import RuleError, WorkflowExecutionError
from wf_core.identity.reach import innermost
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Succeeded
from wf_core.loops.loop import FailureLimit, Loop, LoopStep
from wf_core.machine.frames import Effect, Frame, Link, Steps
from wf_core.machine.stops import Failure
from wf_core.values import encode

T = TypeVar("T")


class ItemFailure(TypedDict):
    """An item that a loop has skipped or collected. `node_id` is the step that failed."""

    index: int
    frame_id: str
    node_id: str
    error_type: str
    message: str
    item: Any


@dataclass(frozen=True)
class LoopResult(Generic[T]):
    """What a loop gives. `count` is the items that succeeded.

    The other two are in item order. They are lists, or for a source are read from the store.
    """

    results: Sequence[T]
    failures: Sequence[ItemFailure]
    count: int


# If this many items end and all have failed, the fault is not theirs.
FAILURES_IN_A_ROW: Final = 100
# An item's id holds those of all the items around it, so memory grows with the depth's square.
MAX_NESTING: Final = 200


@dataclass
class LoopPlan:
    """What a loop is to do. `codec` stores its results, if they are stored or written."""

    step: LoopStep
    function: Callable[[Any], Any]
    codec: Codec = dataclasses.field(default_factory=lambda: Codec(None))
    into: str | None = None
    table: Table | None = None
    # A digest of its `version`, if it has one.
    version: str = ""


class _Limit(FailureLimit):
    """Adds the rule for a loop that sets no limit: it fails if nothing succeeds."""

    def __init__(self, step: LoopStep, item_count: int) -> None:
        super().__init__(step, item_count)
        self.needs_success = step.max_failures is None and step.max_failure_ratio is None

    def _cause(self, count: int) -> str | None:
        if not self.needs_success or not count or count < min(self._item_count, FAILURES_IN_A_ROW):
            return super()._cause(count)
        return (
            f"{'all' if count == self._item_count else 'the first'} {count:,} items have failed. "
            "Fix the cause, or give the loop max_failures or max_failure_ratio."
        )


class BodyLoop:
    """One visit to a loop: the base of `BodyListLoop` and `StoredLoop`.

    `id` names it in the store. It changes when something around the loop is restarted.
    """

    # These are set as it begins.
    key: str
    id: str
    limit: _Limit
    ordering: Ordering | None
    output: LoopOutput | None

    def __init__(self, body: Body, plan: LoopPlan, line: Line) -> None:
        self.step, self.line = plan.step, line
        self.frame = body.new_await(plan.step, line)
        self.body = body
        self.plan = plan
        # Until these are done, its items only replay.
        self.gates = body.gates
        # A digest of what its body carries and where it writes, and whether others have its name.
        self.purpose, self.is_one_of_several = "", False
        self._length = 0
        # What the failed items raised, if the loop may pass that on.
        self._raised: dict[Failure, BaseException] = {}
        self._is_sharded = False
        self._start_of_item = ((plan.step, "loop"),)
        self._replaying: set[Frame] = set()
        self._to_replay: deque[Frame] = deque()

    async def _count_items(self) -> int:
        raise NotImplementedError

    def _name_of_items(self) -> bytes:
        """Enough to tell them from the items of another loop."""
        raise NotImplementedError

    async def _loop(self) -> Loop:
        """Raises `RuleError` if the loop cannot run."""
        raise NotImplementedError

    def _has_failures(self) -> bool:
        raise NotImplementedError

    async def _result(self) -> LoopResult[Any]:
        raise NotImplementedError

    async def run(self) -> LoopResult[Any]:
        body, host, frame = self.body, self.body.host, self.frame
        body.not_awaited.pop(frame, None)
        if sum(outer.kind == "item" for outer in frame.ancestry()) >= MAX_NESTING:
            raise host.mistake(
                self.line,
                f"loops are nested over {MAX_NESTING} deep. If a function loops over itself, give "
                "it a depth at which it stops, or keep a list of what is left and loop over that.",
            )
        self._length = await self._count_items()
        await body.assign_key(
            frame, self.step.label, self._renumber if body.outer is None else None
        )
        self.key = frame.key
        # Its items are paid for even if it fails, so a fallback before it must stand from now on.
        frame.branch.last_success_at = frame.time
        self._variables = contextvars.copy_context()
        try:
            self._prepare()
            loop = await self._loop()
        except RuleError as error:
            raise host.mistake(self.line, f"wf.foreach cannot run: {error}") from None
        loop.items_depend = functools.cache(lambda: reads_what_it_changes(self.plan.function))
        failure = await self._perform(loop)
        if failure is not None:
            failed = body.failed(self.frame)
            failed.failure = failure
            raised = self._raised.get(failure) or WorkflowExecutionError(str(failure))
            raise body.raising(frame, failed, raised)
        result = await self._result()
        if self.plan.into is not None:
            host.written[self.plan.into] = host.context.journal.facts.get(
                fact_of_finish(self.id), ""
            )
        body.succeeded(frame)
        frame.branch.ends = ((self.step, "done"),)
        return result

    def _renumber(self, base: str, place: int) -> int:
        host, plan = self.body.host, self.plan
        function: Any = plan.function
        parts = [host.options.inspector.carried_by(function).identity.decode(), plan.into or ""]
        if getattr(function, "__name__", "") == "<lambda>":
            parts.append(name_of_lambda(host.context, function.__code__))
        self.purpose = digest_of(encode(parts))
        digest = digest_of(self.purpose.encode() + self._name_of_items())
        try:
            number = host.loop_numbers.take(base, place, digest, has_version=bool(plan.version))
        except RuleError as error:
            raise host.mistake(self.line, str(error)) from None
        self.is_one_of_several = host.loop_numbers.are_several(base)
        return number

    async def _perform(self, loop: Loop) -> Failure | None:
        """If the loop has lost a race, its items replay, but nothing new starts in them."""
        body, lost = self.body, self.body.context.journal.lost_race(self.key)
        hold = None if lost is None else body.races().hold(self.frame, lost)
        self.gates += () if hold is None else (hold,)
        try:
            failure = await body.perform(self.frame, self._steps(loop))
            if hold is not None and not hold.done():
                await body.hold_back(self.frame, has_ended=True)
        finally:
            if hold is not None:
                body.races().drop(hold)
        return failure

    def _is_given_up(self) -> bool:
        is_own = any(each.key == self.key for each in self.body.given_up)
        return is_own or self.body.is_given_up()

    def _prepare(self) -> None:
        host, plan, journal = self.body.host, self.plan, self.body.context.journal
        self.id = id_of_loop(journal, self.key)
        self.limit = _Limit(self.step, self._length)
        self.limit.needs_success &= self.key not in journal.loops_with_success
        shard = host.context.shard
        if shard is not None and shard.loop_key == self.key:
            if self.step.max_active is None:
                raise RuleError("a serial loop cannot be sharded. Give it max_active.")
            # Only the merge gets this loop's result, so the body cannot catch its failure here.
            self.frame.failure_is_handled = False
            self._is_sharded = host.has_reached_shard = True
        self.ordering = self.body.shared_ordering or self._ordering_of_items()
        self.output = None
        # A shard only replays the loops before its own. The plan task has written their folders.
        is_replay = self.body.is_outside_shard and not self._is_sharded
        if plan.into is not None and plan.table is not None and not is_replay:
            if host.folders.setdefault(same_for_one_place(plan.into), self.key) != self.key:
                raise RuleError("another loop of this run has the same into. Give each its own.")
            self.output = LoopOutput(host, plan.into, plan.table, plan.codec, self.id, self.line)

    def _ordering_of_items(self) -> Ordering | None:
        """Items that share a variable, such as a memo, must come to it in the same order again."""
        context = self.body.context
        if self.step.max_active is None or not context.journal.has_records:
            return None
        return Ordering(context, lambda: None) if self.shares_variables else None

    @functools.cached_property
    def shares_variables(self) -> bool:
        """Whether the code of its items can change a variable around them."""
        function = self.plan.function
        known_as = "changes variables", getattr(innermost(function), "__code__", self.key)
        return self.body.steps.cached(known_as, lambda: changes_variables(function))

    async def require_other_folder(self, source: object) -> None:
        if self.output is not None and isinstance(source, Source):
            await self.output.require_not_read(source.folders)

    async def corrected(
        self, source: object, items: StoredItems, is_clean: Callable[[int], bool] = lambda _: False
    ) -> StoredItems:
        """A retry takes the bad rows of `wf.read` from its files again."""
        if not isinstance(source, Source) or not isinstance(source.codec, RowCodec):
            return items
        return await with_corrected_rows(
            source, items, self.step.key, self.key, self.line, is_clean
        )

    @property
    def items_replaying(self) -> int:
        """How many items have yet to reach the end of their records."""
        return len(self._replaying) + len(self._to_replay)

    async def _watch_for_repeats(self) -> None:
        """Call this if the loop is new in this run."""
        host = self.body.host
        for loop_id in host.replaced_loops.take_others(self.key):
            read = functools.partial(host.replaced_loops.digests_of_calls, loop_id)
            host.context.journal.add_paid_before(await host.on_thread(read))

    def _steps(self, loop: Loop) -> Steps[Failure | None]:
        host, frame = self.body.host, self.frame
        context, started = host.context, host.context.now
        host.open_loops[loop] = context.stats.open_frames[frame] = None
        try:
            yield from loop.run()
        except Failure as failure:
            return failure.with_traceback(None)
        finally:
            del host.open_loops[loop], context.stats.open_frames[frame]
            if frame.is_abandoned:
                self.body.failed(self.frame)
        link = Link("completed_with_errors" if self._has_failures() else "done")
        context.trace_once(context.row(self.key, frame, self.step, link, started), frame)
        return None

    def run_item(self, frame: Frame, call: Callable[[Body], Any]) -> Steps[Any]:
        """The steps of an item. They give its failure, or else its result in a tuple of one."""
        outer, entry = self.body, frame.entry
        frame.step = self.step
        only_replays = (
            self.step.max_active is not None and entry is not None and not entry.is_active
        )
        if only_replays and not self._take_turn(frame):
            yield Effect(frame)
        body = Body(outer.host, outer.steps, frame, outer, self.line)
        body.is_outside_shard = outer.is_outside_shard and not self._is_sharded
        body.shared_ordering = self.ordering
        body.gates, body.is_given_up = self.gates, self._is_given_up
        if frame.part is not outer.frame.part and self.step.max_active is not None:
            body.may_be_set_aside = lambda: not self.shares_variables
        body.on_replayed = self._end_turn if only_replays else None
        branch = Branch(self._start_of_item)
        start = functools.partial(start_task, body, branch, call, self._variables.copy())
        failure = yield from run_body(body, start)
        if body.on_replayed is not None:
            self._end_turn(frame)
        if frame.is_abandoned:
            return None
        if body.undo_log is not None and frame.part is outer.frame.part:
            self._pass_on_undoable(body.undo_log)
        if failure is None:
            if self.limit.needs_success:
                self._note_first_success()
            edges = outer.context.stats.edges
            for source, outcome in branch.joined or branch.ends:
                if source is not self.step:
                    edges[source, outcome, self.step] = None
            is_stored = frame.part is not outer.frame.part or self.plan.into is not None
            trace_result(body, self.step, *(body.result if is_stored else (body.result, None)))
            return (body.result,)
        if not self.step.handles_failures and body.error is not None:
            self._raised[failure] = body.error
        return failure

    def _note_first_success(self) -> None:
        """A replay takes items in another order than they ended in, so a long loop records this."""
        self.limit.needs_success = False
        if self._length > FAILURES_IN_A_ROW:
            self.body.context.record(Succeeded(self.key))

    def _take_turn(self, frame: Frame) -> bool:
        """Items that only replay are outside the window. Their own code is held to it here."""
        if len(self._replaying) < (self.step.max_active or 1):
            self._replaying.add(frame)
            return True
        self._to_replay.append(frame)
        return False

    def _end_turn(self, frame: Frame) -> None:
        self._replaying.discard(frame)
        while self._to_replay and len(self._replaying) < (self.step.max_active or 1):
            following = self._to_replay.popleft()
            if not following.is_abandoned:
                self._replaying.add(following)
                self.body.context.scheduler.wake(following)

    async def stored_result(self, body: Body, item: Any) -> tuple[Any, StoredItem]:
        """Run the loop's body, and store what it returns. One that cannot be stored fails."""
        result = await require_awaitable(self.plan.function(item))
        try:
            return result, self.plan.codec.store_checked(body.frame.position, result, body.hiding)
        except RuleError as error:
            raise RuleError(at_line(self.line, str(error))) from None

    def _pass_on_undoable(self, undo_log: UndoLog) -> None:
        """Let the body around the loop undo what an item has done."""
        outer = self.body
        for call in undo_log.open:
            outer.undo_log = outer.undo_log or UndoLog(outer.visits)
            outer.undo_log.add(
                dataclasses.replace(
                    call, time=self.frame.time, branch=self.frame.branch, inner=(undo_log, call)
                )
            )
