"""Finds what is recorded for a call, a question or a wait, so that a resume can use it again.

A visit to a step is given all that was recorded under its key with its digest, oldest first. So no
edit and no later failure hides a result: it is there again when the edit is undone.

In a document, a visit that finds nothing may belong to a step that an edit has moved. It then takes
over the records of another key that have its digest and its item, if they were made under another
revision of the workflow. Without an edit nothing moves, so two equal calls stay two calls.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Raw
from msgspec.structs import astuple, replace

from wf_core.errors import DamagedError
from wf_core.journal.keys import digest_of, enclosing
from wf_core.journal.progress import Job
from wf_core.journal.records import (
    Answered,
    Asked,
    Began,
    BodyFailed,
    Cacheable,
    Cached,
    CacheEntry,
    CacheHit,
    Called,
    Charged,
    Checked,
    Claimed,
    Failed,
    Forgot,
    JobChanged,
    Keyed,
    Listed,
    LoopFact,
    LostRace,
    Moved,
    NamedBlob,
    OutageRecord,
    PartSaved,
    Raised,
    Record,
    Refreshed,
    Restarted,
    Sent,
    Spent,
    Succeeded,
    Timed,
    Uncached,
)
from wf_core.journal.spending import Spending
from wf_core.old_formats import Rules


class ForgottenFailure(Failed):
    """A failure that someone has since asked to have tried again."""


class Journal:
    """The records of earlier sessions, indexed by key.

    `inherited` has the records of the runs that this one carries on, which come first.
    With `keeps_failures`, no failed call is made again: that is left to the shard that made it.
    `first_version` is the format that the run began in. Its digests keep that format's rules.
    """

    def __init__(
        self,
        records: Iterable[Record] = (),
        *,
        inherited: Iterable[Record] = (),
        keeps_failures: bool = False,
        first_version: int,
    ) -> None:
        self.keeps_failures = keeps_failures
        self.first_version = first_version
        self.rules = Rules(first_version)
        self.spending = Spending()
        self.refreshes_cache = False
        # The entries that the cache had not taken when their session ended.
        self.unsaved_entries: dict[str, CacheEntry] = {}
        self.unsaved_removals: dict[str, Uncached] = {}
        self.answers: dict[str, Answered] = {}
        self.checked: dict[str, Raw] = {}
        self.salts: dict[str, bytes] = {}
        self.times_asked: Counter[str] = Counter()
        # How many recorded calls no longer match, and so are paid for again: `max_repeats` limits
        # this. The two `count_if_…` methods add to it, and so do `bodies/repeats.py` and a replay
        # that finds a result which no longer fits.
        self.changed = 0
        # One of those changes, in words.
        self.example_change = ""
        # For a body's equal calls: what the task that took each number had done before.
        self.claims: dict[str, dict[int, str]] = {}
        # The awaits that a body has gone on without, each after its position.
        self.lost_races: dict[str, tuple[int, LostRace]] = {}
        # For loops over lists: the digests of their items, by the first number of each group.
        self.listed: dict[str, dict[int, bytes]] = {}
        # For an item that has come into such a list: the frames of those that it may replace.
        self.replaced_items: dict[str, list[str]] = {}
        self.loops_with_success: set[str] = set()
        # By their tags, in the order that they were submitted.
        self.jobs: dict[str, Job] = {}
        # What earlier sessions have recorded about each loop's outages.
        self.outages = defaultdict[str, list[OutageRecord]](list)
        # For loops over sources. Only a run with no store has its blobs here.
        self.saved_parts: dict[str, PartSaved] = {}
        self.times_saved: Counter[str] = Counter()
        self.facts: dict[str, str] = {}
        self.blobs: dict[str, bytes] = {}
        self._times_forgotten: Counter[str] = Counter()
        self._failed_bodies: dict[str, tuple[int, BodyFailed]] = {}
        self.has_other_revisions = False
        # Whether this session was asked to try all failed items again.
        self.retries_failures = False
        # The keyed records that no visit has taken yet, by their position in the journal.
        self._records: dict[int, Keyed] = {}
        self._next_position = 0
        self._positions: dict[str, tuple[int, ...]] = {}
        # For a frame, the position before which its failures, or all its records, do not count.
        self._forgotten: dict[str, int] = {}
        self._restarted: dict[str, int] = {}
        # Each revision, and the position that it starts at. Format 1 recorded none.
        self._revisions = [Began("", {})]
        self._revision_starts = [0]
        self._first_keys: dict[tuple[str, str], str] = {}
        # The labels that a moved record's item had before.
        self._earlier_items: dict[tuple[str, str], set[str | None]] = defaultdict(set)
        self._movable: dict[tuple[str, str | None], dict[str, None]] | None = None
        self._unused: Counter[str] | None = None
        for record in inherited:
            self.add(record)
        self.spending.mark_inherited()
        for record in records:
            self.add(record)
        self.has_records = self._next_position > 0

    def add(self, record: Record) -> None:
        position = self._next_position
        if type(record) is Called or isinstance(record, Keyed):
            self._append(record)
            if isinstance(record, Asked):
                self.times_asked[record.key] += 1
        elif isinstance(record, Answered):
            self.answers.setdefault(record.id, record)
        elif isinstance(record, Checked):
            self.checked.setdefault(record.key, record.value)
        elif isinstance(record, Claimed):
            self.claims.setdefault(record.key, {})[record.number] = record.after
        elif isinstance(record, Succeeded):
            self.loops_with_success.add(record.key)
        elif isinstance(record, JobChanged):
            self.jobs[record.job.tag] = record.job
        elif isinstance(record, OutageRecord):
            self.outages[record.key].append(record)
        elif isinstance(record, BodyFailed):
            self._failed_bodies[record.frame] = position, record
            self._next_position += 1  # So that a retry which follows has a later position.
        elif isinstance(record, Listed):
            self.listed.setdefault(record.key, {})[record.start] = record.digests
        elif isinstance(record, LostRace):
            self.lost_races[record.key] = position, record
            self._next_position += 1
        elif isinstance(record, Charged):
            self.spending.add_charge(record)
        elif isinstance(record, CacheHit):
            self.spending.add_hit(record)
        elif isinstance(record, Cacheable):
            self.unsaved_entries[record.entry.key] = self._with_value(record)
        elif isinstance(record, Uncached):
            self.unsaved_removals[record.key] = record
        elif isinstance(record, Cached):
            for key in record.keys:
                self.unsaved_entries.pop(key, None)
                self.unsaved_removals.pop(key, None)
        elif isinstance(record, Spent):
            self.spending.add_total(record)
        elif isinstance(record, PartSaved):
            self.saved_parts[record.part] = record
            self.times_saved[record.part] += 1
        elif isinstance(record, LoopFact):
            self.facts[record.name] = record.value
        elif isinstance(record, NamedBlob):
            self.blobs[record.name] = record.data
        elif isinstance(record, Refreshed):
            self.refreshes_cache = True
        elif isinstance(record, Began):
            self.has_other_revisions |= (
                position > 0 and record.revision != self._revisions[-1].revision
            )
            self._revisions.append(record)
            self._revision_starts.append(position)
        elif isinstance(record, Moved):
            earlier = self._earlier_items.pop((record.key, record.digest), set())
            for moved in self.move(record):
                self._earlier_items[record.to, record.digest] |= {moved.item, *earlier}
                self._append(replace(moved, key=record.to, item=record.item))
        elif isinstance(record, Restarted):
            self._restarted.update(dict.fromkeys(record.frames, position))
            self.salts.update(dict.fromkeys(record.frames, record.salt.encode()))
        elif isinstance(record, Forgot) and not self.keeps_failures:
            self._forgotten.update(dict.fromkeys(record.frames, position))
            self._times_forgotten.update(record.frames)

    def release(self, key: str) -> None:
        """Drop what is held for a key or a frame of an item that has ended."""
        self.drop_unused(key)
        failure = self._failed_bodies.pop(key, None)
        for inner in (key, *failure[1].failed) if failure else (key,):
            self._forgotten.pop(inner, None)
            self._times_forgotten.pop(inner, None)
        self.claims.pop(key, None)
        self.lost_races.pop(key, None)
        self.listed.pop(key, None)
        self.outages.pop(key, None)
        self.times_asked.pop(key, None)
        self.loops_with_success.discard(key)

    def retries_of(self, key: str) -> int:
        """How often the failures under this key were to be tried again."""
        count = 0
        while key:
            count += self._times_forgotten[key]
            key = key.rpartition(":")[0]
        return count

    def recall(self, key: str, digest: str) -> Sequence[Keyed]:
        """Take what is recorded for this visit. A visit happens once, so that is then dropped."""
        positions = self._positions.pop(key, None)
        if positions is None:
            return ()
        if len(positions) == 1 and not self._restarted:  # The usual case, which is kept quick.
            only = self._records.get(positions[0])
            if type(only) is Called and only.digest == digest:
                del self._records[positions[0]]
                return (only,)
        found, others = [], []
        for position, record in self._valid_records(key, positions):
            if record.digest == digest:
                found.append(record)
                del self._records[position]
            else:
                others.append(position)
        if others:
            self._positions[key] = tuple(others)
        return found

    def failure_of_body(self, frame_id: str) -> BodyFailed | None:
        """How the body of this frame last failed, unless it has been retried or restarted."""
        found = self._failed_bodies.get(frame_id)
        if found is None or found[0] < _latest(self._restarted, frame_id):
            return None
        return found[1] if found[1].failed or found[1].undone or found[1].refusal else None

    def is_retry_wanted(self, failure: BodyFailed) -> bool:
        return self._failed_bodies[failure.frame][0] < _latest(self._forgotten, failure.frame)

    def restarts_of(self, key: str) -> bytes:
        """The salts of the restarts that this key is inside."""
        salts = b""
        while key and self.salts:
            salts += self.salts.get(key, b"")
            key = key.rpartition(":")[0]
        return salts

    def position_of(self, key: str) -> int:
        """Where the latest unused record of this key is in the journal."""
        return self._positions.get(key, (0,))[-1]

    def lost_race(self, key: str) -> LostRace | None:
        """How the await at this key lost a race, unless it has since been given another chance."""
        position, record = self.lost_races.get(key, (0, None))
        if record is None or position < _latest(self._restarted, key):
            return None
        return None if position < self._forgotten.get(key, 0) else record

    def drop_unused(self, key: str) -> None:
        for position in self._positions.pop(key, ()):
            self._records.pop(position, None)

    def has_unused(self, key: str) -> bool:
        return key in self._positions

    def has_ended(self, key: str) -> bool:
        """Whether an earlier session has taken the result or the failure of this call."""
        valid = self._valid_records(key, self._positions.get(key, ()))
        is_open = valid and isinstance(valid[-1][1], ForgottenFailure | Sent)
        return self.has_unused(key) and not is_open

    def unused_keys(self) -> list[str]:
        """The keys that have records which no visit has taken yet."""
        return list(self._positions)

    def unused_at(self, key: str) -> Called | Sent | Asked | Timed | None:
        """The result, request, question or wait at this key, if no visit has taken it."""
        valid = self._valid_records(key, self._positions.get(key, ()))
        return next(
            (record for _, record in valid if isinstance(record, Called | Sent | Asked | Timed)),
            None,
        )

    def untaken_request(self, key: str) -> Sent | None:
        """The request at this key, if neither a visit nor an earlier session has taken it."""
        valid = self._valid_records(key, self._positions.get(key, ()))
        return valid[-1][1] if valid and isinstance(valid[-1][1], Sent) else None

    def forgotten_failure_at(self, key: str) -> ForgottenFailure | None:
        """The failure at this key, if its call is now to be made again."""
        valid = self._valid_records(key, self._positions.get(key, ()))
        return valid[-1][1] if valid and isinstance(valid[-1][1], ForgottenFailure) else None

    def keys_to_move(self, digest: str, item: str | None) -> Iterator[str]:
        """The keys at which another revision recorded this digest for this item."""
        if self._movable is None:
            self._movable = defaultdict(dict)
            for position, record in self._records.items():
                if self._is_of_other_revision(position):
                    earlier = self._earlier_items.get((record.key, record.digest), ())
                    for labels in (record.item, *earlier):
                        self._movable[record.digest, labels][record.key] = None
        keys = self._movable.get((digest, item), {})
        for key in keys:
            valid = self._valid_records(key, self._positions.get(key, ()))
            positions = [position for position, record in valid if record.digest == digest]
            if positions and self._is_of_other_revision(positions[-1]):
                yield key

    def move(self, move: Moved) -> Sequence[Keyed]:
        """As `recall`, for the visit that the records move to. They still show their old key."""
        records = self.recall(move.key, move.digest)
        if records:
            first = self._first_keys[move.to, move.digest] = self.first_key(move.key, move.digest)
            self._first_keys[move.key, move.digest] = digest_of(f"{first} {move.to}".encode())
        return records

    def first_key(self, key: str, digest: str) -> str:
        """A name for a call that stays with it when it moves, and that no other call then gets."""
        return self._first_keys.get((key, digest), key)

    def keys_in_place_of(self, key: str) -> list[str]:
        """This key, and the same in each item that its own item may replace."""
        frame = enclosing(key, self.replaced_items) if self.replaced_items else ""
        return [key, *(each + key[len(frame) :] for each in self.replaced_items.get(frame, ()))]

    def count_if_changed(self, key: str, handler_name: str) -> None:
        """Count the call that is recorded at this key, now that something else is asked there."""
        key = next(filter(self.has_unused, self.keys_in_place_of(key)), "")
        if not key:
            return
        valid = self._valid_records(key, self._positions[key])
        positions = [position for position, record in valid if type(record) is Called]
        if positions:
            uses_before = self._revision_at(positions[-1]).uses.get(handler_name, 0)
            uses_now = self._revisions[-1].uses[handler_name]
            # If the edit has added a step with this handler, that step has taken the old one's
            # id. The old step then finds its record under its new id, so nothing is paid twice.
            has_added_step = 0 < uses_before < uses_now
            if not has_added_step:
                self.changed += 1

    def count_if_paid_before(self, key: str, digest: str) -> None:
        """Count a live call that was paid for in another loop, or under another key."""
        unused = self._unused_digests()
        if digest in unused and unused[digest] and key not in self._positions:
            unused[digest] -= 1
            self.changed += 1

    def add_paid_before(self, digests: Iterable[str]) -> None:
        """Note calls whose records are stored elsewhere, and are of no use any more."""
        self._unused_digests().update(digests)

    def _unused_digests(self) -> Counter[str]:
        if self._unused is None:
            valid = (self._valid_records(*entry) for entry in self._positions.items())
            self._unused = Counter(paid_for(record for found in valid for _, record in found))
        return self._unused

    def _with_value(self, record: Cacheable) -> CacheEntry:
        if record.call is None:
            return record.entry
        positions = self._positions.get(record.call)
        called = self._records.get(positions[-1]) if positions else None
        if not isinstance(called, Called):
            raise DamagedError(
                f'The journal has lost the result of "{record.call}". Restore the run from a '
                "backup, or start it over."
            )
        return replace(record.entry, value=called.output)

    def _append(self, record: Keyed) -> None:
        earlier, position = self._positions.get(record.key), self._next_position
        self._positions[record.key] = (*earlier, position) if earlier else (position,)
        self._records[position] = record
        self._next_position += 1

    def _valid_records(self, key: str, positions: Sequence[int]) -> list[tuple[int, Keyed]]:
        """The records at these positions, as the restarts and retries since have left them."""
        restarted = _latest(self._restarted, key) if self._restarted else 0
        valid = []
        for position in positions:
            record = self._records.get(position)
            if record is None or position < restarted:
                continue
            if type(record) is Failed and position < _latest(self._forgotten, key):
                record = ForgottenFailure(*astuple(record))
            elif type(record) is Raised and position < self._forgotten.get(key, 0):
                record = ForgottenFailure(key, record.digest, record.error_type, record.message)
            valid.append((position, record))
        return valid

    def _revision_at(self, position: int) -> Began:
        return self._revisions[bisect_right(self._revision_starts, position) - 1]

    def _is_of_other_revision(self, position: int) -> bool:
        return self._revision_at(position).revision != self._revisions[-1].revision


def paid_for(records: Iterable[Record]) -> list[str]:
    """The digest of each call that has a result, or is in a job."""
    calls = {(each.key, each.digest) for each in records if isinstance(each, Called | Sent)}
    return [digest for _, digest in calls]


def _latest(positions: dict[str, int], key: str) -> int:
    """The highest of the positions of the frames that this key is inside."""
    latest = 0
    while key and positions:
        latest = max(latest, positions.get(key, 0))
        key = key.rpartition(":")[0]
    return latest
