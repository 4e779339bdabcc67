"""Turns the state of a run into what its task does: return, wait or fail."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from wf_airflow.links.workflow import tab_url
from wf_airflow.options.job import Job
from wf_airflow.state.location import Location
from wf_airflow.state.record import RUN_XCOM, TaskRecord
from wf_airflow.worker.answers import AnswerService
from wf_airflow.worker.exceptions import AirflowExceptions
from wf_airflow.worker.output import fault_in_output
from wf_airflow.worker.progress import wf_run
from wf_airflow.worker.role import Finished, RunRole, Waiting
from wf_airflow.worker.stores import TaskStores
from wf_core import RunStatus, WorkflowExecutionError
from wf_core.platform import Json, Monitor, Session, StopReason, StoredRun, describe_forecast

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskOutcome:
    """Ends one try or wake of a task, and pushes its `wf_run` XCom."""

    ti: Any
    job: Job
    role: RunRole
    stores: TaskStores
    run: StoredRun
    record: TaskRecord
    exceptions: AirflowExceptions
    upstream_runs: Sequence[StoredRun]

    def conclude(self, session: Session, answers: AnswerService) -> Finished | Waiting:
        """Say what the task does next. Raises if it fails."""
        monitor = session.monitor
        output = monitor.result.output if monitor.result else {}
        self._fail_if_run_failed(session)
        self._fail_if_unusable(monitor, output)
        self._skip_if_sampled()
        if self.record.settings.hands_over and monitor.status == RunStatus.INTERRUPTED:
            published = self.publish(location=self._hand_over())
            return Finished(published, published)
        published = self.publish()
        if monitor.status == RunStatus.COMPLETED:
            return Finished(output, published)
        if monitor.has_work_left:
            return Waiting(None, time.time())
        wake_at = min(filter(None, (session.wake_at, answers.next_deadline())), default=None)
        if not monitor.questions():
            return Waiting(None, wake_at)
        log.info("Waiting for answers, which can be given at %s", tab_url(self.ti))
        return Waiting(answers.answers_seen, wake_at)

    def publish(self, status: RunStatus | None = None, location: Location | None = None) -> Json:
        """Push the `wf_run` XCom."""
        published = wf_run(self.run.head, location or self.stores.location, status and str(status))
        heads = [run.head for run in (self.run, *self.upstream_runs)]
        published["earlier_cost"] = sum(head.earlier_cost for head in heads)
        published["total_cost"] = published["cost"] + published["earlier_cost"]
        if self.record.shared.shards:
            published["shards"] = self.record.shared.shards
        self.ti.xcom_push(RUN_XCOM, published)
        return published

    def _hand_over(self) -> Location | None:
        if self.record.settings.successor is None:
            log.warning("The run stops at its question, and no WorkflowResumeSensor carries it on.")
            return None
        return self.stores.hand_over(self.run)

    def _fail_if_run_failed(self, session: Session) -> None:
        error, stop = session.error(), session.monitor.stop
        if error is None or stop is None:
            return
        # The traceback is logged here, masked, and not by way of the exception.
        traceback = session.traceback()
        if traceback:
            log.error("%s", self.stores.privacy.mask(traceback))
        message, shards = str(error), self.role.shard_count
        if stop.reason is StopReason.MAX_COST and shards > 1:
            message += f" That is this shard's part: {shards} divide it."
        if stop.reason is StopReason.MAX_COST:
            arguments = self.stores.address.arguments
            message += f" For this run, use the Workflow tab, or: airflow wf max-cost {arguments} N"
        is_final = stop.is_final or self.exceptions.forbid_retry(session.monitor.failures())
        self._fail(message, retry=not is_final and not self.role.unfinished)

    def _skip_if_sampled(self) -> None:
        """A sample has no output, so the tasks after this one must not run."""
        forecast = self.run.head.forecast
        if forecast is None:
            return
        self.publish()
        for line in describe_forecast(forecast):
            log.info("%s", line)
        raise AirflowSkipException(
            "Only a sample was run. To go on, choose Run all items in the Workflow tab, or run: "
            f"airflow wf run-all {self.stores.address.arguments}"
        )

    def _fail_if_unusable(self, monitor: Monitor, output: Json) -> None:
        """Fail the task of a run that has not failed itself."""
        if self.role.unfinished:
            self._fail(self.role.unfinished, retry=False)
        fault = fault_in_output(output) if self.ti.task.do_xcom_push else None
        if fault:
            self._fail(fault, retry=False)
        count, known = monitor.progress().failures, monitor.failures()
        if self.job.fail_if_items_failed and monitor.result is not None and count:
            self._fail(
                f"The run has finished, but has failed items: {count:,}. A retry or a "
                "Clear repeats those, and the steps after their loop that their results change.",
                retry=len(known) < count or not self.exceptions.are_all_final(known),
            )

    def _fail(self, message: str, *, retry: bool) -> NoReturn:
        self.publish(RunStatus.FAILED)
        error_class = WorkflowExecutionError if retry else AirflowFailException
        raise error_class(self.stores.privacy.mask(message))
