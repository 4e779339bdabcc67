"""A workflow's steps, compiled and linked to one another."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from wf_core.compiler.conditions import Test
from wf_core.compiler.reads import Read, View
from wf_core.compiler.redaction import Hidden
from wf_core.compiler.writes import Outputs, Target
from wf_core.errors import RuleError
from wf_core.handlers.marks import Handler
from wf_core.handlers.policies import RateLimit
from wf_core.models import steps as models
from wf_core.models.workflow import Workflow
from wf_core.values import Json, kind_of
from wf_core.values.hints import Hint
from wf_core.values.paths import Parts, format_path
from wf_core.values.schemas import Schema

_RESERVED = re.compile(r"[%:#+\x00-\x1f]")


def escape(name: str) -> str:
    """A name as one part of a frame's id, without the characters that join such parts."""
    return _RESERVED.sub(lambda match: f"%{ord(match[0]):02X}", name)


@dataclass(frozen=True, slots=True)
class Contract:
    """An object that passes into or out of a step. An open one has no schema to check.

    `is_left_to_hint` says of a value that a type hint will judge it, whatever the schema says.
    """

    name: str
    schema: Schema | None
    is_left_to_hint: Callable[[Json], bool] | None = None

    def check(self, value: Any) -> None:
        if not isinstance(value, dict):
            raise RuleError(f"{self.name} is {kind_of(value)}. It must be an object with fields.")
        if self.schema is None:
            return
        try:
            self.schema.check(value, self.name)
        except RuleError:
            if self.is_left_to_hint is None or not self.is_left_to_hint(value):
                raise


@dataclass(frozen=True, slots=True)
class Inputs:
    """A step's input bindings."""

    build: Read
    contract: Contract
    hidden: Hidden

    def payload(self, view: View) -> Any:
        payload = self.build(view)
        self.contract.check(payload)
        return payload


@dataclass(frozen=True, slots=True)
class Link:
    """An edge. Without a `step` its frame ends: at `END`, at its foreach, or in a gather's slot."""

    outcome: str
    to: str | None
    step: Step | None = None
    gather: GatherStep | None = None
    slot: str = ""


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Step:
    """A step that needs nothing compiled, such as a join, and the base of the others."""

    id: str
    type: str
    label: str
    subgraph: str | None
    links: dict[str, Link] = field(default_factory=dict)


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class BoundStep(Step):
    """A step that sends a payload out, and writes what comes back."""

    inputs: Inputs
    result: Contract
    outputs: Outputs


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class CallStep(BoundStep):
    """A step that calls a handler."""

    handler_name: str
    # For runs that the builder began. See `built.py`.
    fixed_times: frozenset[str] = frozenset()
    handler: Handler
    signature: bytes
    retries: int
    timeout: float | None
    limit: RateLimit | None
    batch: int | None = None


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class InterruptStep(BoundStep):
    """A step that asks a question."""

    model: models.InterruptNode
    # The model of a body's question. A document has only a schema.
    answer: Hint | None = None
    signature: bytes


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class SubgraphStep(BoundStep):
    """A step that runs another workflow."""

    plan: Plan


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class ConditionStep(Step):
    test: Test


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class ForeachStep(Step):
    """A step that runs its body for each item of a list."""

    model: models.ForeachNode
    over: Read
    key: Parts | None
    hidden: Hidden
    collect_to: Target | None


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class ForkStep(Step):
    branches: list[str]


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class GatherStep(Step):
    slots: list[str]


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class WaitStep(Step):
    seconds: float
    until: Read | None
    is_hidden: bool


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Plan:
    """A workflow that is ready to run. `subgraph` is its name among a run's subgraphs."""

    workflow: Workflow
    subgraph: str | None
    input: Contract
    # The paths with `trace: false`, in the state and so in the input too.
    hidden: Hidden
    defaults: Json
    field_schemas: dict[str, Schema]
    output: Inputs
    steps: dict[str, Step] = field(default_factory=dict)
    # For a body: the handlers that replace its own of the same name.
    overrides: dict[str, Handler] = field(default_factory=dict)

    @property
    def body(self) -> Callable[..., Any] | None:
        return self.workflow._origin.body

    def has_bodies(self) -> bool:
        return any(plan.body is not None for plan in self.with_subgraphs())

    @property
    def start(self) -> Link:
        return Link("", self.workflow.start, self.steps[self.workflow.start])

    def check_input(self, workflow_input: Json) -> None:
        self.input.check(workflow_input)
        for name, value in workflow_input.items():
            schema = self.field_schemas.get(name)
            if schema:
                schema.check(value, format_path(("state", name)))

    def calls(self) -> list[CallStep]:
        """The steps that call a handler, here and in subgraphs."""
        steps = (step for plan in self.with_subgraphs() for step in plan.steps.values())
        return [step for step in steps if isinstance(step, CallStep)]

    def may_ask(self) -> bool:
        """Whether a run of this plan may ask a question."""
        steps = (step for plan in self.with_subgraphs() for step in plan.steps.values())
        return self.has_bodies() or any(isinstance(step, InterruptStep) for step in steps)

    def with_subgraphs(self) -> list[Plan]:
        """This plan, and each that it can reach."""
        plans = [self]
        for plan in plans:
            for step in plan.steps.values():
                if isinstance(step, SubgraphStep) and step.plan not in plans:
                    plans.append(step.plan)
        return plans
