"""One part of a loop over a source: which of its items have ended, and what is saved of those."""

from __future__ import annotations

import os
import struct
import tempfile
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import IO, Final, NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from wf_core.bodies.loops.items import (
    LARGE_BYTES,
    PART_BYTES,
    ChunkReader,
    ChunkWriter,
    ItemKeys,
    PartData,
    PartRef,
    StoredFailure,
    StoredItem,
    StoredItems,
    read_part,
)
from wf_core.journal.keys import digest_of
from wf_core.journal.lookup import Journal
from wf_core.journal.parts import PartArchive, PartFailure, item_in, records_by_item
from wf_core.journal.progress import FailedItem
from wf_core.journal.records import Cacheable, Called, NamedBlob, PartOpened, PartSaved, Record
from wf_core.journal.trace import NOTHING
from wf_core.machine.frames import Frame
from wf_core.values import encode


class Counts(NamedTuple):
    """Of ended items. `failures` also has those of the loops inside them."""

    succeeded: int = 0
    failed: int = 0
    failures: int = 0

    def plus(self, other: Counts) -> Counts:
        return Counts(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def minus(self, other: Counts) -> Counts:
        return Counts(self[0] - other[0], self[1] - other[1], self[2] - other[2])


@dataclass(frozen=True)
class LoopFacts:
    """What all the parts of one loop share in a session.

    :param revision: A digest of the loop's own options. Under others, no saved item stands.
    :param version: A digest of the loop's `version`, if it has one.
    :param purpose: A digest of what the loop's body carries, and of where it writes.
    :param is_one_of_several: Whether other loops have its name, and so may have saved its parts.
    :param is_merge: Whether shards have run the items. They have replayed them too.
    :param is_in_order: Whether an item may depend on those before it.
    """

    id: str
    key: str
    items: StoredItems
    keys: ItemKeys
    revision: str
    retries: int
    version: str
    purpose: str
    is_one_of_several: bool
    is_merge: bool
    is_in_order: bool

    def lets_stand(self, saved: PartSaved) -> bool:
        """Whether the items that an earlier process has saved need no replay."""
        if self.version:
            version, _, purpose = saved.version.partition(" ")
            is_own = purpose == self.purpose or not self.is_one_of_several
            return version == self.version and is_own
        return self.is_merge and not self.is_in_order

    def version_after(self, kept: PartSaved | None) -> str:
        """The `version` to save a part under, if it still has the items of `kept`."""
        own = self.version and f"{self.version} {self.purpose}"
        return own if kept is None or kept.version == own else self.version


def fact_of_order(loop_id: str) -> str:
    """The fact which says that a loop's items change a variable around them."""
    return f"{loop_id} replays"


@dataclass(slots=True)
class LoadedItem:
    """An item that is to run, with what earlier sessions recorded and traced for it.

    `label` is None if it lacks its key. Until `Part.open_item`, its large values may be in the
    part's overflow. `size` counts their bytes.
    """

    stored: StoredItem
    label: int | str | None
    frame_id: str
    records: list[Record]
    marks: dict[str, int]
    size: int = 0


class Ended(NamedTuple):
    """An item that has ended, and is not saved yet."""

    frame_id: str
    outcome: StoredItem | StoredFailure
    failures: int


@dataclass
class Loaded:
    """What one reading of a part gave. `gone` has the records of items that it no longer has."""

    items: list[LoadedItem]
    kept: Counts
    gone: dict[str, list[Record]]
    # All the part's records, in the order that they were made.
    records: list[Record]


class Wanted(Enum):
    """Which items of a part are loaded."""

    # Those that an earlier session had started, and not ended.
    UNFINISHED = auto()
    # All that an earlier session had started.
    STARTED = auto()
    # All that have to run.
    NEXT = auto()
    # Those that an earlier process has saved, to replay them.
    CHECK = auto()


class Part:
    """`load` and `pack` block, so they run on a thread. They never run at the same time."""

    def __init__(
        self, loop: LoopFacts, number: int, journal: Journal, restarts: dict[str, str]
    ) -> None:
        self.number = number
        self.id = f"{loop.id}.{number}"
        self.ref = loop.items.parts[number]
        self.opened = PartOpened(self.id, loop.key, loop.retries, restarts)
        self.saved = saved = journal.saved_parts.get(self.id)
        # The failures listed for each item that has been handed to the loop, and has not ended.
        self.open: dict[int, int] = {}
        self.unsaved: dict[int, Ended] = {}
        self._loop = loop
        self._overflow = Overflow(loop.items.archive)
        self._serial = journal.times_saved[self.id]
        # If a shard and the merge have both saved it, the serial shows that neither is the last.
        self.is_stale = saved is not None and (
            (saved.items, saved.revision) != (self.ref.digest, loop.revision)
            or saved.serial + 1 != self._serial
        )
        # Whether the saved items are still to be replayed, which this process has then not done.
        self.is_unchecked = saved is not None and not self.is_stale and not loop.lets_stand(saved)
        self._standing = None if self.is_stale or self.is_unchecked else saved
        # Whether all the saved items run again in their turn, as if none had ended.
        self._runs_whole = self.is_stale or (self.is_unchecked and loop.is_in_order)
        self.is_unchecked &= not self._runs_whole
        # The indices of the items that this process has run, for as long as others are unchecked.
        self._ran_here: set[int] = set()
        # The saved items that are to run again.
        self._dropped: set[int] = set()
        self.counts = Counts()
        if saved is not None and not self._runs_whole:
            self.counts = Counts(saved.succeeded, saved.failed, saved.failures)
            if self._is_retried():
                self.counts = Counts(saved.succeeded)
        # Whether each of its items has ended, or has been handed to the loop.
        self.is_fed = self.is_current() and self.was_complete()

    def is_current(self) -> bool:
        """Whether all that is saved of it stands."""
        if self.saved is None or self._runs_whole or self._dropped:
            return False
        return not self._is_retried() and self.saved.restarts == self.opened.restarts

    @property
    def is_replayed(self) -> bool:
        """Whether items that were saved are running again."""
        return self._runs_whole or bool(self._dropped)

    def has_no_work_left(self) -> bool:
        """Whether all its items have ended, and at most have to be replayed."""
        if self.saved is None or not self.was_complete() or self._is_retried():
            return False
        return self.saved.items == self.ref.digest and self.saved.restarts == self.opened.restarts

    def was_complete(self) -> bool:
        saved = self.saved
        return saved is not None and saved.succeeded + saved.failed == self.ref.count

    def _is_retried(self) -> bool:
        saved = self.saved
        return saved is not None and saved.failures > 0 and saved.retries < self.opened.retries

    def results(self) -> PartRef:
        assert self.saved is not None
        return PartRef(self._blob_name, self.saved.digest, self.saved.succeeded, self.ref.start)

    def each_result(self) -> Iterator[StoredItem]:
        return map(ChunkReader(self._loop.items.archive).whole, self.read_results().items)

    def read_results(self) -> PartData:
        if self.saved is None:
            return PartData()
        return read_part(self._loop.items.archive, self._blob_name, self.saved.digest)

    @property
    def _blob_name(self) -> str:
        return f"results {self.id}"

    def list_failure(self, frame: Frame, failure: FailedItem) -> None:
        item = next(outer for outer in frame.ancestry() if outer.part is self)
        self.open[item.position] += 1
        self._loop.items.archive.log(PartFailure(self.id, failure))

    def load(
        self, taken: Collection[int], positions: Collection[int] | None, which: Wanted
    ) -> Loaded:
        """The items that are to run, of those at `positions`, but for those that are `taken`."""
        loop, archive = self._loop, self._loop.items.archive
        items, earlier = self._items(), self.read_results()
        self._dropped = self._to_run_again(earlier, items)
        if which is Wanted.CHECK:
            self._dropped |= _indices_in(earlier) - self._ran_here
            self.is_unchecked, self._ran_here = False, set()
        kept = self._kept(earlier)
        skipped = _indices_in(earlier if which is Wanted.UNFINISHED else kept).union(taken)
        chosen = items if positions is None else [items[position] for position in positions]
        wanted = {item.frame_id: item for item in chosen if item.stored.index not in skipped}
        gone, order, whole = {}, [], ChunkReader(archive).whole
        for item in wanted.values():
            stored = whole(item.stored)
            item.size, item.stored = len(stored.output), self._held(stored)
        if archive.has_begun(self.id):
            records = records_by_item(order := [*self._records(wanted), self.opened])
            for key, mark in archive.marks(self.id, wanted).items():
                wanted[item_in(loop.key, key)].marks[key] = mark
            for item in wanted.values():
                item.records = records.get(item.frame_id, [])
            if which is not Wanted.UNFINISHED and (self.saved is None or self.is_stale):
                frames = {item.frame_id for item in items}
                gone = {frame: found for frame, found in records.items() if frame not in frames}
        counts = Counts(len(kept.items), len(kept.failed), sum(kept.failures.values()))
        return Loaded(list(wanted.values()), counts, gone, order)

    def _records(self, wanted: dict[str, LoadedItem]) -> Iterator[Record]:
        """What earlier sessions recorded. The results of items that are not wanted are left out."""
        for record in self._loop.items.archive.records(self.id):
            if type(record) is Called:
                item = wanted.get(item_in(self._loop.key, record.key))
                if item is not None:
                    item.size += len(record.output)
                record.output = NOTHING if item is None else self._overflow.put(record.output)
            elif type(record) is Cacheable:
                continue
            else:  # A decoded value is a view, which would keep all the lines around it in memory.
                for name in record.__struct_fields__:
                    if type(value := getattr(record, name)) is Raw:
                        setattr(record, name, value.copy())
            yield record

    def _held(self, item: StoredItem) -> StoredItem:
        is_large = len(item.output) > LARGE_BYTES
        return replace(item, output=self._overflow.put(item.output)) if is_large else item

    def open_item(self, item: LoadedItem) -> None:
        """Bring the item's values into memory."""
        if item.size > LARGE_BYTES:
            item.stored = replace(item.stored, output=self._overflow.take(item.stored.output))
            for record in item.records:
                if type(record) is Called:
                    record.output = self._overflow.take(record.output)

    def keep_ended(
        self, index: int, frame_id: str, outcome: StoredItem | StoredFailure, failures: int
    ) -> None:
        """Hold what an item has given until it is saved."""
        if isinstance(outcome, StoredItem):
            outcome = self._held(outcome)
        else:
            outcome.item = self._held(outcome.item)
        self.unsaved[index] = Ended(frame_id, outcome, failures)

    def _items(self) -> list[LoadedItem]:
        loop, items, whole = self._loop, [], ChunkReader(self._loop.items.archive).whole
        for stored in loop.items.read(self.number).items:
            label = loop.keys.label_of(stored if loop.keys.path is None else whole(stored))
            frame_id = (
                f"{loop.key}:{loop.keys.label_without_key(stored) if label is None else label}"
            )
            items.append(LoadedItem(stored, label, frame_id, [], {}))
        return items

    def _to_run_again(self, earlier: PartData, items: list[LoadedItem]) -> set[int]:
        if self.saved is None or self._runs_whole:
            return _indices_in(earlier)
        restarts = self.opened.restarts.items() - self.saved.restarts.items()
        frames = {item_in(self._loop.key, frame) for frame, _ in restarts}
        restarted = {item.stored.index for item in items if item.frame_id in frames}
        return restarted.union(earlier.failures if self._is_retried() else ())

    def _kept(self, earlier: PartData) -> PartData:
        dropped = self._dropped
        return PartData(
            [item for item in earlier.items if item.index not in dropped],
            [failure for failure in earlier.failed if failure.item.index not in dropped],
            {index: count for index, count in earlier.failures.items() if index not in dropped},
        )

    def pack(self, ended: dict[int, Ended]) -> tuple[list[NamedBlob], PartSaved]:
        """Add these items to those that are saved. Call it once for each, as it logs the chunks.

        The blobs that it gives are the part's own, and the chunks that are emptied.
        """
        earlier = self.read_results()
        data, before = self._kept(earlier), [] if self.is_stale else earlier.all_items()
        chunks = ChunkWriter(self._loop.items.archive, self._blob_name, before)

        def stored(item: StoredItem) -> StoredItem:
            is_small = len(item.output) <= LARGE_BYTES and not is_stand_in(item.output)
            return item if is_small else chunks.add(item, self._overflow.take(item.output))

        for index, (_, outcome, failures) in sorted(ended.items()):
            if isinstance(outcome, StoredItem):
                data.items.append(stored(outcome))
            else:
                data.failed.append(replace(outcome, item=stored(outcome.item)))
            if failures:
                data.failures[index] = failures
        chunks.finish()
        data.items.sort(key=lambda item: item.index)
        data.failed.sort(key=lambda failure: failure.item.index)
        data.failures = dict(sorted(data.failures.items()))
        blob = NamedBlob(self._blob_name, encode(data))
        unused = {item.chunk for item in earlier.all_items()} - {
            item.chunk for item in data.all_items()
        }
        return [blob, *(NamedBlob(name, b"") for name in sorted(unused) if name)], PartSaved(
            part=self.id,
            serial=self._serial,
            digest=digest_of(blob.data),
            items=self.ref.digest,
            revision=self._loop.revision,
            retries=self.opened.retries,
            restarts=self.opened.restarts,
            succeeded=len(data.items),
            failed=len(data.failed),
            failures=sum(data.failures.values()),
            version="" if self.is_unchecked else self._loop.version_after(self._standing),
        )

    def is_saved_as(self, saved: PartSaved) -> bool:
        """Whether saving this would change nothing, as after a replay of unchanged code."""
        return not self.is_stale and replace(saved, serial=saved.serial - 1) == self.saved

    def mark_saved(self, saved: PartSaved, indices: Collection[int]) -> None:
        if not self.is_saved_as(saved):
            self.saved = saved
            self._serial += 1
        self.is_stale = self._runs_whole = False
        self._dropped = set()
        if self.is_unchecked:
            self._ran_here.update(indices)
        # A new dict, as one that was emptied keeps its size.
        self.unsaved = {i: ended for i, ended in self.unsaved.items() if i not in indices}
        self.open = dict(self.open.items())


def _indices_in(data: PartData) -> set[int]:
    return {item.index for item in data.items} | {each.item.index for each in data.failed}


# Keeps the large values of a part in a temporary file, once too many would be in memory.
#
# A part has 2,000 items however large their results turn out to be. The file has no name, so it
# goes with the process. It is encrypted if the run is.

# What stands in for a value: a byte that no JSON starts with, a position and a length.
_PLACE: Final = struct.Struct("<xQQ")


def is_stand_in(held: Raw) -> bool:
    return len(held) == _PLACE.size and not bytes(held)[0]


class Overflow:
    """Each value that is put in is taken out once. Any thread may do either."""

    def __init__(self, archive: PartArchive) -> None:
        self._archive = archive
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._bytes_in_memory = self._values_in_file = 0

    def put(self, value: Raw) -> Raw:
        """The value itself, or what stands in for it. It no longer holds on to a larger buffer."""
        if len(value) <= LARGE_BYTES:
            return value.copy()
        with self._lock:
            if self._bytes_in_memory < PART_BYTES:
                self._bytes_in_memory += len(value)
                return value.copy()
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - `take` closes it
            self._values_in_file += 1
            start = self._file.seek(0, os.SEEK_END)
            return Raw(_PLACE.pack(start, self._file.write(self._archive.encrypt(bytes(value)))))

    def take(self, held: Raw) -> Raw:
        with self._lock:
            if not is_stand_in(held):
                self._bytes_in_memory -= len(held) if len(held) > LARGE_BYTES else 0
                return held
            assert self._file is not None
            start, length = _PLACE.unpack(held)
            self._file.seek(start)
            data = self._file.read(length)
            self._values_in_file -= 1
            if not self._values_in_file:
                self._file.close()
                self._file = None
        return Raw(self._archive.decrypt(data))
