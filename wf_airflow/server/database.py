"""Task instances, their state stores and their XComs, as Airflow's database holds them."""

from __future__ import annotations

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict
from sqlalchemy import ColumnElement, and_, delete, select, update
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.state.address import Address
from wf_airflow.state.record import RUN_XCOM
from wf_airflow.state.text import TextStore


class RefusedError(Exception):
    """What was asked cannot be done. `status` is the HTTP status that says why."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def transaction() -> AbstractContextManager[Session]:
    return compat.create_session(scoped=False)


def is_at(model: Any, address: Address) -> ColumnElement[bool]:
    return and_(*(getattr(model, name) == value for name, value in asdict(address).items()))


def task_instance(session: Session, address: Address) -> compat.TaskInstance:
    model = compat.TaskInstance
    ti: compat.TaskInstance | None = session.scalar(select(model).where(is_at(model, address)))
    if ti is None:
        raise RefusedError(
            404,
            f"There is no task instance {address}. Check the ids, and a mapped task's map index.",
        )
    return ti


def task_state(session: Session, address: Address) -> str | None:
    """A task instance's state.

    As the database has it now, and not as the session first loaded it.
    """
    model = compat.TaskInstance
    return session.scalar(select(model.state).where(is_at(model, address)))


def lock(session: Session, address: Address) -> None:
    """Hold the task instance's row until the transaction ends. SQLite has no FOR UPDATE."""
    model = compat.TaskInstance
    touch = update(model).where(is_at(model, address)).values(updated_at=model.updated_at)
    session.execute(touch.execution_options(synchronize_session=False))


def workflow_tasks(session: Session, *conditions: ColumnElement[bool]) -> list[Address]:
    """The task instances that have begun a run. Conditions are on them, or on their DAG runs."""
    ti, xcom = compat.TaskInstance, compat.XComModel
    names = Address.__struct_fields__
    query = (
        select(*(getattr(ti, name) for name in names))
        .join(xcom, and_(*(getattr(xcom, name) == getattr(ti, name) for name in names)))
        .join(ti.dag_run)
        .where(xcom.key == RUN_XCOM, *conditions)
    )
    return [Address(*row) for row in session.execute(query)]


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

    @property
    def _scope(self) -> compat.TaskScope:
        return compat.TaskScope(**asdict(self.owner))


@dataclass(frozen=True)
class XComs:
    """A task instance's XComs, as the server reaches them."""

    session: Session
    owner: Address

    def __str__(self) -> str:
        return f'the XComs of "{self.owner.task_id}"'

    def get(self, key: str) -> Any:
        return self.session.scalar(select(compat.XComModel.value).where(self._is(key)))

    def set(self, key: str, value: Any) -> None:
        compat.XComModel.set(
            key, value, serialize=False, session=self.session, **asdict(self.owner)
        )

    def delete(self, key: str) -> None:
        self.session.execute(delete(compat.XComModel).where(self._is(key)))

    def _is(self, key: str) -> ColumnElement[bool]:
        return and_(is_at(compat.XComModel, self.owner), compat.XComModel.key == key)
