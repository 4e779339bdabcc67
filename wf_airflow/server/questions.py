"""Listing open questions, and taking answers to them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Final

import msgspec
from sqlalchemy import ColumnElement
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.server import audit
from wf_airflow.server.database import (
    RefusedError,
    XComs,
    lock,
    state_of,
    task_state,
    workflow_tasks,
)
from wf_airflow.server.runs import TaskRun, find_run, require_run, retry_read
from wf_airflow.state.address import Address
from wf_airflow.state.inbox import ANSWER_COUNT_XCOM, Inbox
from wf_core import Answer, InterruptRequest, RunStatus
from wf_core.platform import (
    Answered,
    Json,
    RuleError,
    StoreError,
    already_answered,
    check_answer,
    record_of,
    says_the_same,
    shorten,
)

log = logging.getLogger(__name__)

MAX_ANSWER_BYTES: Final = 65_536
_KEPT_FOR_FAILED_TASK: Final = (
    "The task has failed. An answer is kept, but nothing goes on until someone clears the task."
)
_WITHDRAWN: Final = (
    "the run has failed, which withdraws its questions. They open again when the task is retried "
    "or cleared: answer then."
)


@dataclass(frozen=True)
class OpenQuestion:
    """A question that can be answered now, with its task."""

    address: Address
    request: InterruptRequest
    deadline: float | None
    # What whoever answers should know.
    note: str | None

    def as_json(self) -> Json:
        times = {"asked_at": self.request.asked_at, "deadline": self.deadline}
        iso = {
            name: at and datetime.fromtimestamp(at, UTC).isoformat() for name, at in times.items()
        }
        return {**msgspec.structs.asdict(self.request), **iso}


@dataclass(frozen=True)
class Answerer:
    """Who is answering. `is_among` says whether they are one of a question's assignees."""

    name: str
    is_among: Callable[[list[str]], bool]

    def may_answer(self, question: InterruptRequest) -> bool:
        return not question.assignees or self.is_among(question.assignees)


class RunQuestions:
    """A run's questions, and the one inbox for them: its sensor's, if it stopped for a sensor."""

    def __init__(self, run: TaskRun) -> None:
        self.address = run.address
        if run.record.settings.successor_takes_answers:
            self.address = run.address.beside(
                run.record.settings.successor or "", run.address.map_index
            )
            run = run.successor() or run
        self._run = run
        has_failed = task_state(run.session, self.address) in ("failed", "upstream_failed")
        self.note = _KEPT_FOR_FAILED_TASK if has_failed else None
        self._inbox = Inbox(state_of(run.session, self.address), run.head.run_id)
        self._asked = {q.id: q for q in run.stored.questions()}
        self._answered = {answer.id: answer for answer in self._inbox.read_new()}

    def questions(self) -> list[OpenQuestion]:
        record = self._run.record
        closed = {*self._answered, *record.shared.closing}
        return [
            OpenQuestion(
                self._run.address, question, record.settings.deadline_of(question), self.note
            )
            for question in self._asked.values()
            if question.id not in closed
        ]

    def take(self, answers: list[tuple[str, Answer]], answerer: Answerer) -> Mapping[str, Answered]:
        """Store all the answers, or refuse them all. Gives the first answer for each id."""
        new = []
        for question_id, answer in answers:
            record = self._check(question_id, answer, answerer)
            if record:
                new.append(record)
                self._answered[question_id] = record
        if new:
            XComs(self._run.session, self.address).set(ANSWER_COUNT_XCOM, self._inbox.add(new))
            self._require_still_open({record.id for record in new})
            given = [{"id": record.id, "outcome": record.outcome} for record in new]
            audit.record(self._run.session, "answer", self.address, answerer.name, answers=given)
        return {question_id: self._answered[question_id] for question_id, _ in answers}

    def _require_still_open(self, ids: set[str]) -> None:
        """Refuse the answers if one of their questions has just closed.

        Checking many answers takes a while, in which a deadline may have passed.
        """
        now = questions_of(self._run.session, self._run.address)
        late = ids - (now._asked.keys() - set(now._run.record.shared.closing))
        if late:
            raise RefusedError(
                409, f'"{min(late)}" has just closed, so no answer is stored. Send the rest again.'
            )

    def _check(self, question_id: str, answer: Answer, answerer: Answerer) -> Answered | None:
        """Check one answer, and give the record to store.

        None for an answer that is stored already.
        """

        def refusal(status: int, cause: object) -> RefusedError:
            return RefusedError(
                status, f'The answer to "{shorten(question_id, 80)}" is refused: {cause}'
            )

        question, first = self._asked.get(question_id), self._answered.get(question_id)
        if question is not None and not answerer.may_answer(question):
            assignees = ", ".join(question.assignees)
            raise refusal(403, f"{answerer.name} is not an assignee. Ask one of them: {assignees}.")
        try:
            record = record_of(question_id, Answer(answer.outcome, answer.payload, answerer.name))
            if len(record.payload) > MAX_ANSWER_BYTES:
                raise RuleError(
                    f"its payload is too large, at over {MAX_ANSWER_BYTES:,} bytes. "
                    "Store the data elsewhere, and send a link."
                )
            if first is not None and says_the_same(first, record):
                return None
            if first is not None:
                raise refusal(409, already_answered(first))
            if question is None and self._run.head.status == RunStatus.FAILED:
                raise refusal(404, _WITHDRAWN)
            if question is None:
                raise refusal(404, "no such question is open. List the task's questions again.")
            if question_id in self._run.record.shared.closing:
                raise refusal(409, "its deadline has passed, or its sensor has answered it.")
            check_answer(question, record)
        except RuleError as error:
            raise refusal(422, error) from None
        return record


def questions_of(session: Session, address: Address) -> RunQuestions:
    return retry_read(lambda: RunQuestions(require_run(session, address)))


def answer(
    session: Session, address: Address, answers: list[tuple[str, Answer]], answerer: Answerer
) -> tuple[Mapping[str, Answered], str | None]:
    """Store answers for a task.

    Gives the first answer to each question, and what the sender should know of them.

    The first answer wins: the inbox is read again, and written, under its task's lock.
    """
    lock(session, questions_of(session, address).address)
    asked = questions_of(session, address)
    return asked.take(answers, answerer), asked.note


def all_questions(
    session: Session, may_see: Callable[[str], bool], *conditions: ColumnElement[bool]
) -> list[OpenQuestion]:
    """The open questions of unfinished DAG runs, oldest first."""
    is_unfinished = compat.DagRun.state.in_(["queued", "running"])
    found: dict[str, OpenQuestion] = {}
    for address in workflow_tasks(session, is_unfinished, *conditions):
        if may_see(address.dag_id):
            try:
                found |= {
                    q.request.id: q for q in retry_read(partial(_questions_at, session, address))
                }
            except StoreError as error:  # One damaged run must not hide the others.
                log.warning("The questions of %s cannot be listed: %s", address, error)
    return sorted(found.values(), key=lambda question: question.request.asked_at)


def _questions_at(session: Session, address: Address) -> list[OpenQuestion]:
    run = find_run(session, address)
    return RunQuestions(run).questions() if run and run.head.progress.questions else []
