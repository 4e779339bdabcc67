"""Runs a document: takes each frame through its steps, until an edge ends it or a step fails."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Final, TypeVar

from wf_core.documents.calls import run_call
from wf_core.documents.compiled import (
    BoundStep,
    ConditionStep,
    ForeachStep,
    ForkStep,
    GatherLink,
    GatherStep,
    Inputs,
    InterruptStep,
    NodeStep,
    SubgraphStep,
    WaitStep,
)
from wf_core.documents.graph import Graph, Regions
from wf_core.documents.report import ValidationReport
from wf_core.documents.state import GraphFrame, Overlay, SiblingWrites, State
from wf_core.documents.writes import ANY_ITEM, Write
from wf_core.errors import RuleError, suggest
from wf_core.journal.forgotten import kept_positions
from wf_core.journal.keys import digest_of, escape
from wf_core.journal.progress import Outline
from wf_core.journal.records import Timed
from wf_core.journal.trace import shown
from wf_core.loops.loop import ListLoop
from wf_core.machine.context import StepContext
from wf_core.machine.frames import AbandonedError, Frame, Link, Step, Steps, Turn, perform
from wf_core.machine.groups import Spawn
from wf_core.machine.plan import Plan, WorkflowResult
from wf_core.machine.stops import Failure, StepError
from wf_core.models.workflow import Workflow
from wf_core.questions.asking import Asking
from wf_core.values import Json, copy_json, copy_with_notes, encode_sorted, kind_of, shorten
from wf_core.values.conversion import to_json
from wf_core.values.paths import format_path
from wf_core.values.schemas import Schema

T = TypeVar("T")

MAX_SUBGRAPH_DEPTH: Final = 100


@dataclass(eq=False, repr=False, kw_only=True)
class DocumentPlan(Plan):
    """A document that is ready to run. Its `hidden` paths are those of the state too."""

    frame_class = GraphFrame

    workflow: Workflow
    defaults: Json
    field_schemas: dict[str, Schema]
    output: Inputs
    steps: dict[str, Step] = dataclasses.field(default_factory=dict)

    def start(self, context: StepContext, frame: GraphFrame, given: Json) -> Json:
        self.check_input(given)
        names = self.workflow.input_schema.properties or ()
        frame.input = context.checker.input(None, names, frame.id, given)
        frame.state = state = State({**self.defaults, **frame.input})
        frame.steps = self._run(context, frame)
        return state.values

    def _run(
        self, context: StepContext, frame: GraphFrame
    ) -> Steps[WorkflowResult | Failure | None]:
        start = self.workflow.start
        end = yield from walk(context, frame, Link("", start, self.steps[start]))
        if not isinstance(end, Link):
            return end
        if frame.is_abandoned:
            return None
        copy = copy_json if frame.parent is None else copy_with_notes
        try:
            output = copy(self.output.payload(frame))
        except RuleError as error:
            cause = RuleError(f"the workflow's output cannot be built: {error}")
            return context.failure_of(frame, cause)
        return WorkflowResult(end.outcome if end.to is None else "ok", output)

    def check_input(self, given: Json) -> None:
        self.input.check(given)
        for name, value in given.items():
            schema = self.field_schemas.get(name)
            if schema:
                schema.check(value, format_path(("state", name)))

    def outline(self, edges: Sequence[tuple[Step, str, Step]]) -> Outline:
        return Outline(
            self.subgraph,
            self.workflow.start,
            [(step.id, step.type, step.detail) for step in self.steps.values()],
            [(edge.from_, edge.outcome, edge.to) for edge in self.workflow.edges],
        )

    def _steps_of(self, kind: type[T]) -> list[T]:
        return [step for step in self.steps.values() if isinstance(step, kind)]

    def own_calls(self) -> list[str]:
        return [step.handler_name for step in self._steps_of(NodeStep)]

    def async_handlers(self) -> list[str]:
        return [step.handler_name for step in self._steps_of(NodeStep) if step.handler.is_async]

    def subgraphs(self) -> list[Plan]:
        return [step.plan for step in self._steps_of(SubgraphStep)]

    def has_questions(self) -> bool:
        return bool(self._steps_of(InterruptStep))

    def obstacle_to_sharding(self, loop_id: str) -> str | None:
        """The loop must be concurrent, and entered once by the root frame."""
        loop = self.steps.get(loop_id)
        if not isinstance(loop, ForeachStep):
            loops = [step.id for step in self.steps.values() if isinstance(step, ForeachStep)]
            return f"the workflow has no such foreach. {suggest(loop_id, loops)}"
        if loop.max_active is None:
            return "it is serial, so each item needs the one before. Make it concurrent."
        region = Regions(Graph(self.workflow, None, ValidationReport())).of[loop_id]
        if region:
            return f"it is inside {region}. Choose a loop at the top level."
        after: list[Step] = [
            link.step for link in loop.links.values() if link.step and link.outcome != "loop"
        ]
        for step in after:
            following = (getattr(link, "gather", link.step) for link in step.links.values())
            after += {later for later in following if later and later not in after}
        if loop in after:
            return "it is on a cycle, so it may be entered again. Move it out of the cycle."
        return None


def walk(context: StepContext, frame: GraphFrame, link: Link) -> Steps[Link | Failure | None]:
    """Gives the link by which the frame ended, its failure, or None if it was abandoned."""
    visits: dict[Step, int] = {}
    steps_taken = writes_checked = 0
    try:
        while link.step is not None and not frame.is_abandoned:
            step = frame.step = link.step
            frame.prior_outcome = link.outcome or None
            steps_taken += 1
            if steps_taken > context.max_steps:
                raise RuleError(
                    f"its frame has taken {context.max_steps:,} steps, the limit set by max_steps. "
                    "Give the cycle an exit, or raise max_steps."
                )
            visits[step] = visit = visits.get(step, 0) + 1
            key = f"{frame.id}:{step.label}" if visit == 1 else f"{frame.id}:{step.label}#{visit}"
            run_step = _STEPS_WITH_EFFECTS.get(step.type)
            if run_step is None:
                link = _run_plain_step(context, frame, step, key)
            else:
                link = yield from run_step(context, frame, step, key)
            context.stats.visits[step] += 1
            if frame.sibling_writes is not None:
                writes = frame.pending_writes[writes_checked:]
                writes_checked += len(writes)
                try:
                    frame.sibling_writes.add(frame.position, writes)
                except RuleError as error:
                    assert frame.group is not None
                    frame.group.fail_step(frame.position, error)
    except AbandonedError:
        return None
    except Failure as failure:
        return failure.with_traceback(None)
    except (RuleError, StepError) as error:
        return context.failure_of(frame, error)
    return link


def _run_plain_step(context: StepContext, frame: GraphFrame, step: Step, key: str) -> Link:
    """Run a condition, an assign, a join or an end."""
    if isinstance(step, ConditionStep):
        link = step.links["true" if step.test(frame) else "false"]
    else:
        link = step.links["done"]
    row = context.row(key, frame, step, link, context.now)
    if isinstance(step, BoundStep):
        payload = to_json(step.inputs.payload(frame), "payload")
        frame.write(step, payload, row)
        row.output = shown(payload, step.inputs.hidden + step.outputs.hidden)
    context.trace_once(row, frame)
    return link


def _run_subgraph(
    context: StepContext, frame: GraphFrame, step: SubgraphStep, key: str
) -> Steps[Link]:
    if frame.depth >= MAX_SUBGRAPH_DEPTH:
        raise RuleError(f"subgraphs may nest {MAX_SUBGRAPH_DEPTH} deep. Give the recursion an end.")
    started, payload = context.now, to_json(step.inputs.payload(frame), "payload")
    child = frame.child(GraphFrame, key, "subgraph", 0)
    child.item, child.depth = None, frame.depth + 1
    step.plan.start(context, child, payload)
    yield from Spawn(context, frame, [child]).run()
    result: WorkflowResult = child.result
    link = step.links.get(result.outcome)
    if link is None:
        raise RuleError(f'the subgraph ended with "{result.outcome}", which has no edge. Add one.')
    output = to_json(result.output, "output")
    row = context.row(key, frame, step, link, started)
    step.result.check(output)
    frame.write(step, output, row)
    row.resolved_input = shown(payload, step.inputs.hidden)
    row.output = shown(output, step.outputs.hidden)
    context.trace_once(row, frame)
    return link


# The foreach step: it runs its items, and then commits their writes in item order.


def _run_foreach(
    context: StepContext, frame: GraphFrame, step: ForeachStep, key: str
) -> Steps[Link]:
    started, values = context.now, step.over(frame)
    if not isinstance(values, list):
        raise RuleError(
            f'{step.path} is {kind_of(values)}, and a foreach needs a list. Point "over" at a list.'
        )
    values = values.copy()
    if context.forgotten and step.key is not None:
        values = [values[at] for at in kept_positions(context.forgotten, values, step.key)]
    items = _Items(context, frame, step, values)
    loop = ListLoop(context, frame, step, key, values, step.hidden, items)
    loop.items_depend = lambda: step.items_depend
    yield from loop.run()
    link = step.links["completed_with_errors" if items.failures else "done"]
    writes = items.merged.writes
    if step.collect_to is not None:
        writes.append(step.collect_to.write(items.failures))
    row = context.row(key, frame, step, link, started)
    frame.commit_barrier(writes, row)
    context.trace_once(row, frame)
    return link


class _Items:
    """Starts the items of one foreach, and merges their writes.

    Concurrent items may conflict. That is checked as early as it can be without making the result
    depend on timing:

    - as an item writes, if any failure fails the run;
    - as it completes, if only this loop handles failures, because a failed item's writes are lost;
    - in item order, if an outer loop handles failures and so must always see the same one.
    """

    frame_class = GraphFrame

    def __init__(
        self,
        context: StepContext,
        frame: GraphFrame,
        step: ForeachStep,
        values: list[Any],
    ) -> None:
        self.merged = Overlay(frame.state)
        self.failures: list[Json] = []
        self._context = context
        self._frame = frame
        self._values = values
        self._first_link = step.links["loop"]
        self._is_concurrent = step.max_active is not None
        self._dropped_scopes = (ANY_ITEM, step.id)
        self._sibling_writes = SiblingWrites(
            lambda one, other: f"items {one} and {other}", self._dropped_scopes
        )

    def start(self, frame: GraphFrame) -> None:
        # A serial item sees the writes of the items before it, and a concurrent one does not.
        seen = self._frame.state if self._is_concurrent else self.merged
        frame.branch_off(self._frame, seen)
        if self._is_concurrent and not frame.failure_is_handled:
            frame.sibling_writes = self._sibling_writes
        frame.steps = walk(self._context, frame, self._first_link)

    def result_of(self, frame: GraphFrame) -> list[Write]:
        writes = []
        for write in frame.pending_writes:  # Before Python 3.12, a comprehension costs a call.
            if write[0].scope not in self._dropped_scopes:
                writes.append(write)
        if self._is_concurrent and frame.failure_is_handled and not self._frame.failure_is_handled:
            self._sibling_writes.add(frame.position, writes)
        return writes

    def add_result(self, index: int, result: list[Write]) -> None:
        if self._is_concurrent and self._frame.failure_is_handled:
            self._sibling_writes.add(index, result)
        self.merged.writes += result

    def add_failure(self, index: int, frame_id: str, failure: Failure) -> None:
        self.failures.append(
            {
                "index": index,
                "frame_id": frame_id,
                "node_id": failure.node_id,
                "error_type": failure.error_type,
                "message": failure.message,
                "item": self._values[index],
            }
        )


# The fork and gather steps: branches run side by side, and a gather merges their writes.


def _run_fork(context: StepContext, frame: GraphFrame, step: ForkStep, key: str) -> Steps[Link]:
    """Run all branches, and then take the gather that joins them all."""
    branches = _Branches(context, frame, step, key)
    yield from Spawn(context, frame, branches.start(), branches.arrive).run()
    assert branches.last_gather is not None
    return branches.merge(frame, branches.last_gather)


class _Branches:
    """The branches of one fork. A gather that joins only some of them starts a frame for those."""

    def __init__(self, context: StepContext, frame: GraphFrame, step: ForkStep, key: str) -> None:
        self.last_gather: GatherStep | None = None
        self._context = context
        self._frame = frame
        self._step = step
        self._key = key
        self._started = context.now
        self._slots: defaultdict[GatherStep, dict[str, GraphFrame]] = defaultdict(dict)
        # The positions of the branches that each frame carries on.
        self._covers: dict[GraphFrame, list[int]] = {}

    def start(self) -> list[Frame]:
        context, frame, step = self._context, self._frame, self._step
        sibling_writes = SiblingWrites(lambda one, other: self._describe([one], [other]))
        for position, branch in enumerate(step.branches):
            child, link = self._new_frame([position]), step.links[branch]
            if not child.failure_is_handled:
                child.sibling_writes = sibling_writes
            context.trace_once(context.row(child.id, frame, step, link, context.now), frame)
            child.steps = walk(context, child, link)
        return list(self._covers)

    def arrive(self, child: GraphFrame, cutoff: int) -> GraphFrame | None:
        """Put a branch into its gather's slot. Gives the frame that goes on from a full gather."""
        link = child.result
        if not isinstance(link, GatherLink) or (gather := link.gather) is None:
            return None
        filled = self._slots[gather]
        filled[link.slot] = child
        if len(filled) < len(gather.slots):
            return None
        covers = sorted(position for frame in filled.values() for position in self._covers[frame])
        if len(covers) == len(self._step.branches):
            self.last_gather = gather
            return None
        if covers[-1] > cutoff:
            return None
        merged = self._new_frame(covers)
        try:
            merged.steps = walk(self._context, merged, self.merge(merged, gather))
        except RuleError as error:
            raise self._context.failure_of(merged, error) from None
        return merged

    def merge(self, frame: GraphFrame, gather: GatherStep) -> Link:
        """Take the gather step in `frame`: merge what fills its slots, in slot order."""
        frame.step = gather
        arrivals = [self._slots[gather][slot] for slot in gather.slots]
        covers = [self._covers[arrival] for arrival in arrivals]
        sibling_writes = SiblingWrites(lambda one, two: self._describe(covers[one], covers[two]))
        writes: list[Write] = []
        inherited = self._frame.answered_by, self._frame.answered_at
        for slot, arrival in enumerate(arrivals):
            sibling_writes.add(slot, arrival.pending_writes)
            writes += arrival.pending_writes
            if (arrival.answered_by, arrival.answered_at) != inherited:
                frame.answered_by, frame.answered_at = arrival.answered_by, arrival.answered_at
        link = gather.links["done"]
        row = self._context.row(f"{self._key}:+{gather.label}", frame, gather, link, self._started)
        frame.commit_barrier(writes, row)
        self._context.trace_once(row, frame)
        return link

    def _new_frame(self, covers: list[int]) -> GraphFrame:
        """A frame for these branches. It has the position of the last of them."""
        child = self._frame.child(
            GraphFrame, f"{self._key}:{self._name(covers)}", "branch", covers[-1]
        )
        child.branch_off(self._frame, self._frame.state)
        self._covers[child] = covers
        return child

    def _name(self, covers: list[int]) -> str:
        return "+".join(escape(self._step.branches[position]) for position in covers)

    def _describe(self, one: list[int], other: list[int]) -> str:
        return f'branches "{self._name(one)}" and "{self._name(other)}"'


# The steps that wait: the interrupt, for an answer, and the wait, for a time.


def _run_interrupt(
    context: StepContext, frame: GraphFrame, step: InterruptStep, key: str
) -> Steps[Link]:
    payload = copy_json(step.inputs.payload(frame))
    answer = yield from Asking(context, frame, step, key, payload, partial(frame.write, step)).run()
    frame.answered_by, frame.answered_at = answer.by, answer.at
    return step.links[answer.outcome or ""]


def _run_wait(context: StepContext, frame: GraphFrame, step: WaitStep, key: str) -> Steps[Link]:
    until = _timestamp(step, step.until(frame)) if step.until else None
    digest = digest_of(frame.item_digest + encode_sorted([step.seconds, until]))
    records = context.recall(frame, key, digest)
    if records and type(records[-1]) is Timed:
        due = records[-1].due
    else:
        yield from perform(Turn(frame))
        due = context.now + step.seconds if until is None else until
        context.log.append(Timed(key, digest, due, frame.item_labels))
    started = due - step.seconds if until is None else context.now
    yield from context.sleep_until(frame, due)
    context.trace_once(context.row(key, frame, step, step.links["done"], started), frame)
    return step.links["done"]


def _timestamp(step: WaitStep, value: Any) -> float:
    """Read an ISO time. One without a zone is in UTC."""
    try:
        moment = datetime.fromisoformat(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (TypeError, ValueError, OverflowError):
        found = "a hidden value" if step.is_hidden else shorten(repr(value), 80)
        raise RuleError(
            f'"until" leads to {found}, which is not an ISO time. '
            "Give it text such as 2030-01-31T09:00:00Z."
        ) from None


_STEPS_WITH_EFFECTS: Final[
    dict[str, Callable[[StepContext, GraphFrame, Any, str], Steps[Link]]]
] = {
    "node": run_call,
    "foreach": _run_foreach,
    "fork": _run_fork,
    "interrupt": _run_interrupt,
    "subgraph": _run_subgraph,
    "wait": _run_wait,
}
