"""Removing runs whose retention has passed, from whichever store holds them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial

from airflow.sdk import ObjectStoragePath
from sqlalchemy.orm import Session

from wf_airflow import internals
from wf_airflow.address import Address
from wf_airflow.server.database import XComs, state_of, workflow_tasks
from wf_airflow.server.runs import TaskRun, find_run
from wf_airflow.stores.inbox import Inbox
from wf_airflow.stores.location import Location, url_store
from wf_airflow.stores.mirror import Mirrored
from wf_airflow.stores.record import TaskRecord
from wf_core.storage.format import HEAD_SLOTS
from wf_core.storage.reader import Place, StoredRun
from wf_core.storage.stores import RunStore


def candidates(session: Session) -> list[Address]:
    """While a DAG run goes on, one of its tasks may still need another's run."""
    return workflow_tasks(session, internals.DagRun.state.in_(["success", "failed"]))


def is_expired(record: TaskRecord) -> bool:
    """A run that is waiting has no expiry."""
    return record.expires_at is not None and record.expires_at <= time.time()


def expired_run(session: Session, address: Address) -> TaskRun | None:
    run = find_run(session, address)
    if run is None or run.address != address or not is_expired(run.record):
        return None
    # A run that was handed on goes with the one that took it.
    return None if run.heir() else run


def remove(run: TaskRun) -> None:
    """Also removes the runs that it carried on, and the copies that were handed over."""
    session, near = run.session, run.address
    for location in (*run.record.bases, run.record.location):
        owner = location.owner(near)
        state = state_of(session, owner)
        data = state if location.kind == "task_state" else _store(session, near, location)
        places = [Place(data, data), Place(state, state)] if location.kind == "xcom" else []
        for place in places or [Place(Mirrored(state, data), data)]:
            if (stored := place.open()) and stored.head.run_id == run.head.run_id:
                stored.remove()
        Inbox(state, run.head.run_id).remove()


def _store(session: Session, near: Address, location: Location) -> RunStore:
    custom = None
    if location.kind == "custom":
        # Only the DAG file knows this store. This runs in a command, and never in the API server.
        bundle = session.get_one(internals.DagModel, near.dag_id).bundle_name
        task = internals.get_bagged_dag([bundle], near.dag_id).get_task(location.task_id)
        custom = (getattr(task, "job", None) or task.partial_kwargs["job"]).store  # type: ignore[union-attr]
    return location.shared_store(near, partial(XComs, session), custom, is_writer=True)


def abandoned_under(session: Session, url: str) -> Iterator[StoredRun]:
    """Expired runs in object storage that Airflow no longer knows, as their DAG runs are gone."""
    root, known = ObjectStoragePath(url), {address.folder for address in workflow_tasks(session)}
    for path in root.fs.glob(f"{root.path.rstrip('/')}/*/*/*/*/{HEAD_SLOTS[0]}"):
        if (folder := "/".join(path.split("/")[-5:-1])) not in known:
            store = url_store(f"{url.rstrip('/')}/{folder}")
            if (run := Place(store, store).open()) and is_expired(TaskRecord.of(run.head)):
                yield run
