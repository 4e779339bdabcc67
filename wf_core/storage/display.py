"""The parts of a stored run that people are shown, with secrets masked as they are first stored."""

from __future__ import annotations

import time
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, Protocol

from msgspec import Raw, Struct
from msgspec.structs import replace

from wf_core.journal.keys import is_inside
from wf_core.journal.ledger import Use
from wf_core.journal.progress import (
    FailedItem,
    HandlerSpending,
    Job,
    Outage,
    Outline,
    Progress,
    RunningCall,
    StepCount,
    Traceback,
)
from wf_core.journal.trace import NO_DIGEST, REMOVED, RESULT, Row, digest_of_value
from wf_core.questions.answers import InterruptRequest
from wf_core.storage.archive import StoredArchive
from wf_core.storage.format import FAILURE_LIST, JOBS, Head, parse
from wf_core.storage.question_pages import QuestionWriter, StoredQuestion
from wf_core.storage.summary import Summary
from wf_core.storage.writer import RunWriter
from wf_core.values import Json, decode, encode, encode_lines, unpack

# A longer value is stored in the trace as a note of its size. The journal holds it whole.
MAX_SHOWN_BYTES: Final = 256 * 1024
_MAX_LISTED: Final = 20_000
_MAX_TRACEBACK: Final = 6000

# A step's subgraph and id.
_StepName = tuple[str | None, str]


class AskedQuestion(Protocol):
    @property
    def request(self) -> InterruptRequest: ...

    @property
    def refused(self) -> Json: ...

    def shown(self) -> InterruptRequest: ...

    def shown_refused(self) -> Json: ...


class RunSource(Protocol):
    """A run in progress. The writer's thread calls these, and gets data that will not change."""

    def progress(self) -> Progress: ...

    def open_questions(self) -> Mapping[str, AskedQuestion]: ...

    def failures(self, start: int) -> list[FailedItem]: ...

    def tracebacks(self, start: int) -> list[Traceback]: ...

    def step_counts(self) -> list[StepCount]: ...

    def spending(self) -> dict[str, HandlerSpending]: ...

    def uses(self) -> dict[str, Use]: ...

    def loop_keys(self) -> list[tuple[str, tuple[str, ...] | None]]: ...

    def versions(self) -> dict[str, str]: ...

    def longest_calls(self) -> list[RunningCall]: ...

    def outages(self) -> list[Outage]: ...

    def rates(self) -> dict[str, float]: ...

    def open_items(self, limit: int) -> dict[str, str]: ...

    def stored_loops(self) -> dict[str, int]: ...

    def readmitted(self) -> Collection[str]: ...

    def has_revised_result(self) -> bool: ...


class Display:
    """Makes the trace lines and the attachments that people see.

    `graph` gives the outlines, which grow as a body runs. `upstream_steps` are the traced steps of
    the runs that this one carries on.
    """

    def __init__(
        self,
        source: RunSource,
        writer: RunWriter,
        archive: StoredArchive,
        summary: Summary,
        upstream_steps: Iterable[StepCount],
        graph: Callable[[], list[Outline]] | None,
        jobs: Callable[[], list[Job]],
        uses_at_start: dict[str, Use],
    ) -> None:
        self._uses = uses_at_start
        self._jobs = jobs
        self._jobs_stored: list[Job] = []
        self._source = source
        self.part_failures = PartFailures(writer, archive, self._shown_failure)
        self._traced_steps = _visits(summary.traced_steps)
        self._upstream_steps = _visits(upstream_steps)
        self._graph = graph
        self._graph_stored = b""
        self._privacy = writer.stores.privacy
        self._is_encrypted = writer.head.is_encrypted
        self._summary = replace(summary, causes={})
        # A failure that is replayed has no traceback, so that of an earlier session is kept.
        self._earlier_tracebacks = {key: cause.traceback for key, cause in summary.causes.items()}
        self._new_tracebacks: dict[str, str | None] = {}
        self._tracebacks_seen = 0
        self._failures: list[bytes] = []
        self._failures_stored = -1
        self._refreshed = time.monotonic()
        self._questions = QuestionWriter(writer.run)

    def trace_lines(self, rows: Sequence[Row]) -> bytes:
        self._summary.timeline.add_rows(rows)
        self._summary.count_drafts(rows)
        if again := self._source.readmitted():
            readmitted = self._summary.readmitted
            for number, row in enumerate(rows, self._summary.rows):
                if (
                    row.outcome in ("loop", REMOVED)
                    and row.key in again
                    and len(readmitted) < _MAX_LISTED
                ):
                    readmitted[row.key] = number
        if self._source.has_revised_result():
            self._summary.results_revised_until = self._summary.rows + len(rows)
        self._summary.rows += len(rows)
        rows = [replace(row, whole=self._sealed(row.whole)) if row.whole else row for row in rows]
        lines = encode_lines(rows)
        is_suspect = self._privacy.may_hold_secret(lines)
        each = lines.splitlines(keepends=True) if is_suspect or len(lines) > MAX_SHOWN_BYTES else []
        if is_suspect or max(map(len, each), default=0) > MAX_SHOWN_BYTES:
            return b"".join(
                encode_lines([self._shown_row(row)])
                if len(line) > MAX_SHOWN_BYTES
                or (is_suspect and self._privacy.may_hold_secret(line))
                else line
                for row, line in zip(rows, each, strict=True)
            )
        return lines

    def count_drafts(self, rows: Iterable[Row]) -> None:
        self._summary.count_drafts(rows)

    def count_steps(self, rows: Iterable[Row]) -> None:
        steps = (row for row in rows if row.step_type != RESULT)
        ended = (row for row in steps if row.error is None and row.outcome != "loop")
        self._traced_steps.update((row.subgraph, row.node_id) for row in ended)

    def _shown_failure(self, failure: FailedItem) -> FailedItem:
        return replace(
            failure, message=self.masked(failure.message), item=self._shown(failure.item)
        )

    def _shown_row(self, row: Row) -> Row:
        mask = self._privacy.mask
        # Answers are exported from the trace, so they stay whole.
        shown = self._shown if row.question is None else self._shown_whole
        return replace(
            row,
            resolved_input=shown(row.resolved_input),
            output=shown(row.output),
            state_changes=self._shown(row.state_changes),
            error=mask(row.error),
            question=row.question and replace(row.question, draft=shown(row.question.draft)),
            earlier_errors=tuple(map(mask, row.earlier_errors)),
            whole=row.whole or self._sealed(_digest_of_shown(row)),
        )

    def _sealed(self, digest: str) -> str:
        if not self._is_encrypted or digest in ("", NO_DIGEST):
            return digest
        return b64encode(self._privacy.encrypt(digest.encode())).decode()

    def _shown_whole(self, raw: Raw) -> Raw:
        if not self._privacy.may_hold_secret(bytes(raw)):
            return raw
        return Raw(encode(self._privacy.mask(decode(raw))))

    def _shown(self, raw: Raw) -> Raw:
        if len(raw) <= MAX_SHOWN_BYTES:
            return self._shown_whole(raw)
        note = f"{len(raw):,} bytes, too long to trace"
        value = decode(raw)
        return Raw(encode(dict.fromkeys(list(value)[:100], note) if type(value) is dict else note))

    def masked(self, value: Any) -> Any:
        return self._privacy.mask(value) if self._privacy.may_hold_secret(encode(value)) else value

    def jobs(self) -> dict[str, bytes | None]:
        """The list of jobs, if it has changed. It never lags, as it says what to cancel."""
        jobs = self._jobs()
        if jobs == self._jobs_stored:
            return {}
        self._jobs_stored = jobs
        return {JOBS: encode(jobs)}

    def count_into(self, head: Head) -> None:
        head.progress, uses = self._source.progress(), self._source.uses()
        assert head.ledger is not None
        head.ledger.add(time.time(), uses, self._uses)
        self._uses = uses

    def has_other_questions(self) -> bool:
        return self._questions.count != self._source.progress().questions

    def questions(self, *, with_new: bool) -> dict[str, bytes | None]:
        """The attachments that change, for the questions that are open now.

        New questions can be left for later. One that has closed cannot, or it would take answers.
        """
        asked = self._source.open_questions()
        if not with_new:
            asked = {each: asked[each] for each in asked if each in self._questions}
        return self._questions.update(asked, lambda each: self._shown_question(asked[each]))

    def _shown_question(self, question: AskedQuestion) -> StoredQuestion:
        request, whole = question.shown(), question.request.draft or {}
        payload, refusal, draft = self.masked([request.payload, request.refusal, request.draft])
        partly_hidden = [name for name, value in (draft or {}).items() if value != whole.get(name)]
        shown = replace(request, payload=payload, refusal=refusal, draft=draft)
        refused = self.masked(question.shown_refused())
        unmasked = {name: v for name, v in refused.items() if v == question.refused.get(name)}
        return StoredQuestion(0, shown, partly_hidden, unmasked)

    def _add_tracebacks(self, summary: Summary) -> None:
        for traceback in self._source.tracebacks(self._tracebacks_seen):
            self._tracebacks_seen += 1
            text = self._privacy.mask(traceback.text.encode(errors="backslashreplace").decode())
            self._new_tracebacks.setdefault(traceback.cause, text[-_MAX_TRACEBACK:] or None)
        for key, cause in summary.causes.items():
            cause.traceback = self._new_tracebacks.get(key, self._earlier_tracebacks.get(key))

    def attachments(self, every_seconds: float, *, final: bool) -> dict[str, bytes | None]:
        """The attachments that are due. The list of failures is, once it has grown by a tenth."""
        if not final and time.monotonic() < self._refreshed + every_seconds:
            return {}
        self._refreshed = time.monotonic()
        for failure in self._source.failures(len(self._failures)):
            shown = self._shown_failure(failure)
            self._failures.append(
                encode_lines([ListedFailure(self._summary.add_failure(shown), shown)])
            )
        due: dict[str, bytes | None] = {"summary": encode(self._current_summary())}
        if self._graph is not None and (graph := encode(self._graph())) != self._graph_stored:
            due["graph"] = self._graph_stored = graph
        if final or len(self._failures) > self._failures_stored * 1.1:
            self._failures_stored = len(self._failures)
            due["failures"] = b"".join(self._failures) or None
        return due

    def _current_summary(self) -> Summary:
        source = self._source
        self._summary.add_rates(time.time(), source.rates())
        summary = replace(
            self._summary,
            causes={key: replace(cause) for key, cause in self._summary.causes.items()},
            steps=source.step_counts(),
            spending=source.spending(),
            loop_keys=list(dict.fromkeys([*self._summary.loop_keys, *source.loop_keys()])),
            versions=self._summary.versions | self.masked(source.versions()),
            longest_calls=source.longest_calls(),
            outages=[replace(each, error=self.masked(each.error)) for each in source.outages()],
            open_items=source.open_items(_MAX_LISTED),
            loops=source.stored_loops(),
            traced_steps=[StepCount(*step, count, 0) for step, count in self._traced_steps.items()],
        )
        self.part_failures.store_all()
        if summary.loops:
            self.part_failures.add_causes(summary)
            summary.steps = self._with_ended_items(summary)
        self._add_tracebacks(summary)
        return summary

    def _with_ended_items(self, summary: Summary) -> list[StepCount]:
        """The counts of the steps, also in the items that this session has not replayed."""
        visits = _visits(summary.steps) | (self._traced_steps + self._upstream_steps)
        listed = Counter[_StepName]()
        for cause in summary.causes.values():
            listed[None, cause.node_id] += cause.count
        errors = listed | Counter({(s.subgraph, s.node_id): s.errors for s in summary.steps})
        items = {(s.subgraph, s.node_id): (s.items_ok, s.items_failed) for s in summary.steps}
        return [
            StepCount(*step, visits[step], errors[step], *items.get(step, ()))
            for step in visits + errors
        ]


def _digest_of_shown(row: Row) -> str:
    """For a row that is about to be masked or cut."""
    if row.is_admission:
        return digest_of_value(decode(row.resolved_input).get("item"))
    return digest_of_value(unpack(row.output).get("value")) if row.step_type == RESULT else ""


def _visits(steps: Iterable[StepCount]) -> Counter[_StepName]:
    visits = Counter[_StepName]()
    for step in steps:
        visits[step.subgraph, step.node_id] += step.visits
    return visits


# The lists of failures that people see of a loop over a source. Each part has its own.


class ListedFailure(Struct, array_like=True, gc=False):
    """One line of a list of failures. `cause` is a key of the summary's causes."""

    cause: str
    failure: FailedItem


def list_names(loops: Mapping[str, int]) -> Iterator[str]:
    """The names that the lists of these loops may have, given each one's number of parts."""
    for loop_id, count in loops.items():
        yield from (f"{FAILURE_LIST}{loop_id}.{number}" for number in range(count))


class PartFailures:
    """Holds a part's list only from a change until it is stored. `mask` takes secrets out."""

    def __init__(
        self, writer: RunWriter, archive: StoredArchive, mask: Callable[[FailedItem], FailedItem]
    ) -> None:
        self._writer = writer
        self._archive = archive
        self._mask = mask
        self._changed: dict[str, list[FailedItem]] = {}

    def add(self, part: str, failure: FailedItem) -> None:
        self._changed[part] = listed = self._list_of(part)
        listed.append(self._mask(failure))

    def drop(self, part: str, frames: set[str]) -> None:
        listed = self._list_of(part)
        kept = [failure for failure in listed if not is_inside(failure.frame_id, frames)]
        if len(kept) < len(listed):
            self._changed[part] = kept

    def store(self, part: str) -> None:
        if part in self._changed:
            counts = Summary()
            lines = [ListedFailure(counts.add_failure(f), f) for f in self._changed.pop(part)]
            self._writer.put_named(FAILURE_LIST + part, encode_lines(lines), counts.causes)

    def store_all(self) -> None:
        for part in list(self._changed):
            self.store(part)

    def add_causes(self, summary: Summary) -> None:
        """Count the stored failures of the summary's loops among its causes."""
        for found in filter(None, map(self._archive.find, list_names(summary.loops))):
            for key, cause in found[1].causes.items():
                summary.add_cause(key, replace(cause))

    def _list_of(self, part: str) -> list[FailedItem]:
        if part in self._changed:
            return self._changed[part]
        lines = (self._archive.blob(FAILURE_LIST + part) or b"").splitlines()
        return [parse(line, ListedFailure, "The list of failures").failure for line in lines]
