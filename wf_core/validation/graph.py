"""Steps and edges: every name is known, and every outcome has exactly one edge."""

from __future__ import annotations

from collections.abc import Mapping

from wf_core.errors import suggest
from wf_core.handlers.marks import Handler
from wf_core.models import steps
from wf_core.models.steps import Node
from wf_core.models.workflow import END, Edge, NodeDef, Workflow
from wf_core.validation.report import ValidationReport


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
