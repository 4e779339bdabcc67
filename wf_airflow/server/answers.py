"""Takes answers to a task's questions. The first answer wins."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Final, Literal

from sqlalchemy.orm import Session

from wf_airflow.server import audit
from wf_airflow.server.database import RefusedError, XComs, lock
from wf_airflow.server.questions import RunQuestions, questions_of
from wf_airflow.server.runs import UnreadableError, require_run, retry_read
from wf_airflow.state.address import Address
from wf_airflow.state.inbox import ANSWER_COUNT_XCOM, Position
from wf_core import Answer, InterruptRequest, RunStatus
from wf_core.platform import (
    Answered,
    Fault,
    OpenQuestions,
    Row,
    RuleError,
    already_answered,
    check_answer,
    clock,
    faults_in,
    record_of,
    says_the_same,
    shorten,
    unpack,
)

MAX_ANSWER_BYTES: Final = 1_000_000
_WITHDRAWN: Final = (
    "the run has failed, which withdraws its questions. They open again when the task is retried "
    "or cleared: answer then."
)


@dataclass(frozen=True)
class Answerer:
    """Who is answering. `is_among` says whether they are one of a question's assignees."""

    name: str
    is_among: Callable[[list[str]], bool]

    def may_answer(self, assignees: list[str]) -> bool:
        return not assignees or self.is_among(assignees)


@dataclass(frozen=True)
class Verdict:
    """What becomes of one answer. `first` is the answer that counts, if it says the same.

    `cause` is for a reviewer. `status` is the HTTP status that says it to a program.
    """

    question_id: str
    result: Literal["saved", "same", "closed", "refused"]
    first: Answered | None = None
    status: int = 200
    cause: str = ""
    faults: list[Fault] = field(default_factory=list)
    # What a program is told instead of `cause`.
    detail: str = ""


class JustClosedError(RefusedError):
    """A question has closed while the answers were checked, so none is stored."""


def answer_all(
    session: Session, address: Address, answers: Sequence[tuple[str, Answer]], answerer: Answerer
) -> tuple[dict[str, Answered], str | None]:
    """Store all the answers, or refuse them all. Gives each question's first one, and a note."""
    judge, verdicts = _judged(session, address, answers, answerer)
    for each in verdicts:
        if each.first is None:
            refused = f'The answer to "{shorten(each.question_id, 80)}" is refused'
            raise RefusedError(each.status, f"{refused}: {each.detail or each.cause}")
    judge.store()
    return {each.question_id: each.first for each in verdicts if each.first}, judge.asking.note


def answer_each(
    session: Session, address: Address, answers: Sequence[tuple[str, Answer]], answerer: Answerer
) -> tuple[list[Verdict], str | None]:
    """Store those of the answers that can be."""
    judge, verdicts = _judged(session, address, answers, answerer)
    judge.store()
    return verdicts, judge.asking.note


def _judged(
    session: Session, address: Address, answers: Sequence[tuple[str, Answer]], answerer: Answerer
) -> tuple[_Judge, list[Verdict]]:
    """The inbox is read again under its task's lock, which is held until it has been written."""

    def judge_all() -> tuple[_Judge, list[Verdict]]:
        judge = _Judge(questions_of(session, address), {each for each, _ in answers}, answerer)
        return judge, [judge.verdict_on(*answer) for answer in answers]

    lock(session, questions_of(session, address).address)
    return retry_read(judge_all)


class _Judge:
    def __init__(self, asking: RunQuestions, ids: set[str], answerer: Answerer) -> None:
        self.asking = asking
        self._run = asking.run
        self._ids = ids
        self._answerer = answerer
        self._asked = {each: found.request for each, found in asking.open.find(ids).items()}
        self._new: dict[str, Answered] = {}
        self._is_trace_unreadable = False

    def verdict_on(self, question_id: str, answer: Answer) -> Verdict:
        question, name = self._asked.get(question_id), self._answerer.name
        if question is not None and not self._answerer.may_answer(question.assignees):
            cause = f"{name} is not an assignee. Ask one of them: {', '.join(question.assignees)}."
            return Verdict(question_id, "refused", None, 403, cause)
        try:
            record = record_of(question_id, Answer(answer.outcome, answer.payload, name))
        except RuleError as error:
            return Verdict(question_id, "refused", None, 422, str(error))
        if len(record.payload) > MAX_ANSWER_BYTES:
            cause = (
                f"its payload is too large, at over {MAX_ANSWER_BYTES:,} bytes. "
                "Store the data elsewhere, and send a link."
            )
            return Verdict(question_id, "refused", None, 422, cause)
        if question is None or question_id in self._new:
            return self._on_closed(record)
        return self._on_open(question, record)

    def _on_open(self, question: InterruptRequest, record: Answered) -> Verdict:
        deadline = self._run.record.settings.deadline_of(question)
        if deadline is not None and time.time() >= deadline:
            return Verdict(record.id, "closed", None, 409, _too_late(deadline))
        try:
            check_answer(question, record)
        except RuleError as error:
            faults = faults_in(question, unpack(record.payload))
            cause = "some fields need a correction." if faults else str(error)
            return Verdict(record.id, "refused", None, 422, cause, faults, str(error))
        self._new[record.id] = record
        return Verdict(record.id, "saved", record)

    def _on_closed(self, record: Answered) -> Verdict:
        first = self._new.get(record.id) or self.asking.recent.get(record.id)
        first = first or self._all_answers.get(record.id)
        if first is None:
            return Verdict(record.id, "closed", None, *self._why_closed(record.id))
        who, when = first.by or "someone", clock(datetime.fromisoformat(first.at).timestamp())
        if not says_the_same(first, record):
            cause = f"{who} answered it first, at {when}, with “{first.outcome}”. That counts."
            return Verdict(record.id, "closed", None, 409, cause, [], already_answered(first))
        if first.by == record.by:  # The reply to an earlier sending may have been lost.
            return Verdict(record.id, "saved", first)
        return Verdict(
            record.id, "same", first, 200, f"{who} gave the same answer first, at {when}."
        )

    def _why_closed(self, question_id: str) -> tuple[int, str]:
        """For a question that the task has closed itself, or that it never had."""
        settings, row = self._run.record.settings, self._traced.get(question_id)
        closing = self._closing.get(question_id)
        if row is not None:
            return 409, self._closed_by_task(row.started / 1e6, (row.started + row.duration) / 1e6)
        if closing is not None:
            return 409, self._closed_by_task(closing.asked_at, time.time())
        if self._run.head.status == RunStatus.FAILED:
            return 404, _WITHDRAWN
        if settings.answer_timeout is not None and self._is_trace_unreadable:
            return 409, "it is not open. Its deadline may have passed."
        return 404, "no such question is open. List the task's questions again."

    def _closed_by_task(self, asked_at: float, closed_at: float) -> str:
        timeout = self._run.record.settings.answer_timeout
        if timeout is not None and closed_at >= asked_at + timeout:
            return _too_late(asked_at + timeout)
        return "its sensor has answered it."

    @cached_property
    def _all_answers(self) -> dict[str, Answered]:
        return {answer.id: answer for answer in self.asking.inbox.read_after(Position())}

    @cached_property
    def _closing(self) -> dict[str, InterruptRequest]:
        ids = self._ids.intersection(self._run.record.shared.closing)
        found = OpenQuestions(self._run.stored).find(ids)
        return {each: question.request for each, question in found.items()}

    @cached_property
    def _traced(self) -> dict[str, Row]:
        """Only a deadline or a sensor closes a question with no answer in the inbox."""
        settings = self._run.record.settings
        if settings.answer_timeout is None and not settings.upstream_runs:
            return {}
        try:
            rows = self._run.trace().answers()
            return {r.question.id: r for r in rows if r.question and r.question.id in self._ids}
        except UnreadableError:
            self._is_trace_unreadable = True
            return {}

    def store(self) -> None:
        if not self._new:
            return
        session, address, new = self._run.session, self.asking.address, list(self._new.values())
        XComs(session, address).set(ANSWER_COUNT_XCOM, self.asking.inbox.add(new))
        late = retry_read(self._just_closed)
        if late:
            raise JustClosedError(
                409, f'"{min(late)}" has just closed, so no answer is stored. Send the rest again.'
            )
        given = [{"id": record.id, "outcome": record.outcome} for record in new]
        audit.record(session, "answer", address, self._answerer.name, answers=given)

    def _just_closed(self) -> set[str]:
        """Checking many answers takes a while, in which the task may have closed a question."""
        now = require_run(self._run.session, self._run.address)
        is_open = OpenQuestions(now.stored).which_are_open(self._new)
        return self._new.keys() - (is_open - set(now.record.shared.closing))


def _too_late(deadline: float) -> str:
    return f"its deadline passed at {clock(deadline)}."
