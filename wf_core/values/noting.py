"""Finds the parts of a value that validation would not give back, and puts a note on each."""

from __future__ import annotations

import datetime
from typing import Any, Final

from wf_core.errors import RuleError
from wf_core.values import MAX_DEPTH, copy_json, encode, foreign
from wf_core.values.annotations import is_record
from wf_core.values.exact import SECRETS, exact_form
from wf_core.values.members import members_of
from wf_core.values.notes import SCALARS, Noted, noted
from wf_core.values.unset import with_unset_noted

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
