"""The parts of a stored run that people are shown, with secrets masked as they are first stored."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import islice
from typing import Any, Final

from msgspec import Raw, Struct
from msgspec.structs import replace

from wf_core.journal.trace import Row
from wf_core.machine.failures import FailedItem, traceback_of
from wf_core.machine.frames import Frame, FrameStatus
from wf_core.machine.machine import Machine
from wf_core.questions.models import InterruptRequest
from wf_core.storage.format import Progress
from wf_core.storage.privacy import Privacy
from wf_core.storage.summary import StepCount, Summary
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


def progress_of(machine: Machine) -> Progress:
    tally = machine.tally
    return Progress(
        items=tally.items,
        items_done=tally.items_done,
        items_failed=tally.items_failed,
        calls_made=tally.calls_made,
        calls_reused=tally.calls_reused,
        calls_changed=machine.journal.changed,
        failures=len(tally.failures),
        questions=0 if machine.has_failed else len(machine.scheduler.questions),
        cost=float(machine.journal.cost),
    )


def _item_status(item: Frame) -> str:
    if item.status is FrameStatus.FAILED:
        return "failed"
    is_active = item.status is not FrameStatus.INTERRUPTED and (
        item.seat is None or item.seat.active
    )
    return "running" if is_active or item.status is FrameStatus.PENDING else "waiting"


class View:
    """Reads a running machine from the writer's thread, by copying what it iterates over."""

    def __init__(self, machine: Machine, privacy: Privacy, summary: Summary) -> None:
        self._machine = machine
        self._privacy = privacy
        self._summary = replace(summary, causes={})
        # A failure that is replayed has no traceback, so that of an earlier execution is kept.
        self._tracebacks = {key: cause.traceback for key, cause in summary.causes.items()}
        self._examples_seen: set[str] = set()
        self._failures: list[bytes] = []
        self._failures_stored = -1
        self._refreshed = time.monotonic()
        self._questions: dict[str, bytes] = {}

    def trace_lines(self, rows: Sequence[Row]) -> bytes:
        self._summary.timeline.add_rows(rows)
        if traced := self._machine.traced:
            readmitted = self._summary.readmitted
            for number, row in enumerate(rows, self._summary.rows):
                if row.outcome == "loop" and row.key in traced and len(readmitted) < _MAX_LISTED:
                    readmitted[row.key] = number
        self._summary.rows += len(rows)
        lines = encode_lines(rows)
        is_suspect = self._privacy.screen(lines)
        if is_suspect or len(lines) > MAX_SHOWN_BYTES:
            each = lines.splitlines(keepends=True)
            return b"".join(
                encode_lines([self._shown_row(row)])
                if len(line) > MAX_SHOWN_BYTES or (is_suspect and self._privacy.screen(line))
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
        return self._privacy.mask(value) if self._privacy.screen(encode(value)) else value

    def has_other_questions(self) -> bool:
        return len(self._questions) != progress_of(self._machine).questions

    def questions(self) -> bytes | None:
        """The open questions, as a JSON list."""
        known = self._questions
        self._questions = {
            request.id: known.get(request.id) or self._shown_question(request)
            for request in self._machine.shown_questions()
        }
        return b"[%b]" % b",".join(self._questions.values()) if self._questions else None

    def _shown_question(self, request: InterruptRequest) -> bytes:
        payload, refusal = self.masked(request.payload), self.masked(request.refusal)
        return encode(replace(request, payload=payload, refusal=refusal))

    def _add_tracebacks(self) -> None:
        for (key, _), failure in self._machine.tally.examples.copy().items():
            if key not in self._examples_seen:
                self._examples_seen.add(key)
                text = traceback_of(failure.cause, failure.hidden_texts) or ""
                text = self._privacy.mask(text.encode(errors="backslashreplace").decode())
                self._tracebacks[key] = text[-_MAX_TRACEBACK:] or None
        for key, cause in self._summary.causes.items():
            cause.traceback = self._tracebacks.get(key)

    def attachments(self, *, final: bool) -> dict[str, bytes | None]:
        """Those that are due. One that grows is stored again only when it has grown by a tenth."""
        if not final and time.monotonic() < self._refreshed + _REFRESH_SECONDS:
            return {}
        self._refreshed = time.monotonic()
        tally = self._machine.tally
        for failure in tally.failures[len(self._failures) :]:
            shown = replace(
                failure, message=self.masked(failure.message), item=self._shown(failure.item)
            )
            self._failures.append(
                encode_lines([ListedFailure(self._summary.add_failure(shown), shown)])
            )
        self._add_tracebacks()
        visits, errors = tally.visits.copy(), tally.errors.copy()
        self._summary.steps = [
            StepCount(step.subgraph, step.id, visits.get(step, 0), errors.get(step, 0))
            for step in {**visits, **errors}
        ]
        frames = islice(self._machine.open_frames(), _MAX_LISTED)
        self._summary.open_items = {f.id: _item_status(f) for f in frames if f.kind == "item"}
        due: dict[str, bytes | None] = {"summary": encode(self._summary)}
        if final or len(self._failures) > self._failures_stored * 1.1:
            self._failures_stored = len(self._failures)
            due["failures"] = b"".join(self._failures) or None
        return due
