"""Forgets items in the runs of one DAG, or of all. It runs in a command, with full rights."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Final

from msgspec import Raw
from msgspec.structs import replace
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.options.database import database_settings
from wf_airflow.server.cleaning import writable_store
from wf_airflow.server.database import XComs, lock, state_of, task_state, tasks_with_runs
from wf_airflow.server.runs import TaskRun, find_run
from wf_airflow.state.actions import read_actions, write_actions
from wf_airflow.state.address import Address
from wf_airflow.state.encryption import Encryption
from wf_airflow.state.inbox import ANSWER_COUNT_XCOM, Inbox
from wf_airflow.state.location import Location
from wf_airflow.state.mirror import MirroredStore
from wf_core.platform import (
    Answered,
    ForgetPlan,
    Owner,
    RetryingStore,
    RunStores,
    StoredRun,
    StoreError,
    described,
    forget_in,
    needs_writing,
    remove_entries,
)

OUT_OF_REACH: Final = (
    "XComs, such as a task's return value",
    "runs in object storage whose DAG runs were deleted",
    "a DAG run's conf, rendered templates, Required Actions, and earlier entries of the audit log",
)
_RUNNING: Final = ("running", "restarting", "queued")
_RETRY_SECONDS: Final = 30


@dataclass
class Family:
    """The runs that share one id, the last first. A run that was handed over has a copy too."""

    tasks: list[TaskRun]
    runs: list[tuple[Address, StoredRun]]
    plan: ForgetPlan

    @property
    def has_work(self) -> bool:
        return any(needs_writing(run, self.plan) for _, run in self.runs)


@dataclass
class Forgetting:
    """`faults` has the runs that it cannot change."""

    session: Session
    keys: Sequence[str]
    families: list[Family] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    # What was not searched in runs that have none of the items, each with the tasks that have it.
    _unsearched: dict[str, None] = field(default_factory=dict)

    def search(self, dag_id: str | None) -> None:
        by_id = defaultdict[tuple[str, str, str], dict[Address, TaskRun]](dict)
        conditions = [] if dag_id is None else [compat.TaskInstance.dag_id == dag_id]
        for address in tasks_with_runs(self.session, *conditions):
            with self._noting_fault(address):
                if run := find_run(self.session, address):
                    by_id[address.dag_id, address.run_id, run.head.run_id][run.address] = run
        for found in by_id.values():
            tasks = sorted(found.values(), key=lambda run: -len(run.record.settings.upstream_runs))
            with self._noting_fault(tasks[0].address):
                self._search_in(tasks)
        self.session.rollback()  # A person may take long to answer.

    def _search_in(self, tasks: list[TaskRun]) -> None:
        for task in tasks:
            self._require_idle(task.address)
        runs = [(task.address, run) for task in tasks for run in self._copies_of(task)]
        family = Family(tasks, runs, ForgetPlan([run for _, run in reversed(runs)], self.keys))
        if family.has_work:
            self.families.append(family)
        if family.plan.is_empty:
            last = tasks[0].address
            names = (f"{last.dag_id}.{last.task_id}: {line}" for line in described(family.plan))
            self._unsearched.update(dict.fromkeys(names))

    def _copies_of(self, task: TaskRun) -> Iterator[StoredRun]:
        location, state = task.record.settings.location, state_of(self.session, task.address)
        if location.kind != "task_state":
            data = writable_store(self.session, task.address, location)
            data = RetryingStore(data, _RETRY_SECONDS) if location.may_be_remote else data
            yield RunStores(MirroredStore(state, data), data, Encryption()).reopen()
            return
        yield RunStores(state, state, Encryption()).reopen()
        handed_over = Location("xcom", location.task_id, location.map_index)
        data = writable_store(self.session, task.address, handed_over)
        if (copy := RunStores(data, data, Encryption()).open()) is not None:
            yield copy

    def lines(self) -> Iterator[str]:
        found = [family for family in self.families if not family.plan.is_empty]
        for family in found:
            yield f"{family.tasks[0].address}:"
            yield from (f"  {line}" for line in described(family.plan))
        if not found:
            yield "No item has any of these keys."
        yield from self._unsearched
        yield from self.faults

    def carry_out(self, user: str) -> int:
        """Gives the number of runs that have lost items."""
        plans = [family.plan for family in self.families]
        remove_entries(plans, database_settings().for_command(), Encryption())
        count = 0
        for family in self.families:
            with self._noting_fault(family.tasks[0].address):
                self._audit(family, user)
                for task in family.tasks:
                    with self._holding(task.address):
                        self._forget_beside(task, family.plan)
                for address, run in family.runs:
                    forget_in(run, family.plan, partial(self._holding, address))
                for task in family.tasks:
                    self._wake(task, family.plan)
                count += not family.plan.is_empty
        return count

    def _audit(self, family: Family, user: str) -> None:
        """A key that is easy to guess would be given away even by its digest."""
        extra = json.dumps({"keys": len(self.keys), "items": family.plan.count})
        ids = family.tasks[0].address.ids
        self.session.add(compat.Log("wf_forget", owner=user, extra=extra, **ids))
        self.session.commit()

    def _forget_beside(self, task: TaskRun, plan: ForgetPlan) -> None:
        """The inbox keeps each answer's place, as the task counts them."""
        state = state_of(self.session, task.address)
        Inbox(state, task.head.run_id).edit(
            lambda answer: _blank(answer.id) if answer.id in plan.questions else answer
        )
        actions = []
        for action in read_actions(state):
            frames = [f for f in action.frames if plan.owner_of(f) is not Owner.FORGOTTEN]
            is_void = bool(action.frames) and not frames
            actions.append(
                replace(action, frames=frames, action="resume" if is_void else action.action)
            )
        write_actions(state, actions)

    def _wake(self, task: TaskRun, plan: ForgetPlan) -> None:
        """It may have waited only for their answers. A blank one has it look at its run again."""
        if task.head.progress.questions and plan.questions:
            with self._holding(task.address):
                inbox = Inbox(state_of(self.session, task.address), task.head.run_id)
                count = inbox.add([_blank(min(plan.questions))])
                XComs(self.session, task.address).set(ANSWER_COUNT_XCOM, count)

    @contextmanager
    def _holding(self, address: Address) -> Iterator[None]:
        """The scheduler cannot start the task while its row is locked."""
        lock(self.session, address)
        self._require_idle(address)
        yield
        self.session.commit()

    def _require_idle(self, address: Address) -> None:
        if task_state(self.session, address) in _RUNNING:
            raise StoreError(
                f"{address.task_id} is running. Run this again when it has ended or waits."
            )

    @contextmanager
    def _noting_fault(self, address: Address) -> Iterator[None]:
        try:
            yield
        except (StoreError, OSError) as error:
            self.session.rollback()
            self.faults.append(f"Out of reach: {address}. {error}")


def _blank(question_id: str) -> Answered:
    return Answered(question_id, None, Raw(b"{}"), None, datetime.now(UTC).isoformat())
