"""Pairs the members of a Python value with those of its JSON form."""

from __future__ import annotations

import datetime
from collections import deque
from collections.abc import Mapping, Set
from typing import Any

from pydantic import RootModel

from wf_core.values.annotations import fields_of, is_record


def members_of(value: Any, converted: Any) -> dict[Any, Any]:
    """The members of a value, by their keys or indices in its JSON form, where those are clear."""
    if isinstance(value, RootModel):
        return members_of(value.root, converted)
    if isinstance(converted, list) and isinstance(value, list | tuple | deque):
        return dict(enumerate(value)) if len(value) == len(converted) else {}
    if isinstance(converted, list) and isinstance(value, Set):
        return _times_in_set(value, converted)
    if not isinstance(converted, dict):
        return {}
    if is_record(value):
        found = dict(getattr(value, "__pydantic_extra__", None) or {})
        for field in fields_of(type(value)):
            key = field.output_key if field.output_key in converted else None
            key = key or next((key for key in field.keys if key in converted), field.name)
            found[key] = getattr(value, field.name, None)
    elif isinstance(value, Mapping) and all(type(key) is str for key in value):
        found = dict(value)
    elif isinstance(value, Mapping) and len(value) == len(converted):
        found = dict(zip(converted, value.values(), strict=True))
    else:
        return {}
    return {key: member for key, member in found.items() if key in converted}


def _times_in_set(value: Set[Any], converted: list[Any]) -> dict[int, Any]:
    """The times in a set, by their indices in its JSON form.

    A set's JSON form is sorted, so its members are found by their text.
    """
    by_text = {}
    for member in value:
        if isinstance(member, datetime.datetime):
            by_text[member.isoformat()] = by_text[member.isoformat().replace("+00:00", "Z")] = (
                member
            )
    texts = ((index, text) for index, text in enumerate(converted) if isinstance(text, str))
    return {index: by_text[text] for index, text in texts if text in by_text}
