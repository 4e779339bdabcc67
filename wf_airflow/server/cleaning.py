"""Removing runs whose retention has passed, from whichever store holds them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, Final
from urllib.parse import unquote

from airflow.sdk import ObjectStoragePath
from sqlalchemy import select
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.options import config
from wf_airflow.server import ledger
from wf_airflow.server.claims import CLAIMS
from wf_airflow.server.database import XComs, state_of, workflow_tasks
from wf_airflow.server.runs import TaskRun, find_run
from wf_airflow.state.address import Address
from wf_airflow.state.inbox import Inbox
from wf_airflow.state.location import Location, url_store
from wf_airflow.state.mirror import MirroredStore
from wf_airflow.state.record import TaskRecord
from wf_airflow.state.refusal import REFUSAL
from wf_core import RunStatus, RunStore
from wf_core.platform import (
    HEAD_SLOTS,
    Head,
    Resources,
    RunStores,
    StoredRun,
    SubmittedJob,
    cancel_all,
    scope_of_jobs,
)

_ENDED: Final = ("success", "failed")


def candidates(session: Session) -> list[Address]:
    """The workflow tasks of DAG runs that have ended.

    While a DAG run goes on, one of its tasks may still need another's run.
    """
    return workflow_tasks(session, compat.DagRun.state.in_(_ENDED))


def is_expired(head: Head, ended_at: float) -> bool:
    """Whether a run's retention has passed.

    `ended_at` is when the DAG run ended. A run that was left waiting is kept from then on.
    """
    record = TaskRecord.of(head)
    if record.shared.expires_at is not None:
        return record.shared.expires_at <= time.time()
    if head.status in (RunStatus.COMPLETED, RunStatus.FAILED):
        return False
    retention = record.settings.retention
    if retention is None:  # Format 1 did not store it.
        retention = config.RETENTION_DAYS.number() * 86400
    return retention > 0 and max(head.updated_at, ended_at) + retention <= time.time()


def expired_run(session: Session, address: Address) -> TaskRun | None:
    run = find_run(session, address)
    if run is None or run.address != address:
        return None
    dag_run = select(compat.DagRun.end_date).filter_by(dag_id=address.dag_id, run_id=address.run_id)
    ended = session.scalar(dag_run)
    if not is_expired(run.head, ended.timestamp() if ended else 0.0):
        return None
    # A run that was handed on goes with the one that took it.
    return None if run.successor() else run


def remove(run: TaskRun) -> None:
    """Remove a run from its stores.

    Also removes the runs that it carried on, and the copies that were handed over.
    """
    session, near = run.session, run.address
    for location in (*run.record.settings.upstream_runs, run.record.settings.location):
        owner = location.owner(near)
        if owned := find_run(session, owner):
            ledger.copy(session, owned.address, owned.stored.ledger())
    for location in (*run.record.settings.upstream_runs, run.record.settings.location):
        state = state_of(session, location.owner(near))
        data = state if location.kind == "task_state" else writable_store(session, near, location)
        found = [RunStores(data, data), RunStores(state, state)] if location.kind == "xcom" else []
        for stores in found or [RunStores(MirroredStore(state, data), data)]:
            stored = stores.open()
            if stored and stored.head.run_id == run.head.run_id:
                stored.remove()
        Inbox(state, run.head.run_id).remove()
        for name in (CLAIMS, REFUSAL):
            state.delete(name)


def cancel_jobs(run: TaskRun) -> list[str]:
    """Cancel the run's open jobs, and delete its uploads. Says which are left, and why."""
    jobs = [job for job in run.stored.jobs() if job.is_left_over]
    if not jobs:
        return []

    async def cancel(declared: Any) -> list[tuple[SubmittedJob, str]]:
        async with AsyncExitStack() as clients:
            await (resources := Resources()).open(declared.resources, clients)
            return await cancel_all(jobs, scope_of_jobs(resources, None))

    try:
        left = asyncio.run(cancel(_declared_job(run.session, run.address, run.address.task_id)))
    except Exception as error:  # The DAG may be gone, and its code may raise anything.
        left = [(job, f"its task cannot be loaded ({type(error).__name__})") for job in jobs]
    return [
        f'The job {job.id or job.tag} of "{job.handler}" may be left at its service: {cause}.'
        for job, cause in left
    ]


def _declared_job(session: Session, near: Address, task_id: str) -> Any:
    """It needs the DAG file, so it runs in a command, and never in the API server."""
    model = session.get_one(compat.DagModel, near.dag_id)
    task = _dag_in(model.bundle_name, model.fileloc, near.dag_id).get_task(task_id)
    return getattr(task, "job", None) or task.partial_kwargs["job"]


@cache
def _dag_in(bundle: str | None, file: str | None, dag_id: str) -> Any:
    """A second load would declare each handler twice."""
    return compat.get_bagged_dag([bundle], dag_id, file if file and Path(file).exists() else None)


def writable_store(session: Session, near: Address, location: Location) -> RunStore:
    is_custom = location.kind == "custom"
    custom = _declared_job(session, near, location.task_id).store if is_custom else None
    return location.shared_store(near, partial(XComs, session), custom, is_writer=True)


def abandoned_under(session: Session, url: str) -> Iterator[tuple[Address, StoredRun]]:
    """Expired runs in object storage that Airflow no longer knows, as their DAG runs are gone."""
    root, known = ObjectStoragePath(url), {address.folder for address in workflow_tasks(session)}
    model = compat.DagRun
    going_on = select(model.dag_id, model.run_id).where(model.state.not_in(_ENDED))
    # Their XComs may be gone, after a Clear or `airflow db clean`, while their runs are needed.
    needed = {
        _dag_run_of(Address(dag_id, run_id, "").folder)
        for dag_id, run_id in session.execute(going_on)
    }
    for path in root.fs.glob(f"{root.path.rstrip('/')}/*/*/*/*/{HEAD_SLOTS[0]}"):
        folder = "/".join(path.split("/")[-5:-1])
        if folder not in known and _dag_run_of(folder) not in needed:
            store = url_store(f"{url.rstrip('/')}/{folder}")
            run = RunStores(store, store).open()
            if run and is_expired(run.head, 0.0):
                dag_id, run_id, task_id, _ = (part.partition("=")[2] for part in folder.split("/"))
                yield Address(unquote(dag_id), unquote(run_id), unquote(task_id)), run


def _dag_run_of(folder: str) -> str:
    return folder.partition("/task_id=")[0]
