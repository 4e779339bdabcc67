"""Reading a stored run, as it was at one commit."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Final, Protocol, TypeVar

import msgspec

from wf_core.errors import FencedError, StoreError
from wf_core.journal.records import Record
from wf_core.journal.trace import Row
from wf_core.storage import format as stored
from wf_core.storage.format import HEAD_SLOTS, OWNER, SEALED, Blob, Head, Segment
from wf_core.storage.privacy import Privacy
from wf_core.storage.stores import RunStore

T = TypeVar("T")

_UNCOUNTED_NAMES: Final = 6


class _Mark(msgspec.Struct, array_like=True, gc=False):
    """The first two fields of a `Row`."""

    key: str
    mark: int


_RECORDS: Final = msgspec.json.Decoder(Record)
_ROWS: Final = msgspec.json.Decoder(Row)
_MARKS: Final = msgspec.json.Decoder(_Mark)


class Mirror(Protocol):
    """A copy of the heads that may lag. What its newest head lists must not be removed."""

    @property
    def is_current(self) -> bool: ...

    def catch_up(self) -> None: ...


@dataclass(frozen=True)
class Place:
    """Where a run is kept. A platform may keep the head apart from the data.

    `owner` is this process's id as the run's writer. It is None for a reader, and where the store
    of the heads itself refuses an earlier writer.
    """

    heads: RunStore
    data: RunStore
    privacy: Privacy = field(default_factory=Privacy)
    owner: str | None = None
    mirror: Mirror | None = None

    def __str__(self) -> str:
        return f"The run in {self.data}"

    def store_of(self, name: str) -> RunStore:
        return self.heads if name.endswith("h") else self.data

    def require_owner(self) -> None:
        if self.owner is not None and self.heads.read(OWNER) != self.owner.encode():
            raise FencedError(f"{self} was taken over by another process, so this one stops.")

    def open(self) -> StoredRun | None:
        """The run as of its newest whole head. None if no run was ever stored here."""
        earlier_slots = None
        # Reading can overlap a writer's next two writes, so only what is read twice is damage.
        while (slots := [self.heads.read(slot) for slot in HEAD_SLOTS]) != earlier_slots:
            unpacked = (stored.unpack_head(data, str(self)) for data in slots if data is not None)
            head = max(filter(None, unpacked), key=lambda h: (h.epoch, h.sequence), default=None)
            if head is None and slots[1] is None:
                return None
            if head is not None and (None not in slots or head.sequence == 0):
                return StoredRun(self, head)
            earlier_slots = slots
        raise stored.damaged(str(self), "its head is missing or unreadable")


@dataclass(frozen=True)
class StoredRun:
    place: Place
    head: Head

    def attachment(self, name: str) -> bytes | None:
        if (blob := self.head.attachments.get(name)) is None:
            return None
        data = self._read(blob)
        return zlib.decompress(self._unseal(data) if name in SEALED else data)

    def value(self, name: str, kind: type[T], default: T) -> T:
        data = self.attachment(name)
        return default if data is None else stored.parse(data, kind, str(self.place))

    def segments(self) -> list[Segment]:
        return [*self.value("index", list[Segment], []), *self.head.segments]

    def names(self) -> list[str]:
        """All that may be stored for this run, its heads aside."""
        return [*self.listed_names(), *self.unlisted_names()]

    def listed_names(self) -> list[str]:
        blobs = (*self.segments(), *self.head.attachments.values())
        return [name for blob in blobs for name in blob.piece_names()]

    def unlisted_names(self) -> list[str]:
        """A writer that was killed may have written names that no head has counted."""
        names, number = list(self.head.garbage), self.head.next_name
        while number is not None:
            numbers = range(number, number + _UNCOUNTED_NAMES)
            names += [f"{self.head.writer}-{n}{end}" for n in numbers for end in ("", "h")]
            has_more = any(self.place.store_of(name).read(name) is not None for name in names[-2:])
            number = numbers.stop if has_more else None
        return names

    def remove(self) -> None:
        for name in self.names():
            self.place.store_of(name).delete(name)
        for name in (*HEAD_SLOTS, OWNER):
            self.place.heads.delete(name)

    def parts(self, segment: Segment) -> tuple[bytes, bytes]:
        """The journal and the trace of a segment, as JSON Lines."""
        data, split = self._read(segment), segment.journal_size
        return zlib.decompress(self._unseal(data[:split])), zlib.decompress(data[split:])

    def trace_lines(self, segment: Segment) -> bytes:
        return zlib.decompress(self._read(segment)[segment.journal_size :])

    def rows(self, lines: bytes) -> list[Row]:
        return self._decode(_ROWS, lines)

    def trace(self) -> Iterator[Row]:
        for segment in self.segments():
            yield from self.rows(self.trace_lines(segment))

    def journal(self, traced: dict[str, int]) -> Iterator[Record]:
        """The records. On the way, `traced` gets the mark of each control step in the trace."""
        self.place.privacy.remember(self.value("secrets", list[str], []))
        for segment in self.segments():
            journal, trace = self.parts(segment)
            traced.update((row.key, row.mark) for row in self._decode(_MARKS, trace) if row.mark)
            yield from self._decode(_RECORDS, journal)

    def _decode(self, decoder: msgspec.json.Decoder[Any], lines: bytes) -> list[Any]:
        try:
            return decoder.decode_lines(lines)
        except (ValueError, RecursionError) as error:
            raise stored.damaged(str(self.place), str(error)) from None

    def _read(self, blob: Blob) -> bytes:
        pieces = []
        for name in blob.piece_names():
            if (piece := self.place.store_of(name).read(name)) is None:
                self.place.require_owner()
                raise stored.damaged(str(self.place), f'its part "{name}" is missing')
            pieces.append(piece)
        data = b"".join(pieces)
        if (len(data), zlib.crc32(data)) != (blob.size, blob.checksum):
            raise stored.damaged(str(self.place), f'the checksum of "{blob.name}" is wrong')
        return data

    def _unseal(self, data: bytes) -> bytes:
        if not self.head.sealed:
            return data
        if not self.place.privacy.seals:
            raise StoreError(
                f"{self.place} has an encrypted journal, and there is no key here. "
                "Resume it where it was made, with the same key."
            )
        return self.place.privacy.unseal(data)
