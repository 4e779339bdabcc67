"""The checks of a document that mean what Python's tests do, for values of known types."""

from __future__ import annotations

import datetime
import inspect
from collections.abc import Callable, Set
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

from wf_core.errors import RuleError
from wf_core.values import Json, foreign
from wf_core.values.annotations import outer_classes
from wf_core.values.exact import SECRETS

# A datetime is a date too, so it comes first.
_COMPARED_AS: Final[dict[type, str]] = {
    Decimal: "decimal",
    datetime.datetime: "datetime",
    datetime.date: "date",
    datetime.time: "time",
    datetime.timedelta: "duration",
    UUID: "uuid",
    Set: "set",
}
_KNOWN_MODULES: Final = ("enum", "collections", "collections.abc")
_FALSE_IN_JSON: Final[tuple[Any, ...]] = (None, False, 0, "", [], {})


def comparison(op: str, path: str, right: Json, hints: tuple[Any, Any]) -> Json:
    classes = {cls for hint in hints for cls in outer_classes(hint)}
    if right != {"value": None}:
        _refuse(classes, lambda cls: issubclass(cls, (bytes, *SECRETS)) or foreign.is_array(cls))
    kinds = (k for base, k in _COMPARED_AS.items() if any(issubclass(c, base) for c in classes))
    is_bool_with_number = bool in classes and not classes.isdisjoint((int, float))
    kind = next(kinds, "decimal" if is_bool_with_number else None)
    return {"op": op, "left": {"path": path}, "right": right, "as": kind}


def truth(path: str, hint: Any) -> Json:
    """A check that holds when `bool(value)` would."""
    classes = set(outer_classes(hint)) - {type(None)}
    if classes == {bool}:
        return {"op": "eq", "left": {"path": path}, "right": {"value": True}}
    _refuse(classes, _has_own_truth)
    differs: Json = {"op": "ne", "left": {"path": path}}
    false_values = _FALSE_IN_JSON[:1] if all(map(_is_always_true, classes)) else _FALSE_IN_JSON
    checks = [differs | {"right": {"value": value}} for value in false_values]
    for base, zero in ((Decimal, 0), (datetime.timedelta, "PT0S")):
        if any(issubclass(cls, base) for cls in classes):
            checks.append(differs | {"right": {"value": zero}, "as": _COMPARED_AS[base]})
    return {"op": "and", "args": checks}


def _is_always_true(cls: type) -> bool:
    """Whether every value of this type is true.

    Such as a model with no fields, or the member of a plain enum whose value is 0.
    """
    is_sized = any(name in vars(base) for base in cls.__mro__ for name in ("__bool__", "__len__"))
    return cls is not object and not is_sized and cls.__module__ != "collections.abc"


def _has_own_truth(cls: type) -> bool:
    if issubclass(cls, SECRETS) or foreign.is_array(cls):
        return True
    methods = (getattr(cls, name, None) for name in ("__bool__", "__len__"))
    return any(inspect.isfunction(m) and m.__module__ not in _KNOWN_MODULES for m in methods)


def _refuse(classes: set[type], is_refused: Callable[[type], bool]) -> None:
    name = min((cls.__name__ for cls in classes if is_refused(cls)), default=None)
    if name:
        raise RuleError(
            f"a condition cannot test a {name} as Python would. Test it in a @node function that "
            "returns a bool."
        )
