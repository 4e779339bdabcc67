"""Writes one run anew, without the forgotten items. Only the commit that follows makes it count.

Nothing can be changed in place: large values are shared between lines, and pages keep the questions
that have closed.
"""

from __future__ import annotations

import copy
from bisect import bisect_left
from typing import Final

from msgspec.structs import replace

from wf_core.forgetting.frames import Owner
from wf_core.forgetting.parts import group_of
from wf_core.forgetting.plan import ForgetPlan
from wf_core.forgetting.records import Editor
from wf_core.jobs.polls import RESULTS
from wf_core.journal.forgotten import Forgotten
from wf_core.journal.kept import FILE_BLOB
from wf_core.journal.keys import enclosing
from wf_core.journal.progress import FailedItem
from wf_core.storage.browsing import loop_of
from wf_core.storage.display import ListedFailure
from wf_core.storage.format import FAILURE_LIST, JOBS, Segment, parse
from wf_core.storage.question_pages import (
    OpenQuestions,
    QuestionSelection,
    QuestionWriter,
    StoredQuestion,
)
from wf_core.storage.reader import StoredRun
from wf_core.storage.summary import Summary
from wf_core.storage.writer import RunWriter, SegmentData
from wf_core.values import decode, encode, encode_lines, pack

_JOB_BLOB: Final = "job "


def mark_forgotten(writer: RunWriter, plan: ForgetPlan) -> None:
    """Have the run leave these keys out from now on."""
    given = writer.run.workflow_input()
    forgotten = Forgotten.of(plan.labels)
    forgotten.places = [(cut.path, cut.key) for cut in plan.cuts_in("", given)]
    writer.head.forgotten = [*writer.head.forgotten, forgotten]


class Rewriting:
    def __init__(self, writer: RunWriter, plan: ForgetPlan) -> None:
        self._writer, self._plan, self._editor = writer, plan, Editor(plan)
        self._old = StoredRun(writer.stores, copy.deepcopy(writer.head))
        self._rows_read = 0
        self._dropped_rows: list[int] = []
        # The forgotten items of the outermost loops that this run has begun.
        self._begun: set[str] = set()

    def run(self) -> None:
        old, writer = self._old, self._writer
        writer.head.ledger = old.ledger()
        writer.start_anew()
        for segment in old.segments():
            if segment.parts is not None:
                _ = writer.own_segments  # So that the two kinds are not merged.
            if data := self._segment(segment):
                writer.segments.append(data)
        for segment in old.own_segments():
            marks = old.marks(old.trace_lines(segment))
            kept = [mark for mark in marks if self._plan.owner_of(mark[0]) is not Owner.FORGOTTEN]
            writer.own_segments.append(SegmentData(self._journal(segment), encode_lines(kept)))
        if old.head.has_parts:
            _ = writer.own_segments
        self._write_blobs()
        self._write_attachments()
        self._recount()
        writer.attach_catalog()

    def _is_kept(self, key: str) -> bool:
        return self._plan.owner_of(key) is not Owner.FORGOTTEN

    def _journal(self, segment: Segment) -> bytes:
        return b"".join(
            encode_lines(
                [
                    *([("part", part)] if part else []),
                    *filter(None, map(self._editor.record, records)),
                ]
            )
            for part, records in self._old.contents(segment)
            if not self._plan.parts.is_inside_item(part)
        )

    def _segment(self, segment: Segment) -> SegmentData:
        rows = []
        for row in self._old.rows_in(self._old.trace_lines(segment)):
            if (kept := self._editor.row(row)) is not None:
                rows.append(kept)
            else:
                self._dropped_rows.append(self._rows_read)
                self._begun.add(row.key)
            self._rows_read += 1
        errors = sum(row.error is not None for row in rows)
        return SegmentData(
            self._journal(segment), encode_lines(rows), len(rows), errors, segment.parts
        )

    def _write_blobs(self) -> None:
        plan = self._plan
        for name, entry in self._old.catalog().items():
            group = group_of(name) or ""
            # A source with no record was being read when the run stopped, and is read again.
            if group.startswith("source") and plan.sources.get(group, True):
                continue
            if plan.parts.is_inside_item(name):
                continue
            if name.startswith(FILE_BLOB) and name.split()[1] in plan.values.texts.own:
                continue
            data, counts = self._old.named_blob(entry), Summary()
            if name.startswith(FAILURE_LIST):
                listed = self._failures(data)
                data = encode_lines(
                    [ListedFailure(counts.add_failure(each), each) for each in listed]
                )
            elif name.startswith(_JOB_BLOB) and (gone := plan.requests.get(name.split()[1])):
                data = self._results_of_job(name.split()[1], data, gone)
            self._writer.put_named(*plan.parts.blob(name, data), counts.causes)

    def _results_of_job(self, tag: str, data: bytes, gone: set[int]) -> bytes:
        if any(job.tag == tag and job.has_one_error for job in self._old.jobs()):
            return data
        return b"\n".join(e for e in data.splitlines() if RESULTS.decode(e).position not in gone)

    def _failures(self, lines: bytes) -> list[FailedItem]:
        listed = (parse(line, ListedFailure, "The list of failures") for line in lines.splitlines())
        return [
            self._failure(each.failure) for each in listed if self._is_kept(each.failure.frame_id)
        ]

    def _failure(self, failure: FailedItem) -> FailedItem:
        if self._plan.owner_of(failure.frame_id) is not Owner.OUTSIDE:
            return failure
        return replace(failure, message=self._editor.message(failure.message))

    def _write_attachments(self) -> None:
        old, plan, values = self._old, self._plan, self._plan.values
        given, output = old.workflow_input(), old.attachment("output")
        secrets = [
            each for each in old.value("secrets", list[str], []) if not values.texts.found_in(each)
        ]
        counts = Summary()
        failures = self._failures(old.attachment("failures") or b"")
        self._writer.attach(
            {
                "input": None
                if given is None
                else pack(values.without_items(given, plan.cuts_in("", given))),
                "output": output and encode(values.cleaned(decode(output))),
                "secrets": encode(secrets) if secrets else None,
                "graph": old.attachment("graph"),
                JOBS: encode(list(map(self._editor.job, old.jobs()))) if old.jobs() else None,
                "failures": encode_lines(
                    [ListedFailure(counts.add_failure(f), f) for f in failures]
                )
                or None,
                "summary": encode(self._summary()),
            }
        )
        asked = {
            question.request.id: self._question(question)
            for question in OpenQuestions(old).select(QuestionSelection())
            if self._is_kept(question.request.frame_id)
            and question.request.id not in plan.questions
        }
        self._writer.attach(QuestionWriter(self._writer.run).update(asked, asked.__getitem__))
        self._writer.head.progress.questions = min(len(asked), old.head.progress.questions)

    def _question(self, question: StoredQuestion) -> StoredQuestion:
        request, cleaned = question.request, self._plan.values.cleaned
        if self._plan.owner_of(request.frame_id) is not Owner.OUTSIDE:
            return question
        shown = replace(request, payload=cleaned(request.payload), draft=cleaned(request.draft))
        return replace(question, request=shown, refused=cleaned(question.refused))

    def _summary(self) -> Summary:
        summary, message = self._old.summary(), self._editor.message

        def renumbered(number: int) -> int:
            return number - bisect_left(self._dropped_rows, number)

        left = Summary()
        for failure in self._plan.failures:
            if self._is_kept(failure.frame_id):
                left.add_failure(self._failure(failure))
        causes = {}
        for key, cause in summary.causes.items():
            said = f"{key} {cause.example} {cause.traceback}"
            if key not in self._plan.causes and message(said) == said:
                causes[key] = cause
            elif key in left.causes:
                causes[key] = replace(
                    left.causes[key], count=min(left.causes[key].count, cause.count)
                )
        return replace(
            summary,
            causes=causes,
            loops={
                n: c for n, c in summary.loops.items() if not self._plan.parts.is_inside_item(n)
            },
            open_items={f: status for f, status in summary.open_items.items() if self._is_kept(f)},
            readmitted={
                f: renumbered(n) for f, n in summary.readmitted.items() if self._is_kept(f)
            },
            rows=renumbered(summary.rows),
            results_revised_until=renumbered(summary.results_revised_until),
            longest_calls=[call for call in summary.longest_calls if self._is_kept(call.frame_id)],
            outages=[replace(each, error="") for each in summary.outages],
        )

    def _recount(self) -> None:
        """A run that carries others on has counted their items too."""
        head, plan = self._writer.head, self._plan
        progress = head.progress
        head.error = head.error and self._editor.message(head.error)
        is_shard = progress.items < plan.items
        counted = {
            frame
            for frame in plan.frames.forgotten
            if frame.rpartition(":")[0] in plan.frames.outermost
            and (frame in self._begun or not is_shard)
        }
        gone = {
            (each.frame_id, each.node_id)
            for each in plan.failures
            if enclosing(each.frame_id, counted)
            or (not is_shard and not self._is_kept(each.frame_id))
        }
        failed = counted & {frame for frame, _ in gone}
        ended = counted & (failed | plan.done)
        progress.items -= min(len(counted), progress.items)
        progress.items_done -= min(len(ended), progress.items_done)
        progress.items_failed -= min(len(failed), progress.items_failed)
        progress.failures -= min(len(gone), progress.failures)
        for frame in counted:
            if (loop := progress.loops.get(loop_of(frame))) is not None:
                loop.items, loop.done = loop.items - 1, max(loop.done - (frame in ended), 0)
