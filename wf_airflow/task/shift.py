"""A shift: one process opens a task's run, drives it as far as it goes, and says how it ends."""

from __future__ import annotations

import asyncio
import logging
import time
import traceback
from dataclasses import replace
from typing import Any, NoReturn

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from wf_airflow import config, internals
from wf_airflow.job import Job, seconds
from wf_airflow.links import WorkflowLink, tab_url
from wf_airflow.node_limits import HandlerGate
from wf_airflow.stores.inbox import Inbox
from wf_airflow.stores.location import Location
from wf_airflow.stores.record import RUN_XCOM, write_intents
from wf_airflow.task.assignment import Assignment, Finished, Waiting
from wf_airflow.task.desk import Desk
from wf_airflow.task.driving import Drive
from wf_airflow.task.lifecycle import open_run
from wf_airflow.task.output import fault_in_output
from wf_airflow.task.places import Places
from wf_airflow.task.reporting import Reporter, log_opening, warn_of_settings, wf_run
from wf_airflow.task.stopping import StopSignal
from wf_core.errors import WorkflowExecutionError
from wf_core.machine.journal import digest_of
from wf_core.runtime.execution import Execution, Past, checked_input
from wf_core.runtime.resources import Resources
from wf_core.storage.format import Head, RunStatus
from wf_core.storage.recorder import Saving
from wf_core.storage.writer import RunWriter
from wf_core.values import Json, decode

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
        self._output_fault: str | None = None

    def work(self) -> Finished | Waiting:
        self._describe_task()
        log_opening(self._record)
        warn_of_settings(self._places.location)
        self._ti.xcom_push(WorkflowLink().xcom_key, tab_url(self._places.address))
        if self._opening.is_done:
            log.info("The run has completed already, so its stored output is returned.")
            return Finished(decode(self._run.attachment("output") or b"{}"), self._publish())
        execution = self._begin()
        self._publish(RunStatus.RUNNING)
        job, privacy = self._job, self._places.privacy
        machine = execution.machine
        desk = Desk(
            job, self._context, self._assignment, machine, self._record, self._inbox, privacy
        )
        reporter = Reporter(machine, self._run.head, self._record, privacy)
        drive = Drive(execution, desk, reporter, self._record, self._stop, seconds(job.time_slice))
        try:
            asyncio.run(
                drive.run(
                    self._gate(),
                    self._resources,
                    job.resources,
                    lambda: self._settle(execution),
                )
            )
        except internals.DeadlockImminentError as error:
            raise WorkflowExecutionError(
                "A handler made a blocking call to Airflow (a hook, a Variable) on the event "
                "loop. Wrap that call in asyncio.to_thread(), or mark the handler threaded."
            ) from error
        reporter.close(self._places.address)
        return self._conclude(execution, desk)

    def _describe_task(self) -> None:
        record, ti, task = self._record, self._ti, self._ti.task
        record.bases = self._assignment.bases
        record.heir = None if self._job.heir == ti.task_id else self._job.heir
        record.hands_over = self._job.on_interrupt == "stop" and not self._assignment.is_sensor
        record.pool, record.pool_slots = task.pool, task.pool_slots
        record.budget = self._job.budget.within(task.pool, task.pool_slots)
        record.answer_timeout = seconds(self._job.answer_timeout)
        record.ti_id, record.try_number, record.max_tries = str(ti.id), ti.try_number, ti.max_tries
        record.closing, record.expires_at, record.undelivered = [], None, False

    def _begin(self) -> Execution:
        """Take the run over, and replay it."""
        job, assignment, run = self._job, self._assignment, self._run
        workflow_input = checked_input(job.plan, self._input())
        run.head.platform = run.head.platform or self._record.as_json()
        writer = RunWriter(run, checks_owner=False)
        past = Past.of_stored(*self._bases, run, failures_stand=bool(assignment.unfinished))
        limits = job.limits(self._record.budget)
        if job.max_cost is not None and assignment.share and assignment.share.count:
            spent = self._bases[0].head.progress.cost
            limits = replace(
                limits, max_cost=spent + max(job.max_cost - spent, 0) / assignment.share.count
            )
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
            writer=writer,
            saving=saving,
        )
        machine = execution.machine
        machine.share = assignment.share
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
        return self._assignment.workflow_input if stored is None else decode(stored)

    def _gate(self) -> HandlerGate:
        shards = (self._assignment.share and self._assignment.share.count) or 1
        limits = {
            name: replace(limit, per_second=limit.per_second and limit.per_second / shards)
            for name, limit in self._job.node_limits.items()
        }
        return HandlerGate(limits, self._job.max_retry_wait)

    def _update(self, head: Head) -> None:
        head.platform = self._record.as_json()

    def _hands_over(self, execution: Execution) -> bool:
        return self._record.hands_over and execution.status == RunStatus.INTERRUPTED

    def _settle(self, execution: Execution) -> None:
        """Put what the task's ending needs into the record, before the last commit."""
        machine, record, status = execution.machine, self._record, execution.status
        if machine.stopped and machine.stopped.kind == "max_repeats":
            record.repeats_shown = _digest(execution)
        if machine.result.output is not None and self._ti.task.do_xcom_push:
            self._output_fault = fault_in_output(machine.result.output)
            record.undelivered = self._output_fault is not None
        keep = seconds(self._job.retention)
        keep = config.RETENTION_DAYS.number() * 86400 if keep is None else keep
        if keep and (status in (RunStatus.COMPLETED, RunStatus.FAILED) or self._stop.since):
            record.expires_at = time.time() + keep

    def _conclude(self, execution: Execution, desk: Desk) -> Finished | Waiting:
        machine = execution.machine
        if self._opening.intents:
            write_intents(self._places.state, [])
        if error := execution.error():
            self._fail(error, retry=machine.stopped is None and not self._assignment.unfinished)
        if message := self._output_fault or self._assignment.unfinished:
            self._fail(WorkflowExecutionError(message), retry=False)
        if self._hands_over(execution):
            summary = self._publish(location=self._places.hand_over(self._run))
            return Finished(summary, summary)
        summary = self._publish()
        if execution.status == RunStatus.COMPLETED:
            return Finished(machine.result.output or {}, summary)
        if machine.scheduler.closed:
            return Waiting(None, time.time())
        if machine.questions():
            log.info("Waiting for answers, which can be given at %s", tab_url(self._places.address))
        times = filter(None, (machine.next_due(), desk.next_deadline()))
        return Waiting(self._inbox.count if machine.questions() else None, min(times, default=None))

    def _fail(self, error: WorkflowExecutionError, *, retry: bool) -> NoReturn:
        """The handler's traceback is logged here, masked, and not by way of the exception."""
        self._publish(RunStatus.FAILED)
        mask = self._places.privacy.mask
        if (cause := error.__cause__) is not None and cause.__traceback__ is not None:
            log.error("%s", mask("".join(traceback.format_exception(cause))))
        raise (WorkflowExecutionError if retry else AirflowFailException)(mask(str(error)))

    def _publish(self, status: RunStatus | None = None, location: Location | None = None) -> Json:
        summary = wf_run(self._run.head, location or self._places.location, status and str(status))
        if self._record.shards:
            summary["shards"] = self._record.shards
        self._ti.xcom_push(RUN_XCOM, summary)
        return summary


def _digest(execution: Execution) -> str:
    workflows = (
        plan.workflow.model_dump_json() for plan in execution.machine.plan.with_subgraphs()
    )
    return digest_of("".join(workflows).encode() + execution.input)
