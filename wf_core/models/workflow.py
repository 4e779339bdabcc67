"""The document itself."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final

from pydantic import Field, PrivateAttr, model_validator

from wf_core.models.base import DocumentModel
from wf_core.models.bindings import InputBinding
from wf_core.models.schemas import SchemaRef, StateSchema
from wf_core.models.steps import Node, Retries, Timeout
from wf_core.values import MAX_DEPTH
from wf_core.values.hints import Hint
from wf_core.values.names import Name, Outcome, Outcomes

if TYPE_CHECKING:
    from wf_core.documents.report import ValidationReport

END: Final = "__end__"

MAX_STEPS: Final = 10_000
MAX_VALUES: Final = 1_000_000


class Edge(DocumentModel):
    """Where one outcome of a step leads. An edge into a gather names the `slot` that it fills."""

    from_: Name = Field(alias="from")
    outcome: Outcome
    to: Name
    slot: Outcome | None = None


class NodeDef(DocumentModel):
    """A handler's contract."""

    name: Name
    input_schema: SchemaRef = SchemaRef(type="object")
    output_schema: SchemaRef = SchemaRef(type="object")
    outcomes: Outcomes = ["ok"]
    retry: Retries | None = None
    timeout_seconds: Timeout | None = None


@dataclass(frozen=True)
class Origin:
    """The file or code that a workflow was made from. It is no part of the document's value.

    `locate` gives the file and line of a path in the document. A workflow with a `body` runs that
    function, and checks its input by the hint `input`. Its document has only a name and a schema.
    """

    locate: Callable[[str], str] | None = field(default=None, compare=False)
    input: Hint | None = field(default=None, compare=False)
    body: Callable[..., Any] | None = field(default=None, compare=False)
    # What calling the workflow does.
    call: Callable[..., Coroutine[Any, Any, Any]] | None = field(default=None, compare=False)

    def __deepcopy__(self, _memo: object) -> Origin:
        return self


class Workflow(DocumentModel):
    """Steps, the edges between them, and the schemas of the input, the state and the output."""

    name: Name
    input_schema: SchemaRef = SchemaRef(type="object")
    state_schema: StateSchema = StateSchema(type="object")
    output_schema: SchemaRef = SchemaRef(type="object")
    node_defs: list[NodeDef] = []
    start: Name
    nodes: list[Node] = Field(max_length=MAX_STEPS)
    edges: list[Edge] = []
    output: list[InputBinding] = []
    outcomes: Outcomes = ["ok"]

    _origin: Origin = PrivateAttr(default=Origin())

    @model_validator(mode="before")
    @classmethod
    def _within_limits(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        refuse_oversized(data)
        # Editors find the format's JSON Schema by this key.
        return {key: value for key, value in data.items() if key != "$schema"}

    def __call__(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        """Run a `@wf.workflow` in memory, and give what its function returns."""
        if self._origin.call is None:
            raise TypeError(
                f'"{self.name}" is a document. Run it with wf.execute_workflow_async(workflow, '
                "input, handlers)."
            )
        return self._origin.call(*args, **kwargs)

    def validate_structure(self) -> ValidationReport:
        """Every fault that can be found without the handlers."""
        from wf_core.documents.validation import validate_workflow

        return validate_workflow(self)


def refuse_oversized(document: object) -> None:
    """Measure level by level, so that neither depth nor YAML aliases can run away."""
    level, count = [document], 0
    for _ in range(MAX_DEPTH):
        containers = [
            value.values() if isinstance(value, dict) else value
            for value in level
            if isinstance(value, dict | list | tuple)
        ]
        count += sum(map(len, containers))
        if count > MAX_VALUES:
            raise ValueError(
                f"the document holds over {MAX_VALUES:,} values. Pass large data as input."
            )
        level = [member for container in containers for member in container]
        if not level:
            return
    raise ValueError(f"the document is nested over {MAX_DEPTH} deep. Flatten it.")
