"""A frame's life: it takes one step after another, until a link ends it or a step fails."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, Final

from wf_core.compiler.plan import BoundStep, ConditionStep, Link, Plan, Step, SubgraphStep
from wf_core.errors import RuleError
from wf_core.journal.trace import shown
from wf_core.machine.calls import run_call
from wf_core.machine.failures import AbandonedError, Failure, StepError
from wf_core.machine.foreach import run_foreach
from wf_core.machine.fork import run_fork
from wf_core.machine.frames import Frame
from wf_core.machine.groups import Group
from wf_core.machine.lineage import State
from wf_core.machine.waits import run_interrupt, run_wait
from wf_core.values import Json, copy_json, copy_with_notes
from wf_core.values.conversion import to_json

if TYPE_CHECKING:
    from wf_core.machine.machine import Machine

MAX_SUBGRAPH_DEPTH: Final = 100


def walk(machine: Machine, frame: Frame, link: Link) -> Iterator[None]:
    visits: dict[Step, int] = {}
    taken = 0
    end: Link | Failure | None
    try:
        while (step := link.step) is not None and not frame.abandoned:
            frame.prior_outcome = link.outcome or None
            frame.step = step
            if (taken := taken + 1) > machine.max_steps:
                raise RuleError(
                    f"its frame has taken {machine.max_steps:,} steps, the limit set by max_steps. "
                    "Give the cycle an exit, or raise max_steps."
                )
            visits[step] = visit = visits.get(step, 0) + 1
            key = f"{frame.id}:{step.label}" if visit == 1 else f"{frame.id}:{step.label}#{visit}"
            if (run := _WAITING_STEPS.get(step.type)) is not None:
                link = yield from run(machine, frame, step, key)
            else:
                link = _pass_through(machine, frame, step, key)
            machine.tally.visits[step] += 1
        end = link
    except AbandonedError:
        end = None
    except Failure as failure:
        end = failure.with_traceback(None)
    except (RuleError, StepError) as error:
        end = machine.failure_of(frame, error)
    machine.end(frame, end)


def _pass_through(machine: Machine, frame: Frame, step: Step, key: str) -> Link:
    """A condition, an assign, a join or an end."""
    if isinstance(step, ConditionStep):
        link = step.links["true" if step.test(frame) else "false"]
    else:
        link = step.links["done"]
    row = machine.row(key, frame, step, link, machine.now)
    if isinstance(step, BoundStep):
        payload = to_json(step.inputs.payload(frame), "payload")
        machine.show_writes(row, frame, step, machine.write(frame, step, payload))
        row.output = shown(payload, step.inputs.hidden + step.outputs.hidden)
    machine.trace_once(row, frame)
    return link


class WorkflowCall(Group):
    """Runs a workflow in a frame with a state of its own, and builds its output."""

    outcome: str | None = None
    output: Json | None = None

    def start(self, child: Frame, plan: Plan) -> None:
        self._plan = plan
        self.spawn(child, plan.start)

    def settle_child(self, child: Frame, end: Link | Failure | None) -> None:
        if isinstance(end, Link):
            try:
                copy = copy_json if child.parent is None else copy_with_notes
                self.output = copy(self._plan.output.payload(child))
            except RuleError as error:
                cause = RuleError(f"the workflow's output cannot be built: {error}")
                end = self.machine.failure_of(child, cause)
            else:
                self.outcome = end.outcome if end.to is None else "ok"
        super().settle_child(child, end)


def _run_subgraph(
    machine: Machine, frame: Frame, step: SubgraphStep, key: str
) -> Generator[None, None, Link]:
    if frame.depth >= MAX_SUBGRAPH_DEPTH:
        raise RuleError(f"subgraphs may nest {MAX_SUBGRAPH_DEPTH} deep. Give the recursion an end.")
    started, payload = machine.now, to_json(step.inputs.payload(frame), "payload")
    checked = machine.checker.input(step.plan, key, payload)
    child = frame.child(key, "subgraph", 0, State({**step.plan.defaults, **checked}))
    child.input, child.item, child.depth = checked, None, frame.depth + 1
    child.answered_by = child.answered_at = None
    call = WorkflowCall(machine, frame)
    call.start(child, step.plan)
    yield from call.wait()
    if (link := step.links.get(call.outcome or "")) is None:
        raise RuleError(f'the subgraph ended with "{call.outcome}", which has no edge. Add one.')
    output = to_json(call.output, "output")
    row = machine.row(key, frame, step, link, started)
    step.result.check(output)
    machine.show_writes(row, frame, step, machine.write(frame, step, output))
    row.resolved_input = shown(payload, step.inputs.hidden)
    row.output = shown(output, step.outputs.hidden)
    machine.trace_once(row, frame)
    return link


_StepRunner = Callable[["Machine", Frame, Any, str], Generator[None, None, Link]]

_WAITING_STEPS: Final[dict[str, _StepRunner]] = {
    "node": run_call,
    "foreach": run_foreach,
    "fork": run_fork,
    "interrupt": run_interrupt,
    "subgraph": _run_subgraph,
    "wait": run_wait,
}
