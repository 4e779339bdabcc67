"""What a retry, a Clear, a wake or a person's action means for the run that a task finds."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

from wf_airflow.job import Job
from wf_airflow.stores.record import RUN_XCOM, Intent, TaskRecord, read_intents
from wf_airflow.task.assignment import Assignment
from wf_airflow.task.places import Places
from wf_core.errors import DamagedError, StoreError
from wf_core.journal.keys import ROOT
from wf_core.journal.records import Forgot, Restarted
from wf_core.runtime.execution import replacing_run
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
    """`docs/resuming.md` has these rules as a table."""
    intents = read_intents(places.state)
    base_id = bases[0].head.run_id if bases else None

    def afresh(reason: str | None, run_id: str | None = base_id) -> Opening:
        if reason:
            log.info("Starting a new run: %s.", reason)
        record = TaskRecord(location=places.location, shards=assignment.shards)
        record.intents_done = [intent.id for intent in intents]
        record.notified_until = TaskRecord.of(bases[0].head).notified_until if bases else 0.0
        return Opening(replacing_run(places.own, job.plan.workflow.name, run_id), record, intents)

    try:
        run = places.own.open()
    except DamagedError:
        if _has_start_over(intents):
            return afresh("a start over was asked for")
        raise
    if run is None:
        return afresh(None)

    head, record = run.head, TaskRecord.of(run.head)
    pending = [intent for intent in intents if intent.id not in record.intents_done]
    is_wake = record.ti_id == str(ti.id)
    was_cleared = ti.max_tries != record.max_tries
    is_complete = not pending and _is_complete(job, ti, run, record, assignment)
    has_older_try = not is_wake and ti.try_number <= record.try_number
    reasons_to_start_afresh = {
        "the task whose run it carries on has started one": base_id not in (None, head.run_id),
        "a start over was asked for": _has_start_over(pending),
        "the store holds the run of a deleted DAG run with this id": (
            has_older_try and not places.state.read(HEAD_SLOTS[0])
        ),
        "the task was cleared after its run had completed": (
            is_complete and was_cleared and not bases and job.on_clear == "restart"
        ),
    }
    for reason, holds in reasons_to_start_afresh.items():
        if holds:
            return afresh(reason)
    if _is_wiped(places, record):
        log.warning("Airflow has wiped the XComs that held this run. Pass xcom_holder to keep it.")
        return afresh("its calls are made again, with the same idempotency keys", head.run_id)
    if record.location != places.location:
        raise StoreError(
            f'This run is kept in "{record.location}", but the task now has the store '
            f'"{places.location}". Set the store back until the run ends, or start it over.'
        )
    record.intents_done = [intent.id for intent in intents]
    amendments = [_amendment(intent) for intent in pending if intent.action != "resume"]
    has_failed_items = head.status == RunStatus.COMPLETED and head.progress.failures
    if job.fail_if_items_failed and has_failed_items and not (record.delivered or assignment.shard):
        amendments.append(Forgot([ROOT]))
    is_done = is_complete and not was_cleared and "output" in head.attachments
    return Opening(run, record, intents, amendments, is_wake, is_done)


def _has_start_over(intents: list[Intent]) -> bool:
    return any(intent.action == "start_over" for intent in intents)


def _is_complete(
    job: Job, ti: Any, run: StoredRun, record: TaskRecord, assignment: Assignment
) -> bool:
    """A run that was handed on is complete when the task that took it says so."""
    if run.head.status == RunStatus.COMPLETED and assignment.shard is None:
        return record.delivered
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
