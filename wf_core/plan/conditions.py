"""A condition's check, as a function of what its frame can read."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Final

from wf_core.errors import RuleError
from wf_core.models import conditions
from wf_core.plan.reads import Read, Reads, View
from wf_core.values import MISSING, identity, kind_of

Test = Callable[[View], bool]

_ORDERS: Final = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}


def compile_check(check: conditions.Check, reads: Reads) -> Test:
    match check:
        case conditions.Exists():
            find = reads.find(check.path)
            return lambda view: find(view) is not MISSING
        case conditions.Not():
            inner = compile_check(check.arg, reads)
            return lambda view: not inner(view)
        case conditions.Combination():
            tests = [compile_check(arg, reads) for arg in check.args]
            combine = all if check.op == "and" else any
            return lambda view: combine(test(view) for test in tests)
        case conditions.Comparison():
            left, right, op = _operand(check.left, reads), _operand(check.right, reads), check.op
            return lambda view: _compare(op, left(view), right(view))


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
