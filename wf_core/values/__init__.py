"""JSON values: how they are encoded, copied, compared and shown."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from datetime import timedelta
from typing import Any, Final

import msgspec

from wf_core.errors import DamagedError
from wf_core.values.notes import (
    SCALARS,
    Noted,
    Notes,
    json_type,
    notes_in,
    with_notes,
    without_note,
)

Json = dict[str, Any]

MAX_DEPTH: Final = 200
MISSING: Final[Any] = msgspec.UNSET

_KINDS: Final = {
    dict: "an object",
    list: "a list",
    str: "text",
    bool: "a boolean",
    type(None): "null",
}


def _encode_noted(value: object) -> object:
    if not isinstance(value, Noted):
        raise TypeError(f"a {type(value).__name__} is not JSON")
    return without_note(value)


encode: Final = msgspec.json.Encoder(enc_hook=_encode_noted).encode
encode_lines: Final = msgspec.json.Encoder(enc_hook=_encode_noted).encode_lines
encode_sorted: Final = msgspec.json.Encoder(enc_hook=_encode_noted, order="sorted").encode
decode: Final = msgspec.json.Decoder().decode
_decode_packed: Final = msgspec.json.Decoder(Json | tuple[Json, Notes]).decode


def in_own_order(arguments: Json) -> bytes:
    """Tells arguments apart whose dicts differ in their order. That of the arguments is no part."""
    values = [arguments[name] for name in sorted(arguments)]
    return encode([value for value in values if type(value) not in SCALARS])


def pack(fields: Json) -> bytes:
    """An object as it is stored: itself, or `[object, notes]` if it has any."""
    notes = Noted.any_exists and notes_in(fields)
    return encode((fields, notes) if notes else fields)


def unpack(data: bytes | msgspec.Raw) -> Json:
    try:
        stored = _decode_packed(data)
        fields: Json = stored if type(stored) is dict else with_notes(*stored)
    except (ValueError, LookupError, TypeError) as error:
        raise DamagedError(
            f"A stored value is damaged: {error}. Restore the run from a backup, or start it over."
        ) from None
    return fields


def copy_json(value: Any) -> Any:
    """A copy with no notes."""
    return decode(encode(value))


def copy_with_notes(value: Any) -> Any:
    return with_notes(copy_json(value), notes_in(value))


def as_plain(value: Any) -> Any:
    """The value itself if it has no notes, and otherwise a copy without them."""
    return copy_json(value) if Noted.any_exists and notes_in(value) else value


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
    """What is at a path, or `MISSING`. A whole number picks an element of a list."""
    for part in parts:
        if isinstance(value, dict):
            value = value.get(part, MISSING)
        elif isinstance(value, list) and _is_index(part, len(value)):
            value = value[int(part)]
        else:
            return MISSING
    return value


def _is_index(part: str, length: int) -> bool:
    return part.isdecimal() and len(part) < 19 and int(part) < length


def kind_of(value: Any) -> str:
    """The value's JSON type, as a message would put it."""
    return _KINDS.get(json_type(value), "a number")


def seconds_of(duration: Any) -> Any:
    """A duration may be a `timedelta`, pendulum's too, wherever it may be a number of seconds."""
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def shorten(text: str, limit: int) -> str:
    """Text that fits a message and can always be stored."""
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return text.encode(errors="backslashreplace").decode()
