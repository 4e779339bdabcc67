"""Clearing task instances exactly as Airflow's own Clear with "downstream" does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.server.database import RefusedError, task_instance
from wf_airflow.state.address import Address


def with_downstream(session: Session, chosen: Sequence[Address]) -> list[compat.TaskInstance]:
    """These task instances of one DAG run, and those that Airflow would clear with them."""
    dag, dag_run = _dag_of(session, chosen), task_instance(session, chosen[0]).dag_run
    whole = {address.task_id for address in chosen if address.map_index < 0}
    mapped = {(address.task_id, address.map_index) for address in chosen if address.map_index >= 0}
    relatives = compat.find_relevant_relatives(
        whole, mapped, direction="downstream", dag=dag, run_id=dag_run.run_id, session=session
    )
    markers = [*whole, *mapped, *relatives]
    return list(dag.clear(dry_run=True, task_ids=markers, run_id=dag_run.run_id, session=session))


def setups_and_teardowns(session: Session, chosen: Sequence[Address]) -> set[str]:
    tasks = _dag_of(session, chosen).tasks
    return {task.task_id for task in tasks if task.is_setup or task.is_teardown}


def _dag_of(session: Session, chosen: Sequence[Address]) -> Any:
    dag_run = task_instance(session, chosen[0]).dag_run
    dag = compat.DBDagBag(load_op_links=False).get_dag_for_run(dag_run=dag_run, session=session)
    if dag is None or not all(dag.has_task(address.task_id) for address in chosen):
        raise RefusedError(409, f"{chosen[0]} is no longer in its DAG, so it cannot run again.")
    return dag


def clear(session: Session, instances: list[compat.TaskInstance]) -> None:
    latest = compat.resolve_run_on_latest_version(None, instances[0].dag_id, session)
    compat.clear_task_instances(instances, session, run_on_latest_version=latest)
