"""A condition's check, as a function of what its frame can read."""

from __future__ import annotations

import datetime
import operator
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

from wf_core.compiler.reads import Read, Reads, View
from wf_core.errors import RuleError
from wf_core.models import conditions
from wf_core.values import MISSING, identity, kind_of
from wf_core.values.foreign import adapter_for
from wf_core.values.noting import was_filled_in
from wf_core.values.paths import format_path, parse_path

Test = Callable[[View], bool]

_ORDERS: Final = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}
_CLASSES: Final = {
    "decimal": Decimal,
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
    "duration": datetime.timedelta,
    "uuid": UUID,
}


def compile_check(check: conditions.Check, reads: Reads) -> Test:
    match check:
        case conditions.Exists():
            return _exists(check.path, reads)
        case conditions.Not():
            inner = compile_check(check.arg, reads)
            return lambda view: not inner(view)
        case conditions.Combination():
            tests = [compile_check(arg, reads) for arg in check.args]
            combine = all if check.op == "and" else any
            return lambda view: combine(test(view) for test in tests)
        case conditions.Comparison():
            left, right, op = _operand(check.left, reads), _operand(check.right, reads), check.op
            kind = check.as_
            if kind is not None:
                return lambda view: _compare_as(kind, op, left(view), right(view))
            return lambda view: _compare(op, left(view), right(view))


def _exists(path: str, reads: Reads) -> Test:
    find, (*outer, key) = reads.find(path), parse_path(path)
    if len(outer) < 2:
        return lambda view: find(view) is not MISSING
    find_holder = reads.find(format_path(outer))
    return lambda view: find(view) is not MISSING and not was_filled_in(find_holder(view), key)


def _operand(operand: conditions.Operand, reads: Reads) -> Read:
    if isinstance(operand, conditions.PathOperand):
        return reads.path(operand.path)
    return lambda _view: operand.value


def _compare(op: str, left: Any, right: Any) -> bool:
    if op not in _ORDERS:
        return (left == right and identity(left) == identity(right)) == (op == "eq")
    if kind_of(left) != kind_of(right) or kind_of(left) not in ("a number", "text"):
        raise RuleError(
            f'"{op}" cannot order {kind_of(left)} and {kind_of(right)}. '
            "Compare two numbers or two texts."
        )
    return bool(_ORDERS[op](left, right))


def _compare_as(kind: conditions.ComparedAs, op: str, left: Any, right: Any) -> bool:
    one, other = _read_as(kind, left), _read_as(kind, right)
    if op not in _ORDERS:
        return _compare(op, left, right) if None in (one, other) else (one == other) == (op == "eq")
    if one is None or other is None:
        wrong = kind_of(left if one is None else right)
        raise RuleError(f'"{op}" was given {wrong} that is no {kind}. Test for that first.')
    try:
        return bool(_ORDERS[op](one, other))
    except TypeError:
        raise RuleError(
            f'"{op}" cannot order a time that has a zone and one that has none. Give both a zone.'
        ) from None


def _read_as(kind: conditions.ComparedAs, value: Any) -> Any:
    """Parse a JSON value as the kind that a comparison names.

    None if the value is not of that kind.
    """
    if kind == "set":
        return frozenset(map(identity, value)) if isinstance(value, list) else None
    if kind == "decimal" and isinstance(value, int | float):
        value = repr(value + 0)
    adapter = adapter_for(_CLASSES[kind])
    try:
        return adapter.validate_python(str(value)) if adapter and isinstance(value, str) else None
    except ValueError:
        return None
