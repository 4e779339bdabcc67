"""A body's loop: each item runs a body of its own."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Set
from dataclasses import dataclass
from typing import Any, Final, Generic, TypedDict, TypeVar

from pydantic import ValidationError

from wf_core.bodies.awaits import Await
from wf_core.bodies.body import Body
from wf_core.bodies.branches import Branch
from wf_core.bodies.running import run_body, start_task
from wf_core.bodies.scope import Line
from wf_core.bodies.steps import StepTable, read_nothing
from wf_core.bodies.undoing import UndoLog
from wf_core.compiler.plan import ForeachStep, Link
from wf_core.compiler.redaction import below
from wf_core.errors import RuleError, WorkflowExecutionError
from wf_core.journal.keys import item_labels
from wf_core.journal.records import Succeeded
from wf_core.machine.effects import ForEach, Steps, perform
from wf_core.machine.failure_limit import FailureLimit
from wf_core.machine.failures import Failure
from wf_core.machine.frames import Frame
from wf_core.models.steps import ForeachItemErrorPolicy, ForeachNode
from wf_core.values import Json
from wf_core.values.conversion import ANY_STORABLE, Conversion
from wf_core.values.paths import parse_path
from wf_core.values.schemas import EVERY

T = TypeVar("T")

# If this many items end and all have failed, the fault is not theirs.
FAILURES_IN_A_ROW: Final = 100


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
    """What a loop gives. Both lists are in item order, and `count` is the items that succeeded."""

    results: list[T]
    failures: list[ItemFailure]
    count: int


@dataclass(frozen=True)
class LoopOptions:
    name: str
    max_active: int | None
    on_error: str
    key: str | None
    max_outstanding: int | None
    max_failures: int | None
    max_failure_ratio: float | None


def foreach(
    body: Body, line: Line, items: Any, function: Callable[[Any], Any], options: LoopOptions
) -> Coroutine[Any, Any, LoopResult[Any]]:
    try:
        if isinstance(items, Set):
            raise RuleError("a set has another order in each process. Pass sorted(…).")
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise RuleError(f"its items are a {type(items).__name__}. Pass a list.")
        if not callable(function):
            raise RuleError(f"its body is a {type(function).__name__}. Pass an async function.")
        step = body.steps.cached(options, lambda: _step(body.steps, options))
    except ValidationError as error:
        fault = error.errors()[0]
        name = {"action": "on_error"}.get(last := str(fault["loc"][-1]), last)
        raise body.host.mistake(line, f"wf.foreach cannot run: {name}: {fault['msg']}.") from None
    except RuleError as error:
        raise body.host.mistake(line, f"wf.foreach cannot run: {error}") from None
    loop = BodyLoop(body, step, list(items), function, line)
    return body.expect(loop, loop.run())


def _step(steps: StepTable, options: LoopOptions) -> ForeachStep:
    model: Json = {"id": options.name, "over": "state.items", "as": "item", "key": options.key}
    # A body gets the failures either way, so it needs no field to collect them in.
    model["item_error"] = {
        "action": "skip" if options.on_error == "collect" else options.on_error,
        "max_failures": options.max_failures,
        "max_failure_ratio": options.max_failure_ratio,
    }
    active, outstanding = options.max_active, options.max_outstanding
    if active is not None:
        window = {"max_active": active, "max_outstanding": outstanding or max(active, 1000)}
        model |= {"mode": "concurrent", "concurrent": window}
    elif outstanding is not None:
        raise RuleError("max_outstanding is for a concurrent loop. Give it max_active too.")
    return ForeachStep(
        **steps.fields(options.name, "foreach"),
        links={"loop": Link("loop", None)},
        model=ForeachNode.model_validate(model),
        over=read_nothing,
        key=None if options.key is None else parse_path(options.key),
        hidden=(),
        collect_to=None,
    )


class _Limit(FailureLimit):
    """Adds the rule for a loop that sets no limit: it fails if nothing succeeds."""

    def __init__(self, policy: ForeachItemErrorPolicy, item_count: int) -> None:
        super().__init__(policy, item_count)
        self.applies = policy.max_failures is None and policy.max_failure_ratio is None

    def add(self, frame_id: str, failure: Failure) -> RuleError | None:
        error = super().add(frame_id, failure)
        count = len(self.frame_ids)
        is_hopeless = count in (self._item_count, FAILURES_IN_A_ROW)
        if error is None and self.applies and is_hopeless:
            which = "all" if count == self._item_count else "the first"
            error = RuleError(
                f"{which} {count:,} items have failed. Fix the cause, or give the loop "
                f"max_failures or max_failure_ratio. The last was {failure}"
            )
            error.__cause__, error.hidden_texts = failure.cause, failure.hidden_texts
        return error


class BodyLoop(Await):
    """One visit to a loop. It is the machine's `LoopBody` too."""

    step: ForeachStep

    def __init__(
        self,
        body: Body,
        step: ForeachStep,
        items: list[Any],
        function: Callable[[Any], Any],
        line: Line,
    ) -> None:
        super().__init__(step, line)
        self._body = body
        self._items = items
        self._function = function
        self._results: list[Any] = []
        self._failures: list[ItemFailure] = []
        self._limit = _Limit(step.model.item_error, len(items))
        # What the failed items raised, if the loop may pass that on.
        self._raised: dict[Failure, BaseException] = {}
        self._is_sharded = False
        self._replaying = 0
        self._to_replay: deque[Callable[[], None]] = deque()

    async def run(self) -> LoopResult[Any]:
        body, host = self._body, self._body.host
        await body.begin(self, self.step.label)
        # Its items are paid for even if it fails, so a fallback before it must stand from now on.
        self.branch.last_success_at = self.time
        self._variables = contextvars.copy_context()
        frame = body.frame_for(self)
        try:
            effect = self._effect(frame)
        except RuleError as error:
            raise host.mistake(self.line, f"wf.foreach cannot run: {error}") from None
        failure = await body.perform(self, frame, self._steps(effect), is_long=True)
        if failure is not None:
            failed = body.failed(self)
            failed.failure = failure
            raised = self._raised.get(failure) or WorkflowExecutionError(str(failure))
            raise body.raising(self, failed, raised)
        body.succeeded(self)
        self.branch.ends = ((self.step, "done"),)
        return LoopResult(self._results, self._failures, len(self._results))

    def _effect(self, frame: Frame) -> ForEach:
        host, step = self._body.host, self.step
        conversion = Conversion(ANY_STORABLE)
        values = conversion.run(self._items, "item")
        hidden = host.hiding.hidden_in(values if conversion.was_json else self._items, values)
        if hidden:
            frame.step = step = dataclasses.replace(step, hidden=below(hidden, (EVERY,)))
        self._limit.applies &= self.key not in host.context.journal.loops_with_success
        shard = host.options.shard
        if shard is not None and shard.loop_key == self.key:
            if step.model.concurrent is None:
                raise RuleError("a serial loop cannot be sharded. Give it max_active.")
            # Only the merge gets this loop's result, so the body cannot catch its failure here.
            frame.failure_is_handled = False
            self._is_sharded = host.has_reached_shard = True
        labels = item_labels(
            step, values, lambda label: f"{self.key}:{label}" in host.context.traced
        )
        is_known = (f"{self.key}:{label}" in host.context.traced for label in labels)
        if step.key is not None and host.context.journal.has_records and not any(is_known):
            host.repeats.loops_with_new_keys.add(self.key)
        return ForEach(frame, step, self.key, values, labels, self, self._limit)

    def _steps(self, effect: ForEach) -> Steps[Failure | None]:
        host, frame = self._body.host, effect.frame
        context, started = host.context, host.context.now
        host.open_loops[frame] = context.stats.open_frames[frame] = None
        try:
            yield from perform(effect)
        except Failure as failure:
            return failure.with_traceback(None)
        finally:
            del host.open_loops[frame], context.stats.open_frames[frame]
            if frame.is_abandoned:
                self._body.failed(self)
        link = Link("completed_with_errors" if self._failures else "done", None)
        context.trace_once(context.row(self.key, frame, self.step, link, started), frame)
        return None

    def start(self, frame: Frame) -> None:
        frame.steps = self._run_item(frame)

    def _run_item(self, frame: Frame) -> Steps[Any]:
        outer = self._body
        body = Body(outer.host, outer.steps, frame, outer, self.line)
        body.is_outside_shard = outer.is_outside_shard and not self._is_sharded
        frame.step = self.step
        branch = Branch(((self.step, "loop"),))
        function = functools.partial(self._function, self._items[frame.position])
        start = functools.partial(start_task, body, branch, function, self._variables.copy())
        entry = frame.entry
        if self.step.model.concurrent is not None and entry is not None and not entry.is_active:
            start = functools.partial(self._replay_in_turn, body, start, entry.window.max_active)
        failure = yield from run_body(body, start)
        if frame.is_abandoned:
            return None
        if body.undo_log is not None:
            self._pass_on_undoable(body.undo_log)
        if failure is None:
            if self._limit.applies:
                self._note_first_success()
            edges = outer.host.context.stats.edges
            for source, outcome in branch.joined or branch.ends:
                if source is not self.step:
                    edges[source, outcome, self.step] = None
            return (body.result,)
        if self.step.model.item_error.action == "fail" and body.error is not None:
            self._raised[failure] = body.error
        return failure

    def _note_first_success(self) -> None:
        """A replay takes items in another order than they ended in, so a long loop records this."""
        self._limit.applies = False
        if len(self._items) > FAILURES_IN_A_ROW:
            self._body.host.context.record(Succeeded(self.key))

    def _replay_in_turn(self, body: Body, start: Callable[[], None], max_active: int) -> None:
        """Items that only replay are outside the window. Their own code is held to it here."""

        def take_turn() -> None:
            if not body.is_over:
                self._replaying += 1
                body.on_replayed = end_turn
                start()

        def end_turn() -> None:
            self._replaying -= 1
            while self._to_replay and self._replaying < max_active:
                self._to_replay.popleft()()

        if self._replaying < max_active:
            take_turn()
        else:
            self._to_replay.append(take_turn)

    def _pass_on_undoable(self, undo_log: UndoLog) -> None:
        """Let the body around the loop undo what an item has done."""
        outer = self._body
        for call in undo_log.open:
            outer.undo_log = outer.undo_log or UndoLog(outer.visits)
            outer.undo_log.add(
                dataclasses.replace(
                    call, time=self.time, branch=self.branch, inner=(undo_log, call)
                )
            )

    def result_of(self, frame: Frame) -> Any:
        return frame.result

    def add_result(self, index: int, result: tuple[Any]) -> None:
        self._results.append(result[0])

    def add_failure(self, index: int, frame_id: str, failure: Failure) -> None:
        self._failures.append(
            ItemFailure(
                index=index,
                frame_id=frame_id,
                node_id=failure.node_id,
                error_type=failure.error_type,
                message=failure.message,
                item=self._items[index],
            )
        )
