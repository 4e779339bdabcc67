"""Chooses open questions for a person, and lays a page of them out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Annotated, Final, Literal
from zlib import crc32

from fastapi import Query
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.plugin.access import Iteration
from wf_airflow.plugin.forms import FormField, form_of
from wf_airflow.plugin.listing import Paging, Search
from wf_airflow.server.answers import Answerer
from wf_airflow.server.questions import OpenQuestion, RunQuestions, asking_runs
from wf_core import InterruptRequest
from wf_core.platform import Group, Json, QuestionSelection, encode_sorted

_SECONDS: Final = {"hour": 3600.0, "day": 86400.0, "week": 7 * 86400.0}

Chosen = list[tuple[RunQuestions, QuestionSelection]]


@dataclass(frozen=True)
class QuestionFilter:
    """The query of the inbox and of the queue."""

    q: Search = ""
    dag: str = ""
    kind: str = ""
    assignee: str = ""
    due: Literal["", "hour", "day", "week"] = ""
    mine: bool = False
    run: str = ""
    task: str = ""
    index: Annotated[int | None, Query(ge=-1, lt=10**9)] = None
    iteration: Iteration = None

    @property
    def query(self) -> Json:
        return asdict(self) | {"mine": "true" if self.mine else ""}

    def runs(self, session: Session, may_see: Callable[[str], bool]) -> list[RunQuestions]:
        """All DAGs' runs, unless it names a DAG run: the filters offer what they have."""
        model = compat.TaskInstance
        conditions = [model.dag_id == self.dag, model.run_id == self.run] if self.run else []
        return asking_runs(session, may_see, *conditions)

    def choose(
        self, runs: Sequence[RunQuestions], answerer: Answerer, *, answerable: bool = False
    ) -> Chosen:
        def takes(group: Group) -> bool:
            return (
                self.kind in ("", group.kind)
                and self.assignee in ("", *group.assignees)
                and (bool(group.assignees) or not self.mine)
                and (not (self.mine or answerable) or answerer.may_answer(group.assignees))
            )

        wanted, within = (
            QuestionSelection(takes, text=self.q.strip()),
            _SECONDS.get(self.due, math.inf),
        )
        return [(run, run.in_time(wanted, within)) for run in runs if self._takes_run(run)]

    def _takes_run(self, run: RunQuestions) -> bool:
        address = run.run.address
        return (
            self.dag in ("", address.dag_id)
            and self.task in ("", address.task_id, run.address.task_id)
            and self.index in (None, address.map_index)
            and self.iteration in (None, address.iteration)
        )


def count_of(chosen: Chosen) -> int:
    return sum(run.open.count(wanted) for run, wanted in chosen)


@dataclass
class Alike:
    """Questions that have the same form, so that any number of them can be answered at once."""

    key: str
    dag_id: str
    sample: InterruptRequest
    form: list[FormField]
    questions: list[OpenQuestion] = field(default_factory=list)

    def has_any_for(self, answerer: Answerer) -> bool:
        return any(answerer.may_answer(each.request.assignees) for each in self.questions)


@dataclass(frozen=True)
class QuestionList:
    groups: list[Alike]
    total: int
    start: int
    shown: int
    next_cursor: int | None


def list_page(chosen: Chosen, paging: Paging) -> QuestionList:
    """Its cursor is the number of questions before it. One past the end gives the last page."""
    counts = [run.open.count(wanted) for run, wanted in chosen]
    total, before = sum(counts), 0
    last_page = max(total - 1, 0) // paging.limit * paging.limit
    start = paging.start if paging.start < total else last_page
    found: list[OpenQuestion] = []
    for (run, wanted), count in zip(chosen, counts, strict=True):
        room = paging.limit - len(found)
        if room and before + count > start:
            found += islice(run.select(wanted, skip=max(start - before, 0)), room)
        before += count
    end = start + len(found)
    return QuestionList(_grouped(found), total, start, len(found), end if end < total else None)


def _grouped(questions: list[OpenQuestion]) -> list[Alike]:
    groups: dict[bytes, Alike] = {}
    for question in questions:
        asked, dag_id = question.request, question.address.dag_id
        drafted = None if asked.draft is None else sorted(asked.draft)
        key = encode_sorted(
            [dag_id, asked.kind, asked.outcomes, asked.resume_schema, asked.needs, drafted]
        )
        if key not in groups:
            groups[key] = Alike(f"{crc32(key):x}", dag_id, asked, form_of(asked))
        groups[key].questions.append(question)
    return list(groups.values())
