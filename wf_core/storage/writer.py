"""Writing a run: blobs first, and then the head that makes them count.

The head has two slots, written in turn, so one is whole whenever the other is torn. A blob is
written once, under a name of its own, and removed when neither slot lists it.

A store has no locks, so two writers keep out of each other's way by the order of their steps. A new
writer stores its id as the owner, and then reads the head. An old writer stores a head, then reads
the owner, and removes blobs only if it is still the owner. So it never removes a blob that the new
writer's head lists. At most one more of its heads lands, late, and that has a lower epoch.

A platform's store of heads may be too costly for every commit. Most commits then write an interim
head beside the data, under a name that the head before it has given. They free no blob.
"""

from __future__ import annotations

import math
import secrets
import statistics
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Final, Protocol

from wf_core.journal.kept import FILE_BLOB
from wf_core.storage.format import (
    BESIDE_HEAD,
    CATALOG,
    ENCRYPTED,
    FAILURE_LIST,
    FULL_LEVEL,
    HEAD_SLOTS,
    INDEX,
    MAX_PIECE_BYTES,
    OWN_INDEX,
    Blob,
    CatalogEntry,
    Segment,
    pack_head,
)
from wf_core.storage.reader import StoredRun
from wf_core.storage.shared_values import Sharing
from wf_core.storage.summary import Cause
from wf_core.values import encode

_CATALOG_PAGE: Final = 256
# A commit frees about one name. So many are removed after each, or an eighth of those that wait.
_REMOVED_AT_ONCE: Final = 2
# While something waits for the next commit, so many names may stay for later.
_LEFT_IN_A_HURRY: Final = 16


class RunWriter:
    """Takes a run over, and writes it. Its stores retry by themselves, so a failure is final.

    `delay` is how long the store takes to write a head. It is the median of the last three writes,
    so one outage does not change it. `answered_at` is when the store last answered a request.
    """

    def __init__(self, run: StoredRun) -> None:
        self.run = run
        self.stores = run.stores
        self.head = head = run.head
        self.delay, self.answered_at = 0.0, time.monotonic()
        self._delays: deque[float] = deque(maxlen=3)
        self._attached: dict[str, int] = {}
        # A name passes through these as the two slots stop listing it.
        self._replaced: list[str] = []
        self._in_one_slot: list[str] = []
        self._unlisted: deque[str] = deque()
        # An earlier writer's late head may list its blobs, so those stay until this one ends.
        self._inherited: list[str] = []
        was_finished = head.next_name is None
        (self._unlisted if was_finished else self._inherited).extend(run.unlisted_names())
        head.epoch += 1
        head.next_head = None
        head.writer, head.next_name = run.stores.owner or secrets.token_hex(4), 0
        self.commit()
        self.commit()
        self._open_blobs()

    def start_anew(self) -> None:
        """Drop all its blobs. They stay readable, and count until the next commit."""
        head = self.head
        self._replaced += self.run.listed_names()
        head.segments, head.own_segments, head.attachments, head.size = [], None, {}, 0
        self.run, self._attached = StoredRun(self.stores, head), {}
        self._open_blobs()

    def _open_blobs(self) -> None:
        run = self.run
        self.segments = SegmentWriter(self, self.head.segments, INDEX)
        run.shared_values.start_writing()
        self._own_segments: SegmentWriter | None = None
        self.catalog = run.catalog()
        # The names on each page of the catalog, the page of each name, and the changed pages.
        self._pages: list[list[str]] = []
        self._page_of: dict[str, int] = {}
        self._changed_pages: set[int] = set()
        for name in self.catalog:
            self._add_to_page(name)

    @property
    def own_segments(self) -> SegmentWriter:
        """The segments of the run's own records. From their first use on, the run has parts."""
        if self._own_segments is None:
            if self.head.own_segments is None:
                self.segments.close_small()
                self.head.own_segments = []
            self._own_segments = SegmentWriter(self, self.head.own_segments, OWN_INDEX)
        return self._own_segments

    def put_named(self, name: str, data: bytes, causes: dict[str, Cause]) -> None:
        """Add a blob to the catalog, or replace it."""
        if name.startswith(FILE_BLOB):  # Most are compressed already.
            packed = zlib.compress(data, 0)
        else:
            packed = zlib.compress(Sharing(self.run.shared_values, adds=False).lines(data), 1)
        packed = packed if name.startswith(FAILURE_LIST) else self.encrypt(packed)
        if name in self.catalog:
            self.retire(self.catalog[name].blob)
        else:
            self._add_to_page(name)
        self.catalog[name] = CatalogEntry(name, self.put(packed, beside_head=False), causes)
        self._changed_pages.add(self._page_of[name])

    def attach_catalog(self) -> None:
        """Call this before a commit. It is in pages, so a change costs the same at any size."""
        for number in sorted(self._changed_pages):
            entries = [self.catalog[name] for name in self._pages[number]]
            self.attach({f"{CATALOG}{number}": encode(entries)})
        self._changed_pages.clear()

    def _add_to_page(self, name: str) -> None:
        if not self._pages or len(self._pages[-1]) == _CATALOG_PAGE:
            self._pages.append([])
        self._pages[-1].append(name)
        self._page_of[name] = len(self._pages) - 1

    def attach(self, attachments: Mapping[str, bytes | None]) -> None:
        """Replace attachments, where they have changed. None removes one."""
        for name, data in attachments.items():
            if self._attached.get(name) == hash(data):
                continue
            self._attached[name] = hash(data)
            old = self.head.attachments.pop(name, None)
            if old is not None:
                self.retire(old)
            if data is not None:
                sharing = Sharing(self.run.shared_values, adds=False, is_read_once=True)
                packed = zlib.compress(sharing.lines(data) if name == "output" else data, 1)
                packed = self.encrypt(packed) if name in ENCRYPTED else packed
                self.head.attachments[name] = self.put(
                    packed, beside_head=name.startswith(BESIDE_HEAD)
                )

    def commit(self) -> None:
        """Write the head, so that what was appended and attached counts."""
        self.stores.require_owner()
        head = self.head
        head.sequence += 1
        packed = self._packed_head()
        self.answered_at = asked_at = time.monotonic()
        self.stores.heads.write(HEAD_SLOTS[head.sequence % 2], packed)
        self.answered_at = time.monotonic()
        self._delays.append(self.answered_at - asked_at)
        self.delay = statistics.median_high(self._delays)
        for name in self._in_one_slot:
            (self._unlisted if name.startswith(head.writer) else self._inherited).append(name)
        self._in_one_slot, self._replaced = self._replaced, []

    def commit_interim(self) -> None:
        """The same for a later writer, if `head.next_head` is set. Readers may not see it."""
        name, self.head.next_head = self.head.next_head, None
        assert name is not None
        self._replaced.append(name)
        self.stores.data.write(name, self._packed_head())

    def _packed_head(self) -> bytes:
        head = self.head
        head.updated_at = time.time()
        head.garbage = [*self._replaced, *self._in_one_slot, *self._unlisted, *self._inherited]
        if head.next_name is None or self.stores.mirror is None:
            head.next_head = None
            return pack_head(head)
        if head.next_head is None:
            head.next_head = f"{head.writer}-{head.next_name}"
            head.next_name += 1
        head.garbage.append(head.next_head)
        return pack_head(head)

    def commit_last(self) -> None:
        """A commit that no other may follow, so the mirror must have it too."""
        self.commit()
        if self.stores.mirror is not None:
            self.stores.mirror.catch_up()

    def remove_some_unlisted(self, is_in_a_hurry: Callable[[], bool]) -> None:
        """Call this between commits. It removes few names, as the next commit waits for that."""
        for _ in range(max(_REMOVED_AT_ONCE, len(self._unlisted) // 8)):
            if len(self._unlisted) <= _LEFT_IN_A_HURRY and is_in_a_hurry():
                return
            self._remove_unlisted(1)

    def _remove_unlisted(self, most: float = math.inf) -> None:
        if self.stores.mirror is not None and not self.stores.mirror.is_current:
            return
        for _ in range(int(min(most, len(self._unlisted)))):
            self.stores.store_of(self._unlisted[0]).delete(self._unlisted[0])
            self._unlisted.popleft()
            self.answered_at = time.monotonic()

    def clean_up(self) -> None:
        """After the last commit: make both slots agree, and remove what they do not list."""
        self.commit()
        self._remove_unlisted()
        self.head.next_name = None
        self.commit_last()
        self._unlisted += self._inherited
        self._inherited = []
        self._remove_unlisted()

    def encrypt(self, data: bytes) -> bytes:
        return self.stores.privacy.encrypt(data) if self.head.is_encrypted else data

    def put(self, data: bytes, *, beside_head: bool) -> Blob:
        number, count = self.head.next_name or 0, math.ceil(len(data) / MAX_PIECE_BYTES)
        name = f"{self.head.writer}-{number}{'h' if beside_head else ''}"
        blob = Blob(name if count == 1 else f"{name}+{count}", len(data), zlib.crc32(data))
        self.head.next_name = number + count
        for position, piece in enumerate(blob.piece_names()):
            start = position * MAX_PIECE_BYTES
            self.stores.store_of(piece).write(piece, data[start : start + MAX_PIECE_BYTES])
            self.answered_at = time.monotonic()
        self.head.size += len(data)
        return blob

    def retire(self, blob: Blob) -> None:
        self.head.size -= blob.size
        self._replaced += blob.piece_names()


# Appends to a list of segments, and merges its small ones.

# Small segments are merged this many at a time, until they hold about `FULL_BYTES` of JSON.
MERGE_WIDTH: Final = 8
FULL_BYTES: Final = 4_000_000
# Once the head lists this many full segments, they move to the index.
INDEX_AFTER: Final = 16


@dataclass
class SegmentData:
    """The journal and the trace of one segment, as JSON Lines."""

    journal: bytes
    trace: bytes
    rows: int = 0
    errors: int = 0
    parts: list[str] | None = None
    # The shared values that its trace has added: how many, and their size.
    values: int = 0
    value_bytes: int = 0

    def __len__(self) -> int:
        return len(self.journal) + len(self.trace) + self.value_bytes


class BlobWriter(Protocol):
    run: StoredRun

    def encrypt(self, data: bytes) -> bytes: ...

    def put(self, data: bytes, *, beside_head: bool) -> Blob: ...

    def retire(self, blob: Blob) -> None: ...

    def attach(self, attachments: dict[str, bytes | None]) -> None: ...


class SegmentWriter:
    """`segments` is a list in the head, and `index_name` the attachment that has older ones."""

    def __init__(self, writer: BlobWriter, segments: list[Segment], index_name: str) -> None:
        self._writer = writer
        self._segments = segments
        self._index_name = index_name
        run = writer.run
        self._index = run.value(index_name, list[Segment], [])
        self._values = run.shared_values
        self._small = [
            SegmentData(*run.halves(s), s.rows, s.errors, s.parts, s.values, s.values_size)
            for s in segments
            if s.level != FULL_LEVEL
        ]

    def append(self, data: SegmentData) -> None:
        values, first = self._values, self._values.count
        if data.rows:
            data.trace = Sharing(values, adds=True).lines(data.trace)
        data.journal = Sharing(values, adds=False).lines(data.journal)
        added = values.since(first).values
        data.values, data.value_bytes = len(added), sum(map(len, added))
        self._merge(data, *self._to_merge(len(data)))

    def close_small(self) -> None:
        """Have nothing that follows merged with what is there."""
        if self._small:
            self._merge(SegmentData(b"", b""), len(self._small), FULL_LEVEL)

    def _merge(self, data: SegmentData, count: int, level: int) -> None:
        writer, segments, pieces = self._writer, self._segments, [data]
        for _ in range(count):
            pieces.insert(0, self._small.pop())
            writer.retire(segments.pop())
        parts = {part: None for piece in pieces for part in piece.parts or ()}
        merged = SegmentData(
            b"".join(piece.journal for piece in pieces),
            b"".join(piece.trace for piece in pieces),
            sum(piece.rows for piece in pieces),
            sum(piece.errors for piece in pieces),
            None if data.parts is None else list(parts),
            sum(piece.values for piece in pieces),
            sum(piece.value_bytes for piece in pieces),
        )
        first_value = self._values.count - merged.values
        values = self._values.since(first_value).pack()
        journal = writer.encrypt(zlib.compress(merged.journal, 1))
        blob = writer.put(journal + zlib.compress(merged.trace, 1) + values, beside_head=False)
        sizes = blob.size, blob.checksum, len(journal), merged.rows, merged.errors
        of_values = (first_value, merged.values, len(values)) if values else ()
        segments.append(Segment(blob.name, *sizes, level, merged.parts, *of_values))
        if level != FULL_LEVEL:
            self._small.append(merged)
            return
        self._values.stored_in(segments[-1])
        if len(segments) >= INDEX_AFTER:
            self._index += segments
            segments.clear()
            writer.attach({self._index_name: encode(self._index)})

    def _to_merge(self, size: int) -> tuple[int, int]:
        """How many of the last segments to merge with a new one, and the level that gives."""
        if sum(map(len, self._small)) + size >= FULL_BYTES:
            return len(self._small), FULL_LEVEL
        levels = [segment.level for segment in self._segments]
        level, peers = 0, MERGE_WIDTH - 1
        while levels[-peers:] == [level] * peers:
            del levels[-peers:]
            level += 1
        return level * peers, level
