"""Paths: each read names something that can be there, and each write a declared field."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from wf_core.errors import suggest
from wf_core.models import steps
from wf_core.models.bindings import InputBinding, OutputBinding, paths_read
from wf_core.models.conditions import paths_checked
from wf_core.models.schemas import SchemaRef
from wf_core.models.workflow import NodeDef
from wf_core.state.fields import StateFields
from wf_core.validation.graph import Graph
from wf_core.validation.regions import Regions
from wf_core.values import schemas
from wf_core.values.paths import Parts, format_path, parse_path

FRAME_CONTEXT: Final = ("prior_outcome", "answered_by", "answered_at")
LOOP_CONTEXT: Final = ("loop_item", "loop_index", "foreach")


class Dataflow:
    def __init__(self, graph: Graph, regions: Regions, state: StateFields) -> None:
        self._graph = graph
        self._regions = regions
        self._state = state
        self._writable = dict.fromkeys(state.names)
        self._inputs = schemas.declared_fields(graph.workflow.input_schema.model_dump())
        self._readable = dict.fromkeys([*state.names, *(self._inputs or ())])
        self._step: steps.Node | None = None

    def check(self) -> None:
        workflow = self._graph.workflow
        self._inputs_of(
            "output", workflow.output, workflow.output_schema, "invalid_workflow_output_field"
        )
        for step in self._graph.steps.values():
            self._step = step
            self._check_step(step)

    def _check_step(self, step: steps.Node) -> None:
        match step:
            case steps.NodeUse():
                definition = self._graph.definitions.get(step.node) or NodeDef(name=step.node)
                self._inputs_of("input", step.input, definition.input_schema)
                self._outputs_of("output", step.output, definition.output_schema)
            case steps.SubgraphNode():
                self._inputs_of("input", step.input, step.input_schema)
                self._outputs_of("output", step.output, step.output_schema)
            case steps.AssignNode():
                self._inputs_of("input", step.input, None)
                self._outputs_of("output", step.output, None)
            case steps.InterruptNode():
                source, destination = "invalid_interrupt_source", "invalid_interrupt_destination"
                self._inputs_of("request", step.request, step.request_schema, source, source)
                self._outputs_of(
                    "resume", step.resume, step.resume_schema, destination, destination
                )
            case steps.ConditionNode():
                for path in paths_checked(step.check):
                    self._fault("invalid_condition_path", "check", self._unreadable(path))
            case steps.WaitNode() if step.until:
                self._fault("invalid_source_path", "until", self._unreadable(step.until))
            case steps.ForeachNode():
                self._fault("invalid_foreach_source", "over", self._unreadable(step.over))
                self._fault("invalid_foreach_alias", "as", self._alias_taken(step))
                path = step.item_error.collect_to or ""
                if path:
                    cause = self._unwritable(path) or self._not_an_array(path)
                    code = "invalid_foreach_collect_destination"
                    self._fault(code, "item_error.collect_to", cause)

    def _fault(self, code: str, field: str, cause: str | None) -> None:
        if cause and self._step:
            self._graph.fault(code, self._step, field, cause)
        elif cause:
            self._graph.report.add(code, field, cause)

    def _inputs_of(
        self,
        field: str,
        bindings: Sequence[InputBinding],
        schema: SchemaRef | None,
        target_code: str = "invalid_node_input_field",
        source_code: str = "invalid_source_path",
    ) -> None:
        targets, declared = _Targets(), _declared(schema)
        for index, binding in enumerate(bindings):
            cause = _undeclared(binding.target, declared) or targets.take(binding.target)
            self._fault(target_code, f"{field}[{index}].target", cause)
            for _, path in paths_read(binding):
                self._fault(source_code, f"{field}[{index}].path", self._unreadable(path))

    def _outputs_of(
        self,
        field: str,
        bindings: Sequence[OutputBinding],
        schema: SchemaRef | None,
        source_code: str = "invalid_node_output_field",
        target_code: str = "invalid_destination_path",
    ) -> None:
        targets, declared = _Targets(), _declared(schema)
        for index, binding in enumerate(bindings):
            cause = _undeclared(binding.source, declared)
            self._fault(source_code, f"{field}[{index}].source", cause)
            cause = self._unwritable(binding.target) or targets.take(binding.target)
            self._fault(target_code, f"{field}[{index}].target", cause)

    def _unreadable(self, path: str) -> str | None:
        root, *rest = parse_path(path) or (".",)
        if root == "context":
            return self._not_in_context(path, rest)
        if root not in ("input", "state"):
            return f"{path} has no readable root. {suggest(root, ['input', 'state', 'context'])}"
        known = self._inputs if root == "input" else self._readable
        if rest and known is not None and rest[0] not in known:
            return f"{path} is not declared in {root}_schema. {suggest(rest[0], known)}"
        return None

    def _not_in_context(self, path: str, parts: list[str]) -> str | None:
        if self._step and self._step.id not in self._regions.of:
            return None  # An earlier fault hides which loops are around this step.
        loops = self._regions.loops_around(self._step.id) if self._step else []
        known = [*(loop.as_ for loop in loops), *(LOOP_CONTEXT if loops else ()), *FRAME_CONTEXT]
        name, loop_id, member, *_ = *parts, "", "", ""
        if name not in known:
            return f"{path} is not in the context here. {suggest(name, known)}"
        if name == "foreach" and loop_id not in (ids := [loop.id for loop in loops]):
            return f"{path} names no loop around this step. {suggest(loop_id, ids)}"
        if name == "foreach" and member not in ("item", "index"):
            return f"{path} is not in the context. {suggest(member, ['item', 'index'])}"
        return None

    def _unwritable(self, path: str) -> str | None:
        parts = parse_path(path)
        if len(parts) < 2 or parts[0] != "state":
            return f"{path} cannot be written. Write to a field of the state: state.<field>."
        if parts[1] not in self._writable:
            return f"{path} is not declared in state_schema. {suggest(parts[1], self._writable)}"
        return None

    def _not_an_array(self, path: str) -> str | None:
        parts = parse_path(path)[1:]
        pointers = self._state.pointers(parts)
        if len(pointers) == len(parts) and schemas.allows(
            self._state.document, pointers[-1], "array"
        ):
            return None
        return f'{path} must be an array to hold the records. Declare it with type: "array".'

    def _alias_taken(self, loop: steps.ForeachNode) -> str | None:
        if loop.as_ in (*FRAME_CONTEXT, *LOOP_CONTEXT) and loop.as_ != "loop_item":
            return f"context.{loop.as_} means something else. Choose another name for the item."
        return None


def _declared(schema: SchemaRef | None) -> dict[str, None] | None:
    fields = schemas.declared_fields(schema.model_dump()) if schema else None
    return None if fields is None else dict.fromkeys(fields)


def _undeclared(path: str, declared: dict[str, None] | None) -> str | None:
    parts = parse_path(path)
    if not parts or declared is None or parts[0] in declared:
        return None
    return f'its schema has no field "{parts[0]}". {suggest(parts[0], declared)}'


class _Targets:
    """The targets of one step, which may not overlap."""

    def __init__(self) -> None:
        self._taken: set[Parts] = set()
        self._holding: dict[Parts, Parts] = {}

    def take(self, path: str) -> str | None:
        parts = parse_path(path)
        prefixes = [parts[:length] for length in range(len(parts) + 1)]
        other = next((p for p in prefixes if p in self._taken), self._holding.get(parts))
        self._taken.add(parts)
        self._holding.update(dict.fromkeys(prefixes, parts))
        if other is None:
            return None
        return f"the targets {format_path(other)} and {path} overlap. Keep one of them."
