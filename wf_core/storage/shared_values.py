"""The large values of a run. Each is stored once, and lines refer to it by its number.

A value is a piece of JSON text, or a list of floats as doubles. It may refer to values with lower
numbers. A reference is `[<tab>number]`: that is valid JSON, and no other JSON of ours has a tab.
"""

from __future__ import annotations

import heapq
import re
import struct
import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Final

from msgspec import Raw, Struct, field, json, msgpack

from wf_core.storage.format import FULL_LEVEL, Segment, damaged
from wf_core.values import decode, encode

KEY_BYTES: Final = 16
# What starts a value that holds doubles. Text never has this byte.
DOUBLES: Final = b"\0"
_REFERENCE: Final = re.compile(rb"\[\t(\d+)\]")
# A value is stored again once it is so many full segments back. Otherwise, reading one segment
# could mean reading all the others.
_REACH: Final = 16
_SEGMENTS_KEPT: Final = _REACH + 4
# The numbers of between one and two times so many values are remembered.
_KEYS_KEPT: Final = 100_000


def reference_to(number: int) -> bytes:
    return b"[\t%d]" % number


def has_reference(data: bytes) -> bool:
    return b"\t" in data


class ValueList(Struct):
    """Values with numbers in a row, from `first` on, and the hash of each."""

    first: int = 0
    values: list[bytes] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)

    def pack(self) -> bytes:
        """Doubles are left out of the compression, which would only cost time."""
        if not self.values:
            return b""
        texts = [None if value.startswith(DOUBLES) else value for value in self.values]
        doubles = [value for value in self.values if value.startswith(DOUBLES)]
        compressed = zlib.compress(msgpack.encode(texts), 1)
        return msgpack.encode((b"".join(self.keys), compressed, doubles))

    @classmethod
    def unpack(cls, first: int, data: bytes) -> ValueList:
        if not data:
            return cls(first)
        keys, compressed, doubles = msgpack.decode(data, type=tuple[bytes, bytes, list[bytes]])
        texts = msgpack.decode(zlib.decompress(compressed), type=list[bytes | None])
        others = iter(doubles)
        values = [next(others) if text is None else text for text in texts]
        starts = range(0, len(keys), KEY_BYTES)
        return cls(first, values, [keys[start : start + KEY_BYTES] for start in starts])


class _Expansion:
    """As closures, these two would form a cycle, which keeps the values until it is collected."""

    def __init__(self, values: dict[int, bytes]) -> None:
        self._values = values

    def expanded(self, data: bytes) -> bytes:
        return _REFERENCE.sub(self._text_of, data) if has_reference(data) else data

    def _text_of(self, reference: re.Match[bytes]) -> bytes:
        value = self._values[int(reference[1])]
        if value.startswith(DOUBLES):
            return encode(struct.unpack_from(f"<{len(value) // 8}d", value, len(DOUBLES)))
        return self.expanded(value)


class SharedValues:
    """Finds a run's values by their numbers, and the numbers of recent ones by their hashes.

    `read` gives the values of a segment. Any thread may read, while one writes.
    """

    def __init__(
        self, segments: Iterable[Segment], read: Callable[[Segment], ValueList], where: str
    ) -> None:
        self._segments = [segment for segment in segments if segment.values]
        self._read = read
        self._where = where
        self._lock = threading.Lock()
        # By their segment's name. Those of small segments stay, as a writer soon removes these.
        self._kept: dict[str, ValueList] = {}
        self._kept_small: dict[str, ValueList] = {}
        self._numbers: dict[bytes, int] = {}
        self._older_numbers: dict[bytes, int] = {}
        last = self._segments[-1] if self._segments else None
        # The values that are in no full segment yet. Only a writer has any.
        self._latest = ValueList(last.first_value + last.values if last else 0)

    @property
    def count(self) -> int:
        return self._latest.first + len(self._latest.values)

    def note(self, segment: Segment, found: ValueList) -> None:
        """Keep the values of a segment that was read."""
        kept = self._kept if segment.level == FULL_LEVEL else self._kept_small
        with self._lock:
            if kept.pop(segment.name, None) is None:
                self._numbers.update(zip(found.keys, range(found.first, self.count), strict=False))
                self._limit_keys()
            kept[segment.name] = found
            if len(self._kept) > _SEGMENTS_KEPT:
                del self._kept[next(iter(self._kept))]

    def expand(self, data: bytes, *, keeps: bool = True) -> bytes:
        """The JSON, with each reference replaced by its value."""
        return next(self.expand_each([data], keeps=keeps)) if has_reference(data) else data

    def expand_each(self, lines: Sequence[bytes], *, keeps: bool = True) -> Iterator[bytes]:
        """This reads each segment at most once. With `keeps`, those stay at hand for later."""
        return map(_Expansion(self._gather(lines, keeps=keeps)).expanded, lines)

    def _gather(self, lines: Sequence[bytes], *, keeps: bool) -> dict[int, bytes]:
        """The values that the lines refer to, and those that these do. The highest come first."""
        wanted = [-number for line in lines for number in _numbers_in(line)]
        heapq.heapify(wanted)
        found: dict[int, bytes] = {}
        holder = ValueList()
        while wanted:
            number = -heapq.heappop(wanted)
            if number in found:
                continue
            if not 0 <= number - holder.first < len(holder.values):
                holder = self._holder_of(number, keeps=keeps)
            value = found[number] = holder.values[number - holder.first]
            for inner in () if value.startswith(DOUBLES) else _numbers_in(value):
                if inner >= number:
                    raise damaged(self._where, f"its value {number} refers to a later one")
                heapq.heappush(wanted, -inner)
        return found

    def _holder_of(self, number: int, *, keeps: bool = True) -> ValueList:
        holder = self._latest
        if number < holder.first and self._segments:
            at = bisect_right(self._segments, number, key=lambda each: each.first_value) - 1
            segment = self._segments[at]
            kept = self._kept.get(segment.name) or self._kept_small.get(segment.name)
            holder = kept or self._read(segment)
            if keeps or segment.level != FULL_LEVEL:
                self.note(segment, holder)
        if not 0 <= number - holder.first < len(holder.values):
            raise damaged(self._where, f"its value {number} is missing")
        return holder

    # For the writer.

    def start_writing(self) -> None:
        """Small segments are soon merged away, so their values are held from now on."""
        while self._segments and self._segments[-1].level != FULL_LEVEL:
            read, later = self._holder_of(self._segments[-1].first_value), self._latest
            self._latest = ValueList(read.first, read.values + later.values, read.keys + later.keys)
            self._segments.pop()

    def number_of(self, key: bytes) -> int | None:
        number = self._numbers.get(key)
        if number is None and (number := self._older_numbers.get(key)) is not None:
            self._numbers[key] = number
        return number

    def is_in_reach(self, number: int) -> bool:
        return len(self._segments) <= _REACH or number >= self._segments[-_REACH].first_value

    def add(self, key: bytes, value: bytes) -> int:
        number = self._numbers[key] = self.count
        self._latest.values.append(value)
        self._latest.keys.append(key)
        return number

    def since(self, first: int) -> ValueList:
        start = first - self._latest.first
        return ValueList(first, self._latest.values[start:], self._latest.keys[start:])

    def stored_in(self, full: Segment) -> None:
        """All the latest values are now in this segment, which stays."""
        if full.values:
            self._segments.append(full)
            self._latest = ValueList(self.count)
            self._limit_keys()

    def _limit_keys(self) -> None:
        if len(self._numbers) > _KEYS_KEPT:
            self._older_numbers, self._numbers = self._numbers, {}


def _numbers_in(data: bytes) -> Iterable[int]:
    return map(int, _REFERENCE.findall(data)) if has_reference(data) else ()


# Replaces the large parts of JSON by references to shared values.
#
# A large object or list is taken apart into its members, and long text into blocks. So a value that
# grows, such as a conversation, shares all but its end with what it was before.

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
