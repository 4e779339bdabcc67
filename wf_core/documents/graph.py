"""A document's graph: every outcome has exactly one edge, and every step is in one region."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from wf_core.documents.report import ValidationReport
from wf_core.errors import suggest
from wf_core.handlers.marks import Handler
from wf_core.models import steps
from wf_core.models.steps import EndNode, ForeachNode, ForkNode, GatherNode, Node
from wf_core.models.workflow import END, Edge, NodeDef, Workflow


class Graph:
    """A workflow's steps, edges and definitions by name. Building it reports their faults."""

    def __init__(
        self, workflow: Workflow, handlers: Mapping[str, Handler] | None, report: ValidationReport
    ) -> None:
        self.workflow = workflow
        self.report = report
        self.steps: dict[str, Node] = {}
        self.edges: dict[str, dict[str, Edge]] = {}
        self.definitions: dict[str, NodeDef] = {}
        self._places: dict[int, str] = {}
        self._index_steps()
        self._index_definitions(handlers)
        for index, edge in enumerate(workflow.edges):
            self._places[id(edge)] = f"edges[{index}]"
            self._add_edge(edge)
        self._check_outcomes()

    def path_of(self, part: Node | Edge) -> str:
        return self._places[id(part)]

    def fault(self, code: str, part: Node | Edge, field: str, message: str) -> None:
        step = part.from_ if isinstance(part, Edge) else part.id
        self.report.add(code, f"{self.path_of(part)}.{field}".rstrip("."), message, step)

    def outcomes(self, step: Node) -> list[str] | None:
        """The outcomes that a step can have, or None where they are whatever its edges name."""
        match step:
            case steps.NodeUse():
                definition = self.definitions.get(step.node)
                return definition.outcomes if definition else None
            case steps.ConditionNode():
                return ["true", "false"]
            case steps.ForeachNode():
                return ["loop", "done", "completed_with_errors"]
            case steps.InterruptNode() | steps.SubgraphNode():
                return step.outcomes
            case steps.ForkNode():
                return step.branches
            case steps.EndNode():
                return []
            case _:
                return ["done"]

    def _index_steps(self) -> None:
        for index, step in enumerate(self.workflow.nodes):
            self._places[id(step)] = f"nodes[{index}]"
            if step.id in self.steps or step.id == END:
                self.fault("duplicate_node_id", step, "id", "this id is taken. Rename the step.")
            else:
                self.steps[step.id] = step
                self.edges[step.id] = {}
        start = self.workflow.start
        if start not in self.steps:
            message = f'there is no step "{start}". {suggest(start, self.steps)}'
            self.report.add("unknown_start", "start", message)

    def _index_definitions(self, handlers: Mapping[str, Handler] | None) -> None:
        for index, definition in enumerate(self.workflow.node_defs):
            if definition.name in self.definitions:
                message = f'"{definition.name}" is defined twice. Remove one definition.'
                self.report.add("duplicate_node_def", f"node_defs[{index}].name", message)
            self.definitions.setdefault(definition.name, definition)
        if handlers is None:
            return
        for step in self.steps.values():
            if not isinstance(step, steps.NodeUse):
                continue
            if step.node not in handlers:
                remedy = suggest(step.node, handlers) if handlers else "Pass it with the workflow."
                message = f'there is no handler "{step.node}". {remedy}'
                self.fault("unknown_node_def", step, "node", message)
            elif inferred := handlers[step.node].definition:
                self.definitions.setdefault(step.node, inferred)

    def _add_edge(self, edge: Edge) -> None:
        if edge.to != END and edge.to not in self.steps:
            message = f'there is no step "{edge.to}". {suggest(edge.to, [END, *self.steps])}'
            self.fault("unknown_edge_destination", edge, "to", message)
        if edge.from_ not in self.steps:
            message = (
                f"an edge starts here, but there is no such step. {suggest(edge.from_, self.steps)}"
            )
            self.fault("unknown_edge_source", edge, "from", message)
            return
        outcomes = self.outcomes(self.steps[edge.from_])
        if outcomes is not None and edge.outcome not in outcomes:
            remedy = suggest(edge.outcome, outcomes) if outcomes else "Remove the edge."
            message = f'it has no outcome "{edge.outcome}". {remedy}'
            self.fault("undeclared_edge_outcome", edge, "outcome", message)
        elif edge.outcome in self.edges[edge.from_]:
            message = f'the outcome "{edge.outcome}" has two edges. Remove one, or use a fork.'
            self.fault("duplicate_edge", edge, "", message)
        else:
            self.edges[edge.from_][edge.outcome] = edge

    def _check_outcomes(self) -> None:
        declared = self.workflow.outcomes
        for step in self.steps.values():
            edges = self.edges[step.id]
            needed = self.outcomes(step)
            if needed is None:
                needed = list(edges) or ["ok"]
            if isinstance(step, steps.ForeachNode) and step.item_error.action == "fail":
                needed = ["loop", "done"]
            for outcome in needed:
                if outcome not in edges:
                    message = f'the outcome "{outcome}" has no edge. Add one.'
                    self.fault("missing_outcome_edge", step, "", message)
            endings: list[tuple[Node | Edge, str]]
            endings = [(edge, "ok") for edge in edges.values() if edge.to == END]
            if isinstance(step, steps.EndNode):
                endings.append((step, step.outcome))
            for part, outcome in endings:
                if outcome not in declared:
                    message = (
                        f'it ends the workflow with "{outcome}", which is not among its outcomes. '
                        f"{suggest(outcome, declared)} Or add it to them."
                    )
                    self.fault("undeclared_workflow_outcome", part, "", message)


# Loop bodies and fork branches: each step is in exactly one, and each has one way out.

MAX_NESTING: Final = 32


@dataclass(frozen=True, eq=False)
class Region:
    """The body of a foreach, or one branch of a fork. The workflow's top level is None."""

    owner: ForeachNode | ForkNode
    outer: Region | None
    branches: frozenset[str] = frozenset()

    def __str__(self) -> str:
        if isinstance(self.owner, ForeachNode):
            return f'the body of "{self.owner.id}"'
        return f'branch "{"+".join(sorted(self.branches))}" of "{self.owner.id}"'


def enclosing(region: Region | None) -> list[Region]:
    """The region and those around it, innermost first."""
    found = []
    while region:
        found.append(region)
        region = region.outer
    return found


class Regions:
    """Follows the edges from the start, and gives each step its region."""

    def __init__(self, graph: Graph) -> None:
        self.of: dict[str, Region | None] = {}
        self._graph = graph
        self._pending: deque[str] = deque()
        self._slots: defaultdict[str, dict[str, Region]] = defaultdict(dict)
        self._exits: dict[Region, Edge] = {}
        self._leavers: set[str] = set()
        self._comes_from: defaultdict[str, list[str]] = defaultdict(list)
        if graph.workflow.start not in graph.steps:
            return
        known_faults = len(graph.report.errors)
        start = graph.steps[graph.workflow.start]
        if isinstance(start, GatherNode):
            graph.fault("invalid_gather", start, "", "a gather cannot start. Put a fork before it.")
        self._enter(start.id, None)
        while self._pending:
            self._follow_edges(self._pending.popleft())
        self._check_slots_filled()
        # After another fault, a missing way out is most likely its echo.
        if not known_faults and graph.report.ok:
            self._check_ways_out()

    def loops_around(self, step_id: str) -> list[ForeachNode]:
        """Innermost first."""
        owners = (region.owner for region in enclosing(self.of.get(step_id)))
        return [owner for owner in owners if isinstance(owner, ForeachNode)]

    def _enter(self, step_id: str, region: Region | None) -> None:
        self.of[step_id] = region
        self._pending.append(step_id)

    def _follow_edges(self, step_id: str) -> None:
        step, region = self._graph.steps[step_id], self.of[step_id]
        if isinstance(step, ForeachNode | ForkNode) and len(enclosing(region)) >= MAX_NESTING:
            message = f"loops and forks may nest {MAX_NESTING} deep. Flatten them."
            self._graph.fault("nesting_too_deep", step, "", message)
            return
        for edge in self._graph.edges[step_id].values():
            if isinstance(step, ForkNode):
                self._follow(edge, Region(step, region, frozenset([edge.outcome])))
            elif not isinstance(step, ForeachNode) or edge.outcome != "loop":
                self._follow(edge, region)
            elif edge.to == step_id:
                message = "its body is empty. Point the loop edge at the body's first step."
                self._graph.fault("empty_foreach_body", edge, "to", message)
            else:
                self._follow(edge, Region(step, region))

    def _follow(self, edge: Edge, region: Region | None) -> None:
        target = self._graph.steps.get(edge.to)
        inside = region is self.of[edge.from_]
        if isinstance(target, GatherNode):
            self._fill_slot(edge, target, region)
            if inside:
                self._leavers.add(edge.from_)
            return
        if edge.slot is not None:
            message = f'"{edge.to}" is not a gather, so it has no slots. Remove the slot.'
            self._graph.fault("invalid_gather_slot", edge, "slot", message)
        if region and (edge.to == END or isinstance(target, EndNode)):
            self._refuse_exit(edge, region, "invalid_foreach_terminal", "ends the workflow")
        elif target is None:
            return
        elif region and target is region.owner and isinstance(target, ForeachNode):
            self._leavers.add(edge.from_)
        elif region and any(target is outer.owner for outer in enclosing(region)):
            self._refuse_exit(edge, region, "invalid_foreach_return", f'goes back to "{edge.to}"')
        elif edge.to in self.of and self.of[edge.to] is not region:
            self._refuse_sharing(edge, region)
        else:
            if inside:
                self._comes_from[edge.to].append(edge.from_)
            if edge.to not in self.of:
                self._enter(edge.to, region)

    def _refuse_exit(self, edge: Edge, region: Region, code: str, deed: str) -> None:
        cause = f'the edge "{edge.outcome}" to "{edge.to}" {deed} from inside {region}.'
        if isinstance(region.owner, ForeachNode):
            self._graph.fault(code, edge, "to", f'{cause} Point it back at "{region.owner.id}".')
        else:
            self._graph.fault("invalid_fork_exit", edge, "to", f"{cause} Lead it to a gather.")

    def _refuse_sharing(self, edge: Edge, region: Region | None) -> None:
        regions = (self.of[edge.to], region)
        forked = any(r and isinstance(r.owner, ForkNode) for r in regions)
        one, other = (str(r or "the top level") for r in regions)
        self._graph.fault(
            "fork_region_conflict" if forked else "foreach_region_conflict",
            edge,
            "to",
            f'"{edge.to}" would be both in {one} and in {other}. Give each a step of its own.',
        )

    def _fill_slot(self, edge: Edge, gather: GatherNode, region: Region | None) -> None:
        filled = self._slots[gather.id]
        fault = self._graph.fault
        if edge.slot is None or edge.slot not in gather.slots:
            message = f'an edge into "{gather.id}" must name one of its slots.'
            remedy = suggest(edge.slot or "", gather.slots)
            fault("invalid_gather_slot", edge, "slot", f"{message} {remedy}")
        elif region is None or not isinstance(region.owner, ForkNode):
            message = f'"{gather.id}" is reached from {region or "the top level"}, not a branch.'
            fault("invalid_gather", edge, "to", f"{message} Only a branch may fill a slot.")
        elif any(other.owner is not region.owner for other in filled.values()):
            message = f'"{gather.id}" mixes branches of two forks. Gather the inner fork first.'
            fault("invalid_gather", edge, "to", message)
        elif filled.get(edge.slot, region) is not region:
            message = f'{region} and {filled[edge.slot]} both fill the slot "{edge.slot}".'
            fault("gather_slot_filled_twice", edge, "slot", f"{message} Give each its own.")
        elif ((first := self._exits.setdefault(region, edge)).to, first.slot) != (
            edge.to,
            edge.slot,
        ):
            message = f'{region} may also go to the slot "{first.slot}" of "{first.to}",'
            remedy = "so one could stay empty. Lead all its paths to one slot."
            fault("gather_slot_unfilled", edge, "slot", f"{message} {remedy}")
        elif edge.slot not in filled:
            filled[edge.slot] = region
            if len(filled) == len(gather.slots):
                self._leave_gather(gather, region.owner, region.outer)

    def _leave_gather(self, gather: GatherNode, fork: ForkNode, outer: Region | None) -> None:
        branches = frozenset().union(*(r.branches for r in self._slots[gather.id].values()))
        if branches == set(fork.branches):
            self._comes_from[gather.id].append(fork.id)
            self._enter(gather.id, outer)
        else:
            self._enter(gather.id, Region(fork, outer, branches))

    def _check_slots_filled(self) -> None:
        for gather_id, filled in self._slots.items():
            gather = self._graph.steps[gather_id]
            if isinstance(gather, GatherNode) and gather_id not in self.of:
                empty = ", ".join(f'"{slot}"' for slot in gather.slots if slot not in filled)
                message = (
                    f"no branch fills {empty or 'a slot named twice'}. Add an edge, or drop it."
                )
                self._graph.fault("gather_slot_unfilled", gather, "slots", message)

    def _check_ways_out(self) -> None:
        can_leave = set(self._leavers)
        pending = list(can_leave)
        while pending:
            earlier = set(self._comes_from[pending.pop()]) - can_leave
            can_leave |= earlier
            pending += earlier
        trapped = {r: s for s, r in reversed(self.of.items()) if r and s not in can_leave}
        for region, step_id in trapped.items():
            if isinstance(region.owner, ForeachNode):
                code, remedy = "foreach_body_no_return", f'back to "{region.owner.id}"'
            else:
                code, remedy = "invalid_fork_exit", "to a gather"
            message = f'from "{step_id}" no path leads out of {region}. Add an edge {remedy}.'
            self._graph.fault(code, region.owner, "", message)


def check_reachable(graph: Graph) -> None:
    if graph.workflow.start not in graph.steps:
        return
    reached = {graph.workflow.start}
    pending = list(reached)
    # Faulty edges count too, so that one typo does not disown every step after it.
    targets = defaultdict(set)
    for edge in graph.workflow.edges:
        targets[edge.from_].add(edge.to)
    while pending:
        new = targets[pending.pop()] - reached
        reached |= new
        pending += new
    for step in graph.steps.values():
        if step.id not in reached:
            graph.fault("unreachable_node", step, "", "no edge leads here. Add one, or remove it.")
