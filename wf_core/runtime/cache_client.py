"""Carries out a session's work in the cache, many entries at a time."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from wf_core.journal.records import CacheEntry
from wf_core.machine.caching import CacheWork, RunCache
from wf_core.machine.effects import Lookup
from wf_core.machine.machine import Machine
from wf_core.runtime.database_client import DatabaseClient
from wf_core.storage.privacy import Privacy

if TYPE_CHECKING:
    from wf_core.database.connection import Database

log = logging.getLogger(__name__)

# The counts of hits are only shown, so they are written this seldom.
_COUNT_SECONDS: Final = 5.0
# So that a long backlog is not taken for a database that gives no answer.
_MAX_ENTRIES_AT_ONCE: Final = 5000


class CacheClient:
    """A driver calls `serve` whenever the machine has moved."""

    def __init__(
        self,
        database: DatabaseClient,
        machine: Machine,
        cache: RunCache,
        privacy: Privacy,
        clock: Callable[[], float],
    ) -> None:
        self._database = database
        self._machine = machine
        self._cache = cache
        self._privacy = privacy
        self._clock = clock
        self._serving: asyncio.Task[None] | None = None
        self._is_last = False
        self._counted_at = time.monotonic()
        self._has_warned_of: set[str] = set()

    @property
    def is_busy(self) -> bool:
        return self._serving is not None and not self._serving.done()

    def has_work(self, *, is_last: bool) -> bool:
        """After a stop, results are still written, but nothing is looked up."""
        work = self._cache.work
        has_lookups = work.lookups and not self._machine.is_stopped
        is_wanted = work.entries or has_lookups or (is_last and work.hits)
        return bool(is_wanted) and self._database.error is None

    def serve(self, *, is_last: bool) -> None:
        """Start on the work that there is. `is_last` says that the driver has stopped running."""
        self._is_last = is_last
        if self.has_work(is_last=is_last) and not self.is_busy:
            self._serving = self._database.start_task(self._serve())

    async def _serve(self) -> None:
        """What gathers during one visit to the database goes together in the next."""
        while self.has_work(is_last=self._is_last):
            await asyncio.sleep(0)  # Other bodies may be about to add their look-ups.
            await self._exchange()
            self._database.on_change()

    async def _exchange(self) -> None:
        counts = self._is_last or time.monotonic() > self._counted_at + _COUNT_SECONDS
        if counts:
            self._counted_at = time.monotonic()
        work = self._cache.take_work(_MAX_ENTRIES_AT_ONCE, with_hits=counts)
        if self._machine.is_stopped:
            work.lookups.clear()
        found = await self._database.run(lambda database: self._carry_out(database, work))
        if found is not None:
            self._cache.note_saved(work.entries)
            self._machine.end_lookups(work.lookups, found, self._clock())

    def _carry_out(self, database: Database, work: CacheWork) -> dict[Lookup, CacheEntry]:
        from wf_core.database.cache import Cache

        cache = Cache(database, self._privacy)
        cache.write(work.entries)
        cache.add_hits(work.hits)
        rows, now, found = (
            cache.read({lookup.key.digest for lookup in work.lookups}),
            self._clock(),
            {},
        )
        for lookup in work.lookups:
            key = lookup.key
            row = rows.get(key.digest)
            # A row that is not wanted is not opened, so a lost key does not stop a refresh.
            if row is not None and key.takes(row, now):
                found[lookup] = entry = cache.entry_of(row)
                if entry.code != key.policy.code:
                    self._warn_of_other_code(key.handler)
        return found

    def _warn_of_other_code(self, handler: str) -> None:
        if handler not in self._has_warned_of:
            self._has_warned_of.add(handler)
            log.warning(
                'The cache gives results of "%s" that other code made under the same version. If '
                "its results should now differ, change its version.",
                handler,
            )
