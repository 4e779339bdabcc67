"""Which fields of a model were never set, as `model_dump(exclude_unset=True)` needs to know.

A model's JSON form has every field, so its note lists the keys that only hold their defaults.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final, TypeGuard

from pydantic import BaseModel, RootModel

from wf_core.values.annotations import fields_of
from wf_core.values.members import members_of
from wf_core.values.notes import SCALARS, Noted, noted

# The kind of a note that says nothing else.
UNSET: Final = "unset"


def with_unset_noted(value: object, converted: Any, *, filled: bool = False) -> Any:
    """Note which fields of a model were never set.

    `filled` says that the JSON came from outside without those keys, and they were added.
    """
    if not isinstance(converted, dict | list) or isinstance(value, Noted):
        return converted
    for key, member in _nested_members(value, converted):
        converted[key] = with_unset_noted(member, converted[key], filled=filled)
    keys = list(_unset_keys(value, converted))
    if not keys:
        return converted
    note = converted.note if isinstance(converted, Noted) else {"is": UNSET}
    if "unset" in note:
        return converted
    return noted(converted, note | {"unset": keys} | ({"filled": True} if filled else {}))


def _unset_keys(value: object, converted: Any) -> Iterator[str]:
    if _is_model(value) and isinstance(converted, dict):
        given = value.model_fields_set
        for field in fields_of(type(value)):
            if field.name not in given:
                yield from (key for key in field.keys if key in converted)


def restore_unset(validated: object, value: Any) -> None:
    if not isinstance(value, dict | list):
        return
    for key, member in _nested_members(validated, value):
        restore_unset(member, value[key])
    if _is_model(validated) and (keys := set(_still_unset(value))):
        fields = fields_of(type(validated))
        validated.model_fields_set.difference_update(
            field.name for field in fields if not keys.isdisjoint(field.keys)
        )


def _nested_members(value: object, converted: Any) -> list[tuple[Any, Any]]:
    members = converted.values() if isinstance(converted, dict) else converted
    if SCALARS.issuperset(map(type, members)):
        return []
    return list(members_of(value, converted).items())


def was_filled_in(holder: object, key: str) -> bool:
    """Whether an input or an answer has this key only because its model has a default for it."""
    return isinstance(holder, Noted) and "filled" in holder.note and key in _still_unset(holder)


def _still_unset(value: object) -> list[str]:
    note = value.note if isinstance(value, Noted) else {}
    return [key for key in note.get("unset", ()) if key not in note.get("changed", ())]


def _is_model(value: object) -> TypeGuard[BaseModel]:
    return isinstance(value, BaseModel) and not isinstance(value, RootModel)
