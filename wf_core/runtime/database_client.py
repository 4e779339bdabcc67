"""Lets a session use the database and its cache without blocking its event loop."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from typing import TYPE_CHECKING, Any, Final, TypeVar

from msgspec.structs import replace

from wf_core.data.contents import checksum_at
from wf_core.database.settings import DatabaseSettings
from wf_core.errors import DatabaseError
from wf_core.journal.kept import KeptFiles
from wf_core.journal.progress import CacheEdit, RunStatus
from wf_core.journal.records import CacheEntry
from wf_core.machine.cache import CacheKey, CacheWork, RunCache
from wf_core.machine.context import StepContext
from wf_core.machine.scheduler import Scheduler
from wf_core.machine.stops import Stop, StopReason
from wf_core.monitor import Monitor
from wf_core.runtime.event_loop import CallThreads
from wf_core.storage.privacy import Privacy
from wf_core.storage.stores import seconds_to_wait_for_answer
from wf_core.values.files import ENCODED_MARK, keeper

if TYPE_CHECKING:
    from wf_core.database.cache import Cache, Finding
    from wf_core.database.connection import Database

T = TypeVar("T")


class DatabaseClient:
    """Opens the database when it is first needed, and does all work there on threads."""

    def __init__(self, settings: DatabaseSettings, scheduler: Scheduler) -> None:
        self.error: DatabaseError | None = None
        # What one of its tasks has raised, which is a fault of the engine.
        self.crash: BaseException | None = None
        # The driver sets this, to hear when the run may move again.
        self.on_change: Callable[[], None] = lambda: None
        self._tasks: set[asyncio.Task[None]] = set()
        self._settings = settings
        self._scheduler = scheduler
        self._threads = CallThreads()
        self._variables = contextvars.copy_context()
        self._opening = threading.Lock()
        self._database: Database | None = None

    async def run(self, work: Callable[[Database], T]) -> T | None:
        """Gives None if the database has failed, which has then stopped the run."""
        if self.error is not None:
            return None
        seconds = seconds_to_wait_for_answer(self._settings.retry_seconds)
        job = self._threads.submit(self._variables.copy().run, lambda: work(self._open()))
        waiter = asyncio.wrap_future(job)
        try:
            await asyncio.wait([waiter], timeout=seconds)
            if not job.done():
                name = str(self._database or "that is set")
                raise self._settings.unavailable(name, f"no answer for {seconds:g} s")
            result: T = await waiter
            return result
        except DatabaseError as error:
            self.error = error
        finally:
            waiter.cancel()
        self._scheduler.stop(Stop(StopReason.DATABASE_FAILED, str(self.error), self.error))
        return None

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # It is made directly, as the task factory might take it for a task of a body.
        task = asyncio.Task(coroutine, context=self._variables.copy())
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self.crash = self.crash or task.exception()
            self.on_change()

    async def join(self) -> None:
        """Wait for its tasks to end."""
        while self._tasks:
            await asyncio.wait(self._tasks)
        if self.crash is not None:
            raise self.crash

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        if self._database is not None:
            self._database.close()

    def _open(self) -> Database:
        from wf_core.database.connection import Database

        with self._opening:
            if self._database is None:
                self._database = Database(self._settings)
            return self._database


# Carries out a session's work in the cache, many entries at a time.

# The counts of hits are only shown, so they are written this seldom.
_COUNT_SECONDS: Final = 5.0
# So that a long backlog is not taken for a database that gives no answer.
_MAX_ENTRIES_AT_ONCE: Final = 5000


class CacheClient:
    """A driver calls `serve` whenever the run has moved."""

    def __init__(
        self,
        database: DatabaseClient,
        context: StepContext,
        cache: RunCache,
        monitor: Monitor,
        max_repeats: int | None,
        privacy: Privacy,
        clock: Callable[[], float],
        paid_codes: Collection[str],
    ) -> None:
        self._database = database
        self._context = context
        self._monitor = monitor
        self._max_repeats = max_repeats
        self.run = cache
        self._privacy = privacy
        self._clock = clock
        self._paid_codes = paid_codes
        self._serving: asyncio.Task[None] | None = None
        self._is_last = False
        self._counted_at = time.monotonic()
        self._opened: Cache | None = None
        self._edits_noted = Counter[CacheEdit]()

    @property
    def is_busy(self) -> bool:
        return self._serving is not None and not self._serving.done()

    def has_work(self, *, is_last: bool) -> bool:
        """After a stop, results are still written, but nothing is looked up."""
        work = self.run.work
        has_lookups = work.lookups and not self._context.scheduler.stopped
        has_last_work = is_last and (work.hits or self.run.edits != self._edits_noted)
        is_wanted = work.entries or work.removals or has_lookups or has_last_work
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
        work = self.run.take_work(_MAX_ENTRIES_AT_ONCE, with_hits=counts)
        if self._context.scheduler.stopped:
            work.lookups.clear()
        edits = self.run.edits.copy() if self._is_last else Counter()
        found = await self._database.run(lambda database: self._carry_out(database, work, edits))
        if found is not None:
            self._edits_noted = edits or self._edits_noted
            self.run.note_saved(work)
            self._context.now = self._clock()
            self.run.end_lookups(work.lookups, found)

    def _carry_out(
        self, database: Database, work: CacheWork, edits: Counter[CacheEdit]
    ) -> dict[CacheKey, Finding]:
        from wf_core.database.cache import Cache

        run = self.run
        self._opened = cache = self._opened or Cache(
            database, self._privacy, run.run_id, self._paid_codes, refreshes=run.refreshes
        )
        files = keeper.get()
        assert isinstance(files, KeptFiles)
        # Those with files go one at a time, as they may be large.
        with_files = {id(each): each for each in work.entries if ENCODED_MARK in bytes(each.value)}
        cache.write([entry for entry in work.entries if id(entry) not in with_files])
        for entry in with_files.values():
            cache.write([replace(entry, value=files.for_cache(entry.value, checksum_at))])
        for removal in work.removals:
            cache.remove(removal)
        cache.add_hits(work.hits)
        if edits:
            self._note_edits(database, edits)
        found = cache.look_up(dict.fromkeys(lookup.key for lookup in work.lookups), self._clock())
        for key, finding in list(found.items()):
            if isinstance(finding, CacheEntry):
                if (value := files.from_cache(finding.value, checksum_at)) is None:
                    del found[key]
                else:
                    finding.value = value
        return found

    def _note_edits(self, database: Database, edits: Counter[CacheEdit]) -> None:
        """Note that these edits wait for a decision, or that someone has agreed to pay."""
        from wf_core.database import codes

        limit, monitor = self._max_repeats, self._monitor
        if limit is not None and monitor.stop and monitor.stop.reason is StopReason.MAX_REPEATS:
            codes.note_stop(database, edits, limit)
        elif limit is None or monitor.status is RunStatus.COMPLETED:
            codes.note_paid(database, edits, limit)
