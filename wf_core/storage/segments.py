"""Appends to a list of segments, and merges its small ones."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Final, Protocol

from wf_core.storage.format import FULL_LEVEL, Blob, Segment
from wf_core.storage.reader import StoredRun
from wf_core.storage.sharing import Sharing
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
