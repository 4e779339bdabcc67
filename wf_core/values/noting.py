"""Finds the parts of a value that validation would not give back, and puts a note on each."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from typing import Any, Final, TypeGuard

from pydantic import BaseModel, RootModel

from wf_core.errors import RuleError
from wf_core.values import MAX_DEPTH, copy_json, encode, foreign
from wf_core.values.annotations import fields_of, is_record, members_of
from wf_core.values.exact import SECRETS, exact_form
from wf_core.values.notes import SCALARS, Noted, noted

# Instead of what validation gave: there was no hint to validate by, or the validation failed.
UNCHECKED: Final = object()
FAILED: Final = object()


def add_notes(value: object, converted: Any, validated: object, *, filled: bool = False) -> Any:
    """Put a note on each part of a value that its JSON would not give back.

    `converted` is the JSON form of `value`, and `validated` is what a hint makes of that.
    """
    try:
        return with_unset_noted(value, _noted(value, converted, validated), filled=filled)
    except RecursionError:
        raise RuleError(
            f"a value is nested over {MAX_DEPTH} deep, or holds itself. Flatten it."
        ) from None


def _noted(value: Any, converted: Any, validated: Any) -> Any:
    kind = type(value)
    if kind in SCALARS:
        is_changed = type(validated) in SCALARS and validated != value and converted == value
        return noted(converted, {"is": "plain"}) if is_changed else converted
    if isinstance(value, Noted):
        return converted
    if is_record(value) and (validated is UNCHECKED or validated is FAILED):
        validated = _validated_by_class(value, converted)
    if validated is UNCHECKED and not _always_needs_note(value):
        return _with_members_noted(value, converted, validated)
    form = exact_form(value)
    if validated is not UNCHECKED and validated is not FAILED and form == exact_form(validated):
        return converted
    converted = _with_members_noted(value, converted, validated)
    if not isinstance(form, dict) or form["is"] in ("dict", "opaque"):
        return converted
    if form["is"] == "datetime" and validated is not UNCHECKED and validated != value:
        form["final"] = True
    try:
        is_repeated = encode(form.get("data")) == encode(converted)
    except (UnicodeEncodeError, ValueError) as error:
        raise RuleError(f"a {kind.__name__} holds what cannot be stored: {error}.") from None
    # Where the data is the JSON value itself, the note need not repeat it.
    return noted(converted, {k: v for k, v in form.items() if k != "data" or not is_repeated})


def _validated_by_class(record: object, converted: Any) -> object:
    adapter = foreign.adapter_for(type(record))
    if adapter is None:
        return FAILED
    try:
        return adapter.validate_python(copy_json(converted))
    except Exception:  # Whatever its validators raise, the note is then used instead.
        return FAILED


def _always_needs_note(value: object) -> bool:
    """Whether no hint could get the value back from its JSON form."""
    if isinstance(value, datetime.datetime | datetime.time):
        return foreign.zone_of(value) is not None
    if isinstance(value, datetime.timedelta):
        return foreign.is_pendulum(type(value))
    return isinstance(value, (bytes, bytearray, *SECRETS)) or foreign.is_array(type(value))


def _with_members_noted(value: object, converted: Any, validated: object) -> Any:
    is_known = validated is not UNCHECKED and validated is not FAILED
    is_alike = is_known and (is_record(value) or not is_record(validated))
    others = members_of(validated, converted) if is_alike else {}
    otherwise = FAILED if validated is FAILED else UNCHECKED
    for key, member in members_of(value, converted).items():
        converted[key] = _noted(member, converted[key], others.get(key, otherwise))
    return converted


# Which fields of a model were never set, as `model_dump(exclude_unset=True)` needs to know.
#
# A model's JSON form has every field, so its note lists the keys that only hold their defaults.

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
