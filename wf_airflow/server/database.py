"""Task instances, their state stores and their XComs, as Airflow's database holds them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.state.address import Address
from wf_airflow.state.record import RUN_XCOM
from wf_airflow.state.text import TextStore
from wf_airflow.versions import installed


class RefusedError(Exception):
    """What was asked cannot be done. `status` is the HTTP status that says why."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def transaction() -> AbstractContextManager[Session]:
    return compat.create_session(scoped=False)


def address_of(session: Session, row: compat.TaskInstance) -> Address:
    return addresses_of(session, [row])[0]


def addresses_of(session: Session, rows: Sequence[compat.TaskInstance]) -> list[Address]:
    return _addresses(session, compat.TaskInstance.id.in_([row.id for row in rows]))


def _addresses(session: Session, *conditions: ColumnElement[bool]) -> list[Address]:
    row = compat.TaskInstance
    query = select(row.dag_id, row.run_id, row.task_id, *installed.coordinates()).where(*conditions)
    found = session.execute(installed.with_earlier_tries(query))
    return list(dict.fromkeys(Address(*each) for each in found))


def find_task_instance(session: Session, address: Address) -> compat.TaskInstance | None:
    return session.scalar(select(compat.TaskInstance).where(installed.is_at(address)))


def task_instance(session: Session, address: Address) -> compat.TaskInstance:
    row = find_task_instance(session, address)
    if row is not None:
        return row
    remedy = "Check the ids, and a mapped task's map index."
    if known := iterations_of(session, address):
        remedy = f"Its task group repeats, so give an iteration from {known[0]} to {known[-1]}."
    raise RefusedError(404, f"There is no task instance {address}. {remedy}")


def iterations_of(session: Session, address: Address) -> list[int]:
    """The iterations in which this task and map index exist now, whichever the address names."""
    row, (map_index, iteration) = compat.TaskInstance, installed.coordinates()
    query = select(iteration).select_from(row).where(map_index == address.map_index)
    query = query.filter_by(dag_id=address.dag_id, run_id=address.run_id, task_id=address.task_id)
    return sorted(filter(None, session.scalars(query)))


def task_state(session: Session, address: Address) -> str | None:
    """A task instance's state.

    As the database has it now, and not as the session first loaded it.
    """
    return session.scalar(select(compat.TaskInstance.state).where(installed.is_at(address)))


def ui_path(session: Session, address: Address) -> str:
    """Airflow's page of a task instance, below the root of its UI."""
    row = find_task_instance(session, address) if address.iteration else None
    return address.ui_path + (installed.ui_query(row) if row else "")


def lock(session: Session, address: Address) -> None:
    """Hold the task instance's row until the transaction ends. SQLite has no FOR UPDATE."""
    row = compat.TaskInstance
    touch = update(row).where(installed.is_at(address)).values(updated_at=row.updated_at)
    session.execute(touch.execution_options(synchronize_session=False))


def workflow_tasks(session: Session, *conditions: ColumnElement[bool]) -> list[Address]:
    """The addresses at which a run has begun. Conditions are on task instances or DAG runs."""
    row = compat.TaskInstance
    chosen = select(row.id).join(row.dag_run).where(*conditions).correlate(None)
    return _addresses(session, row.id.in_(chosen), installed.has_xcom(RUN_XCOM, chosen))


def tasks_with_runs(session: Session, *conditions: ColumnElement[bool]) -> list[Address]:
    """The same, and other tasks that may have a run: a new try loses the XCom that says so."""
    row = compat.TaskInstance
    has_lost_it = (row.try_number > 0) & (row.state.is_(None) | (row.state != "success"))
    others = _addresses(
        session, row.id.in_(select(row.id).where(has_lost_it, *conditions).correlate(None))
    )
    return list(dict.fromkeys([*workflow_tasks(session, *conditions), *others]))


def state_of(session: Session, address: Address) -> TextStore:
    return TextStore(_State(session, address))


@dataclass(frozen=True)
class _State:
    session: Session
    owner: Address

    def __str__(self) -> str:
        return "the task state store"

    def get(self, key: str) -> Any:
        text = compat.get_state_backend().get(self._scope, key, session=self.session)
        return None if text is None else json.loads(text)

    def set(self, key: str, value: Any) -> None:
        compat.get_state_backend().set(self._scope, key, json.dumps(value), session=self.session)

    def delete(self, key: str) -> None:
        compat.get_state_backend().delete(self._scope, key, session=self.session)

    @cached_property
    def _scope(self) -> compat.TaskScope:
        return installed.state_scope(self.session, self.owner)


@dataclass(frozen=True)
class XComs:
    """A task instance's XComs, as the server reaches them."""

    session: Session
    owner: Address

    def __str__(self) -> str:
        return f'the XComs of "{self.owner.task_id}"'

    def get(self, key: str) -> Any:
        return installed.get_xcom(self.session, self.owner, key)

    def set(self, key: str, value: Any) -> None:
        installed.set_xcom(self.session, task_instance(self.session, self.owner), key, value)

    def delete(self, key: str) -> None:
        installed.delete_xcom(self.session, self.owner, key)
