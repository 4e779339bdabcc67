"""How a written value combines with what a field already holds.

A standard reducer changes `current` in place when `owned` says that nobody else can see it, so
a write costs what is written, and not the size of the field.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass
from typing import Any, Final

from wf_core.errors import RuleError, type_and_text
from wf_core.models.reducers import ReducerDefinition, SiblingWritePolicy
from wf_core.values import MISSING, Json, copy_json, identity, kind_of, look_up
from wf_core.values.notes import Noted, json_type, noted, notes_in, with_notes


class Members:
    """The identities of the elements of a list, which may only grow at its end."""

    def __init__(self) -> None:
        self._elements: list[Any] = []
        self._count = 0
        self._identities: set[Hashable] = set()

    def of(self, elements: list[Any]) -> set[Hashable]:
        if elements is not self._elements:
            self._elements, self._count, self._identities = elements, 0, set()
        self._identities.update(map(identity, elements[self._count :]))
        self._count = len(elements)
        return self._identities


class Owned(dict[str, "Owned"]):
    """Which containers inside a value are private to one frame, and so safe to change."""

    container: Any = None
    # For a set: the identities of the elements that were added here, and of those it began with.
    seen: set[Hashable] | None = None
    inherited: Set[Hashable] = frozenset()
    outer: Members | None = None

    def __missing__(self, name: str) -> Owned:
        return self.setdefault(name, Owned())

    def claim(self, current: Any, kind: type[list[Any] | Json]) -> Any:
        """`current` as a private container: itself if it is one already, else a shallow copy."""
        if current is None or current is not self.container:
            if current is not None and not isinstance(current, kind):
                raise RuleError(f"it holds {kind_of(current)}, not {kind_of(kind())}")
            self.container, self.seen = kind(current or ()), None
        return self.container

    def claim_to_write(self, current: Any, key: str) -> Any:
        """The same for an object that `key` is written in. A model stays the model that it was."""
        fields = self.claim(current, dict)
        if isinstance(current, Noted) and current.note["is"] in ("record", "unset"):
            changed = list(dict.fromkeys([*current.note.get("changed", ()), key]))
            self.container = fields = noted(fields, current.note | {"changed": changed})
        return fields


class Changes:
    """Changes containers in place, and remembers how they were before the first change."""

    __slots__ = ("_lengths", "_members", "drafts")

    def __init__(self) -> None:
        self._lengths: dict[int, tuple[list[Any], int]] = {}
        self._members: dict[tuple[int, str], tuple[Json, Any]] = {}
        # What custom reducers have made in this batch, by id. Nothing else refers to it yet.
        self.drafts: dict[int, Any] = {}

    def extend(self, elements: list[Any], more: list[Any]) -> None:
        if id(elements) not in self._lengths:
            self._lengths[id(elements)] = elements, len(elements)
        elements += more

    def put(self, fields: Json, name: str, value: Any) -> None:
        before = fields.get(name, MISSING)
        if before is not value:
            self._members.setdefault((id(fields), name), (fields, before))
            fields[name] = value

    def undo(self) -> None:
        for elements, length in self._lengths.values():
            del elements[length:]
        for (_, name), (fields, before) in self._members.items():
            if before is MISSING:
                del fields[name]
            else:
                fields[name] = before


@dataclass(frozen=True, slots=True)
class Reducer:
    """`kinds` are the JSON Schema types of the fields that it can serve; none means any."""

    reduce: Callable[[Any, Any, Owned, Changes], Any]
    mergeable: bool = True
    kinds: tuple[str, ...] = ()
    custom: bool = False

    def contribution(self, value: Any) -> Any:
        """A written value in the shape of its field: one element stands for a list of it."""
        if not self.kinds or _SCHEMA_TYPES.get(json_type(value)) in self.kinds:
            return value
        if "array" in self.kinds:
            return [value]
        raise RuleError(f"its reducer takes the type {self.kinds[0]}, not {kind_of(value)}")


def _replace(_current: Any, value: Any, _owned: Owned, _changes: Changes) -> Any:
    return value


def _append(current: Any, value: list[Any], owned: Owned, changes: Changes) -> Any:
    elements = owned.claim(current, list)
    changes.extend(elements, value)
    return elements


def _set_union(current: Any, value: list[Any], owned: Owned, changes: Changes) -> Any:
    elements = owned.claim(current, list)
    if owned.seen is None:
        owned.seen = set()
        owned.inherited = (owned.outer or Members()).of(current or [])
        if len(owned.inherited) < len(elements):  # It began with duplicates.
            value, elements[:], owned.inherited = [*elements, *value], [], frozenset()
    new = []
    for element in value:
        key = identity(element)
        if key not in owned.seen and key not in owned.inherited:
            owned.seen.add(key)
            new.append(element)
    changes.extend(elements, new)
    return elements


def _merge_object(current: Any, value: Json, owned: Owned, changes: Changes) -> Any:
    fields = owned.claim(current, dict)
    for name, member in value.items():
        changes.put(fields, name, member)
    return fields


def _add(current: Any, value: float, _owned: Owned, _changes: Changes) -> Any:
    if current is None:
        return value
    if json_type(current) not in (int, float):
        raise RuleError(f"it holds {kind_of(current)}, not a number")
    try:
        total = current + value
    except OverflowError:
        total = math.inf
    if abs(total) == math.inf:
        raise RuleError("the sum is too large for JSON")
    return total


def _max(current: Any, value: Any, _owned: Owned, _changes: Changes) -> Any:
    if current is None:
        return value
    if kind_of(current) != kind_of(value):
        raise RuleError(f"{kind_of(value)} cannot be compared with {kind_of(current)}")
    return max(current, value)


def custom(definition: ReducerDefinition, config: Json) -> Reducer:
    """A user's reducer. It is handed copies, so a careless one cannot reach a sibling's view."""

    def reduce(current: Any, value: Any, _owned: Owned, changes: Changes) -> Any:
        if changes.drafts.pop(id(current), MISSING) is MISSING:
            current = _copy_for_user(current)
        extra = (copy_json(config),) if definition.accepts_config else ()
        try:
            draft = definition.fn(current, _copy_for_user(value), *extra)
        except Exception as error:
            cause = f'the reducer "{definition.spec.name}" raised {": ".join(type_and_text(error))}'
            raise RuleError(cause) from error
        changes.drafts[id(draft)] = draft
        return draft

    mergeable = definition.spec.sibling_write_policy == SiblingWritePolicy.MERGEABLE
    return Reducer(reduce, mergeable, custom=True)


def _copy_for_user(value: Any) -> Any:
    """The user may change an object or a list, which its note would then no longer describe."""
    notes = notes_in(value)
    kept = [n for n in notes if not isinstance(look_up(value, map(str, n[0])), dict | list)]
    return with_notes(copy_json(value), kept)


_SCHEMA_TYPES: Final = {
    list: "array",
    dict: "object",
    int: "integer",
    float: "number",
    str: "string",
}

REPLACE: Final = Reducer(_replace, mergeable=False)
SET_UNION: Final = Reducer(_set_union, kinds=("array",))
STANDARD: Final = {
    "wf.std.replace": REPLACE,
    "wf.std.append": Reducer(_append, kinds=("array",)),
    "wf.std.set_union": SET_UNION,
    "wf.std.merge_object": Reducer(_merge_object, kinds=("object",)),
    "wf.std.add": Reducer(_add, kinds=("number", "integer")),
    "wf.std.max": Reducer(_max, kinds=("number", "integer", "string")),
}
