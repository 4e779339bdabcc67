"""A session's side of the cache: what it wants to read there, and what it has to write.

Nothing here reaches the database. A driver takes the work, and brings the entries back.

A result goes into the journal first, with a `Cacheable` record. `Cached` follows when the
database has it. So after a crash or a database failure, the next session writes what is missing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Final
from weakref import WeakValueDictionary

from msgspec import Raw
from msgspec.structs import replace

from wf_core.handlers.cache_policy import CachePolicy
from wf_core.journal.keys import digest_of
from wf_core.journal.lookup import Journal
from wf_core.journal.records import Cacheable, Cached, CacheEntry, CacheHit, Record
from wf_core.machine.cache_key import CacheKey
from wf_core.machine.effects import Lookup

_NO_VALUE: Final = Raw(b"null")


@dataclass
class CacheWork:
    """What one visit to the database does. It writes before it reads.

    `hits` counts by scope, handler and version.
    """

    entries: list[CacheEntry] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    hits: defaultdict[tuple[str, str, str], int] = field(default_factory=lambda: defaultdict(int))


class RunCache:
    """Makes the cache keys of one run, and gathers its work. `scope` is its DAG or workflow."""

    def __init__(
        self, scope: str, run_id: str, journal: Journal, log: Callable[[Record], None]
    ) -> None:
        self.work = CacheWork(entries=list(journal.unsaved_entries.values()))
        self._scope = scope
        self._run_id = run_id
        self._journal = journal
        self._log = log
        self._keys: WeakValueDictionary[tuple[str, str], CacheKey] = WeakValueDictionary()

    def key_of(
        self, journal_key: str, handler: str, policy: CachePolicy, identity: bytes
    ) -> CacheKey:
        """`identity` is all that tells this call from others: handler, version and arguments."""
        scope = self._scope if policy.name is None else f"@{policy.name}"
        digest = blake2b(scope.encode() + b"\0" + identity, digest_size=16).hexdigest()
        restarts = self._journal.restarts_of(journal_key)
        origin = f"{self._run_id} {digest_of(restarts)}" if restarts else self._run_id
        key = self._keys.get((digest, origin))
        if key is None:
            bypasses = bool(restarts) or self._journal.refreshes_cache
            key = CacheKey(digest, scope, handler, policy, origin, bypasses)
            self._keys[digest, origin] = key
        return key

    def keep(
        self, key: CacheKey, outcome: str, value: Raw, cost: float, now: float, call: str | None
    ) -> None:
        """Keep a value. `call` is the journal key of the result that has just been logged."""
        policy = key.policy
        names = key.digest, key.scope, key.handler, policy.version, policy.code, key.origin
        key.new_entry = entry = CacheEntry(*names, now, now + policy.seconds, cost, outcome, value)
        self._log(Cacheable(entry if call is None else replace(entry, value=_NO_VALUE), call))
        self.work.entries.append(entry)

    def count_hit(self, key: CacheKey, entry: CacheEntry) -> None:
        hit = CacheHit(key.handler, entry.cost)
        self._journal.spending.add_hit(hit)
        self._log(hit)
        self.work.hits[key.scope, key.handler, key.policy.version] += 1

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

    def note_saved(self, entries: list[CacheEntry]) -> None:
        if entries:
            self._log(Cached([entry.key for entry in entries]))
