"""Describes a function that is given to `wf.call` and is no handler, such as a method."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers.callees import Callee
from wf_core.handlers.marks import name_of
from wf_core.handlers.signatures import hints_of
from wf_core.values import Json
from wf_core.values.annotations import classes_in
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.hints import Hint


def cache_key(function: Callable[..., Any]) -> object:
    """The same for each closure of one function, and for its method on each object."""
    plain = getattr(function, "__func__", function)
    if isinstance(plain, FunctionType):
        return (
            getattr(inspect.unwrap(plain), "__code__", plain),
            plain.__qualname__,
            plain is function,
        )
    if inspect.isclass(plain):
        return plain
    return type(plain), getattr(plain, "__qualname__", "")


def describe(function: Callable[..., Any]) -> Callee:
    """Raises `InvalidWorkflowError` if its return hint names a type that cannot be stored."""
    hints: Json = {}
    # A library often imports the names in its hints for type checkers alone.
    with suppress(InvalidWorkflowError, TypeError):
        hints = hints_of(function)
    returned = hints.pop("return", Any)
    is_open = returned is Any or _gives_awaitable(returned)
    owner = getattr(function, "__self__", None)
    owner = (
        owner if inspect.isclass(owner) or owner is None or inspect.ismodule(owner) else type(owner)
    )
    name = name_of(function).strip("<>")
    return Callee(
        name=name,
        signature=signature_of(function),
        result=None if is_open else Hint(returned, name, "serialization"),
        classes=ANY_STORABLE.union(*map(classes_in, hints.values())),
        version=owner.__name__.encode() if inspect.isclass(owner) else b"",
    )


def _gives_awaitable(hint: Any) -> bool:
    return hasattr(getattr(hint, "__origin__", hint), "__await__")


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # Python does not know the signature of every builtin.
        return None


def implicit_arguments(function: Callable[..., Any]) -> Json:
    """What tells two calls apart although it is not passed, and can be stored.

    That is a method's object, if that is a value such as a path. For a lambda, which has no name,
    it is the names in its code and the variables that it closes over.
    """
    found: Json = {}
    owner = getattr(function, "__self__", None)
    if not inspect.isclass(owner) and type(owner).__hash__ not in (
        None,
        object.__hash__,
        type(None).__hash__,
    ):
        found["self"] = owner
    if isinstance(function, FunctionType) and function.__name__ == "<lambda>":
        code = function.__code__
        constants = [
            repr(c) for c in code.co_consts if not isinstance(c, CodeType | frozenset | None)
        ]
        found["lambda"] = " ".join([*code.co_names, *constants])
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty until its variable is assigned.
                value = cell.cell_contents
                found[name] = name_of(value) if callable(value) else value
    stored: Json = {}
    for name, value in found.items():
        with suppress(RuleError):  # A client, for one, is no part of a call's identity.
            stored[name] = to_json(value, name, ANY_STORABLE)
    return stored
