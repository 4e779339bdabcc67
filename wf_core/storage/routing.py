"""Stores a run's log: it sorts the entries into the run's own, and those of each part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from wf_core.journal.kept import FILE_BLOB
from wf_core.journal.keys import enclosing
from wf_core.journal.parts import Entry, ItemsClosed, ItemsOpened, PartFailure, key_of
from wf_core.journal.records import (
    Cacheable,
    Cached,
    CacheHit,
    Called,
    Charged,
    NamedBlob,
    PartOpened,
    Record,
)
from wf_core.journal.spending import Spending
from wf_core.journal.trace import Row
from wf_core.storage.display import Display
from wf_core.storage.writer import RunWriter, SegmentData
from wf_core.values import encode_lines

# The part of an entry that is the run's own.
_OWN = ""


class LogRouter:
    """Its methods run on the writer's thread, and see the entries in the order of the log."""

    def __init__(self, writer: RunWriter, display: Display) -> None:
        self._writer = writer
        self._display = display
        self._part_of_item: dict[str, str] = {}
        self._part_to_cache = {entry.key: part for part, entry in writer.run.entries_to_cache()}
        self._spending = Spending(by_item=False)
        if writer.head.spent is not None:
            self._spending.add_total(writer.head.spent)

    def store(self, entries: Sequence[Entry]) -> None:
        kinds, writer = set(map(type, entries)), self._writer
        rows = [entry for entry in entries if type(entry) is Row]
        errors = len([row for row in rows if row.error is not None])
        if not writer.head.has_parts and kinds.isdisjoint((NamedBlob, ItemsOpened)):
            journal = self._lines([entry for entry in entries if type(entry) is not Row])
            trace = self._display.trace_lines(rows)
            writer.segments.append(SegmentData(journal, trace, len(rows), errors))
            return
        own_segments = writer.own_segments
        records, own_marks = self._sort(entries)
        own = records.pop(_OWN, [])
        if own or own_marks:
            own_segments.append(SegmentData(self._lines(own), encode_lines(own_marks)))
        if records or rows:
            chunks = (self._lines([("part", part), *each]) for part, each in records.items())
            trace = self._display.trace_lines(rows)
            self._display.count_steps(rows)
            data = SegmentData(b"".join(chunks), trace, len(rows), errors, list(records))
            writer.segments.append(data)
        # These come after the trace, so that they can refer to its values.
        for blob in (entry for entry in entries if type(entry) is NamedBlob):
            writer.put_named(blob.name, blob.data, {})
        writer.head.spent = self._spending.total()
        writer.head.parts_to_cache = sorted(set(self._part_to_cache.values()))

    def _lines(self, records: Sequence[object]) -> bytes:
        lines = encode_lines(records)
        self._writer.stores.privacy.scan(lines)
        return lines

    def _sort(
        self, entries: Sequence[Entry]
    ) -> tuple[dict[str, list[Record]], list[tuple[str, int]]]:
        """The records of each part that has any entry, and the marks of the run's own rows."""
        records = defaultdict[str, list[Record]](list)
        own_marks, items = [], self._part_of_item
        for entry in entries:
            if type(entry) is Row:
                part = items.get(enclosing(entry.key, items), _OWN)
                if part != _OWN:
                    records.setdefault(part, [])
                elif entry.mark:
                    own_marks.append((entry.key, entry.mark))
            elif type(entry) is Called:
                records[items.get(enclosing(entry.key, items), _OWN)].append(entry)
            else:
                self._sort_other(entry, records)
        return records, own_marks

    def _sort_other(self, entry: Entry, records: dict[str, list[Record]]) -> None:
        items, failures = self._part_of_item, self._display.part_failures
        match entry:
            case Row():
                raise AssertionError("A row is no record.")
            case Charged():
                self._spending.add_charge(entry)
            case CacheHit():
                self._spending.add_hit(entry)
            case ItemsOpened(part, frames):
                items.update(dict.fromkeys(frames, part))
                failures.drop(part, set(frames))
            case ItemsClosed(part, frames):
                for frame in frames:
                    items.pop(frame, None)
                failures.store(part)
            case PartFailure(part, failure):
                failures.add(part, failure)
            case NamedBlob():
                if not entry.name.startswith(FILE_BLOB):
                    self._writer.stores.privacy.scan(entry.data)
            case PartOpened():
                records[entry.part].append(entry)
            case Cached():
                by_part = defaultdict[str, list[str]](list)
                for key in entry.keys:
                    by_part[self._part_to_cache.pop(key, _OWN)].append(key)
                for part, keys in by_part.items():
                    records[part].append(Cached(keys))
            case _:
                part = items.get(enclosing(key_of(entry), items), _OWN)
                records[part].append(entry)
                if isinstance(entry, Cacheable) and part != _OWN:
                    self._part_to_cache[entry.entry.key] = part
