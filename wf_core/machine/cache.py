"""A session's side of the cache: what it wants to read there, and what it has to write.

Nothing here reaches the database. A driver takes the work, and brings the entries back.

A result goes into the journal first, with a `Cacheable` record. `Cached` follows when the
database has it. So after a crash or a database failure, the next session writes what is missing.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Final, Protocol
from weakref import WeakValueDictionary

from msgspec import Raw
from msgspec.structs import replace

from wf_core.handlers.policies import CachePolicy
from wf_core.identity.findings import Fingerprint
from wf_core.journal.keys import digest_of
from wf_core.journal.lookup import Journal
from wf_core.journal.progress import CacheEdit
from wf_core.journal.records import Cacheable, Cached, CacheEntry, CacheHit, Record, Uncached
from wf_core.machine.frames import Effect, Frame, Steps, perform
from wf_core.machine.scheduler import Scheduler

# What a call or a question is known by in the cache.


class Dated(Protocol):
    """What can be read of an entry without its encryption key."""

    origin: str
    created_at: float
    expires_at: float


@dataclass(slots=True)
class CachedCall:
    """What a cached call asks for.

    :param identity: Its handler's name and version, and its arguments.
    :param in_schema_1: Gives its identity in the cache's first schema, and the part of that which
        came from the object whose method it is.
    :param number: An item's second equal call has the number 2, and so an entry of its own.
    :param files_changed_at: An entry of that schema does not say what its files held. It is used
        only if it is newer than this.
    """

    handler: str
    policy: CachePolicy
    identity: bytes
    fingerprint: Fingerprint
    in_schema_1: Callable[[], tuple[bytes, bytes]]
    number: int = 1
    files_changed_at: float = 0.0


@dataclass(eq=False)
class CacheKey:
    """Equal calls that are under way at the same time share one of these objects.

    `call` is a digest of all but the handler's code, and `digest` of that too. So a miss can tell
    whether other code has made this very call.

    One that bypasses the cache takes only an entry of its own `origin`. So it replaces an older
    entry, and equal calls are still made once.
    """

    digest: str
    call: str
    code: str
    scope: str
    asked: CachedCall
    origin: str
    bypasses: bool
    # What one of those calls has given since the first of them was looked up.
    new_entry: CacheEntry | None = None
    # For questions: the id of the one that is open.
    question_id: str | None = None

    def takes(self, entry: Dated, now: float) -> bool:
        is_fresh = now < min(entry.expires_at, entry.created_at + self.asked.policy.seconds)
        return is_fresh and (not self.bypasses or entry.origin == self.origin)

    def in_schema_1(self) -> tuple[str, str]:
        """Its key there, and a digest of the callable alone, as far as that schema knew it."""
        (identity, owner), policy = self.asked.in_schema_1(), self.asked.policy
        names = f"{self.asked.handler}\0{policy.version}\0".encode()
        return (
            digest_in(self.scope, identity + policy.bound_in_schema_1),
            digest_in(self.scope, names + owner + policy.bound_in_schema_1),
        )


def digest_in(scope: str, identity: bytes) -> str:
    return blake2b(scope.encode() + b"\0" + identity, digest_size=16).hexdigest()


_NO_VALUE: Final = Raw(b"null")


@dataclass(slots=True, eq=False, repr=False)
class Lookup(Effect):
    """Read the cache. Like a replay, this needs no turn and no room in the budget."""

    is_new_work = True

    key: CacheKey
    cache: RunCache
    entry: CacheEntry | None = None
    edit: CacheEdit | None = None

    def begin(self) -> bool:
        self.cache.scheduler.keep_item_active(self.frame)
        self.cache.work.lookups.append(self)
        return True


@dataclass
class CacheWork:
    """What one visit to the database does. It writes, then removes, and then reads.

    `hits` counts by scope, handler and version.
    """

    entries: list[CacheEntry] = field(default_factory=list)
    removals: list[Uncached] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    hits: defaultdict[tuple[str, str, str], int] = field(default_factory=lambda: defaultdict(int))


class RunCache:
    """Makes the cache keys of one run, and gathers its work. `scope` is its DAG or workflow."""

    def __init__(
        self,
        scope: str,
        run_id: str,
        journal: Journal,
        log: Callable[[Record], None],
        scheduler: Scheduler,
    ) -> None:
        self.work = CacheWork(
            list(journal.unsaved_entries.values()), list(journal.unsaved_removals.values())
        )
        # How many calls each edit of a cached handler has had this session make again.
        self.edits = Counter[CacheEdit]()
        # Until then, a driver need not look for work here.
        self.is_used = bool(self.work.entries or self.work.removals)
        self.run_id = run_id
        self.scheduler = scheduler
        self._scope = scope
        self._journal = journal
        self._log = log
        self._keys: WeakValueDictionary[tuple[str, str], CacheKey] = WeakValueDictionary()

    @property
    def refreshes(self) -> bool:
        return self._journal.refreshes_cache

    def key_of(self, journal_key: str, asked: CachedCall) -> CacheKey:
        self.is_used = True
        policy, fingerprint = asked.policy, asked.fingerprint
        scope = self._scope if policy.name is None else f"@{policy.name}"
        call = digest_in(scope, f"{asked.number} {fingerprint.carried} ".encode() + asked.identity)
        code = _name_of_code(fingerprint.code, policy.version)
        restarts = self._journal.restarts_of(journal_key)
        origin = f"{self.run_id} {digest_of(restarts)}" if restarts else self.run_id
        key = self._keys.get((digest := digest_in(call, code.encode()), origin))
        if key is None:
            bypasses = bool(restarts) or self._journal.refreshes_cache
            key = CacheKey(digest, call, code, scope, asked, origin, bypasses)
            self._keys[digest, origin] = key
        return key

    def look_up(self, frame: Frame, key: CacheKey, now: float) -> Steps[Lookup]:
        """What the cache has for a call or a question."""
        lookup = Lookup(frame, key, self)
        if key.new_entry is not None and not key.takes(key.new_entry, now):
            key.new_entry = None
        if key.new_entry is None:
            yield from perform(lookup)
        lookup.entry = key.new_entry or lookup.entry
        return lookup

    def end_lookups(
        self, lookups: list[Lookup], found: Mapping[CacheKey, CacheEntry | CacheEdit]
    ) -> None:
        """Hand over what the database has for some of these look-ups."""
        for lookup in lookups:
            if lookup.frame.waiting_for is lookup:
                finding = found.get(lookup.key)
                if isinstance(finding, CacheEdit):
                    lookup.edit = finding
                else:
                    lookup.entry = finding
                self.scheduler.wake(lookup.frame)
        self.scheduler.run_ready()

    def keep(
        self, key: CacheKey, outcome: str, value: Raw, cost: float, now: float, call: str | None
    ) -> None:
        """Keep a value. `call` is the journal key of the result that has just been logged."""
        asked = key.asked
        names = key.digest, key.scope, asked.handler, asked.policy.version, key.code, key.origin
        times = now, now + asked.policy.seconds
        key.new_entry = entry = CacheEntry(*names, *times, cost, outcome, value, key.call)
        self._log(Cacheable(entry if call is None else replace(entry, value=_NO_VALUE), call))
        self.work.entries.append(entry)

    def remove(self, journal_key: str, asked: CachedCall, now: float) -> None:
        """Take a call's result out of the cache, as no later call may be given it."""
        key = self.key_of(journal_key, asked)
        key.new_entry = None
        old_key = key.in_schema_1()[0] if asked.number == 1 else ""
        removal = Uncached(f"{key.call} {now}", key.scope, key.call, old_key, now)
        self._log(removal)
        self.work.removals.append(removal)

    def count_hit(self, key: CacheKey, entry: CacheEntry) -> None:
        hit = CacheHit(key.asked.handler, entry.cost)
        self._journal.spending.add_hit(hit)
        self._log(hit)
        self.work.hits[key.scope, key.asked.handler, key.asked.policy.version] += 1

    def count_edit(self, edit: CacheEdit) -> None:
        """Count a call that is about to be paid for again, because its handler was edited."""
        self.edits[edit] += 1
        self._journal.changed += 1

    def take_work(self, max_entries: int, *, with_hits: bool) -> CacheWork:
        """Look-ups wait until all entries are taken, so that they find those."""
        if len(self.work.entries) > max_entries:
            first = self.work.entries[:max_entries]
            del self.work.entries[:max_entries]
            return CacheWork(entries=first)
        taken, self.work = self.work, CacheWork()
        if not with_hits:
            taken.hits, self.work.hits = self.work.hits, taken.hits
        return taken

    def note_saved(self, work: CacheWork) -> None:
        keys = [entry.key for entry in work.entries] + [each.key for each in work.removals]
        if keys:
            self._log(Cached(keys))


@functools.lru_cache(maxsize=256)
def _name_of_code(code: str, version: str) -> str:
    return digest_of(f"{code} {version}".encode())
