"""Schemas: each is valid and local, and the state's fields carry sound rules."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from pydantic import BaseModel, ValidationError

from wf_core.errors import suggest
from wf_core.handlers.marks import Reducers
from wf_core.models.reducers import ReducerRef
from wf_core.models.schemas import LoopScope, SchemaRef
from wf_core.models.steps import ForeachNode
from wf_core.state.fields import MAX_FIELDS, StateFields
from wf_core.state.reducers import STANDARD
from wf_core.validation.graph import Graph
from wf_core.values import schemas
from wf_core.values.paths import Parts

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
