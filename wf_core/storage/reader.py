"""Reading a stored run, as it was at one commit."""

from __future__ import annotations

import itertools
import secrets
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Final, Protocol, TypeVar

import msgspec

from wf_core.errors import DamagedError, FencedError, StoreError
from wf_core.journal.kept import FILE_BLOB
from wf_core.journal.keys import digest_of
from wf_core.journal.ledger import Ledger, Use
from wf_core.journal.lookup import Journal
from wf_core.journal.progress import Job, Outline
from wf_core.journal.records import Cacheable, CacheEntry, Record
from wf_core.journal.trace import Row
from wf_core.storage import format as stored
from wf_core.storage.format import (
    CATALOG,
    ENCRYPTED,
    FAILURE_LIST,
    HEAD_SLOTS,
    INDEX,
    OWN_INDEX,
    OWNER,
    PART_HEADER,
    VERSION,
    Blob,
    CatalogEntry,
    Head,
    Segment,
)
from wf_core.storage.privacy import Privacy
from wf_core.storage.shared_values import SharedValues, ValueList, has_reference
from wf_core.storage.stores import RunStore
from wf_core.storage.summary import Summary
from wf_core.values import Json, encode, unpack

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
class RunStores:
    """The stores that hold one run. A platform may keep the head apart from the data.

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

    @property
    def commits_load_platform(self) -> bool:
        """Whether each commit is a request to a platform's API, which other tasks need too."""
        return self.owner is None and self.mirror is None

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
                return StoredRun(self, self._after_interim_heads(head))
            earlier_slots = slots
        raise stored.damaged(str(self), "its head is missing or unreadable")

    def _after_interim_heads(self, head: Head) -> Head:
        while head.next_head is not None:
            later = stored.unpack_head(self.data.read(head.next_head) or b"", str(self))
            # A higher sequence means that the writer lives, and a reader would never catch up.
            if later is None or later.sequence != head.sequence:
                break
            if (later.next_name or 0) <= (head.next_name or 0):
                raise stored.damaged(str(self), "its interim heads lead in a circle")
            head = later
        return head

    def reopen(self) -> StoredRun:
        """The same as `open`, for a run that is known to have been stored."""
        run = self.open()
        if run is None:
            raise StoreError(f"{self} has been removed. Restore it, or start a new run.")
        return run

    def new_run(self, workflow_name: str, run_id: str | None = None) -> StoredRun:
        """A run for stores that hold none. It is stored once a writer takes it."""
        head = Head(
            run_id=run_id or uuid.uuid4().hex,
            workflow_name=workflow_name,
            first_version=VERSION,
            started_at=time.time(),
            is_encrypted=self.privacy.encrypts,
            ledger=Ledger(uuid.uuid4().hex),
        )
        return StoredRun(self, head)

    def replacing_run(self, workflow_name: str, run_id: str | None) -> StoredRun:
        """A new run that replaces the stored one, damaged or not, once a writer takes it."""
        run = self.new_run(workflow_name, run_id)
        with suppress(DamagedError):
            earlier = self.open()
            if earlier is not None:
                run.head.epoch, run.head.sequence = earlier.head.epoch, earlier.head.sequence
                run.head.earlier_cost = earlier.head.earlier_cost + earlier.head.own_cost
                run.head.earlier_unpriced = (
                    earlier.head.earlier_unpriced + earlier.head.progress.unpriced
                )
                run.head.forgotten = earlier.head.forgotten
                run.head.ledger = earlier.ledger()
                run.head.garbage = earlier.names()
        return run

    def claim(self) -> RunStores:
        """Become the one writer. Open the run only after this, through the stores that it gives."""
        owner = secrets.token_hex(4)
        self.heads.write(OWNER, owner.encode())
        return replace(self, owner=owner)

    def require_no_other_files(self) -> None:
        """A folder may have files of the user's own under the few fixed names that a run uses."""
        owner = self.heads.read(OWNER)
        if owner is not None and stored.may_be_owner(owner):
            return  # A run writes that first.
        found = {name: data for name in HEAD_SLOTS if (data := self.heads.read(name)) is not None}
        if not any(data.startswith(stored.HEAD_START) for data in found.values()):
            for name in found if owner is None else [OWNER]:
                raise StoreError(
                    f'{self.heads} has a file "{name}" that no run has written, and a run would '
                    "write over it. Give the run a folder of its own."
                )


@dataclass(frozen=True)
class StoredRun:
    """A run as it was at one commit."""

    stores: RunStores
    head: Head

    @cached_property
    def shared_values(self) -> SharedValues:
        def read(segment: Segment) -> ValueList:
            return _values_in(segment, self._read(segment))

        return SharedValues(self.segments(), read, str(self.stores))

    def attachment(self, name: str) -> bytes | None:
        blob = self.head.attachments.get(name)
        if blob is None:
            return None
        data = self._read(blob)
        return self._expand(zlib.decompress(self.decrypt(data) if name in ENCRYPTED else data))

    def jobs(self) -> list[Job]:
        return self.value(stored.JOBS, list[Job], [])

    def value(self, name: str, kind: type[T], default: T) -> T:
        data = self.attachment(name)
        return default if data is None else stored.parse(data, kind, str(self.stores))

    def summary(self) -> Summary:
        return self.value("summary", Summary, Summary())

    def row_count(self) -> int:
        """How many rows its trace has."""
        return sum(segment.rows for segment in self.segments())

    def ledger(self) -> Ledger:
        """An earlier format has only totals, which count for the day that the run began."""
        head = self.head
        if head.ledger is not None:
            return head.ledger
        uses = {
            name: Use.of(each)
            for name, each in ({} if head.inherited_cost else self.summary().spending).items()
        }
        rest = head.own_cost + head.earlier_cost - sum(use.cost for use in uses.values())
        if round(rest, 9) > 0:
            uses[""] = uses.get("", Use()) + Use(rest)
        ledger = Ledger(digest_of(f"{head.run_id} {head.started_at}".encode()))
        ledger.add(head.started_at, uses, {})
        return ledger

    def graph(self) -> list[Outline]:
        return self.value("graph", list[Outline], [])

    def workflow_input(self) -> Json | None:
        """The stored input. None if the run was stopped before it began."""
        data = self.attachment("input")
        return None if data is None else unpack(data)

    def segments(self) -> list[Segment]:
        return [*self.value(INDEX, list[Segment], []), *self.head.segments]

    def own_segments(self) -> list[Segment]:
        return [*self.value(OWN_INDEX, list[Segment], []), *(self.head.own_segments or ())]

    def catalog(self) -> dict[str, CatalogEntry]:
        """The blobs of its parts, by their names."""
        count = sum(name.startswith(CATALOG) for name in self.head.attachments)
        pages = (self.value(f"{CATALOG}{n}", list[CatalogEntry], []) for n in range(count))
        return {entry.name: entry for page in pages for entry in page}

    def find_named(self, name: str) -> CatalogEntry | None:
        """It reads only as much of the catalog as it must."""
        for number in itertools.count():
            if (page := self.attachment(f"{CATALOG}{number}")) is None:
                break
            if encode(name) in page:
                entries = stored.parse(page, list[CatalogEntry], str(self.stores))
                if found := next((entry for entry in entries if entry.name == name), None):
                    return found
        return None

    def named_blob(self, entry: CatalogEntry) -> bytes:
        data = self._read(entry.blob)
        data = data if entry.name.startswith(FAILURE_LIST) else self.decrypt(data)
        lines = zlib.decompress(data)
        if entry.name.startswith(FILE_BLOB):
            return lines
        # The next part has other values, so to keep these would only fill the memory.
        return self.shared_values.expand(lines, keeps=False) if has_reference(lines) else lines

    def names(self) -> list[str]:
        """All that may be stored for this run, its heads aside."""
        return [*self.listed_names(), *self.unlisted_names()]

    def listed_names(self) -> list[str]:
        named = (entry.blob for entry in self.catalog().values())
        blobs = (*self.segments(), *self.own_segments(), *named, *self.head.attachments.values())
        return [name for blob in blobs for name in blob.piece_names()]

    def unlisted_names(self) -> list[str]:
        """The names that may hold something, although the head does not list them.

        A writer that was killed may have written names that no head has counted.
        """
        names, number = list(self.head.garbage), self.head.next_name
        while number is not None:
            numbers = range(number, number + _UNCOUNTED_NAMES)
            names += [f"{self.head.writer}-{n}{end}" for n in numbers for end in ("", "h")]
            has_more = any(self.stores.store_of(name).read(name) is not None for name in names[-2:])
            number = numbers.stop if has_more else None
        return names

    def remove(self) -> None:
        for name in self.names():
            self.stores.store_of(name).delete(name)
        for name in (*HEAD_SLOTS, OWNER):
            self.stores.heads.delete(name)

    def halves(self, segment: Segment) -> tuple[bytes, bytes]:
        """The journal and the trace of a segment, as JSON Lines that may refer to shared values."""
        journal, trace = self._compressed_halves(segment)
        return zlib.decompress(self.decrypt(journal)), zlib.decompress(trace)

    def trace_lines(self, segment: Segment) -> bytes:
        return zlib.decompress(self._compressed_halves(segment)[1])

    def _compressed_halves(self, segment: Segment) -> tuple[bytes, bytes]:
        data, split = self._read(segment), segment.journal_size
        if segment.values:
            self.shared_values.note(segment, _values_in(segment, data))
        return data[:split], data[split : len(data) - segment.values_size]

    def trace(self) -> Iterator[Row]:
        for lines in map(self.trace_lines, self.segments()):
            yield from self.rows_in(lines)

    def rows_in(self, lines: bytes) -> Iterator[Row]:
        for expanded in self._expanded(lines):
            yield from self._decode(_ROWS, expanded)

    def journal(self, traced: dict[str, int]) -> Iterator[Record]:
        """The run's own records. On the way, `traced` gets the mark of each control step."""
        self.stores.privacy.remember(self.value("secrets", list[str], []))
        for segment in (*self.segments(), *self.own_segments()):
            if segment.parts is None:
                journal, trace = self.halves(segment)
                traced.update(self.marks(trace))
                yield from self._decode(_RECORDS, self._expand(journal))
        if self.head.spent is not None:
            yield self.head.spent
        for _, entry in self.entries_to_cache():
            yield Cacheable(entry, None)

    def contents(self, segment: Segment) -> Iterator[tuple[str, list[Record]]]:
        """A segment's records, each group after its part. That is empty for the run's own."""
        own, *of_parts = (b"\n" + self.halves(segment)[0]).split(b"\n" + PART_HEADER)
        for header, lines in ((b'""]', own), *(each.partition(b"\n")[::2] for each in of_parts)):
            records = [r for each in self._expanded(lines) for r in self._decode(_RECORDS, each)]
            if records or header != b'""]':
                yield stored.parse(header[:-1], str, str(self.stores)), records

    def marks(self, trace: bytes) -> Iterator[tuple[str, int]]:
        return ((row.key, row.mark) for row in self._decode(_MARKS, trace) if row.mark)

    def records_of_part(self, part: str, journal: bytes) -> Iterator[Record]:
        """Those that one segment's journal has."""
        header = encode(part) + b"]"
        for chunk in (b"\n" + journal).split(b"\n" + PART_HEADER):
            if chunk.startswith(header):
                for lines in self._expanded(chunk[len(header) :]):
                    yield from self._decode(_RECORDS, lines)

    def entries_to_cache(self) -> Iterator[tuple[str, CacheEntry]]:
        """The results in its parts that the cache has not taken, each after its part."""
        segments = self.segments() if self.head.parts_to_cache else []
        for part in self.head.parts_to_cache:
            journals = (self.halves(each)[0] for each in segments if part in (each.parts or ()))
            records = (record for each in journals for record in self.records_of_part(part, each))
            journal = Journal(records, first_version=self.head.first_version)
            yield from ((part, entry) for entry in journal.unsaved_entries.values())

    def _expanded(self, lines: bytes) -> Iterable[bytes]:
        """Lines with references come one at a time, as together they may be very large."""
        return (
            self.shared_values.expand_each(lines.splitlines()) if has_reference(lines) else [lines]
        )

    def _expand(self, data: bytes) -> bytes:
        return self.shared_values.expand(data) if has_reference(data) else data

    def _decode(self, decoder: msgspec.json.Decoder[Any], lines: bytes) -> list[Any]:
        try:
            return decoder.decode_lines(lines)
        except (ValueError, RecursionError) as error:
            raise stored.damaged(str(self.stores), str(error)) from None

    def _read(self, blob: Blob) -> bytes:
        pieces = []
        for name in blob.piece_names():
            piece = self.stores.store_of(name).read(name)
            if piece is None:
                self.stores.require_owner()
                raise stored.damaged(str(self.stores), f'its part "{name}" is missing')
            pieces.append(piece)
        data = b"".join(pieces)
        if (len(data), zlib.crc32(data)) != (blob.size, blob.checksum):
            raise stored.damaged(str(self.stores), f'the checksum of "{blob.name}" is wrong')
        return data

    def decrypt(self, data: bytes) -> bytes:
        if not self.head.is_encrypted:
            return data
        if not self.stores.privacy.encrypts:
            raise StoreError(
                f"{self.stores} has an encrypted journal, and there is no key here. "
                "Resume it where it was made, with the same key."
            )
        return self.stores.privacy.decrypt(data)


def _values_in(segment: Segment, data: bytes) -> ValueList:
    return ValueList.unpack(segment.first_value, data[len(data) - segment.values_size :])
