"""Gives a session the parts of its run: from stores, or from memory."""

from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence

from wf_core.journal.keys import enclosing
from wf_core.journal.lookup import Journal
from wf_core.journal.parts import Entry, Notice, records_by_item
from wf_core.journal.records import NamedBlob, Record
from wf_core.storage.format import FAILURE_LIST, FULL_LEVEL, CatalogEntry, Segment
from wf_core.storage.reader import StoredRun
from wf_core.storage.writer import RunWriter


class StoredArchive:
    """The `PartArchive` of a stored run. The session sets `wait_until_stored` when it can save."""

    wait_until_stored: Callable[[], None]

    def __init__(
        self, writer: RunWriter, upstream_runs: Sequence[StoredRun], log: deque[Entry]
    ) -> None:
        self._writer = writer
        self._log = log
        self._upstream = catalog_of(upstream_runs)
        self._history = PartHistory([*upstream_runs, writer.run])
        self.has_begun = self._history.has_begun
        self.records = self._history.records
        self.marks = self._history.marks
        self.encrypt, self.decrypt = writer.encrypt, writer.run.decrypt

    def log(self, *entries: Entry) -> None:
        self._log.extend(entries)

    def blob(self, name: str) -> bytes | None:
        found = self.find(name)
        return None if found is None else found[0].named_blob(found[1])

    def has_blob(self, name: str) -> bool:
        return self.find(name) is not None

    def find(self, name: str) -> tuple[StoredRun, CatalogEntry] | None:
        entry = self._writer.catalog.get(name)
        return self._upstream.get(name) if entry is None else (self._writer.run, entry)


class MemoryArchive:
    """The `PartArchive` of a run with no store, whose journal holds every record."""

    def __init__(self, journal: Journal, log: deque[Entry]) -> None:
        self._journal = journal
        self._log = log

    def log(self, *entries: Entry) -> None:
        for entry in entries:
            if isinstance(entry, NamedBlob):
                self._journal.add(entry)
            if not isinstance(entry, Notice):
                self._log.append(entry)

    def wait_until_stored(self) -> None:
        return None

    def blob(self, name: str) -> bytes | None:
        return self._journal.blobs.get(name)

    def has_blob(self, name: str) -> bool:
        return name in self._journal.blobs

    def encrypt(self, data: bytes) -> bytes:
        return data

    decrypt = encrypt

    def has_begun(self, part: str) -> bool:
        return self._journal.has_records

    def records(self, part: str) -> list[Record]:
        return []

    def marks(self, part: str, frames: Container[str]) -> dict[str, int]:
        return {}


class PartHistory:
    """The records and marks that some runs have for each part. The last run may be written to."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self._segments: list[tuple[StoredRun, Segment]] = []
        self._of_part = defaultdict[str, list[int]](list)
        # A writer soon merges its small segments away, so they are read at once.
        self._small: dict[int, tuple[bytes, bytes]] = {}
        # Parts that follow each other share their segments.
        self._halves = functools.lru_cache(maxsize=3)(self._read)
        for run in runs:
            for segment in run.segments() if run.head.has_parts else ():
                for part in segment.parts or ():
                    self._of_part[part].append(len(self._segments))
                if segment.parts and segment.level != FULL_LEVEL and run is runs[-1]:
                    self._small[len(self._segments)] = run.halves(segment)
                self._segments.append((run, segment))

    def parts(self) -> list[str]:
        return list(self._of_part)

    def has_begun(self, part: str) -> bool:
        return part in self._of_part

    def records(self, part: str) -> Iterator[Record]:
        for run, journal, _ in self._of(part):
            yield from run.records_of_part(part, journal)

    def marks(self, part: str, frames: Container[str]) -> dict[str, int]:
        marks = (mark for run, _, trace in self._of(part) for mark in run.marks(trace))
        return {key: mark for key, mark in marks if enclosing(key, frames)}

    def _of(self, part: str) -> Iterator[tuple[StoredRun, bytes, bytes]]:
        for number in self._of_part.get(part, ()):
            journal, trace = self._small.get(number) or self._halves(number)
            yield self._segments[number][0], journal, trace

    def _read(self, number: int) -> tuple[bytes, bytes]:
        run, segment = self._segments[number]
        return run.halves(segment)


def catalog_of(runs: Sequence[StoredRun]) -> dict[str, tuple[StoredRun, CatalogEntry]]:
    """The named blobs of some runs. That of a later run replaces an earlier one."""
    return {name: (run, entry) for run in runs for name, entry in run.catalog().items()}


def whole_journal(run: StoredRun) -> Iterator[Record]:
    """The records of a run and of all its parts, as a run with no store has them."""
    yield from run.journal({})
    history = PartHistory([run])
    for part in history.parts():
        for records in records_by_item(history.records(part)).values():
            yield from records
    for name, entry in run.catalog().items():
        if not name.startswith(FAILURE_LIST):
            yield NamedBlob(name, run.named_blob(entry))
