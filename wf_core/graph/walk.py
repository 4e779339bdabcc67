"""Takes a frame through its steps, until an edge ends it or a step fails."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Final

from wf_core.compiler.plan import BoundStep, ConditionStep, Link, Plan, Step, SubgraphStep
from wf_core.errors import RuleError
from wf_core.graph.calls import run_call
from wf_core.graph.foreach import run_foreach
from wf_core.graph.fork import run_fork
from wf_core.graph.frames import GraphFrame
from wf_core.graph.state import State
from wf_core.graph.waits import run_interrupt, run_wait
from wf_core.journal.records import ROOT
from wf_core.journal.trace import shown
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Conflict, Spawn, Steps, WorkflowResult, perform
from wf_core.machine.failures import AbandonedError, Failure, StepError
from wf_core.machine.frames import PauseScope
from wf_core.machine.hiding import Hiding
from wf_core.values import Json, copy_json, copy_with_notes
from wf_core.values.conversion import to_json

MAX_SUBGRAPH_DEPTH: Final = 100


def root_frame(context: StepContext, plan: Plan, workflow_input: Json) -> GraphFrame:
    """The frame that runs a whole document. Raises `RuleError` if the input does not fit."""
    frame = GraphFrame(ROOT, "workflow", None, 0, PauseScope(None), Hiding())
    _start_workflow(context, frame, plan, workflow_input)
    return frame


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
                    yield Conflict(frame, error)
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


def _start_workflow(context: StepContext, frame: GraphFrame, plan: Plan, given: Json) -> None:
    frame.input = context.checker.input(plan, frame.id, given)
    frame.state = State({**plan.defaults, **frame.input})
    frame.steps = _run_workflow(context, frame, plan)


def _run_workflow(
    context: StepContext, frame: GraphFrame, plan: Plan
) -> Steps[WorkflowResult | Failure | None]:
    if plan.body is not None and context.run_body is not None:
        result: WorkflowResult | Failure | None = yield from context.run_body(
            frame, plan, frame.input
        )
        return result
    end = yield from walk(context, frame, plan.start)
    if not isinstance(end, Link):
        return end
    if frame.is_abandoned:
        return None
    copy = copy_json if frame.parent is None else copy_with_notes
    try:
        output = copy(plan.output.payload(frame))
    except RuleError as error:
        cause = RuleError(f"the workflow's output cannot be built: {error}")
        return context.failure_of(frame, cause)
    return WorkflowResult(end.outcome if end.to is None else "ok", output)


def _run_subgraph(
    context: StepContext, frame: GraphFrame, step: SubgraphStep, key: str
) -> Steps[Link]:
    if frame.depth >= MAX_SUBGRAPH_DEPTH:
        raise RuleError(f"subgraphs may nest {MAX_SUBGRAPH_DEPTH} deep. Give the recursion an end.")
    started, payload = context.now, to_json(step.inputs.payload(frame), "payload")
    child = frame.child(key, "subgraph", 0)
    child.item, child.depth = None, frame.depth + 1
    _start_workflow(context, child, step.plan, payload)
    yield from perform(Spawn(frame, [child]))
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


_STEPS_WITH_EFFECTS: Final[
    dict[str, Callable[[StepContext, GraphFrame, Any, str], Steps[Link]]]
] = {
    "node": run_call,
    "foreach": partial(run_foreach, walk),
    "fork": partial(run_fork, walk),
    "interrupt": run_interrupt,
    "subgraph": _run_subgraph,
    "wait": run_wait,
}
