"""From a document to a report of all its faults."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Final

from pydantic import BaseModel, ValidationError

from wf_core.documents.fields import MAX_FIELDS, StateFields
from wf_core.documents.graph import Graph, Regions, check_reachable
from wf_core.documents.reducers import STANDARD
from wf_core.documents.report import ValidationReport, read_document
from wf_core.errors import suggest
from wf_core.handlers.marks import Handler, Reducers, Registry, by_name
from wf_core.models import steps
from wf_core.models.bindings import InputBinding, OutputBinding, paths_read
from wf_core.models.conditions import paths_checked
from wf_core.models.reducers import ReducerRef
from wf_core.models.schemas import LoopScope, SchemaRef
from wf_core.models.steps import ForeachNode
from wf_core.models.workflow import NodeDef, Workflow
from wf_core.values import schemas
from wf_core.values.paths import Parts, format_path, parse_path


@dataclass(frozen=True)
class Analysis:
    """What validation learns about a workflow, which a plan is then made from."""

    graph: Graph
    regions: Regions
    state: StateFields


def analyse(
    workflow: Workflow,
    handlers: Mapping[str, Handler] | None,
    reducers: Reducers | None,
    report: ValidationReport,
) -> Analysis:
    graph = Graph(workflow, None if workflow._origin.body else handlers, report)
    regions = Regions(graph)
    state = StateFields(workflow.state_schema)
    check_reachable(graph)
    check_schemas(graph, state)
    check_state_fields(graph, state, reducers)
    Dataflow(graph, regions, state).check()
    return Analysis(graph, regions, state)


def validate_workflow(
    workflow: Workflow | Mapping[str, Any], registry: Registry | None = None
) -> ValidationReport:
    """Report every fault of a workflow, or of data offered as one.

    With a registry, its handlers are checked against the steps that call them.
    """
    report = ValidationReport()
    document = read_document(workflow, report)
    if document:
        handlers = None if registry is None else by_name(registry)
        analyse(document, handlers, None, report)
    return report


# Schemas: each is valid and local, and the state's fields carry sound rules.

_OWN_KEYWORDS = {"reducers": "reducer", "reduce": "reducer", "scoped": "scope", "traced": "trace"}


def check_schemas(graph: Graph, state: StateFields) -> None:
    workflow = graph.workflow
    holders: list[tuple[str, BaseModel]] = [("", workflow)]
    holders += [(f"node_defs[{i}].", found) for i, found in enumerate(workflow.node_defs)]
    holders += [(f"{graph.path_of(step)}.", step) for step in graph.steps.values()]
    for where, holder in holders:
        for field, schema in holder:
            if not isinstance(schema, SchemaRef):
                continue
            document = state.document if schema is workflow.state_schema else schema.model_dump()
            cause = schemas.fault_in(document)
            if cause:
                graph.report.add("invalid_schema", where + field, cause)


def check_state_fields(graph: Graph, state: StateFields, reducers: Reducers | None) -> None:
    """Without `reducers`, any name outside `wf.std.` is taken to be the caller's own."""
    fields = list(islice(state.walk(), MAX_FIELDS + 1))
    if len(fields) > MAX_FIELDS:
        message = f"it unfolds to over {MAX_FIELDS:,} fields. Leave inner objects undeclared."
        graph.report.add("invalid_schema", "state_schema", message)
        return
    loops = [step.id for step in graph.steps.values() if isinstance(step, ForeachNode)]
    for pointer in dict.fromkeys(pointer for _, pointer in fields):
        for code, keyword, message in _faults(state, pointer, loops, reducers):
            graph.report.add(code, ".".join(("state_schema", *pointer, keyword)), message)


def _faults(
    state: StateFields, pointer: Parts, loops: list[str], reducers: Reducers | None
) -> Iterator[tuple[str, str, str]]:
    for _, schema in schemas.layers(state.document, pointer)[:1]:
        for wrong in _OWN_KEYWORDS.keys() & schema.keys():
            message = f'there is no keyword "{wrong}". Did you mean "{_OWN_KEYWORDS[wrong]}"?'
            yield "invalid_state_field", wrong, message
    try:
        rules = state.rules(pointer)
    except ValidationError as error:
        forms = {
            "reducer": "a name, or {name, config}",
            "trace": "true or false",
            "scope": '"item", or {foreach: <id>}',
        }
        for keyword in dict.fromkeys(str(fault["loc"][0]) for fault in error.errors()):
            yield "invalid_state_field", keyword, f"{keyword} must be {forms[keyword]}."
        return
    if isinstance(rules.scope, LoopScope) and (loop := rules.scope.foreach) not in loops:
        yield (
            "invalid_state_field",
            "scope",
            f'there is no foreach "{loop}". {suggest(loop, loops)}',
        )
    name = rules.reducer.name if isinstance(rules.reducer, ReducerRef) else rules.reducer
    if name is None or name in (reducers or ()):
        return
    if name in STANDARD:
        kinds = STANDARD[name].kinds
        if kinds and not any(schemas.allows(state.document, pointer, kind) for kind in kinds):
            message = f"{name} needs a field of type {' or '.join(kinds)}. Change one of them."
            yield "invalid_state_field", "reducer", message
    elif reducers is not None or name.startswith("wf.std.") or f"wf.std.{name}" in STANDARD:
        near = f"wf.std.{name}" if f"wf.std.{name}" in STANDARD else name
        remedy = suggest(near, [*STANDARD, *(reducers or ())])
        yield "unknown_reducer", "reducer", f'there is no reducer "{name}". {remedy}'


# Paths: each read names something that can be there, and each write a declared field.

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
