"""Opens a task's run: it gathers the facts for `resume_rules.py`, and does what that decides."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from wf_airflow.options.job import Job
from wf_airflow.state.actions import PendingAction, read_actions
from wf_airflow.state.record import RUN_XCOM, SharedState, TaskRecord
from wf_airflow.state.supervisor import has_successor_delivered
from wf_airflow.worker.resume_rules import Decision, Facts, Verdict, decide
from wf_airflow.worker.role import RunRole
from wf_airflow.worker.stores import TaskStores, open_to_write
from wf_core import RunStatus
from wf_core.platform import HEAD_SLOTS, DamagedError, Head, StoredRun, StoreError, SubmittedJob

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenedRun:
    """The run to go on with, which may be a new one."""

    run: StoredRun
    shared: SharedState
    decision: Decision
    actions: list[PendingAction]
    # Whether this is the same try as last time, after a deferral or between a sensor's pokes.
    is_wake: bool = False
    # What the replaced run has left at the services of its jobs.
    earlier_jobs: Sequence[SubmittedJob] = ()


def open_run(
    job: Job, ti: Any, stores: TaskStores, role: RunRole, upstream_runs: list[StoredRun]
) -> OpenedRun:
    actions = read_actions(stores.state)
    upstream = upstream_runs[0].head if upstream_runs else None
    run = damage = None
    try:
        run = open_to_write(stores.own)
    except DamagedError as error:
        damage = error
    if run is None:
        facts = Facts(found="damaged" if damage else "nothing", actions=actions)
    else:
        facts = _facts_of(run.head, job, ti, stores, role, upstream, actions)
    decision = decide(facts)
    if damage is not None and decision.verdict is Verdict.REFUSE_DAMAGED:
        raise damage

    done = [action.id for action in actions]
    if run is None or decision.verdict in (Verdict.START_NEW, Verdict.START_WITH_SAME_KEYS):
        run_id = upstream.run_id if upstream else None
        if run is not None and decision.verdict is Verdict.START_WITH_SAME_KEYS:
            log.warning("Airflow wiped the XComs that held this run. Pass xcom_holder to keep it.")
            run_id = run.head.run_id
        if decision.reason:
            log.info("Starting a new run: %s.", decision.reason)
        start_overs = [pending for pending in actions if pending.action == "start_over"]
        is_started_over = bool(start_overs) and not start_overs[-1].uses_cache
        shared = SharedState(role.shards, actions_done=done, is_started_over=is_started_over)
        if start_overs:
            shared.runs_all = start_overs[-1].runs_all
            shared.raised_max_cost = start_overs[-1].max_cost
        if upstream is not None:
            shared.notified_until = TaskRecord.of(upstream).shared.notified_until
        new_run = stores.own.replacing_run(job.plan.name, run_id)
        if facts.is_from_deleted_dag_run:
            new_run.head.earlier_cost, new_run.head.earlier_unpriced = 0.0, 0
            new_run.head.forgotten = []
        return OpenedRun(new_run, shared, decision, actions, earlier_jobs=_jobs_left_by(run))

    record = TaskRecord.of(run.head)
    if decision.verdict is Verdict.REFUSE_CHANGED_STORE:
        raise StoreError(
            f'This run is kept in "{record.settings.location}", but the task now has the store '
            f'"{stores.location}". Set the store back until the run ends, or start it over.'
        )
    shared = replace(record.shared, actions_done=done, closing=[], delivered=False)
    for pending in actions:
        shared.runs_all |= pending.action == "run_all"
        shared.raised_max_cost = pending.max_cost or shared.raised_max_cost
    return OpenedRun(run, shared, decision, actions, record.settings.ti_id == str(ti.id))


def _jobs_left_by(run: StoredRun | None) -> list[SubmittedJob]:
    try:
        return [] if run is None else [job for job in run.jobs() if job.is_left_over]
    except DamagedError:
        log.warning("The old run's list of jobs is damaged, so none of them is cancelled.")
        return []


def _facts_of(
    head: Head,
    job: Job,
    ti: Any,
    stores: TaskStores,
    role: RunRole,
    upstream: Head | None,
    actions: list[PendingAction],
) -> Facts:
    record = TaskRecord.of(head)
    last, shared = record.settings, record.shared
    is_not_a_later_try = last.ti_id != str(ti.id) and ti.try_number <= last.try_number
    is_in_own_xcoms = last.location.kind == "xcom" and last.location.holder is None
    store_has_changed = last.location != stores.location
    return Facts(
        found="completed" if head.status == RunStatus.COMPLETED else "unfinished",
        has_failed_items=head.progress.failures > 0,
        has_output="output" in head.attachments,
        is_delivered=shared.delivered,
        successor_has_completed=upstream is None and _successor_has_completed(job, ti, head),
        is_from_deleted_dag_run=is_not_a_later_try and not stores.state.read(HEAD_SLOTS[0]),
        xcoms_were_wiped=(
            is_in_own_xcoms and (store_has_changed or not stores.own.data.read(HEAD_SLOTS[0]))
        ),
        store_has_changed=store_has_changed,
        actions=[action for action in actions if action.id not in shared.actions_done],
        # Airflow raises `max_tries` on a Clear, and not on a retry. Or it counts the tries anew.
        was_cleared=ti.max_tries != last.max_tries or is_not_a_later_try,
        upstream_has_new_run=upstream is not None and upstream.run_id != head.run_id,
        has_upstream_runs=upstream is not None,
        is_plan_or_shard=role.shard is not None,
        on_clear=job.on_clear,
        fail_if_items_failed=job.fail_if_items_failed,
    )


def _successor_has_completed(job: Job, ti: Any, head: Head) -> bool:
    if job.successor is None:
        return False
    wf_run = ti.xcom_pull(task_ids=job.successor, key=RUN_XCOM, map_indexes=ti.map_index)
    if wf_run is None:
        return has_successor_delivered(ti.id)
    return (wf_run.get("id"), wf_run.get("status")) == (head.run_id, RunStatus.COMPLETED)
