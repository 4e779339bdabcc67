"""The checks that a condition step can make."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from wf_core.models.base import DocumentModel, GraphPath, Value


class PathOperand(DocumentModel):
    path: GraphPath


class ValueOperand(DocumentModel):
    value: Value


def _operand_kind(operand: Any) -> str:
    fixed = isinstance(operand, ValueOperand) or (isinstance(operand, dict) and "value" in operand)
    return "<value>" if fixed else "<path>"


Operand = Annotated[
    Annotated[PathOperand, Tag("<path>")] | Annotated[ValueOperand, Tag("<value>")],
    Discriminator(_operand_kind),
]


class Exists(DocumentModel):
    op: Literal["exists"]
    path: GraphPath


class Not(DocumentModel):
    op: Literal["not"]
    arg: Check


class Combination(DocumentModel):
    op: Literal["and", "or"]
    args: list[Check] = Field(min_length=1)


ComparedAs = Literal["decimal", "datetime", "date", "time", "duration", "uuid", "set"]


class Comparison(DocumentModel):
    """With `as`, the operands are compared by the values that they stand for, not as JSON."""

    op: Literal["eq", "ne", "gt", "ge", "lt", "le"]
    left: Operand
    right: Operand
    as_: ComparedAs | None = Field(default=None, alias="as")


Check = Annotated[Exists | Not | Combination | Comparison, Field(discriminator="op")]


def paths_checked(check: Check) -> list[str]:
    match check:
        case Exists():
            return [check.path]
        case Not():
            return paths_checked(check.arg)
        case Combination():
            return [path for arg in check.args for path in paths_checked(arg)]
        case Comparison():
            return [o.path for o in (check.left, check.right) if isinstance(o, PathOperand)]
