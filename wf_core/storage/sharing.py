"""Replaces the large parts of JSON by references to shared values.

A large object or list is taken apart into its members, and long text into blocks. So a value that
grows, such as a conversation, shares all but its end with what it was before.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from hashlib import sha256
from typing import Final

from msgspec import Raw, json

from wf_core.storage.shared_values import (
    DOUBLES,
    KEY_BYTES,
    SharedValues,
    has_reference,
    reference_to,
)
from wf_core.values import decode, encode

_MIN_LINE: Final = 400
_MIN_VALUE: Final = 200
_MAX_BLOCK: Final = 1024
# So many members or blocks in a row become one value, so that a long list needs few references.
_GROUP: Final = 16
# Each level is hashed once more, so deeper values are stored whole.
_MAX_DEPTH: Final = 10

_fields_of: Final = json.Decoder(dict[str, Raw]).decode
_members_of: Final = json.Decoder(list[Raw]).decode


class Sharing:
    """Shortens JSON. Without `adds`, it only refers to the values that are there.

    Shared values are not encrypted. So only the trace adds them, which is not encrypted either.
    `is_read_once` is for data of which a run has only one, and which may so refer to any value.
    """

    def __init__(self, values: SharedValues, *, adds: bool, is_read_once: bool = False) -> None:
        self._values = values
        self._adds = adds
        self._is_read_once = is_read_once

    def lines(self, data: bytes) -> bytes:
        """A line stays valid JSON with the same types, as only fields of objects are replaced."""
        if not self._adds and not self._values.count:
            return data
        lines = data.split(b"\n")
        if max(map(len, lines)) < _MIN_LINE:
            return data
        return b"\n".join(line if len(line) < _MIN_LINE else self._outer(line) for line in lines)

    def _outer(self, data: bytes) -> bytes:
        if data.startswith(b"["):
            members = _members_of(data)
            fields = [raw if len(raw) < _MIN_VALUE else self._outer(bytes(raw)) for raw in members]
            return b"[%b]" % b",".join(fields)
        return self._object(data, 0) if data.startswith(b"{") else data

    def _value(self, data: bytes, depth: int) -> bytes:
        if len(data) < _MIN_VALUE:
            return data
        return self._shared(data, lambda: self._parts(data, depth + 1))

    def _shared(self, data: bytes, stored_form: Callable[[], bytes] | None = None) -> bytes:
        if len(data) < _MIN_VALUE and not has_reference(data):
            return data
        key = sha256(data).digest()[:KEY_BYTES]
        number = self._values.number_of(key)
        if number is not None and (self._is_read_once or self._values.is_in_reach(number)):
            return reference_to(number)
        value = data if stored_form is None else stored_form()
        return reference_to(self._values.add(key, value)) if self._adds else value

    def _parts(self, data: bytes, depth: int) -> bytes:
        if data.startswith(b'"') and len(data) > _MAX_BLOCK:
            return self._joined(list(map(self._shared, _blocks(data))), b"")
        if depth > _MAX_DEPTH or not data.startswith((b"{", b"[")):
            return data
        if data.startswith(b"{"):
            return self._object(data, depth)
        if data[1:2] in b"-0123456789" and b'"' not in data:
            return _as_doubles(data) if self._adds else data
        members = [self._value(bytes(member), depth) for member in _members_of(data)]
        return b"[%b]" % self._joined(members, b",")

    def _object(self, data: bytes, depth: int) -> bytes:
        fields = _fields_of(data).items()
        pairs = (b"%b:%b" % (encode(name), self._value(bytes(raw), depth)) for name, raw in fields)
        return b"{%b}" % b",".join(pairs)

    def _joined(self, pieces: list[bytes], separator: bytes) -> bytes:
        rest: list[bytes] = []
        while len(pieces) >= _GROUP:
            end = len(pieces) - len(pieces) % _GROUP
            rest = pieces[end:] + rest
            groups = (separator.join(pieces[at : at + _GROUP]) for at in range(0, end, _GROUP))
            pieces = list(map(self._shared, groups))
        return separator.join(pieces + rest)


def _blocks(text: bytes) -> list[bytes]:
    """Blocks end at a line's end where they can, so text that has moved soon has the same ones."""
    blocks, start = [], 0
    while len(text) - start > _MAX_BLOCK:
        end = text.find(b"\\n", start + _MIN_VALUE, start + _MAX_BLOCK)
        end = start + _MAX_BLOCK if end < 0 else end
        blocks.append(text[start:end])
        start = end
    return [*blocks, text[start:]]


def _as_doubles(data: bytes) -> bytes:
    """A float has one JSON form, so the doubles give the same text again."""
    numbers = decode(data)
    if set(map(type, numbers)) != {float} or len(data) < 8 * len(numbers):
        return data
    return DOUBLES + struct.pack(f"<{len(numbers)}d", *numbers)
