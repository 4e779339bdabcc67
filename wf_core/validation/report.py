"""The faults found in a workflow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from wf_core.errors import InvalidWorkflowError


@dataclass(frozen=True)
class ValidationIssue:
    """One fault. `path` is where it is in the document, such as `nodes[2].input[0].path`."""

    code: str
    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path or 'document'}: {self.message} [{self.code}]"


@dataclass
class ValidationReport:
    """Every fault of a workflow."""

    errors: list[ValidationIssue] = field(default_factory=list)
    subject: str = field(default="The workflow", repr=False)
    locate: Callable[[str], str] | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return not self.errors

    def add(self, code: str, path: str, message: str, step: str | None = None) -> None:
        self.errors.append(
            ValidationIssue(code, path, f'step "{step}": {message}' if step else message)
        )

    def raise_for_errors(self) -> None:
        """Raise a `WorkflowExecutionError`, also a `ValueError`, that lists the faults."""
        if self.errors:
            raise self.as_error()

    def as_error(self) -> InvalidWorkflowError:
        locations = (f"{self.locate(issue.path)}: " if self.locate else "" for issue in self.errors)
        listed = "".join(
            f"\n  {where}{issue}" for where, issue in zip(locations, self.errors, strict=True)
        )
        return InvalidWorkflowError(f"{self.subject} is not valid:{listed}")
