"""Bindings: how a step's payload is built, and where its output goes."""

from __future__ import annotations

from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, Discriminator, Field, Tag, field_validator

from wf_core.models.base import DocumentModel, GraphPath, LocalPath, Value

MAX_EXPRESSION_DEPTH: Final = 64
MAX_EXPRESSION_NODES: Final = 1024


class LiteralExpression(DocumentModel):
    kind: Literal["literal"]
    value: Value


class PathExpression(DocumentModel):
    kind: Literal["path"]
    path: GraphPath


class ArrayExpression(DocumentModel):
    kind: Literal["array"]
    items: list[Expression]


class ObjectExpression(DocumentModel):
    kind: Literal["object"]
    fields: dict[str, Expression]


Expression = Annotated[
    LiteralExpression | PathExpression | ArrayExpression | ObjectExpression,
    Field(discriminator="kind"),
]


class InputPathBinding(DocumentModel):
    """Puts what is at `path` into the payload at `target`."""

    target: LocalPath
    path: GraphPath


class InputValueBinding(DocumentModel):
    """Puts a fixed value into the payload at `target`."""

    target: LocalPath
    value: Value


class InputExpressionBinding(DocumentModel):
    """Puts a list or object, built from paths and fixed values, into the payload at `target`."""

    target: LocalPath
    expression: Expression

    @field_validator("expression", mode="before")
    @classmethod
    def _within_limits(cls, expression: Any) -> Any:
        level, count = [expression], 0
        for _ in range(MAX_EXPRESSION_DEPTH):
            count += len(level)
            if count > MAX_EXPRESSION_NODES:
                break
            level = [child for node in level for child in _children(node)]
            if not level:
                return expression
        raise ValueError(
            f"an expression may be at most {MAX_EXPRESSION_DEPTH} deep and have "
            f"{MAX_EXPRESSION_NODES:,} nodes. Build the value in a handler."
        )


def _fields(node: Any) -> dict[str, Any]:
    if isinstance(node, BaseModel):
        return dict(node)
    return node if isinstance(node, dict) else {}


def _children(node: Any) -> list[Any]:
    members = _fields(node).get("items") or _fields(node).get("fields")
    if isinstance(members, dict):
        return list(members.values())
    return members if isinstance(members, list) else []


def _source_of(binding: Any) -> str:
    given = _fields(binding)
    if "expression" in given:
        return "<expression>"
    return "<value>" if "value" in given and "path" not in given else "<path>"


InputBinding = Annotated[
    Annotated[InputPathBinding, Tag("<path>")]
    | Annotated[InputValueBinding, Tag("<value>")]
    | Annotated[InputExpressionBinding, Tag("<expression>")],
    Discriminator(_source_of),
]


class OutputBinding(DocumentModel):
    """Writes what is at `source` in a step's output to the state at `target`."""

    source: LocalPath
    target: GraphPath


def paths_read(binding: InputBinding | Expression) -> list[tuple[tuple[str, ...], str]]:
    """Each path that a binding reads, with where it lands below the binding's target."""
    match binding:
        case InputPathBinding() | PathExpression():
            return [((), binding.path)]
        case InputExpressionBinding():
            return paths_read(binding.expression)
        case ArrayExpression():
            members = {str(index): item for index, item in enumerate(binding.items)}
        case ObjectExpression():
            members = binding.fields
        case _:
            return []
    return [
        ((key, *keys), path) for key, member in members.items() for keys, path in paths_read(member)
    ]
