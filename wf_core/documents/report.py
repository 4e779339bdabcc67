"""The faults found in a document, beginning with those that keep it from being read."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from wf_core.errors import InvalidWorkflowError, RuleError, suggest
from wf_core.models.workflow import Workflow
from wf_core.values import look_up, shorten
from wf_core.values.conversion import to_json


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


# From data to a `Workflow`, with Pydantic's complaints put in the report's terms.


def read_document(data: object, report: ValidationReport) -> Workflow | None:
    """Unknown fields are reported and left out, so that the other faults are found as well."""
    try:
        workflow = Workflow.model_validate(data)
    except ValidationError as error:
        faults = error.errors()
    else:
        report.locate = report.locate or workflow._origin.locate
        return workflow
    locations = [_location(data, fault) for fault in faults]
    for fault, parts in zip(faults, locations, strict=True):
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in parts).lstrip(".")
        step = look_up(data, [*map(str, parts[:2]), "id"]) if parts[:1] == ["nodes"] else None
        code = "unknown_field" if fault["type"] == "unknown_field" else "invalid_document"
        report.add(code, path, _explain(fault), step if isinstance(step, str) else None)
    if any(fault["type"] != "unknown_field" for fault in faults):
        return None
    with suppress(RuleError, ValidationError, AttributeError):
        known = to_json(data, "")
        for *outer, name in locations:
            look_up(known, map(str, outer)).pop(name, None)
        return Workflow.model_validate(known)
    return None


def _location(data: Any, fault: ErrorDetails) -> list[int | str]:
    """The fault's location without the names of union members, which no document holds."""
    parts: list[int | str] = []
    for position, part in enumerate(fault["loc"], start=1):
        last = position == len(fault["loc"])
        tags = [data.get(key) for key in ("type", "kind", "op")] if isinstance(data, dict) else []
        is_tag = part in tags and (part not in data or (not last and _is_leaf(data[part])))
        if not is_tag and not str(part).startswith("<"):
            parts.append(part)
            data = look_up(data, [str(part)])
    return parts


def _is_leaf(value: object) -> bool:
    return not isinstance(value, dict | list)


def _explain(fault: ErrorDetails) -> str:
    message = fault["msg"].removeprefix("Value error, ")
    match fault["type"]:
        case "missing":
            return f'the field "{fault["loc"][-1]}" is missing. Add it.'
        case "union_tag_not_found":
            return f"the field {message.rpartition(' ')[2]} is missing. Add it."
        case "union_tag_invalid":
            given, _, expected = message.partition(" found using ")
            choices = re.findall(r"'(\w+)'", expected.partition("tags:")[2])
            given = given.removeprefix("Input tag ").strip("'")
            return f'there is no kind "{shorten(given, 80)}". {suggest(given, choices)}'
        case "literal_error":
            given = shorten(str(fault["input"]), 80)
            choices = re.findall(r"'(\w+)'", message)
            return f'"{given}" is not allowed here. {suggest(given, choices)}'
        case "model_type" | "model_attributes_type" | "dict_type":
            return "this must be an object with named fields."
        case "string_type":
            return "this must be text. In YAML, put it in quotes."
        case _:
            return message[0].lower() + message[1:].replace("nput should", "t should")
