"""Checks a workflow's input before anything is stored or paid for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from wf_core.compiler.plan import Plan
from wf_core.compiler.redaction import hidden_texts, masked, without
from wf_core.errors import RuleError, WorkflowExecutionError
from wf_core.journal.keys import digest_of
from wf_core.values import Json, pack
from wf_core.values.conversion import to_json


def checked_input(plan: Plan, given: object) -> Json:
    """A private copy of the input, in its JSON form. It fits the workflow's schemas."""
    hint = plan.workflow._origin.input
    with refusing_input(plan, given):
        named = hint.classes if hint else frozenset()
        workflow_input: Json = to_json({} if given is None else given, "input", named)
        plan.check_input(workflow_input)
    return workflow_input


def require_fits_model(plan: Plan, workflow_input: Json) -> None:
    """Check the input by its model. A new run does so early, so that it stores no bad input."""
    hint = plan.workflow._origin.input
    if hint is not None and not hint.is_plain:
        with refusing_input(plan, workflow_input):
            hint.check(workflow_input, "input")


@contextmanager
def refusing_input(plan: Plan, given: object) -> Iterator[None]:
    try:
        yield
    except RuleError as error:
        cause = masked(str(error), hidden_texts(given, plan.hidden))
        raise WorkflowExecutionError(f'Workflow "{plan.workflow.name}": {cause}') from None


def shown_input(plan: Plan, given: object) -> Any:
    """The input without its hidden fields. It is empty if a run would refuse it."""
    hint = plan.workflow._origin.input
    try:
        return without(to_json(given, "input", hint.classes if hint else frozenset()), plan.hidden)
    except RuleError:
        return {}


def digest_of_job(plan: Plan, workflow_input: Json) -> str:
    """A digest that changes when the workflow or its input does."""
    workflows = (inner.workflow.model_dump_json() for inner in plan.with_subgraphs())
    return digest_of("".join(workflows).encode() + pack(workflow_input))
