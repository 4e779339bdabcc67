"""The parts of a stored run that people are shown, with secrets masked as they are first stored."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final, Protocol

from msgspec import Raw, Struct
from msgspec.structs import replace

from wf_core.journal.progress import FailedItem, HandlerSpending, Progress, StepCount, Traceback
from wf_core.journal.trace import Row
from wf_core.questions.models import InterruptRequest
from wf_core.storage.privacy import Privacy
from wf_core.storage.summary import Outline, Summary
from wf_core.values import decode, encode, encode_lines

# A longer value is stored in the trace as a note of its size. The journal holds it whole.
MAX_SHOWN_BYTES: Final = 256 * 1024
_REFRESH_SECONDS: Final = 1.0
_MAX_LISTED: Final = 20_000
_MAX_TRACEBACK: Final = 6000


class ListedFailure(Struct, array_like=True, gc=False):
    """One line of the `failures` attachment. `cause` is a key of the summary's causes."""

    cause: str
    failure: FailedItem


class RunSource(Protocol):
    """A run in progress. The writer's thread calls these, and gets data that will not change."""

    def progress(self) -> Progress: ...

    def shown_questions(self) -> list[InterruptRequest]: ...

    def failures(self, start: int) -> list[FailedItem]: ...

    def tracebacks(self, start: int) -> list[Traceback]: ...

    def step_counts(self) -> list[StepCount]: ...

    def spending(self) -> dict[str, HandlerSpending]: ...

    def open_items(self, limit: int) -> dict[str, str]: ...


class Display:
    """Makes the trace lines and the attachments that people see.

    `traced` has the keys of the steps that earlier sessions have traced. `graph` gives the
    outlines, which grow as a body runs.
    """

    def __init__(
        self,
        source: RunSource,
        privacy: Privacy,
        summary: Summary,
        traced: Collection[str],
        graph: Callable[[], list[Outline]] | None,
    ) -> None:
        self._source = source
        self._traced = traced
        self._graph = graph
        self._graph_stored = b""
        self._privacy = privacy
        self._summary = replace(summary, causes={})
        # A failure that is replayed has no traceback, so that of an earlier session is kept.
        self._earlier_tracebacks = {key: cause.traceback for key, cause in summary.causes.items()}
        self._new_tracebacks: dict[str, str | None] = {}
        self._tracebacks_seen = 0
        self._failures: list[bytes] = []
        self._failures_stored = -1
        self._refreshed = time.monotonic()
        self._questions: dict[str, bytes] = {}

    def trace_lines(self, rows: Sequence[Row]) -> bytes:
        self._summary.timeline.add_rows(rows)
        if self._traced:
            traced, readmitted = self._traced, self._summary.readmitted
            for number, row in enumerate(rows, self._summary.rows):
                if row.outcome == "loop" and row.key in traced and len(readmitted) < _MAX_LISTED:
                    readmitted[row.key] = number
        self._summary.rows += len(rows)
        lines = encode_lines(rows)
        is_suspect = self._privacy.may_hold_secret(lines)
        if is_suspect or len(lines) > MAX_SHOWN_BYTES:
            each = lines.splitlines(keepends=True)
            return b"".join(
                encode_lines([self._shown_row(row)])
                if len(line) > MAX_SHOWN_BYTES
                or (is_suspect and self._privacy.may_hold_secret(line))
                else line
                for row, line in zip(rows, each, strict=True)
            )
        return lines

    def _shown_row(self, row: Row) -> Row:
        mask = self._privacy.mask
        return replace(
            row,
            resolved_input=self._shown(row.resolved_input),
            output=self._shown(row.output),
            state_changes=self._shown(row.state_changes),
            error=mask(row.error),
            earlier_errors=tuple(map(mask, row.earlier_errors)),
        )

    def _shown(self, raw: Raw) -> Raw:
        if len(raw) <= MAX_SHOWN_BYTES:
            return Raw(encode(self.masked(decode(raw))))
        note = f"{len(raw):,} bytes, too long to trace"
        value = decode(raw)
        return Raw(encode(dict.fromkeys(list(value)[:100], note) if type(value) is dict else note))

    def masked(self, value: Any) -> Any:
        return self._privacy.mask(value) if self._privacy.may_hold_secret(encode(value)) else value

    def progress(self) -> Progress:
        return self._source.progress()

    def has_other_questions(self) -> bool:
        return len(self._questions) != self._source.progress().questions

    def questions(self) -> bytes | None:
        """The open questions, as a JSON list."""
        known = self._questions
        self._questions = {
            request.id: known.get(request.id) or self._shown_question(request)
            for request in self._source.shown_questions()
        }
        return b"[%b]" % b",".join(self._questions.values()) if self._questions else None

    def _shown_question(self, request: InterruptRequest) -> bytes:
        payload, refusal, draft = self.masked([request.payload, request.refusal, request.draft])
        return encode(replace(request, payload=payload, refusal=refusal, draft=draft))

    def _add_tracebacks(self) -> None:
        for traceback in self._source.tracebacks(self._tracebacks_seen):
            self._tracebacks_seen += 1
            text = self._privacy.mask(traceback.text.encode(errors="backslashreplace").decode())
            self._new_tracebacks.setdefault(traceback.cause, text[-_MAX_TRACEBACK:] or None)
        for key, cause in self._summary.causes.items():
            cause.traceback = self._new_tracebacks.get(key, self._earlier_tracebacks.get(key))

    def attachments(self, *, final: bool) -> dict[str, bytes | None]:
        """The attachments that are due. The list of failures is, once it has grown by a tenth."""
        if not final and time.monotonic() < self._refreshed + _REFRESH_SECONDS:
            return {}
        self._refreshed = time.monotonic()
        for failure in self._source.failures(len(self._failures)):
            shown = replace(
                failure, message=self.masked(failure.message), item=self._shown(failure.item)
            )
            self._failures.append(
                encode_lines([ListedFailure(self._summary.add_failure(shown), shown)])
            )
        self._add_tracebacks()
        self._summary.steps = self._source.step_counts()
        self._summary.spending = self._source.spending()
        self._summary.open_items = self._source.open_items(_MAX_LISTED)
        due: dict[str, bytes | None] = {"summary": encode(self._summary)}
        if self._graph is not None and (graph := encode(self._graph())) != self._graph_stored:
            due["graph"] = self._graph_stored = graph
        if final or len(self._failures) > self._failures_stored * 1.1:
            self._failures_stored = len(self._failures)
            due["failures"] = b"".join(self._failures) or None
        return due
