"""One part of a loop over a source: which of its items have ended, and what is saved of those."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from wf_core.bodies.item_keys import ItemKeys
from wf_core.bodies.stored_items import (
    PartData,
    PartRef,
    StoredFailure,
    StoredItem,
    StoredItems,
    read_part,
)
from wf_core.journal.keys import digest_of
from wf_core.journal.lookup import Journal
from wf_core.journal.parts import PartFailure, item_in, records_by_item
from wf_core.journal.progress import FailedItem
from wf_core.journal.records import NamedBlob, PartOpened, PartSaved, Record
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
    """What all the parts of one loop share in a session."""

    id: str
    key: str
    items: StoredItems
    keys: ItemKeys
    revision: str
    retries: int

    @property
    def replay_fact(self) -> str:
        """The fact that names a revision whose items change a variable around them."""
        return f"{self.id} replays"


@dataclass(slots=True)
class LoadedItem:
    """An item that is to run, with what earlier sessions recorded and traced for it.

    `label` is None if it lacks its key.
    """

    stored: StoredItem
    label: int | str | None
    frame_id: str
    records: list[Record]
    marks: dict[str, int]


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
    gone: dict[str, list[Record]] = field(default_factory=dict)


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
        self._serial = journal.times_saved[self.id]
        # If a shard and the merge have both saved it, the serial shows that neither is the last.
        self.is_stale = saved is not None and (
            (saved.items, saved.revision) != (self.ref.digest, loop.revision)
            or saved.serial + 1 != self._serial
            or journal.facts.get(loop.replay_fact) == loop.revision
        )
        # The saved items that are to run again.
        self._dropped: set[int] = set()
        self.counts = Counts()
        if saved is not None and not self.is_stale:
            self.counts = Counts(saved.succeeded, saved.failed, saved.failures)
            if self._is_retried():
                self.counts = Counts(saved.succeeded)
        # Whether each of its items has ended, or has been handed to the loop.
        self.is_fed = self.is_current() and self.was_complete()

    def is_current(self) -> bool:
        """Whether all that is saved of it stands."""
        if self.saved is None or self.is_stale:
            return False
        return not self._is_retried() and self.saved.restarts == self.opened.restarts

    def was_complete(self) -> bool:
        saved = self.saved
        return saved is not None and saved.succeeded + saved.failed == self.ref.count

    def _is_retried(self) -> bool:
        saved = self.saved
        return saved is not None and saved.failures > 0 and saved.retries < self.opened.retries

    def results(self) -> PartRef:
        assert self.saved is not None
        return PartRef(self._blob_name, self.saved.digest, self.saved.succeeded, self.ref.start)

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
        self, taken: Collection[int], positions: Collection[int] | None, *, only_started: bool
    ) -> Loaded:
        """The items that are to run, of those at `positions`, but for those that are `taken`.

        With `only_started`, those are the ones that an earlier session had started and not ended.
        """
        loop, archive = self._loop, self._loop.items.archive
        items, earlier = self._items(), self.read_results()
        self._dropped = self._to_run_again(earlier, items)
        kept = self._kept(earlier)
        skipped = _indices_in(earlier if only_started else kept).union(taken)
        chosen = items if positions is None else [items[position] for position in positions]
        wanted = {item.frame_id: item for item in chosen if item.stored.index not in skipped}
        gone = {}
        if archive.has_begun(self.id):
            records = records_by_item([*archive.records(self.id), self.opened])
            for key, mark in archive.marks(self.id, wanted).items():
                wanted[item_in(loop.key, key)].marks[key] = mark
            for item in wanted.values():
                item.records = records.get(item.frame_id, [])
            if not only_started and (self.saved is None or self.is_stale):
                frames = {item.frame_id for item in items}
                gone = {frame: found for frame, found in records.items() if frame not in frames}
        counts = Counts(len(kept.items), len(kept.failed), sum(kept.failures.values()))
        return Loaded(list(wanted.values()), counts, gone)

    def _items(self) -> list[LoadedItem]:
        loop, items = self._loop, []
        for stored in loop.items.read(self.number).items:
            label = loop.keys.label_of(stored)
            frame_id = f"{loop.key}:{label_without_key(stored) if label is None else label}"
            items.append(LoadedItem(stored, label, frame_id, [], {}))
        return items

    def _to_run_again(self, earlier: PartData, items: list[LoadedItem]) -> set[int]:
        if self.saved is None or self.is_stale:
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

    def pack(self, ended: dict[int, Ended]) -> tuple[NamedBlob, PartSaved]:
        """Add these items to those that are saved."""
        data = self._kept(self.read_results())
        for index, (_, outcome, failures) in ended.items():
            if isinstance(outcome, StoredItem):
                data.items.append(outcome)
            else:
                data.failed.append(outcome)
            if failures:
                data.failures[index] = failures
        data.items.sort(key=lambda item: item.index)
        data.failed.sort(key=lambda failure: failure.item.index)
        data.failures = dict(sorted(data.failures.items()))
        blob = NamedBlob(self._blob_name, encode(data))
        return blob, PartSaved(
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
        )

    def mark_saved(self, saved: PartSaved, indices: Collection[int]) -> None:
        self.saved, self.is_stale, self._dropped = saved, False, set()
        self._serial += 1
        # A new dict, as one that was emptied keeps its size.
        self.unsaved = {i: ended for i, ended in self.unsaved.items() if i not in indices}
        self.open = dict(self.open.items())


def label_without_key(item: StoredItem) -> str:
    """No key gives this label, as a plus sign is escaped there."""
    return f"+{item.index}"


def _indices_in(data: PartData) -> set[int]:
    return {item.index for item in data.items} | {each.item.index for each in data.failed}
