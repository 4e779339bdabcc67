"""Takes corrected rows from the files of `wf.read` again, when the failed items are retried.

Only bad rows are replaced: those that no item could run with. So all other items keep their
results. A row is found again by its key, or else by its position if all other rows are unchanged.

A corrected part is a new blob. A fact in the journal says that it replaces the one that was read.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from wf_core.bodies.loops.items import (
    ItemKeys,
    PartData,
    PartRef,
    RowCodec,
    StoredItem,
    StoredItems,
)
from wf_core.bodies.loops.sources import Source, fact_of_correction
from wf_core.bodies.scope import Line, at_line
from wf_core.data.files import MAX_ROW_BYTES
from wf_core.errors import type_and_text
from wf_core.journal.keys import digest_of
from wf_core.journal.records import RETRY_MARK, LoopFact, NamedBlob
from wf_core.values import encode
from wf_core.values.paths import Parts

log = logging.getLogger(__name__)

# The rows are held in memory while they are matched.
MAX_CORRECTED: Final = 100_000


async def with_corrected_rows(
    source: Source,
    items: StoredItems,
    key: Parts | None,
    loop_key: str,
    line: Line,
    is_clean: Callable[[int], bool],
) -> StoredItems:
    """The items as a loop should use them. `is_clean` says that all of a part's have succeeded."""
    host = source.body.host
    context, name = host.context, f"{loop_key} corrections"
    of_items = (
        RETRY_MARK in key for key in context.journal.salts if key.startswith(f"{loop_key}:")
    )
    retries = context.journal.retries_of(loop_key) + sum(of_items)
    done, _, why_kept = context.journal.facts.get(name, "0").partition(" ")
    if retries > int(done) and host.context.scheduler.stopped is None:
        correction = _Correction(items, ItemKeys(items, key), source.rows_in_files)
        numbers = [number for number in range(len(items.parts)) if not is_clean(number)]
        if await host.on_thread(lambda: correction.find_bad_rows(numbers)):
            await host.until_live()  # The new parts must be stored.
            await host.on_thread(correction.match)
            parts = await host.on_thread(correction.store)
            for part in parts.values():
                context.record(fact_of_correction(part))
            items = source.replace_parts(items, parts)
            _log(line, len(correction.corrected), correction.why_kept)
        why_kept = correction.why_kept
        context.record(LoopFact(name, f"{retries} {why_kept}"))
    assert isinstance(items.codec, RowCodec)
    items.codec.why_kept = why_kept
    return items


def _log(line: Line, corrected: int, why_kept: str) -> None:
    if corrected:
        log.info("%s", at_line(line, f"{corrected:,} corrected rows are taken from the files."))
    if why_kept:
        log.warning("%s", at_line(line, f"bad rows are kept as they were first read: {why_kept}"))


@dataclass
class _Correction:
    """Its methods block. Rows are known by their index in the stored source."""

    items: StoredItems
    keys: ItemKeys
    read_files: Callable[[], Iterator[StoredItem]]
    bad: dict[int, StoredItem] = field(default_factory=dict)
    corrected: dict[int, StoredItem] = field(default_factory=dict)
    why_kept: str = ""
    _part_of: dict[int, int] = field(default_factory=dict)

    def find_bad_rows(self, numbers: Iterable[int]) -> bool:
        for number in numbers:
            for row in self.items.read(number).items:
                if self._is_bad(row):
                    self.bad[row.index], self._part_of[row.index] = row, number
            if len(self.bad) > MAX_CORRECTED:
                self.bad.clear()
                self.why_kept = (
                    f"over {MAX_CORRECTED:,} rows are bad. Start over to read them anew."
                )
                break
        return bool(self.bad or self.why_kept)

    def _is_bad(self, row: StoredItem) -> bool:
        try:
            self.items.codec.restore(row)
        except ValueError:
            return True
        return self.keys.label_of(row) is None

    def match(self) -> None:
        try:
            by_key, by_position, difference = self._compare() if self.bad else ({}, {}, None)
        except Exception as error:  # The stored rows are all that the run needs.
            self.why_kept = f"the files cannot be read again. {type_and_text(error)[1]}"
            return
        found = by_key if difference else by_position | by_key
        if len(found) < len(self.bad):
            how = "a bad row was not found by its key, and " if self.keys.path is not None else ""
            self.why_kept = (
                f"{how}rows cannot be matched by their position in the files, as {difference}. "
                "Correct the bad rows in place and change nothing else, or start over."
            )
        for index, row in found.items():
            earlier = self.bad[index]
            if not _is_same(row, earlier) and len(row.output) <= MAX_ROW_BYTES:
                self.corrected[index] = replace(row, index=index)
        self._keep_keys_unique()

    def _compare(self) -> tuple[dict[int, StoredItem], dict[int, StoredItem], str | None]:
        """The rows that the files now have for the bad ones, and how the other rows differ."""
        has_keys = self.keys.path is not None
        wanted = {self.keys.label_of(row): index for index, row in self.bad.items() if has_keys}
        by_key: dict[int, list[StoredItem]] = {}
        by_position, difference = {}, None
        for stored, row in itertools.zip_longest(self._stored_rows(), self.read_files()):
            if stored is None or row is None:
                difference = difference or "the number of rows has changed"
            elif stored.index in self.bad:
                by_position[stored.index] = row
            elif not _is_same(stored, row):
                difference = difference or f"{row.origin} has changed too"
            label = self.keys.label_of(row) if row is not None and wanted else None
            if label is not None and label in wanted:
                by_key.setdefault(wanted[label], []).append(row)
        return {i: rows[0] for i, rows in by_key.items() if len(rows) == 1}, by_position, difference

    def _keep_keys_unique(self) -> None:
        """A corrected row may have been given the key of another."""
        while self.keys.path is not None and self.corrected:
            labels = {self.keys.label_of(row) for row in self.corrected.values()} - {None}
            holders: dict[object, list[int]] = {}
            for stored in self._stored_rows():
                label = self.keys.label_of(self.corrected.get(stored.index, stored))
                if label in labels:
                    holders.setdefault(label, []).append(stored.index)
            shared = (index for each in holders.values() if len(each) > 1 for index in each)
            refused = [self.corrected.pop(index) for index in shared if index in self.corrected]
            if not refused:
                return
            self.why_kept = f"{refused[0].origin} now has the key of another row. Give it its own."

    def _stored_rows(self) -> Iterator[StoredItem]:
        for number in range(len(self.items.parts)):
            yield from self.items.read(number).items

    def store(self) -> dict[int, PartRef]:
        archive, parts = self.items.archive, {}
        for number in sorted({self._part_of[index] for index in self.corrected}):
            rows = [self.corrected.get(row.index, row) for row in self.items.read(number).items]
            data, part = encode(PartData(rows)), self.items.parts[number]
            as_read = part.name.rpartition("+")[0] or f"{part.name}+{part.digest}"
            name = f"{as_read}+{digest_of(data)}"
            archive.log(NamedBlob(name, data))
            archive.wait_until_stored()
            parts[number] = dataclasses.replace(part, name=name, digest=digest_of(data))
        return parts


def _is_same(one: StoredItem, other: StoredItem) -> bool:
    """The defaults that are stored beside a row differ in each reading."""
    is_equal = one.output == other.output or encode(one.as_json()) == encode(other.as_json())
    return is_equal and (one.problem is None) == (other.problem is None)
