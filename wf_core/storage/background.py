"""The background writer: it commits whatever a run has logged, so that calls need not wait."""

from __future__ import annotations

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Final

from wf_core.errors import StoreError
from wf_core.journal.parts import Entry
from wf_core.journal.records import Called
from wf_core.journal.trace import Row
from wf_core.storage.display import Display
from wf_core.storage.format import Head
from wf_core.storage.retrying import DEFAULT_RETRY_SECONDS, seconds_to_wait_for_answer, unavailable
from wf_core.storage.routing import LogRouter
from wf_core.storage.writer import RunWriter
from wf_core.values import encode

# A commit follows the last after this long, or twice that if only a few entries have gathered.
GATHER_SECONDS: Final = 0.04
_FEW_ENTRIES: Final = 16
# New calls wait while more than a few calls' entries have been unsaved for this long.
MAX_LAG_SECONDS: Final = 0.1
_UNSAVED_PER_CALL: Final = 6
_UNSAVED_BYTES: Final = 32_000_000
# However few the entries, no call starts once the writer has not caught up for this long.
MAX_STALL_SECONDS: Final = 2.0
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


class BackgroundWriter:
    """Stores the entries of `log`, on a thread of its own.

    If nothing more can be stored, it sets `error` and calls `on_error` from that thread.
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
        self._must_publish = self._has_unpublished = False
        self._moved_at = time.monotonic()
        self._stalls_at = self._moved_at + MAX_STALL_SECONDS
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
        return time.monotonic() >= self._stalls_at

    def commit_to_wait_for(self, peak_calls: int) -> Future[None] | None:
        """The commit that a call must wait for before it starts, if too much is unsaved."""
        if self.is_stalled:
            return self.flush()
        gathered = len(self._log)
        most = 0 if self._options.strict else _UNSAVED_PER_CALL * max(peak_calls, 16)
        most = min(most, _UNSAVED_BYTES // self._bytes_an_entry + 1)
        is_recent = most and time.monotonic() < self._free_until
        if is_recent or gathered + self._taken <= most:
            return None
        return (gathered <= most and self._flushing) or self.flush()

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
        self.flush().result()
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
                self._commit(None)
                self._writer.remove_unlisted(only_some=True)
                if not self._wake.wait(GATHER_SECONDS) and len(self._log) < _FEW_ENTRIES:
                    self._wake.wait(GATHER_SECONDS)
                self._wake.clear()
            self._commit(finish)
            self._writer.clean_up()
        except Exception as error:
            self._end(error)
        else:
            self._end(None)

    def _watch(self) -> None:
        """End the run if the store never answers, which would otherwise block it for ever."""
        limit = seconds_to_wait_for_answer(self._options.retry_seconds)
        while self._thread.is_alive():
            self._thread.join(min(limit / 4, 5))
            if self._thread.is_alive() and time.monotonic() > self._moved_at + limit:
                self._end(unavailable(self._writer.stores.data, f"no answer for {limit:g} s"))
                return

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
            self._publish(finish)
        # However slow the store, each commit is followed by some time at full speed.
        self._taken, self._stalls_at = 0, time.monotonic() + MAX_STALL_SECONDS
        self._free_until = max(began + MAX_LAG_SECONDS, time.monotonic() + GATHER_SECONDS)
        with self._lock:
            if self._flushing is not None:
                self._flushing.set_result(None)
                self._flushing = None

    def _commit_interim(self) -> None:
        self._store_log()
        self._attach({})
        self._writer.commit_interim()
        self._has_unpublished = True

    def _publish(self, finish: Callable[[Head], Attachments] | None) -> None:
        head = self._writer.head
        # Questions are read before the log, so that none is shown before its record is stored.
        attachments = self._attachments | self._display.questions()
        self._attachments = {}
        self._store_log()
        attachments |= self._display.attachments(final=finish is not None)
        attachments |= finish(head) if finish else {}
        self._options.before_commit(head)
        self._attach(attachments)
        self._writer.commit()
        self._has_unpublished, self._publishes_at = False, time.monotonic() + PUBLISH_SECONDS

    def _attach(self, attachments: Attachments) -> None:
        secrets = self._writer.stores.privacy.secrets_found()
        self._writer.attach(attachments | {"secrets": encode(secrets) if secrets else None})
        self._writer.attach_catalog()
        if self.error is not None:
            raise self.error

    def _store_log(self) -> None:
        self._writer.head.progress = self._display.progress()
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
        taken.append(entry := log.popleft())
        if type(entry) is Row:
            size += len(entry.resolved_input) + len(entry.output)
        elif type(entry) is Called:
            size += len(entry.output)
        if size >= _BYTES_PER_SEGMENT:
            break
    return taken, size
