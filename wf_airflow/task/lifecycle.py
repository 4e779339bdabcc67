"""What a retry, a Clear, a wake or a person's action means for the run that a task finds."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

from wf_airflow.job import Job
from wf_airflow.stores.record import RUN_XCOM, Intent, TaskRecord, read_intents
from wf_airflow.task.assignment import Assignment
from wf_airflow.task.places import Places
from wf_core.errors import StoreError
from wf_core.machine.frames import ROOT
from wf_core.machine.journal import Forgot, Restarted
from wf_core.runtime.execution import new_run
from wf_core.storage.format import HEAD_SLOTS, RunStatus
from wf_core.storage.reader import StoredRun

log = logging.getLogger(__name__)


@dataclass
class Opening:
    """The run to go on with, which may be a new one."""

    run: StoredRun
    record: TaskRecord
    intents: list[Intent]
    amendments: list[Forgot | Restarted] = field(default_factory=list)
    is_wake: bool = False
    # The run has completed, and its stored output is the task's result.
    is_done: bool = False


def open_run(
    job: Job, ti: Any, places: Places, assignment: Assignment, bases: list[StoredRun]
) -> Opening:
    intents = read_intents(places.state)
    run_id = bases[0].head.run_id if bases else None

    def afresh(reason: str | None, keeping: str | None = run_id) -> Opening:
        if reason:
            log.info("Starting a new run: %s.", reason)
        run = new_run(places.own, job.plan.workflow.name, keeping)
        record = TaskRecord(location=places.location, intents_done=[i.id for i in intents])
        record.shards = assignment.shards
        return Opening(run, record, intents)

    try:
        run = places.own.open()
    except StoreError:
        if any(intent.action == "start_over" for intent in intents):
            return afresh("a start over was asked for")
        raise
    if run is None:
        return afresh(None)
    head, record = run.head, TaskRecord.of(run.head)
    pending = [intent for intent in intents if intent.id not in record.intents_done]
    is_wake = record.ti_id == str(ti.id)
    if run_id not in (None, head.run_id):
        return afresh(f'"{assignment.bases[0].task_id}" has started one')
    if any(intent.action == "start_over" for intent in pending):
        return afresh("a start over was asked for")
    if not is_wake and ti.try_number <= record.try_number and not places.state.read(HEAD_SLOTS[0]):
        return afresh("the store holds the run of a deleted DAG run with this id")
    is_complete = _is_complete(job, ti, run, record, assignment) and not pending
    if is_complete and not bases and ti.max_tries != record.max_tries and job.on_clear == "restart":
        return afresh("the task was cleared after its run had completed")
    if _is_wiped(places, record):
        log.warning("Airflow has wiped the XComs that held this run. Pass xcom_holder to keep it.")
        return afresh("its calls are made again, with the same idempotency keys", head.run_id)
    if record.location != places.location:
        raise StoreError(
            f'This run is kept in "{record.location}", but the task now has the store '
            f'"{places.location}". Set the store back until the run ends, or start it over.'
        )
    record.intents_done = [intent.id for intent in intents]
    is_done = is_complete and "output" in head.attachments and ti.max_tries == record.max_tries
    return Opening(run, record, intents, list(map(_amendment, pending)), is_wake, is_done)


def _is_complete(
    job: Job, ti: Any, run: StoredRun, record: TaskRecord, assignment: Assignment
) -> bool:
    """A run that was handed on is complete when the task that took it says so."""
    if run.head.status == RunStatus.COMPLETED and assignment.share is None:
        return not record.undelivered
    if job.heir is None or assignment.bases:
        return False
    heirs = ti.xcom_pull(task_ids=job.heir, key=RUN_XCOM, map_indexes=ti.map_index) or {}
    return heirs.get("id") == run.head.run_id and heirs.get("status") == RunStatus.COMPLETED


def _is_wiped(places: Places, record: TaskRecord) -> bool:
    is_fragile = record.location.kind == "xcom" and record.location.holder is None
    return is_fragile and (
        record.location != places.location or not places.own.data.read(HEAD_SLOTS[0])
    )


def _amendment(intent: Intent) -> Forgot | Restarted:
    return (
        Forgot([ROOT]) if intent.action == "retry_failed" else Restarted(intent.frames, intent.id)
    )
