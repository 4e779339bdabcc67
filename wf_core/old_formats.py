"""All that is kept for data which earlier releases stored. Nothing here may change.

A run keeps the rules of the format that it began in, so that its digests still match. The cache
uses those of format 2 to find the entries of its schema 1. The tables of that schema are migrated
in `database/tables.py`.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from types import CodeType, FunctionType
from typing import Any, Final
from zoneinfo import ZoneInfo, available_timezones

from pydantic import BaseModel

from wf_core.errors import RuleError
from wf_core.values import Json
from wf_core.values.annotations import fields_of, is_record, name_of
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.exact import exact_identity
from wf_core.values.notes import SCALARS, Notes


class Rules:
    """What is different in a run that began in this format. All are false in a new run."""

    def __init__(self, first_version: int) -> None:
        # A restart changes the digest of its item, and not only the idempotency keys.
        self.salt_is_in_digest = first_version == 1
        # A document's call is known by its JSON alone: a time's zone and a secret do not count.
        self.notes_do_not_count = first_version == 1
        # The builder may have begun the run. See `notes_with_lost_zones`.
        self.may_be_built = first_version == 2
        # What a callable or an agent's deps carry counts only as `implicit_arguments` and
        # `fixed_values_of` give it.
        self.has_implicit_arguments = first_version <= 2
        # The arguments of Python's own functions are named, and a closure with a hint that cannot
        # be read is not known by its return hint.
        self.reads_signatures_strictly = first_version <= 2
        # `wf.read` with no delimiter is recorded as with a comma.
        self.delimiter_is_comma = first_version <= 2
        # No record says which awaits a body has given up.
        self.has_no_lost_races = first_version <= 2
        # The digest of an agent's call has the id of its frame, and so the names of its loops.
        self.agents_know_their_frame = first_version <= 2
        # An agent's `ModelFallback` sees an error only after the call's own retries and waits.
        self.fallbacks_come_last = first_version <= 2


def is_key_of_items(key: str, item_ids: Iterable[str]) -> bool:
    """Whether a key has the labels of these items. A record of format 1 names its items only so."""
    parts = key.split(":")
    ids = (item.split(":") for item in item_ids)
    return all(parts[len(own) - 1 : len(own)] == own[-1:] for own in ids)


# What a callable was known by in formats 1 and 2, and in the cache's schema 1.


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


# Documents that the builder of version 0.1 made, and that people then saved as JSON. A run which
# the builder began goes on from such a document with no call repeated.

_TIME_WITH_OFFSET: Final = re.compile(r'"(\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d)"')


def fixed_times_in(document: str) -> frozenset[str]:
    """The times with an offset in a document's JSON."""
    return frozenset(_TIME_WITH_OFFSET.findall(document))


def notes_with_lost_zones(fixed: frozenset[str], payload: Json, notes: Notes) -> Iterator[Notes]:
    """The notes that a payload may have had, when its `fixed` times still knew their zone.

    JSON keeps a time's offset, but not the name of its zone, which is a part of a call's digest.
    """
    times = dict(_times_in(payload, (), fixed))
    for zone in _zones_of(frozenset(times.values())) if times else ():
        yield [*notes, *((list(path), {"is": "datetime", "zone": zone}) for path in times)]


def _times_in(
    value: Any, path: tuple[str | int, ...], fixed: frozenset[str]
) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if type(value) is str and value in fixed:
        yield path, value
    elif isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _times_in(member, (*path, key), fixed)


@functools.lru_cache(maxsize=64)
def _zones_of(texts: frozenset[str]) -> list[str]:
    """The zones in which each of these times has the offset that it is written with."""
    try:
        times = [datetime.fromisoformat(text) for text in texts]
        return [
            name
            for name in sorted(available_timezones())
            if all(at.astimezone(ZoneInfo(name)).utcoffset() == at.utcoffset() for at in times)
        ]
    except (ValueError, OverflowError):  # The text only looks like a time.
        return []
