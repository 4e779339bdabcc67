"""JSON values: how objects become them, and how they are copied, compared and shown."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

import msgspec
from pydantic import BaseModel

from wf_core.errors import RuleError
from wf_core.paths import format_path

Json = dict[str, Any]

MAX_DEPTH: Final = 200
MISSING: Final[Any] = msgspec.UNSET

# Python refuses to print an integer of more than 4,300 digits.
_MAX_INTEGER: Final = 10**4000
_KINDS: Final = {
    dict: "an object",
    list: "a list",
    str: "text",
    bool: "a boolean",
    type(None): "null",
}

encode: Final = msgspec.json.Encoder().encode
encode_lines: Final = msgspec.json.Encoder().encode_lines
encode_sorted: Final = msgspec.json.Encoder(order="sorted").encode
decode: Final = msgspec.json.Decoder().decode


class _NotJsonError(Exception):
    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.parts: list[str] = []


def to_json(value: object, name: str) -> Any:
    """A copy of `value` in its JSON form. `name` starts the path in a refusal."""
    try:
        return _convert(value, MAX_DEPTH)
    except _NotJsonError as refusal:
        path = format_path(refusal.parts[::-1][:12]) if refusal.parts else ""
        raise RuleError(f"{name}{'.' if path else ''}{path} {refusal.cause}") from None


def _convert(value: Any, room: int) -> Any:
    kind = type(value)
    if kind is str:
        return value if value.isascii() else _text(value)
    if kind is int:
        if -_MAX_INTEGER < value < _MAX_INTEGER:
            return value
        raise _NotJsonError("is an integer of over 4,000 digits. Pass it as text.")
    if value is None or kind is bool:
        return value
    if kind is float:
        if math.isfinite(value):
            return value
        raise _NotJsonError(f"is {value}, which JSON cannot hold. Use None or a finite number.")
    if room == 0:
        raise _NotJsonError(f"is nested over {MAX_DEPTH} deep, or holds itself. Flatten it.")
    if kind is not dict and kind is not list:
        return _convert(_plain(value), room)
    key: Any = None
    try:
        if kind is dict:
            fields = {}
            for key, member in value.items():
                name = key if type(key) is str and key.isascii() else _key(key)
                fields[name] = _convert(member, room - 1)
            return fields
        elements = []
        for key, member in enumerate(value):  # noqa: B007 - a refusal names the key
            elements.append(_convert(member, room - 1))
        return elements
    except _NotJsonError as refusal:
        refusal.parts.append(str(key).encode(errors="backslashreplace").decode())
        raise


def _text(value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise _NotJsonError("holds half of a surrogate pair. Decode the text properly.") from None
    return value


def _key(key: object) -> str:
    if isinstance(key, str):
        return _text(str.__str__(key))
    raise _NotJsonError(f"has a key of type {type(key).__name__}. JSON keys are text: use str().")


def _plain(value: object) -> object:
    """One step from a richer type towards JSON."""
    match value:
        case enum.Enum():
            return value.value
        case BaseModel():
            return _dump_model(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case Decimal() if not value.is_finite():
            return math.nan
        case Decimal() | UUID():
            return str(value)
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return float(value)
        case Mapping():
            return dict(value)
        case Sequence() if not isinstance(value, bytes | bytearray):
            return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise _NotJsonError(
        f"is a {type(value).__name__}, which has no JSON form. "
        "Turn it into text, a number, a list or a dict."
    )


def _dump_model(model: BaseModel) -> object:
    try:
        return model.model_dump(mode="json", by_alias=True)
    except ValueError as error:
        raise _NotJsonError(f"cannot be turned into JSON: {error}") from None


def copy_json(value: Any) -> Any:
    return decode(encode(value))


def identity(value: Any) -> Hashable:
    """Equal exactly when two values are equal as JSON: 1 is 1.0, but it is not true."""
    if isinstance(value, bool):
        return ("bool", value)
    if isinstance(value, list):
        return ("list", *map(identity, value))
    if isinstance(value, dict):
        return frozenset(zip(value, map(identity, value.values()), strict=True))
    scalar: Hashable = value
    return scalar


def look_up(value: Any, parts: Iterable[str]) -> Any:
    """What lies at a path, or `MISSING`. A whole number picks an element of a list."""
    for part in parts:
        if type(value) is dict:
            value = value.get(part, MISSING)
        elif type(value) is list and part.isdecimal() and len(part) < 19 and int(part) < len(value):
            value = value[int(part)]
        else:
            return MISSING
    return value


def kind_of(value: Any) -> str:
    """The value's JSON type, as a message would put it."""
    return _KINDS.get(type(value), "a number")


def shorten(text: str, limit: int) -> str:
    """Text that fits a message and can always be stored."""
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return text.encode(errors="backslashreplace").decode()
