"""The steps of a workflow."""

from __future__ import annotations

from typing import Annotated, Any, Final, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from wf_core.models.base import DocumentModel, GraphPath, LocalPath
from wf_core.models.bindings import InputBinding, OutputBinding
from wf_core.models.conditions import Check
from wf_core.models.schemas import SchemaRef
from wf_core.values import seconds_of
from wf_core.values.names import Name, Outcome, Outcomes

MAX_SECONDS: Final = 10 * 365 * 24 * 3600

Action = Literal["fail", "skip", "collect"]
Retries = Annotated[int, Field(ge=0)]
Timeout = Annotated[float, Field(gt=0, le=MAX_SECONDS), BeforeValidator(seconds_of)]


def _short_for(field: str, model: Any, text: Any) -> BeforeValidator:
    """Lets a bare text stand for an object that has only this field."""
    return BeforeValidator(
        lambda value: {field: value} if isinstance(value, str) else value,
        json_schema_input_type=text | model,
    )


class StepModel(DocumentModel):
    id: Name
    desc: str | None = None


class NodeUse(StepModel):
    """Calls a handler."""

    type: Literal["node"] = "node"
    node: Name
    input: list[InputBinding] = []
    output: list[OutputBinding] = []
    retry: Retries | None = None
    timeout_seconds: Timeout | None = None


class ConditionNode(StepModel):
    """Goes on by `true` or `false`."""

    type: Literal["condition"] = "condition"
    check: Check


class ForeachConcurrentPolicy(DocumentModel):
    """How many items may be under way at once, and what a question does to the others."""

    max_active: int = Field(default=4, ge=1)
    max_outstanding: int = Field(default=20, ge=1)
    interrupt: Literal["quiesce", "park"] = "quiesce"

    @model_validator(mode="after")
    def _outstanding_covers_active(self) -> Self:
        if self.max_outstanding >= self.max_active:
            return self
        if "max_outstanding" not in self.model_fields_set:
            self.max_outstanding = self.max_active
            return self
        raise ValueError(
            f"max_outstanding ({self.max_outstanding}) must be at least max_active "
            f"({self.max_active}). Raise it, or leave it out."
        )


class ForeachItemErrorPolicy(DocumentModel):
    """What a failed item does to its loop."""

    action: Action = "fail"
    collect_to: GraphPath | None = None
    max_failures: int | None = Field(default=None, ge=0)
    max_failure_ratio: float | None = Field(default=None, ge=0, le=1)

    @model_validator(mode="after")
    def _fields_fit_action(self) -> Self:
        if self.action == "collect" and self.collect_to is None:
            raise ValueError('"collect" needs collect_to: name a state array for the records.')
        if self.action != "collect" and self.collect_to is not None:
            raise ValueError('collect_to needs the action "collect". Set it, or drop collect_to.')
        if self.action == "fail" and (self.max_failures, self.max_failure_ratio) != (None, None):
            raise ValueError('a limit on failures needs the action "skip" or "collect".')
        return self


class ForeachNode(StepModel):
    """Runs its body once for each item of a list."""

    type: Literal["foreach"] = "foreach"
    over: GraphPath
    as_: Name = Field(alias="as")
    mode: Literal["serial", "concurrent"] = "serial"
    concurrent: ForeachConcurrentPolicy | None = None
    item_error: Annotated[
        ForeachItemErrorPolicy, _short_for("action", ForeachItemErrorPolicy, Action)
    ] = ForeachItemErrorPolicy()
    key: LocalPath | None = None

    @model_validator(mode="after")
    def _policy_fits_mode(self) -> Self:
        if self.mode == "concurrent" and self.concurrent is None:
            raise ValueError('mode "concurrent" needs a policy: add concurrent: {max_active: 4}.')
        if self.mode == "serial" and self.concurrent is not None:
            raise ValueError('a concurrent policy needs mode: "concurrent". Set it, or drop this.')
        return self


class InterruptNode(StepModel):
    """Asks a question, and goes on by the answer's outcome."""

    type: Literal["interrupt"] = "interrupt"
    kind: Name
    request: list[InputBinding] = []
    resume: list[OutputBinding] = []
    request_schema: SchemaRef = SchemaRef(type="object")
    resume_schema: SchemaRef = SchemaRef(type="object")
    outcomes: Outcomes = ["submitted"]
    assignees: list[Name] = []


class WorkflowRef(DocumentModel):
    """Names a workflow among a run's `subgraphs`."""

    name: Name


class SubgraphNode(StepModel):
    """Runs another workflow, with a state of its own."""

    type: Literal["subgraph"] = "subgraph"
    workflow: Annotated[WorkflowRef, _short_for("name", WorkflowRef, str)]
    input_schema: SchemaRef = SchemaRef(type="object")
    output_schema: SchemaRef = SchemaRef(type="object")
    input: list[InputBinding] = []
    output: list[OutputBinding] = []
    outcomes: Outcomes | None = None


class AssignNode(StepModel):
    """Writes to the state with no call: its output is the payload that `input` builds."""

    type: Literal["assign"] = "assign"
    input: list[InputBinding] = []
    output: list[OutputBinding] = []


class JoinNode(StepModel):
    """Passes through: alternative paths can meet here."""

    type: Literal["join"] = "join"


class EndNode(StepModel):
    """Ends the workflow with an outcome."""

    type: Literal["end"] = "end"
    outcome: Outcome = "ok"


class ForkNode(StepModel):
    """Starts all its branches at once."""

    type: Literal["fork"] = "fork"
    branches: Outcomes


class GatherNode(StepModel):
    """Waits until each slot holds a branch, and merges their writes in slot order."""

    type: Literal["gather"] = "gather"
    slots: Outcomes


class WaitNode(StepModel):
    """Blocks its item for `seconds`, or until the ISO time at the path `until`."""

    type: Literal["wait"] = "wait"
    seconds: Annotated[float, Field(ge=0, le=MAX_SECONDS), BeforeValidator(seconds_of)] | None = (
        None
    )
    until: GraphPath | None = None

    @model_validator(mode="after")
    def _one_due_time(self) -> Self:
        if (self.seconds is None) == (self.until is None):
            raise ValueError("a wait needs either seconds or until. Give exactly one.")
        return self


Node = Annotated[
    NodeUse
    | ConditionNode
    | ForeachNode
    | InterruptNode
    | SubgraphNode
    | AssignNode
    | JoinNode
    | EndNode
    | ForkNode
    | GatherNode
    | WaitNode,
    Field(discriminator="type"),
]
