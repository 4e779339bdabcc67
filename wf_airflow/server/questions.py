"""The open questions of a task, and those of all tasks."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Final

import msgspec
from sqlalchemy import ColumnElement
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.server.database import find_task_instance, state_of, task_state, workflow_tasks
from wf_airflow.server.runs import TaskRun, find_run, require_run, retry_read
from wf_airflow.state.address import Address
from wf_airflow.state.inbox import Inbox, Position
from wf_core import InterruptRequest
from wf_core.platform import (
    Fault,
    Json,
    OpenQuestions,
    QuestionSelection,
    StoredQuestion,
    StoreError,
    fault_in_refusal,
)

log = logging.getLogger(__name__)

_KEPT_FOR_FAILED_TASK: Final = (
    "The task has failed. An answer is kept, but nothing goes on until someone clears the task."
)


@dataclass(frozen=True)
class OpenQuestion:
    """A question that has no answer yet, with its task."""

    address: Address
    stored: StoredQuestion
    deadline: float | None
    # What whoever answers should know.
    note: str | None

    @property
    def request(self) -> InterruptRequest:
        return self.stored.request

    @property
    def faults(self) -> list[Fault]:
        """The field that the model's own validator has refused in the last answer, if it has."""
        fault = fault_in_refusal(self.request.refusal or "")
        return [fault] if fault else []

    @property
    def refusal(self) -> str | None:
        """Why the last answer was refused, in words for the person who gave it."""
        said = (f"{' › '.join(map(str, each.path))}: {each.message}" for each in self.faults)
        return next(said, self.request.refusal)

    def as_json(self) -> Json:
        times = {"asked_at": self.request.asked_at, "deadline": self.deadline}
        iso = {
            name: at and datetime.fromtimestamp(at, UTC).isoformat() for name, at in times.items()
        }
        return {**msgspec.structs.asdict(self.request), **iso}


class RunQuestions:
    """A run's questions, and the one inbox for them: its sensor's, if it stopped for a sensor.

    `address` is the task of that inbox. What it reads does not grow with the number of questions.
    """

    def __init__(self, run: TaskRun) -> None:
        self.address = run.address
        if run.record.settings.successor_takes_answers:
            self.address = run.address.beside(
                run.record.settings.successor or "", run.address.map_index
            )
            run = run.successor() or run
        self.run = run
        has_failed = task_state(run.session, self.address) in ("failed", "upstream_failed")
        self.note = _KEPT_FOR_FAILED_TASK if has_failed else None
        self.inbox = Inbox(state_of(run.session, self.address), run.head.run_id)
        taken = run.record.shared.answers_taken if run.address == self.address else Position()
        # The answers that the run may not have taken yet.
        self.recent = {answer.id: answer for answer in self.inbox.read_after(taken)}
        self.open = OpenQuestions(run.stored)
        self.open.leave_out({*self.recent, *run.record.shared.closing})

    def select(
        self, wanted: QuestionSelection, *, after: int = 0, skip: int = 0
    ) -> Iterator[OpenQuestion]:
        return map(self.describe, self.open.select(wanted, after=after, skip=skip))

    def describe(self, stored: StoredQuestion) -> OpenQuestion:
        deadline = self.run.record.settings.deadline_of(stored.request)
        return OpenQuestion(self.run.address, stored, deadline, self.note)

    def still_open(self, ids: Collection[str]) -> set[str]:
        """Those of these questions that can still be answered."""
        if self.run.record.settings.answer_timeout is None:
            return self.open.which_are_open(ids)
        found = self.open.find(ids).items()
        return {each for each, q in found if (self.describe(q).deadline or 0) > time.time()}

    def in_time(self, wanted: QuestionSelection, due_within: float = math.inf) -> QuestionSelection:
        """Narrow a selection to the questions whose deadline has not passed."""
        timeout = self.run.record.settings.answer_timeout
        if timeout is None:
            return wanted if due_within == math.inf else replace(wanted, asked_before=-math.inf)
        expired = time.time() - timeout
        return replace(wanted, asked_after=expired, asked_before=expired + due_within)


def questions_of(session: Session, address: Address) -> RunQuestions:
    return retry_read(lambda: RunQuestions(require_run(session, address)))


def listed_questions(session: Session, address: Address) -> list[OpenQuestion]:
    return retry_read(lambda: list(questions_of(session, address).select(QuestionSelection())))


def asking_runs(
    session: Session, may_see: Callable[[str], bool], *conditions: ColumnElement[bool]
) -> list[RunQuestions]:
    """Those of unfinished DAG runs that have open questions. The one with the oldest is first."""
    is_unfinished = compat.DagRun.state.in_(["queued", "running"])
    found: dict[Address, RunQuestions] = {}
    for address in workflow_tasks(session, is_unfinished, *conditions):
        if may_see(address.dag_id):
            try:
                asking = retry_read(partial(_questions_at, session, address))
            except StoreError as error:  # One damaged run must not hide the others.
                log.warning("The questions of %s cannot be listed: %s", address, error)
                continue
            if asking is not None and asking.open.pages:
                found[asking.run.address] = asking
    return sorted(found.values(), key=lambda each: each.open.pages[0].first_asked_at)


def _questions_at(session: Session, address: Address) -> RunQuestions | None:
    run = find_run(session, address)
    # A Clear can take an iteration away, and its questions then wait until it comes again.
    is_asking = run and run.head.progress.questions and find_task_instance(session, address)
    return RunQuestions(run) if run and is_asking else None
