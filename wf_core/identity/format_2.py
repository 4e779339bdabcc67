"""What a callable was known by in formats 1 and 2, and in the cache's schema 1.

A run that began then keeps these rules, so that its digests still match. The cache uses them to
find the entries that were stored then. Nothing here may change.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from pydantic import BaseModel

from wf_core.errors import RuleError
from wf_core.handlers.marks import name_of
from wf_core.values import Json
from wf_core.values.annotations import fields_of, is_record
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.exact import exact_identity
from wf_core.values.notes import SCALARS


def implicit_arguments(function: Callable[..., Any], *, as_python_3_11: bool = False) -> Json:
    """What was added to a call's arguments.

    That is a method's object if that is a value such as a path, and otherwise its class. For a
    lambda, it is the words of its code and the variables that it closes over.
    """
    stored: Json = {}
    found: Json = {}
    owner = getattr(function, "__self__", None)
    if owner is not None and not inspect.ismodule(owner):
        stored["self"] = (owner if inspect.isclass(owner) else type(owner)).__name__
        if not inspect.isclass(owner) and _is_immutable(owner):
            found["self"] = owner
    if isinstance(function, FunctionType) and function.__name__ == "<lambda>":
        code = function.__code__
        stored["lambda"] = words_of(code, as_python_3_11)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty until its variable is assigned.
                value = cell.cell_contents
                found[name] = name_of(value) if callable(value) else value
    for name, value in found.items():
        with suppress(RuleError):
            stored[name] = to_json(value, name, ANY_STORABLE)
    return stored


@functools.lru_cache(maxsize=1024)
def words_of(code: CodeType, as_python_3_11: bool) -> str:
    """Its names, constants and operators. Later versions of Python spell the last two otherwise."""
    steps = list(dis.get_instructions(code))
    constants = list(code.co_consts)
    operators = [step.argrepr for step in steps if step.opname in ("BINARY_OP", "COMPARE_OP")]
    if as_python_3_11:
        loads = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST", "KW_NAMES")
        values = [step.argval for step in steps if step.opname in loads]
        bounds = ([v.start, v.stop, v.step] if isinstance(v, slice) else [v] for v in values)
        constants = list({repr(value): value for each in bounds for value in each}.values())
        operators = [each.removeprefix("bool(").removesuffix(")") for each in operators]
        operators = [each for each in operators if each != "[]"]
    words = [repr(c) for c in constants if not isinstance(c, CodeType | frozenset | None)]
    return " ".join([*code.co_names, *words, *operators])


def bound_values(function: Callable[..., Any]) -> bytes:
    """What a cache key had of a partial's arguments, of a closure, or of an object."""
    found: Json = {}
    while isinstance(function, functools.partial):
        found[f"partial {len(found)}"] = [function.args, function.keywords]
        function = function.func
    plain = inspect.unwrap(function)
    if inspect.isfunction(plain):
        for name, cell in zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty until its variable is assigned.
                if type(cell.cell_contents) in SCALARS:
                    found[name] = [cell.cell_contents]
    else:
        found["self"] = identity_of_object(getattr(function, "__self__", function))
    return exact_identity(found)


def identity_of_object(owner: object) -> list[object]:
    """Its class, and its fields if it is immutable."""
    return [type(owner).__name__, owner if _is_immutable(owner) else None]


def _is_immutable(value: object) -> bool:
    hashing: object = type(value).__hash__
    return hashing not in (None, object.__hash__)


def fixed_values_of(deps: object) -> object:
    """What counted of an agent's deps: what is immutable in them, and can be stored."""
    if not isinstance(deps, Hashable) or not _is_immutable(deps):
        return None
    if isinstance(deps, tuple):
        return list(map(fixed_values_of, deps))
    if isinstance(deps, BaseModel):
        return {name: fixed_values_of(value) for name, value in deps}
    if is_record(deps):
        return {f.name: fixed_values_of(getattr(deps, f.name)) for f in fields_of(type(deps))}
    with suppress(RuleError):
        return to_json(deps, "deps", ANY_STORABLE)
    return None
