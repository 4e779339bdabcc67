"""The background writer: it commits whatever a run has logged, so that calls need not wait.

A kill loses the calls in flight, and the results that are not saved yet. These rules bound that:

1. **Commits follow each other closely.** The exception is where each commit loads a platform's API.
   There, the results of slow calls gather until they are as many as the calls that are running, or
   for `HEARTBEAT_SECONDS`. The result of a fast call is never kept back.
2. **New calls wait while a result has been unsaved for too long.** With a fast store, that is
   `MAX_LAG_SECONDS`, if there are more than a few results. With a slow store, it is
   `MAX_LAG_DELAYS` times the store's delay. A result that has just missed a commit needs about
   eight requests: the rest of that commit, two deletes, and its own commit.
3. **New calls wait while the store does not answer**, however little is unsaved.
4. **In a strict run**, new calls wait while anything is unsaved, and no result is kept back.
"""

from __future__ import annotations

import contextvars
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Final

from wf_core.errors import StoreError
from wf_core.journal.kept import FILE_BLOB
from wf_core.journal.parts import Entry
from wf_core.journal.records import Called, NamedBlob
from wf_core.journal.trace import Row
from wf_core.retrying import DEFAULT_RETRY_SECONDS
from wf_core.storage.display import Display
from wf_core.storage.format import Head
from wf_core.storage.routing import LogRouter
from wf_core.storage.stores import seconds_to_wait_for_answer, unavailable
from wf_core.storage.writer import RunWriter
from wf_core.values import encode

logger = logging.getLogger(__name__)

# A commit follows the last after this long, or twice that if only a few entries have gathered.
GATHER_SECONDS: Final = 0.04
_FEW_ENTRIES: Final = 16
# A call or a store that takes longer than this is slow.
SLOW_SECONDS: Final = 0.1
# Rule 2. So many entries are a few, for each call in flight.
MAX_LAG_SECONDS: Final = 0.1
MAX_LAG_DELAYS: Final = 12
_UNSAVED_PER_CALL: Final = 6
# However slow the store, these limit the memory that unsaved entries take.
_UNSAVED_ENTRIES: Final = 40_000
_UNSAVED_BYTES: Final = 32_000_000
# Rule 3: no answer for so many seconds, and so many times the store's delay.
MAX_STALL_SECONDS: Final = 2.0
_MAX_STALL_DELAYS: Final = 4
# A longer delay counts as this, so a kill never loses much more than a minute's results.
_MAX_DELAY_SECONDS: Final = 5.0
# The summary costs a write and a delete, so on a slow store it is renewed less often.
_SUMMARY_SECONDS: Final = 1.0
_SUMMARY_DELAYS: Final = 15
# While rule 1 spares a platform's API, the summary and new questions are stored this often.
_SPARING_SECONDS: Final = 5.0
# People are told of a wait for a commit that is this long, and for so long after it has ended.
NOTICED_SECONDS: Final = 0.5
_SHOWN_SECONDS: Final = 10.0
_WARN_EVERY_SECONDS: Final = 60.0
# An idle run still writes its head, and so learns if it has been taken over.
HEARTBEAT_SECONDS: Final = 2.0
# Where there are interim heads, a commit that readers see follows the last one after this long.
PUBLISH_SECONDS: Final = 1.0
_ENTRIES_PER_SEGMENT: Final = 20_000
_BYTES_PER_SEGMENT: Final = 4_000_000


Attachments = dict[str, bytes | None]


@dataclass(frozen=True)
class SaveOptions:
    """How a run is saved. `before_commit` may update the head, on the writer's thread."""

    strict: bool = False
    retry_seconds: float = DEFAULT_RETRY_SECONDS
    label: str = ""
    before_commit: Callable[[Head], None] = lambda _head: None


@dataclass
class CallCounts:
    """What rule 1 needs to know about the calls. Only the driver's thread changes it."""

    running: int = 0
    slow_results: int = 0
    fast_result_at: float = -math.inf

    def add_result(self, seconds: float) -> None:
        if seconds > SLOW_SECONDS:
            self.slow_results += 1
        else:
            self.fast_result_at = time.monotonic()


class BackgroundWriter:
    """Stores the entries of `log`, on a thread of its own.

    If nothing more can be stored, it sets `error` and calls `on_error` from that thread.
    The driver keeps `calls` up to date, unless that is None.
    """

    def __init__(
        self,
        log: deque[Entry],
        writer: RunWriter,
        display: Display,
        options: SaveOptions,
        attachments: Attachments,
        on_error: Callable[[], object],
    ) -> None:
        self.error: Exception | None = None
        may_gather = writer.stores.commits_load_platform and not options.strict
        self.calls = CallCounts() if may_gather else None
        self._log = log
        self._writer = writer
        self._display = display
        self._router = LogRouter(writer, display)
        self._options = options
        self._attachments = attachments
        self._on_error = on_error
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._flush: Future[None] | None = None
        self._flushing: Future[None] | None = None
        self._finish: Callable[[Head], Attachments] | None = None
        self._closed: Future[None] = Future()
        self._taken = 0
        self._bytes_an_entry = 1
        self._publishes_at = 0.0
        self._questions_added_at = -math.inf
        self._must_publish = self._has_unpublished = False
        # When the last commit began, and how many results of slow calls there had been by then.
        self._committed_at, self._slow_results_taken = -math.inf, 0
        # The commits that calls wait for, and since when.
        self._waits: dict[Future[None], float] = {}
        self._long_wait_ended_at = self._warned_at = -math.inf
        # No result from before `_caught_up_at` is unsaved, unless rule 1 has kept it back.
        self._caught_up_at = self._moved_at = time.monotonic()
        self._free_until = self._moved_at + MAX_LAG_SECONDS
        run = contextvars.copy_context().run
        self._thread = threading.Thread(
            target=run, args=[self._work], name="wf-writer", daemon=True
        )
        self._watcher = threading.Thread(target=self._watch, name="wf-watcher", daemon=True)
        self._thread.start()
        self._watcher.start()

    @property
    def is_strict(self) -> bool:
        return self._options.strict

    @property
    def is_stalled(self) -> bool:
        silence = self._seconds_without_answer()
        return silence >= MAX_STALL_SECONDS and silence >= _MAX_STALL_DELAYS * self._slow_delay()

    @property
    def holds_calls_back(self) -> bool:
        """Whether calls are waiting for the store, or have just done so, long enough to matter."""
        now = time.monotonic()
        waits_since = min(self._waits.copy().values(), default=now)
        is_waiting = now >= waits_since + NOTICED_SECONDS
        return is_waiting or now < self._long_wait_ended_at + _SHOWN_SECONDS

    def commit_to_wait_for(self, peak_calls: int) -> Future[None] | None:
        """The commit that a call must wait for before it starts, if too much is unsaved."""
        if self.is_stalled:
            return self._awaited(self.flush())
        now, gathered, most = time.monotonic(), len(self._log), 0
        if not self._options.strict:
            if now < self._free_until:
                return None
            most = _UNSAVED_PER_CALL * max(peak_calls, 16)
            if delay := self._slow_delay():
                if now >= self._caught_up_at + MAX_LAG_DELAYS * delay and gathered + self._taken:
                    return self._awaited(self._flushing or self.flush())
                most = max(most, _UNSAVED_ENTRIES)
            most = min(most, self._entries_that_fit())
        if gathered + self._taken <= most:
            return None
        return self._awaited((gathered <= most and self._flushing) or self.flush())

    def _entries_that_fit(self) -> int:
        return _UNSAVED_BYTES // self._bytes_an_entry + 1

    def _slow_delay(self) -> float:
        """The store's delay if it is slow, and otherwise 0."""
        delay = self._writer.delay
        return min(delay, _MAX_DELAY_SECONDS) if delay > SLOW_SECONDS else 0.0

    def _seconds_without_answer(self) -> float:
        return time.monotonic() - max(self._moved_at, self._writer.answered_at)

    def _awaited(self, commit: Future[None]) -> Future[None]:
        """Note that calls wait for this commit."""
        if commit not in self._waits:
            self._waits[commit] = since = time.monotonic()

            def end_wait(_commit: object) -> None:
                if (now := time.monotonic()) >= since + NOTICED_SECONDS:
                    self._long_wait_ended_at = now
                self._waits.pop(commit, None)

            commit.add_done_callback(end_wait)
        return commit

    def flush(self, *, publish: bool = False) -> Future[None]:
        """Gives a future that is done once all that is logged is stored, or cannot be.

        With `publish`, readers then see it too.
        """
        with self._lock:
            self._must_publish |= publish
            if self._closed.done():
                return self._closed
            if self._flush is None:
                self._flush = Future()
                self._wake.set()
            return self._flush

    def wait_until_stored(self) -> None:
        """Block until all that is logged is stored. Raises if it cannot be."""
        self._awaited(self.flush()).result()
        if self._closed.done():
            raise self.error or StoreError(f"{self._writer.stores} has been closed.")

    def close(self, finish: Callable[[Head], Attachments]) -> None:
        """Store the rest, with what `finish` does to the head. Raises if it cannot be stored."""
        self._finish = finish
        self._wake.set()
        self._watcher.join()
        if self.error is not None:
            raise self.error

    def _work(self) -> None:
        try:
            while (finish := self._finish) is None:
                if self._may_gather_more():
                    self._catch_up(time.monotonic())
                else:
                    self._commit(None)
                self._writer.remove_some_unlisted(self._is_commit_wanted)
                if not self._wake.wait(GATHER_SECONDS) and len(self._log) < _FEW_ENTRIES:
                    self._wake.wait(GATHER_SECONDS)
                self._wake.clear()
            self._commit(finish)
            self._writer.clean_up()
        except Exception as error:
            self._end(error)
        else:
            self._end(None)

    def _is_commit_wanted(self) -> bool:
        return self._flush is not None or self._finish is not None

    def _may_gather_more(self) -> bool:
        """Rule 1."""
        if self.calls is None or self._is_commit_wanted() or self._has_fast_result(self.calls):
            return False
        if len(self._log) > min(_UNSAVED_ENTRIES, self._entries_that_fit()):
            return False
        is_early = time.monotonic() < self._committed_at + HEARTBEAT_SECONDS
        return is_early and self.calls.slow_results - self._slow_results_taken < self.calls.running

    def _has_fast_result(self, calls: CallCounts) -> bool:
        # A result is logged a moment after it is counted, so the last commit may have missed it.
        return calls.fast_result_at >= self._committed_at - MAX_LAG_SECONDS

    def _watch(self) -> None:
        """Say when calls wait. End the run if the store never answers, as that would block it."""
        limit = seconds_to_wait_for_answer(self._options.retry_seconds)
        while self._thread.is_alive():
            self._thread.join(min(limit / 4, NOTICED_SECONDS))
            self._warn_of_waits()
            if self._thread.is_alive() and self._seconds_without_answer() > limit:
                self._end(unavailable(self._writer.stores.data, f"no answer for {limit:g} s"))
                return

    def _warn_of_waits(self) -> None:
        if not self.holds_calls_back or time.monotonic() < self._warned_at + _WARN_EVERY_SECONDS:
            return
        self._warned_at = time.monotonic()
        if self.is_stalled:
            cause = f"It has not answered for {self._seconds_without_answer():.0f} s."
        else:
            cause = f"A write takes {self._writer.delay:.2f} s."
        if self._options.strict:
            cause += " With strict=True, no call starts until all earlier results are saved."
        stores = self._writer.stores
        where = stores.data if stores.heads is stores.data else f"{stores.data}, or {stores.heads}"
        logger.warning("Calls wait for the store (%s). %s", where, cause)

    def _end(self, error: Exception | None) -> None:
        with self._lock:
            if self._closed.done():
                return
            self.error = error
            if error is not None:
                self._on_error()
            for future in filter(None, (self._flushing, self._flush, self._closed)):
                future.set_result(None)
            self._flushing = self._flush = None

    def _commit(self, finish: Callable[[Head], Attachments] | None) -> None:
        head, log = self._writer.head, self._log
        with self._lock:
            is_wanted = self._flush is not None
            must_publish, self._must_publish = self._must_publish, False
            self._flushing, self._flush = self._flush or Future(), None
        self._moved_at = began = time.monotonic()
        is_due = time.time() > head.updated_at + HEARTBEAT_SECONDS or is_wanted or finish
        has_news = log or self._attachments or self._has_unpublished
        if head.next_head and not must_publish and not finish and began < self._publishes_at:
            if log:
                self._commit_interim()
        elif has_news or is_due or self._display.has_other_questions():
            self._publish(finish, must_publish=must_publish)
        self._catch_up(began)
        with self._lock:
            if self._flushing is not None:
                self._flushing.set_result(None)
                self._flushing = None

    def _catch_up(self, until: float) -> None:
        """Let calls start again, as all that had to be stored by this time is stored."""
        self._taken, self._caught_up_at, self._moved_at = 0, until, time.monotonic()
        # However slow the store, each commit is followed by some time at full speed.
        self._free_until = max(until + MAX_LAG_SECONDS, self._moved_at + GATHER_SECONDS)

    def _commit_interim(self) -> None:
        self._store_log()
        self._attach(self._display.jobs())
        self._writer.commit_interim()
        self._has_unpublished = True

    def _publish(self, finish: Callable[[Head], Attachments] | None, *, must_publish: bool) -> None:
        head, is_sparing = self._writer.head, not (finish or must_publish) and self._is_sparing()
        self._committed_at = now = time.monotonic()
        self._slow_results_taken = self.calls.slow_results if self.calls else 0
        with_new = not is_sparing or now >= self._questions_added_at + _SPARING_SECONDS
        # Questions are read before the log, so that none is shown before its record is stored.
        questions = self._display.questions(with_new=with_new)
        if with_new and any(questions.values()):
            self._questions_added_at = now
        attachments = self._attachments | questions
        self._attachments = {}
        self._store_log()
        every = _SPARING_SECONDS if is_sparing else _SUMMARY_SECONDS
        every = max(every, _SUMMARY_DELAYS * self._slow_delay())
        attachments |= self._display.attachments(every, final=finish is not None)
        attachments |= self._display.jobs()
        attachments |= finish(head) if finish else {}
        self._options.before_commit(head)
        self._attach(attachments)
        self._writer.commit()
        self._has_unpublished, self._publishes_at = False, time.monotonic() + PUBLISH_SECONDS

    def _is_sparing(self) -> bool:
        """Whether the next commit loads a platform's API, and has only results of slow calls."""
        if self.calls is None or self._has_fast_result(self.calls):
            return False
        return self.calls.slow_results > self._slow_results_taken

    def _attach(self, attachments: Attachments) -> None:
        secrets = self._writer.stores.privacy.secrets_found()
        self._writer.attach(attachments | {"secrets": encode(secrets) if secrets else None})
        self._writer.attach_catalog()
        if self.error is not None:
            raise self.error

    def _store_log(self) -> None:
        self._display.count_into(self._writer.head)
        log = self._log
        self._taken = left = len(log)
        while left:
            entries, size = _take_some(log, min(left, _ENTRIES_PER_SEGMENT))
            self._bytes_an_entry = size // len(entries) + 1
            left -= len(entries)
            self._router.store(entries)
            self._moved_at = time.monotonic()


def _take_some(log: deque[Entry], count: int) -> tuple[list[Entry], int]:
    """So many entries, or fewer if they are large, and their size. Storing makes several copies."""
    taken, size = [], 0
    for _ in range(count):
        entry = log.popleft()
        taken.append(entry)
        if type(entry) is Row:
            size += len(entry.resolved_input) + len(entry.output)
        elif type(entry) is Called:
            size += len(entry.output)
        elif type(entry) is NamedBlob and entry.name.startswith(FILE_BLOB):
            size += len(entry.data)
        if size >= _BYTES_PER_SEGMENT:
            break
    return taken, size
