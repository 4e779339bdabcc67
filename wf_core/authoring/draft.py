"""A workflow while its function runs: the steps so far, and the edges that lead nowhere yet."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from wf_core.authoring.nodes import NodeFunction, add_call
from wf_core.authoring.placeholders import (
    Block,
    Source,
    Value,
    binding_of,
    mistake,
    mistakes_made,
    users_line,
)
from wf_core.authoring.python_checks import PythonChecks
from wf_core.bodies.results import VALUE
from wf_core.errors import InvalidWorkflowError
from wf_core.handlers.signatures import Parameters, hints_of, named_parameters
from wf_core.models.workflow import END, Fallback, NodeDef, Origin, Workflow
from wf_core.validation import analyse
from wf_core.validation.document import read_document
from wf_core.validation.report import ValidationReport
from wf_core.values import Json
from wf_core.values.annotations import classes_in
from wf_core.values.hints import Hint
from wf_core.values.paths import format_path
from wf_core.values.schemas import allows, keyword

# A step and one of its outcomes.
End = tuple[str, str]

_current: ContextVar[Draft] = ContextVar("draft")


def current_draft() -> Draft:
    draft = _current.get(None)
    if draft is None:
        raise mistake("this builds a workflow, so it belongs inside a @workflow function.")
    return draft


class Draft:
    """Collects the steps, edges and state fields of a workflow while its function runs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.python = PythonChecks(inspect.unwrap(function).__code__)
        # What to say of each block that has been made, if no `with` statement enters it.
        self.blocks_not_entered: dict[object, str] = {}
        self.steps: list[Json] = []
        self.edges: list[Json] = []
        self.fields: Json = {}
        self.blocks: list[Block] = []
        self.ends: list[End] = []
        # The `when` that has just closed, which an `otherwise` may follow.
        self.last_when: str | None = None
        self.lines: list[str] = []
        self.handlers: dict[str, Callable[..., Any]] = {}
        self.definitions: dict[str, NodeDef] = {}
        self.answers: dict[str, Hint] = {}
        self.fallbacks: dict[str, Fallback] = {}
        self._counts: dict[str, int] = {}
        self._taken: set[str] = set()

    def run(self, function: Callable[[], Any]) -> Any:
        """Run the user's function, with this as the current draft."""
        mistakes: list[InvalidWorkflowError] = []
        tokens = _current.set(self), add_call.set(self.add_call), mistakes_made.set(mistakes)
        try:
            returned = function()
            self.python.at_end()
        finally:
            _current.reset(tokens[0])
            add_call.reset(tokens[1])
            mistakes_made.reset(tokens[2])
        if mistakes:
            raise mistakes[0]
        for message in self.blocks_not_entered.values():
            raise InvalidWorkflowError(message)
        return returned

    def name(self, wish: str) -> str:
        """An id for a step, which is also free as the name of a state field."""
        name = wish
        while name in self._taken or name in self.fields:
            self._counts[wish] = self._counts.get(wish, 1) + 1
            name = f"{wish}_{self._counts[wish]}"
        self._taken.add(name)
        return name

    def add(self, step: Json, outcomes: Sequence[str] = ("done",)) -> None:
        if self.blocks and self.blocks[-1].kind == "parallel":
            raise mistake("inside flow.parallel(), put each step in a `with flow.branch():`.")
        self.python.before_step(can_fail=step["type"] in ("node", "interrupt"))
        self.lead_to(step["id"])
        self.steps.append(step)
        self.lines.append(users_line())
        self.ends = [(step["id"], outcome) for outcome in outcomes]

    def lead_to(self, step_id: str, **slot: str) -> None:
        self.edges += [{"from": s, "outcome": o, "to": step_id, **slot} for s, o in self.ends]
        self.ends, self.last_when = [], None

    def declare(self, name: str, schema: Json | None = None) -> Source:
        """A state field that lives as long as the item that it is made in."""
        loops = [block.loop_id for block in self.blocks if block.loop_id]
        self.fields[name] = (schema or {}) | ({"scope": {"foreach": loops[-1]}} if loops else {})
        return Source(("state", name), tuple(self.blocks), self.fallbacks)

    def assign(self, wish: str, target: str, value: object) -> None:
        bindings = {
            "input": [binding_of(VALUE, value)],
            "output": [{"source": VALUE, "target": target}],
        }
        self.add({"id": self.name(wish), "type": "assign", **bindings})

    def remember(self, step_id: str, *context: str) -> Value:
        """Keep parts of the context that the last step set, before the next one changes them."""
        source = self.declare(name := self.name(f"{step_id}_outcome"))
        given = [{"target": part, "path": f"context.{part}"} for part in context]
        output = [{"source": ".", "target": source.path}]
        self.add({"id": name, "type": "assign", "input": given, "output": output})
        return Value(source)

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self.blocks.append(block)
        self.last_when = None
        yield
        self.blocks.pop()
        block.visible = block.kind not in ("foreach", "when", "branch")

    def add_call(self, function: NodeFunction, call: Json) -> Value:
        definition = function.definition
        try:
            arguments = function.signature.bind(*call["args"], **call["kwargs"]).arguments
        except TypeError as error:
            raise mistake(f"{definition.name}() cannot be called so: {error}.") from None
        if self.handlers.setdefault(definition.name, call["handler"]) != call["handler"]:
            raise mistake(f'two handlers are named "{definition.name}". Give one @node(name=…).')
        self.definitions[definition.name] = definition
        if not function.takes_whole:
            _refuse_lists_for_items(definition, arguments)
        given = [
            binding_of(
                "." if function.takes_whole else format_path([name]),
                value,
                classes_in(function.hints[name]),
            )
            for name, value in arguments.items()
        ]
        field = self.declare(step_id := self.name(definition.name))
        output = [{"source": VALUE if function.wraps_result else ".", "target": field.path}]
        step = {"id": step_id, "type": "node", "node": definition.name}
        self.add({**step, "input": given, "output": output}, definition.outcomes)
        outcome = None
        if len(definition.outcomes) > 1:
            outcome = self.remember(step_id, "prior_outcome")["prior_outcome"]
        pointer = ("properties", VALUE) if function.wraps_result else ()
        schema = definition.output_schema.model_dump()
        return Value(
            replace(
                field, schema=schema, pointer=pointer, outcome=outcome, hints=[function.result_hint]
            )
        )


def _refuse_lists_for_items(definition: NodeDef, arguments: Mapping[str, object]) -> None:
    schema = definition.input_schema.model_dump()
    for name, value in arguments.items():
        if (
            isinstance(value, Value)
            and keyword(value._source.schema, value._source.pointer, "type") == "array"
            and not allows(schema, ("properties", name), "array")
        ):
            raise mistake(
                f'{definition.name}() takes no list as "{name}". '
                "Loop over the list with flow.foreach(), and pass the loop's .item."
            )


def build(function: Callable[..., Any]) -> Workflow:
    """Run the function once, on placeholders for its arguments, and write down what it does."""
    where = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
    parameters = named_parameters(function)
    given = Parameters(parameters, hints_of(function), function.__name__)
    draft, schema = Draft(function), given.schema
    whole = Source(("state",), (), draft.fallbacks, schema)
    sources = {name: replace(whole.member(name), hints=[h]) for name, h in given.hints.items()}
    for name, declared in schema["properties"].items():
        draft.fields[name] = {"default": declared["default"]} if "default" in declared else {}
    returned = draft.run(partial(function, **{n: Value(source) for n, source in sources.items()}))
    if not draft.steps:
        raise InvalidWorkflowError(
            f"{where}: {function.__name__} has no steps. Make it a plain `def` that calls "
            "@node functions. Mark an `async def` with @wf.workflow instead."
        )
    draft.lead_to(END)

    def locate(path: str) -> str:
        step = re.match(r"nodes\[(\d+)\]", path)
        return draft.lines[int(step[1])] if step else where

    document = {
        "name": function.__name__,
        "input_schema": schema,
        "state_schema": {"type": "object", "properties": draft.fields},
        "node_defs": list(draft.definitions.values()),
        "start": draft.steps[0]["id"],
        "nodes": draft.steps,
        "edges": draft.edges,
        "output": _output(returned, where),
    }
    report = ValidationReport(locate=locate)
    workflow = read_document(document, report)
    if workflow is not None:
        analyse(workflow, None, None, report)
    if workflow is None or not report.ok:
        raise report.as_error()
    workflow._origin = Origin(locate, draft.handlers, given, draft.answers, draft.fallbacks)
    return workflow


def _output(returned: object, where: str) -> list[Json]:
    try:
        if returned is None or isinstance(returned, dict):
            return [
                binding_of(format_path([key]), value) for key, value in (returned or {}).items()
            ]
        source = returned._source if isinstance(returned, Value) else None
        if source and allows(source.schema, source.pointer, "object"):
            return [binding_of(".", returned)]
        cause = 'its output must be an object. Return a dict, such as {"results": …}.'
    except InvalidWorkflowError as error:
        cause = str(error).partition(": ")[2]
    raise InvalidWorkflowError(f"{where}: in what the workflow returns, {cause}")
