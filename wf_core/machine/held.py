"""Finds the values that failing code holds, as its error may quote their hidden fields.

Those values may be anything, such as a lazy proxy. So only their types are asked what they are.
"""

from __future__ import annotations

import dataclasses
import traceback
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, Final

from pydantic import BaseModel

from wf_core.values.annotations import fields_of
from wf_core.values.notes import SCALARS

COLLECTIONS: Final = (list, tuple, set, frozenset, deque)
# The search must stay quick, as it is made for every failure.
_MAX_OPENED: Final = 500
_MAX_MEMBERS: Final = 100


def held_by(errors: list[BaseException]) -> list[Any]:
    """The variables of the code that these exceptions have passed through, and what those hold."""
    pending: list[Any] = [argument for error in errors for argument in error.args]
    for error in errors:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if not str(frame.f_globals.get("__name__")).startswith(("wf_core.", "asyncio.")):
                pending += frame.f_locals.values()
                pending += map(frame.f_globals.get, frame.f_code.co_names)
    found: dict[int, Any] = {}
    for value in pending:
        if type(value) not in SCALARS and id(value) not in found:
            found[id(value)] = value
            if len(found) < _MAX_OPENED:
                with suppress(Exception):  # Most objects have no attributes to list.
                    pending += islice(_members(value), _MAX_MEMBERS)
    return list(found.values())


def is_model(cls: type) -> bool:
    return issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls)


def _members(value: Any) -> Iterable[Any]:
    cls = type(value)
    members: Iterable[Any] = ()
    if cls is dict or cls in COLLECTIONS:
        members = value.values() if cls is dict else value
    elif is_model(cls):
        members = (getattr(value, field.name, None) for field in fields_of(cls))
    elif cls.__module__ != "builtins" and not issubclass(cls, type):
        members = object.__getattribute__(value, "__dict__").values()
    return members
