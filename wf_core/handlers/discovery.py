"""Finds the handlers that a body's code names, without running it.

It follows global names, closures and the attributes of modules. So it misses a handler that is
reached in another way, such as through an object. Nothing that a run does depends on it.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from types import CodeType, FunctionType
from typing import Any, Final

from wf_core.errors import InvalidWorkflowError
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


# Mistakes in the handlers that a caller passes, which are found before any call is made.

_FAKE_AFFIX: Final = re.compile(r"^_*(fake|mock|stub)_|_(fake|mock|stub)$")


def refuse_misspelt(given: Collection[str], built_in: Collection[str], called: set[str]) -> None:
    """Refuse a handler whose name nearly matches one that the workflow has.

    A fake that misses its name would let the real, paid handler run instead.
    """
    not_replaced = [name for name in built_in if name not in given]
    for name in given:
        for real in () if name in called else not_replaced:
            if is_near_miss(name, real):
                raise InvalidWorkflowError(
                    f'No step calls the handler "{name}", so the workflow\'s own "{real}" would '
                    f'run. Pass it as "{real}" to replace that one, or leave it out.'
                )


def is_near_miss(name: str, real: str) -> bool:
    """One slip of the keyboard apart, whatever the letter case and the separators."""
    one = re.sub(r"[\W_]", "", _FAKE_AFFIX.sub("", name.lower()))
    other = re.sub(r"[\W_]", "", real.lower())
    if abs(len(one) - len(other)) > 1:
        return False
    shared = sum(block.size for block in SequenceMatcher(None, one, other).get_matching_blocks())
    return one == other or (shared >= 2 and max(len(one), len(other)) - shared <= 1)
