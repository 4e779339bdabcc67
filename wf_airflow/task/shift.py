"""A shift: one process opens a task's run and drives it as far as it goes."""

from __future__ import annotations

import logging
import time
from dataclasses import replace
from functools import partial
from typing import Any

from airflow.sdk import Context

from wf_airflow import config
from wf_airflow.job import Job, seconds
from wf_airflow.links import WorkflowLink, tab_url
from wf_airflow.node_limits import HandlerGate
from wf_airflow.stores.inbox import BELL_XCOM, Inbox
from wf_airflow.stores.record import write_intents
from wf_airflow.stores.worker import XComs
from wf_airflow.task.assignment import Assignment, Finished, Waiting
from wf_airflow.task.desk import Desk
from wf_airflow.task.driving import Drive
from wf_airflow.task.ending import Ending
from wf_airflow.task.exceptions import AirflowExceptions
from wf_airflow.task.lifecycle import open_run
from wf_airflow.task.places import Places
from wf_airflow.task.reporting import Reporter, log_opening, warn_of_settings
from wf_airflow.task.stopping import StopSignal
from wf_core.journal.keys import digest_of
from wf_core.runtime.event_loop import run_on_own_loop
from wf_core.runtime.execution import Execution, Past, checked_input
from wf_core.runtime.resources import Resources
from wf_core.storage.format import Head, RunStatus
from wf_core.storage.recorder import Saving
from wf_core.storage.writer import RunWriter
from wf_core.values import decode, unpack

log = logging.getLogger(__name__)


class Shift:
    """It calls Airflow's SDK throughout, so it belongs off the main thread."""

    def __init__(
        self, job: Job, context: Context, assignment: Assignment, stop: StopSignal
    ) -> None:
        self._job = job
        self._context = context
        self._ti: Any = context["ti"]
        self._assignment = assignment
        self._stop = stop
        self._places = places = Places(job, context, is_sensor=assignment.is_sensor)
        self._bases = [places.base(location) for location in assignment.bases]
        self._opening = open_run(job, self._ti, places, assignment, self._bases)
        self._run, self._record = self._opening.run, self._opening.record
        self._inbox = Inbox(places.state, self._run.head.run_id)
        self._resources = Resources()
        self._exceptions = AirflowExceptions()
        default, own = config.RETENTION_DAYS.number() * 86400, seconds(self._job.retention)
        self._retention = default if own is None else own
        self._is_waiting = False

    def work(self) -> Finished | Waiting:
        ending = Ending(
            self._ti,
            self._job,
            self._assignment,
            self._places,
            self._run,
            self._record,
            self._exceptions,
        )
        self._describe_task()
        log_opening(self._record)
        warn_of_settings(self._places.location)
        self._push_plain_xcoms()
        if self._opening.is_done:
            log.info("The run has completed already, so its stored output is returned.")
            return Finished(decode(self._run.attachment("output") or b"{}"), ending.publish())
        execution = self._begin()
        ending.publish(RunStatus.RUNNING)
        desk = self._drive(execution)
        if self._opening.intents:
            write_intents(self._places.state, [])
        result = ending.conclude(execution, desk)
        self._note_delivery(execution)
        return result

    def _push_plain_xcoms(self) -> None:
        """The server and the trigger read these from the database, whatever the XCom backend."""
        xcoms = XComs(self._places.address)
        xcoms.set(WorkflowLink().xcom_key, tab_url(self._places.address))
        # Airflow logs an error each time that the trigger looks for an XCom that is not there.
        # The inbox is read after this, so an answer that has come already is not missed.
        steps = (step for plan in self._job.plan.with_subgraphs() for step in plan.steps.values())
        if not self._opening.is_wake and any(step.type == "interrupt" for step in steps):
            xcoms.set(BELL_XCOM, 0)

    def _drive(self, execution: Execution) -> Desk:
        job, record, head, privacy = self._job, self._record, self._run.head, self._places.privacy
        machine = execution.machine
        counted = [
            run.head.progress for run in ([self._run] if head.progress.items else self._bases)
        ]
        desk = Desk(job, self._context, self._assignment, machine, record, self._inbox, privacy)
        reporter = Reporter(machine, head, record, privacy, counted)
        drive = Drive(
            execution,
            desk,
            reporter,
            record,
            self._stop,
            seconds(job.time_slice),
            self._places.address,
        )
        settle = partial(self._settle, execution)
        run_on_own_loop(drive.run(self._gate(), self._resources, job.resources, settle))
        reporter.close(self._places.address)
        return desk

    def _describe_task(self) -> None:
        record, ti, task = self._record, self._ti, self._ti.task
        record.bases = self._assignment.bases
        record.heir = None if self._job.heir == ti.task_id else self._job.heir
        record.hands_over = self._job.on_interrupt == "stop" and not self._assignment.is_sensor
        record.pool, record.pool_slots = task.pool, task.pool_slots
        record.budget = self._job.budget.within(task.pool, task.pool_slots)
        record.answer_timeout = seconds(self._job.answer_timeout)
        record.ti_id, record.try_number, record.max_tries = str(ti.id), ti.try_number, ti.max_tries
        record.retention = self._retention
        record.closing, record.delivered = [], False

    def _begin(self) -> Execution:
        """Take the run over, and replay it."""
        job, assignment, run = self._job, self._assignment, self._run
        workflow_input = checked_input(job.plan, self._input())
        run.head.platform = run.head.platform or self._record.as_json()
        writer = RunWriter(run)
        past = Past.of_stored(*self._bases, run, failures_stand=bool(assignment.unfinished))
        limits = job.limits(self._record.budget)
        if job.max_cost is not None and assignment.shard_count > 1:
            spent = self._bases[0].head.progress.cost
            part = max(job.max_cost - spent, 0) / assignment.shard_count
            limits = replace(limits, max_cost=spent + part)
        saving = Saving(
            job.strict, self._places.patience, f"try {self._ti.try_number}", self._update
        )
        execution = Execution(
            job.plan,
            workflow_input,
            past,
            limits,
            platform=self._context,
            resources=self._resources,
            interpret=self._exceptions.interpret,
            writer=writer,
            saving=saving,
        )
        machine = execution.machine
        machine.shard, machine.mask = assignment.shard, self._places.privacy.mask
        if self._record.repeats_shown is None or self._record.repeats_shown != _digest(execution):
            machine.max_repeats = int(job.max_repeats)
        if assignment.unfinished:
            machine.stop()
        for amendment in self._opening.amendments:
            machine.amend(amendment)
        for answer in self._inbox.read_new():
            machine.answer(answer)
        execution.replay()
        return execution

    def _input(self) -> Any:
        """Templates are rendered again at each wake, so there the stored input is used."""
        holders = self._bases[:1] or ([self._run] if self._opening.is_wake else [])
        stored = holders[0].attachment("input") if holders else None
        return self._assignment.workflow_input if stored is None else unpack(stored)

    def _gate(self) -> HandlerGate:
        shards = self._assignment.shard_count
        limits = {
            name: replace(limit, per_second=limit.per_second and limit.per_second / shards)
            for name, limit in self._job.node_limits.items()
        }
        gate = HandlerGate(limits, self._job.limits(None).max_retry_wait)
        for name, until in self._record.pauses.items():
            gate.pause(name, until - time.time())
        return gate

    def _update(self, head: Head) -> None:
        """Each commit has an expiry, as a killed task writes no last one. A wait has none."""
        expires = self._retention and not self._is_waiting
        self._record.expires_at = time.time() + self._retention if expires else None
        head.platform = self._record.as_json()

    def _settle(self, execution: Execution) -> None:
        """Put how the run stands into the record, before the last commit."""
        stopped = execution.machine.stopped
        if stopped and stopped.kind == "max_repeats":
            self._record.repeats_shown = _digest(execution)
        has_ended = execution.status in (RunStatus.COMPLETED, RunStatus.FAILED)
        self._is_waiting = not has_ended and not self._stop.since

    def _note_delivery(self, execution: Execution) -> None:
        if execution.status == RunStatus.COMPLETED and execution.writer and not self._stop.since:
            self._record.delivered = True
            self._update(self._run.head)
            execution.writer.commit_last()


def _digest(execution: Execution) -> str:
    workflows = (
        plan.workflow.model_dump_json() for plan in execution.machine.plan.with_subgraphs()
    )
    return digest_of("".join(workflows).encode() + execution.input)
