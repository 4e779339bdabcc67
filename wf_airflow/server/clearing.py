"""Clearing task instances exactly as Airflow's own Clear with "downstream" does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.server.database import RefusedError, addresses_of, lock, task_instance
from wf_airflow.state.address import Address
from wf_airflow.versions import installed


def with_downstream(session: Session, chosen: Sequence[Address]) -> list[Address]:
    """These task instances of one DAG run, and those that Airflow would clear with them."""
    rows = [task_instance(session, address) for address in chosen]
    return addresses_of(session, installed.with_downstream(session, _dag_of(session, chosen), rows))


def setups_and_teardowns(session: Session, chosen: Sequence[Address]) -> set[str]:
    tasks = _dag_of(session, chosen).tasks
    return {task.task_id for task in tasks if task.is_setup or task.is_teardown}


def _dag_of(session: Session, chosen: Sequence[Address]) -> Any:
    dag_run = task_instance(session, chosen[0]).dag_run
    dag = compat.DBDagBag(load_op_links=False).get_dag_for_run(dag_run=dag_run, session=session)
    if dag is None or not all(dag.has_task(address.task_id) for address in chosen):
        raise RefusedError(409, f"{chosen[0]} is no longer in its DAG, so it cannot run again.")
    return dag


def lock_for_clear(session: Session, chosen: Sequence[Address]) -> None:
    installed.lock_for_clear(session, chosen[0].dag_id, chosen[0].run_id)
    for address in chosen:
        lock(session, address)


def clear_with_downstream(session: Session, chosen: Sequence[Address]) -> None:
    rows = [task_instance(session, address) for address in chosen]
    latest = compat.resolve_run_on_latest_version(None, chosen[0].dag_id, session)
    installed.clear(session, _dag_of(session, chosen), rows, latest=latest)
