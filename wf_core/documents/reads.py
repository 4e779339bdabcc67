"""What a step reads: paths, the payloads that are built from them, and conditions."""

from __future__ import annotations

import datetime
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from operator import attrgetter
from typing import Any, Final, Protocol
from uuid import UUID

from wf_core.documents.validation import FRAME_CONTEXT
from wf_core.errors import RuleError
from wf_core.machine.frames import Item
from wf_core.models import bindings, conditions
from wf_core.models.bindings import Expression, InputBinding
from wf_core.models.steps import ForeachNode
from wf_core.values import MISSING, Json, identity, kind_of, look_up
from wf_core.values.foreign import adapter_for
from wf_core.values.noting import was_filled_in
from wf_core.values.paths import Parts, format_path, parse_path


class Fields(Protocol):
    def read(self, field: str) -> Any: ...


class View(Protocol):
    """What a frame can read."""

    input: Json
    item: Item | None
    prior_outcome: str | None
    answered_by: str | None
    answered_at: str | None

    @property
    def state(self) -> Fields: ...


Read = Callable[[View], Any]


@dataclass(frozen=True, slots=True)
class ItemPath:
    """A context path into the item or the index of the loop that is `hops` loops further out."""

    hops: int
    member: str
    rest: Parts

    @classmethod
    def parse(cls, keys: Sequence[str], loops: Sequence[ForeachNode]) -> ItemPath:
        match keys:
            case ["loop_item" | "loop_index" as name, *rest]:
                return cls(0, name.removeprefix("loop_"), tuple(rest))
            case ["foreach", loop_id, member, *rest]:
                return cls([loop.id for loop in loops].index(loop_id), member, tuple(rest))
        return cls([loop.as_ for loop in loops].index(keys[0]), "item", tuple(keys[1:]))


class Reads:
    """Compiles the reads of one step. `loops` are those around it, innermost first.

    If the step reads the state, it adds the ids of those loops to `reading_state`.
    """

    def __init__(
        self, loops: Sequence[ForeachNode], fields: Sequence[str], reading_state: set[str]
    ) -> None:
        self._reading_state = reading_state
        self._loops = loops
        self._fields = fields

    def find(self, path: str) -> Read:
        """Gives what is at a path, or `MISSING`."""
        root, *keys = parse_path(path)
        rest = keys[1:]
        if root == "input":
            return lambda view: look_up(view.input, keys)
        if root == "state" or not keys:
            self._reading_state.update(loop.id for loop in self._loops)
        if not keys:
            return lambda view: fields_set(view, [*self._fields, *view.input])
        if root == "state":
            return lambda view: look_up(view.state.read(keys[0]), rest)
        if keys[0] in FRAME_CONTEXT:
            get = attrgetter(keys[0])
            # An answer may come from nobody in particular, but always at some time.
            sign = attrgetter("prior_outcome" if keys[0] == "prior_outcome" else "answered_at")
            return lambda view: MISSING if sign(view) is None else look_up(get(view), rest)
        inner = ItemPath.parse(keys, self._loops)
        member = "value" if inner.member == "item" else "index"
        get = attrgetter(f"item.{'outer.' * inner.hops}{member}")
        return (lambda view: look_up(get(view), inner.rest)) if inner.rest else get

    def path(self, path: str) -> Read:
        find = self.find(path)
        if isinstance(find, attrgetter):  # A whole item, or its index, is always there.
            return find

        def read(view: View) -> Any:
            value = find(view)
            if value is MISSING:
                raise RuleError(
                    f"{path} is not there. Give it a value or a default before this step, "
                    'or check first that it "exists".'
                )
            return value

        return read

    def payload(self, given: Sequence[InputBinding]) -> Read:
        """Compile bindings into a function that builds a step's payload.

        The payload shares parts with the state, so it must be encoded or copied at once.
        """
        tree: Json = {}
        for binding in given:
            *outer, last = "", *parse_path(binding.target)
            branch = tree
            for key in outer:
                branch = branch.setdefault(key, {})
            branch[last] = self._source(binding)
        return _object(tree.get("", {}))

    def _source(self, source: InputBinding | Expression) -> Read:
        match source:
            case bindings.InputPathBinding() | bindings.PathExpression():
                return self.path(source.path)
            case bindings.InputExpressionBinding():
                return self._source(source.expression)
            case bindings.ArrayExpression():
                items = [self._source(item) for item in source.items]
                return lambda view: [item(view) for item in items]
            case bindings.ObjectExpression():
                return _object({name: self._source(e) for name, e in source.fields.items()})
        value = source.value
        return lambda _view: value


def fields_set(view: View, fields: Sequence[str]) -> Json:
    """Those of the state's `fields` that have a value."""
    return {f: value for f in fields if (value := view.state.read(f)) is not MISSING}


def _object(tree: Json | Read) -> Read:
    if not isinstance(tree, dict):
        return tree
    members = [(name, _object(member)) for name, member in tree.items()]

    def build(view: View) -> Json:
        fields = {}
        for name, member in members:
            fields[name] = member(view)
        return fields

    return build


# A condition's check, as a function of what its frame can read.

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
