"""Finds the handlers that a body's code names, without running it.

It follows global names, closures and the attributes of modules. So it misses a handler that is
reached in another way, such as through an object. Nothing that a run does depends on it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from wf_core.handlers.marks import handler_of

Function = Callable[..., Any]


def functions_in(body: Function) -> dict[Function, list[Function]]:
    """The helpers and handlers that the body names, and those that each helper names."""
    found: dict[Function, list[Function]] = {}
    pending = [body]
    for function in pending:
        if function not in found:
            found[function] = list(dict.fromkeys(filter(_is_step, _named_by(function))))
            pending += [named for named in found[function] if not handler_of(named).definition]
    return found


def handlers_in(body: Function) -> dict[str, Function]:
    named = (function for functions in functions_in(body).values() for function in functions)
    return {own.name: function for function in named if (own := handler_of(function).definition)}


def _is_step(value: object) -> bool:
    if not isinstance(value, FunctionType):
        return False
    is_asyncios = (value.__module__ or "").startswith("asyncio.")
    is_helper = inspect.iscoroutinefunction(value) and not is_asyncios
    return is_helper or handler_of(value).definition is not None


def _named_by(function: Function) -> Iterator[Any]:
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return
    names = list(names_in(function.__code__))
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty until its variable is assigned.
            values.append(cell.cell_contents)
    for value in values:
        yield from map(vars(value).get, names) if inspect.ismodule(value) else [value]


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
