"""Writing a run: blobs first, and then the head that makes them count.

The head has two slots, written in turn, so one is whole whenever the other is torn. A blob is
written once, under a name of its own, and removed when neither slot lists it.

A store has no locks, so two writers keep out of each other's way by the order of their steps. A new
writer stores its id as the owner, and then reads the head. An old writer stores a head, then reads
the owner, and removes blobs only if it is still the owner. So it never removes a blob that the new
writer's head lists. At most one more of its heads lands, late, and that has a lower epoch.
"""

from __future__ import annotations

import math
import secrets
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from wf_core.storage.format import (
    BESIDE_HEAD,
    ENCRYPTED,
    FULL_LEVEL,
    HEAD_SLOTS,
    MAX_PIECE_BYTES,
    Blob,
    Segment,
    pack_head,
)
from wf_core.storage.reader import StoredRun
from wf_core.values import encode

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
    rows: int
    errors: int

    def __len__(self) -> int:
        return len(self.journal) + len(self.trace)


class RunWriter:
    """Takes a run over, and writes it. Its stores retry by themselves, so a failure is final."""

    def __init__(self, run: StoredRun) -> None:
        self.stores = run.stores
        self.head = head = run.head
        self._attached: dict[str, int] = {}
        # A name passes through these as the two slots stop listing it.
        self._replaced: list[str] = []
        self._in_one_slot: list[str] = []
        self._unlisted: list[str] = []
        # An earlier writer's late head may list its blobs, so those stay until this one ends.
        self._inherited: list[str] = []
        was_finished = head.next_name is None
        (self._unlisted if was_finished else self._inherited).extend(run.unlisted_names())
        head.epoch += 1
        head.writer, head.next_name = run.stores.owner or secrets.token_hex(4), 0
        self.commit()
        self.commit()
        self._index = run.value("index", list[Segment], [])
        self._small = [
            SegmentData(*run.parts(segment), segment.rows, segment.errors)
            for segment in head.segments
            if segment.level != FULL_LEVEL
        ]

    @property
    def run(self) -> StoredRun:
        return StoredRun(self.stores, self.head)

    def append(self, data: SegmentData) -> None:
        segments = self.head.segments
        count, level = self._to_merge(len(data))
        parts = [data]
        for _ in range(count):
            parts.insert(0, self._small.pop())
            self._retire(segments.pop())
        merged = SegmentData(
            b"".join(part.journal for part in parts),
            b"".join(part.trace for part in parts),
            sum(part.rows for part in parts),
            sum(part.errors for part in parts),
        )
        journal = self._encrypt(zlib.compress(merged.journal, 1))
        blob = self._put(journal + zlib.compress(merged.trace, 1), beside_head=False)
        sizes = blob.size, blob.checksum, len(journal), merged.rows, merged.errors
        segments.append(Segment(blob.name, *sizes, level))
        if level != FULL_LEVEL:
            self._small.append(merged)
        elif len(segments) >= INDEX_AFTER:
            self._index += segments
            segments.clear()
            self.attach({"index": encode(self._index)})

    def _to_merge(self, size: int) -> tuple[int, int]:
        """How many of the last segments to merge with a new one, and the level that gives."""
        if sum(map(len, self._small)) + size >= FULL_BYTES:
            return len(self._small), FULL_LEVEL
        levels = [segment.level for segment in self.head.segments]
        level, peers = 0, MERGE_WIDTH - 1
        while levels[-peers:] == [level] * peers:
            del levels[-peers:]
            level += 1
        return level * peers, level

    def attach(self, attachments: Mapping[str, bytes | None]) -> None:
        """Replace attachments, where they have changed. None removes one."""
        for name, data in attachments.items():
            if self._attached.get(name) == hash(data):
                continue
            self._attached[name] = hash(data)
            old = self.head.attachments.pop(name, None)
            if old is not None:
                self._retire(old)
            if data is not None:
                packed = zlib.compress(data, 1)
                packed = self._encrypt(packed) if name in ENCRYPTED else packed
                self.head.attachments[name] = self._put(packed, beside_head=name in BESIDE_HEAD)

    def commit(self) -> None:
        """Write the head, so that what was appended and attached counts."""
        self.stores.require_owner()
        head = self.head
        head.sequence += 1
        head.updated_at = time.time()
        head.garbage = [*self._replaced, *self._in_one_slot, *self._unlisted, *self._inherited]
        self.stores.heads.write(HEAD_SLOTS[head.sequence % 2], pack_head(head))
        for name in self._in_one_slot:
            (self._unlisted if name.startswith(head.writer) else self._inherited).append(name)
        self._in_one_slot, self._replaced = self._replaced, []

    def commit_last(self) -> None:
        """A commit that no other may follow, so the mirror must have it too."""
        self.commit()
        if self.stores.mirror is not None:
            self.stores.mirror.catch_up()

    def remove_unlisted(self) -> None:
        if self.stores.mirror is not None and not self.stores.mirror.is_current:
            return
        while self._unlisted:
            self.stores.store_of(self._unlisted[-1]).delete(self._unlisted[-1])
            self._unlisted.pop()

    def clean_up(self) -> None:
        """After the last commit: make both slots agree, and remove what they do not list."""
        self.commit()
        self.remove_unlisted()
        self.head.next_name = None
        self.commit_last()
        self._unlisted, self._inherited = [*self._unlisted, *self._inherited], []
        self.remove_unlisted()

    def _encrypt(self, data: bytes) -> bytes:
        return self.stores.privacy.encrypt(data) if self.head.is_encrypted else data

    def _put(self, data: bytes, *, beside_head: bool) -> Blob:
        number, count = self.head.next_name or 0, math.ceil(len(data) / MAX_PIECE_BYTES)
        name = f"{self.head.writer}-{number}{'h' if beside_head else ''}"
        blob = Blob(name if count == 1 else f"{name}+{count}", len(data), zlib.crc32(data))
        self.head.next_name = number + count
        for position, piece in enumerate(blob.piece_names()):
            start = position * MAX_PIECE_BYTES
            self.stores.store_of(piece).write(piece, data[start : start + MAX_PIECE_BYTES])
        self.head.size += len(data)
        return blob

    def _retire(self, blob: Blob) -> None:
        self.head.size -= blob.size
        self._replaced += blob.piece_names()
