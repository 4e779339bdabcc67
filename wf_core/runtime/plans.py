"""Makes the plan of a workflow, whether it is a body or a document, and checks its input."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from wf_core.bodies.running import BodyPlan
from wf_core.documents.compiler import Compiler
from wf_core.documents.report import ValidationReport, read_document
from wf_core.documents.validation import analyse
from wf_core.errors import RuleError, WorkflowExecutionError
from wf_core.handlers.discovery import handlers_in, refuse_misspelt
from wf_core.handlers.marks import PreparedSubgraph, Reducers, Registry, by_name
from wf_core.journal.keys import digest_of
from wf_core.machine.plan import Plan
from wf_core.models.workflow import Workflow
from wf_core.values import Json, encode, pack
from wf_core.values.conversion import to_json
from wf_core.values.files import KEPT, kept_in, shown_files
from wf_core.values.hidden import Hidden, hidden_by_schema, hidden_texts, masked, without
from wf_core.values.schemas import Contract


def compile_plan(
    workflow: Workflow | Json,
    registry: Registry,
    reducers: Reducers | None = None,
    subgraphs: Mapping[str, PreparedSubgraph] | None = None,
) -> Plan:
    """Validate a workflow and its subgraphs, and make the plan that a session runs.

    Raises `InvalidWorkflowError` with every fault of the first workflow that has any.
    """
    library = _Library(subgraphs or {}, reducers or {})
    plan = library.add(PreparedSubgraph(cast("Workflow", workflow), registry), None, (), ())
    while library.pending:
        library.pending.popleft().compile_steps()
    called = set(plan.calls())  # The run's workflows may share a registry.
    for body in library.bodies:
        own = handlers_in(body.body)
        refuse_misspelt(body.overrides, own, called | own.keys())
    return plan


class _Library:
    """The plans of one run."""

    def __init__(self, subgraphs: Mapping[str, PreparedSubgraph], reducers: Reducers) -> None:
        self.subgraphs = subgraphs
        self.pending: deque[Compiler] = deque()
        self.bodies: list[BodyPlan] = []
        self._reducers = reducers
        self._plans: dict[tuple[str, Hidden, Hidden], Plan] = {}
        self._being_made: set[str] = set()

    def add(
        self, given: PreparedSubgraph, name: str | None, hidden_input: Hidden, hidden_output: Hidden
    ) -> Plan:
        report = ValidationReport(subject=f'The subgraph "{name}"' if name else "The workflow")
        workflow = read_document(given.workflow, report)
        if workflow is None:
            raise report.as_error()
        origin, handlers = workflow._origin, by_name(given.registry)
        reducers = {**self._reducers, **(given.reducers or {})}
        if origin.body is None or origin.input is None:
            self.pending.append(
                Compiler(
                    workflow, handlers, reducers, report, self, name, hidden_input, hidden_output
                )
            )
            return self.pending[-1].plan
        analyse(workflow, None, reducers, report)
        report.raise_for_errors()
        schema = workflow.input_schema.model_dump()
        hidden = (*hidden_by_schema(schema), *hidden_input, *hidden_output)
        plan = BodyPlan(
            name=workflow.name,
            subgraph=name,
            input=Contract.of("input", schema, hidden, origin.input.overrules_schema),
            input_hint=origin.input,
            hidden=hidden,
            hidden_in_output=hidden,
            as_json=workflow.model_dump_json,
            body=origin.body,
            overrides=handlers,
        )
        self.bodies.append(plan)
        return plan

    def hidden_output(self, name: str, hidden_input: Hidden) -> Hidden:
        """What a subgraph gives back that is hidden, by its own marks or by its caller's."""
        if name in self._being_made:  # It calls itself, so anything hidden may come back anywhere.
            return ((),) if hidden_input else ()
        self._being_made.add(name)
        plan = self.plan(name, hidden_input, ())
        self._being_made.remove(name)
        return plan.hidden_in_output

    def plan(self, name: str, hidden_input: Hidden, hidden_output: Hidden) -> Plan:
        # Whole fields are hidden, so that a workflow that calls itself has finitely many plans.
        hidden_input, hidden_output = (
            tuple(sorted({path[:1] for path in hidden})) for hidden in (hidden_input, hidden_output)
        )
        key = (name, hidden_input, hidden_output)
        if key not in self._plans:
            self._plans[key] = self.add(self.subgraphs[name], *key)
        return self._plans[key]


# Checks a workflow's input before anything is stored or paid for.


def checked_input(plan: Plan, given: object) -> Json:
    """A private copy of the input, in its JSON form. It fits the workflow's schemas."""
    hint = plan.input_hint
    with refusing_input(plan, given):
        named = hint.classes if hint else frozenset()
        workflow_input: Json = to_json({} if given is None else given, "input", named)
        if kept := _kept_file_in(workflow_input):
            raise RuleError(f"{kept} was made from bytes. Write it to a file, and give its path.")
        plan.check_input(workflow_input)
    return workflow_input


def _kept_file_in(workflow_input: Json) -> str | None:
    """Only the run that has made such a file has its bytes."""
    files = shown_files(workflow_input) if kept_in(encode(workflow_input)) else ()
    return next((file["name"] for file in files if file["url"].startswith(KEPT)), None)


def require_fits_model(plan: Plan, workflow_input: Json) -> None:
    """Check the input by its model. A new run does so early, so that it stores no bad input."""
    hint = plan.input_hint
    if hint is not None and not hint.is_plain:
        with refusing_input(plan, workflow_input):
            hint.check(workflow_input, "input")


@contextmanager
def refusing_input(plan: Plan, given: object) -> Iterator[None]:
    try:
        yield
    except RuleError as error:
        cause = masked(str(error), hidden_texts(given, plan.hidden))
        raise WorkflowExecutionError(f'Workflow "{plan.name}": {cause}') from None


def shown_input(plan: Plan, given: object) -> Any:
    """The input without its hidden fields. It is empty if a run would refuse it."""
    hint = plan.input_hint
    try:
        return without(to_json(given, "input", hint.classes if hint else frozenset()), plan.hidden)
    except RuleError:
        return {}


def digest_of_job(plan: Plan, workflow_input: Json) -> str:
    """A digest that changes when the workflow or its input does."""
    workflows = (inner.as_json() for inner in plan.with_subgraphs())
    return digest_of("".join(workflows).encode() + pack(workflow_input))
