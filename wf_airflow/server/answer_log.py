"""The answers that a run's questions have had, with their drafts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from wf_airflow.server.questions import RunQuestions
from wf_airflow.server.runs import TaskRun
from wf_airflow.state.masking import Masker
from wf_core.platform import (
    Answered,
    Json,
    OpenQuestions,
    Row,
    StoredQuestion,
    changed_fields,
    decode,
    hidden_by_schema,
    over_draft,
    unpack,
    without,
)

ANSWER_FIELDS: Final = (
    "interrupt_id",
    "frame_id",
    "kind",
    "question",
    "draft",
    "outcome",
    "answer",
    "changed",
    "answered_by",
    "answered_at",
)


def answers_of(run: TaskRun) -> Iterator[Json]:
    """Those in the trace, and then those that the task has not taken yet."""
    asking = RunQuestions(run)
    trace, waiting = asking.run.trace(), OpenQuestions(asking.run.stored).find(asking.recent)

    def entries() -> Iterator[Json]:
        seen: set[tuple[object, ...]] = set()
        for row in trace.answers():
            entry = _from_row(row)
            waiting.pop(entry["interrupt_id"], None)
            # An edit of the workflow may have had the row traced again.
            if (same := (row.key, entry["interrupt_id"], row.answered_at)) not in seen:
                seen.add(same)
                yield entry
        masker = Masker()
        for each, found in waiting.items():
            yield _from_inbox(found, asking.recent[each], masker)

    return entries()


def _from_row(row: Row) -> Json:
    """A row of format 1 has no id and no kind."""
    asked = row.question
    values = (
        asked and asked.id,
        row.frame_id,
        asked.kind if asked else row.node_id,
        decode(row.resolved_input),
        asked and decode(asked.draft),
        row.outcome,
        None if row.error else decode(row.output),
        asked and asked.changed,
        row.answered_by,
        row.answered_at,
    )
    return dict(zip(ANSWER_FIELDS, values, strict=True))


def _from_inbox(question: StoredQuestion, answer: Answered, masker: Masker) -> Json:
    request = question.request
    given = over_draft(request.draft, unpack(answer.payload))
    values = (
        request.id,
        request.frame_id,
        request.kind,
        request.payload,
        request.draft,
        answer.outcome,
        masker.mask(without(given, hidden_by_schema(request.resume_schema))),
        changed_fields(request.draft, given),
        answer.by,
        answer.at,
    )
    return dict(zip(ANSWER_FIELDS, values, strict=True))
