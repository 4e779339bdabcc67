"""Describes a function that is given to `wf.call` and is no handler, such as a method."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Hashable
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


def cache_key(function: Callable[..., Any]) -> Any:
    """The same for the closures of one function that have the same return hint."""
    plain = getattr(function, "__func__", function)
    if not isinstance(plain, FunctionType):
        return plain if inspect.isclass(plain) else (type(plain), code_of(function))
    returned = plain.__annotations__.get("return")
    hint = returned if isinstance(returned, type) else repr(returned)
    return plain.__code__, code_of(function), plain.__qualname__, plain is function, hint


def code_of(function: Callable[..., Any]) -> Hashable:
    """What makes two functions the same function."""
    plain = inspect.unwrap(getattr(function, "__func__", function))
    name = getattr(plain, "__qualname__", type(plain).__qualname__)
    if name.endswith("<lambda>"):  # Its words are a part of the call already.
        return "<lambda>"
    return getattr(plain, "__code__", None) or (getattr(plain, "__module__", None), name)


def describe(function: Callable[..., Any]) -> Callee:
    """Raises `InvalidWorkflowError` if its return hint names a type that cannot be stored."""
    hints: Json = {}
    # A library often imports the names in its hints for type checkers alone.
    with suppress(InvalidWorkflowError, TypeError):
        hints = hints_of(function)
    returned = hints.pop("return", Any)
    is_open = returned is Any or _gives_awaitable(returned)
    # The closures that one factory makes may differ in their return hints alone.
    is_closure = "<locals>" in getattr(function, "__qualname__", "") and inspect.isclass(returned)
    name = name_of(function).strip("<>")
    return Callee(
        name=name,
        signature=signature_of(function),
        result=None if is_open else Hint(returned, name, "serialization"),
        classes=ANY_STORABLE.union(*map(classes_in, hints.values())),
        version=returned.__name__.encode() if is_closure and not is_open else b"",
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

    That is a method's object if that is a value such as a path, and otherwise its class. For a
    lambda, which has no name, it is the words of its code and the variables that it closes over.
    """
    stored: Json = {}
    found: Json = {}
    owner = getattr(function, "__self__", None)
    if owner is not None and not inspect.ismodule(owner):
        stored["self"] = (owner if inspect.isclass(owner) else type(owner)).__name__
        hashing: object = type(owner).__hash__
        if not inspect.isclass(owner) and hashing not in (None, object.__hash__):
            found["self"] = owner
    if isinstance(function, FunctionType) and function.__name__ == "<lambda>":
        code = function.__code__
        stored["lambda"] = _words_of(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty until its variable is assigned.
                value = cell.cell_contents
                found[name] = name_of(value) if callable(value) else value
    for name, value in found.items():
        with suppress(RuleError):  # A client, for one, is no part of a call's identity.
            stored[name] = to_json(value, name, ANY_STORABLE)
    return stored


@functools.lru_cache(maxsize=1024)
def _words_of(code: CodeType) -> str:
    """Its names, constants and operators. Unlike its bytecode, these outlast a Python version."""
    constants = [repr(c) for c in code.co_consts if not isinstance(c, CodeType | frozenset | None)]
    steps = dis.get_instructions(code)
    operators = [step.argrepr for step in steps if step.opname in ("BINARY_OP", "COMPARE_OP")]
    return " ".join([*code.co_names, *constants, *operators])
