"""The JSON form of an input or an answer that its model has validated."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

from pydantic import RootModel

from wf_core.errors import RuleError
from wf_core.values import MISSING, Json, foreign
from wf_core.values.annotations import Classes, fields_of, is_record
from wf_core.values.conversion import Conversion
from wf_core.values.exact import is_same
from wf_core.values.notes import SCALARS, Noted


def checked_form(given: Any, validated: Any, named: Classes) -> Any:
    """It stays as it was given, keys and spelling, wherever validation changed no meaning."""
    if isinstance(given, Noted):
        return given
    if isinstance(validated, RootModel):
        validated = validated.root
    if type(validated) in SCALARS and given == validated:
        return given
    if is_record(validated) and (isinstance(given, dict) or given is MISSING):
        return _record({} if given is MISSING else given, validated, named)
    if isinstance(given, list) and isinstance(validated, list | tuple | deque):
        if len(given) == len(validated):
            return [checked_form(*pair, named) for pair in zip(given, validated, strict=True)]
    elif isinstance(given, dict) and isinstance(validated, Mapping):
        if validated.keys() <= given.keys():
            return given | {
                key: checked_form(given[key], validated[key], named) for key in validated
            }
        if len(given) == len(validated) and not any(isinstance(key, str) for key in validated):
            pairs = zip(given, validated.values(), strict=True)
            return {key: checked_form(given[key], member, named) for key, member in pairs}
    elif given is not MISSING and _means(given, validated):
        return given
    return Conversion(named).run(validated, "the value")


def _record(given: Json, record: object, named: Classes) -> Json:
    fields = dict(given)
    for field in fields_of(type(record)):
        key = next((key for key in (*field.input_keys, *field.keys) if key in given), None)
        if key is not None:
            fields[key] = checked_form(given[key], getattr(record, field.name), named)
        elif not field.is_excluded:
            # A default that cannot be stored, such as a client, is made again where it is needed.
            with suppress(RuleError):
                default = getattr(record, field.name, None)
                fields[field.input_keys[0]] = checked_form(MISSING, default, named)
    return fields


def _means(given: Any, validated: object) -> bool:
    """Whether the value's class alone makes it from the given JSON, as a date from its text."""
    cls = type(validated)
    if cls in SCALARS or (isinstance(validated, Set) and len(validated) != len(given)):
        return False
    try:
        if foreign.is_foreign(cls):
            return is_same(foreign.from_json(cls, cls, given), validated)
        adapter = foreign.adapter_for(cls)
        # Without an adapter, only the user's own validator knows the class.
        return adapter is None or is_same(adapter.validate_python(given), validated)
    except ValueError:
        return False
