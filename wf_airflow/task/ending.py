"""How a shift ends: its task returns, waits or fails."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from airflow.sdk.exceptions import AirflowFailException

from wf_airflow.job import Job
from wf_airflow.links import tab_url
from wf_airflow.stores.location import Location
from wf_airflow.stores.record import RUN_XCOM, TaskRecord
from wf_airflow.task.assignment import Assignment, Finished, Waiting
from wf_airflow.task.desk import Desk
from wf_airflow.task.exceptions import AirflowExceptions
from wf_airflow.task.output import fault_in_output
from wf_airflow.task.places import Places
from wf_airflow.task.reporting import wf_run
from wf_core.errors import WorkflowExecutionError
from wf_core.runtime.execution import Execution
from wf_core.storage.format import RunStatus
from wf_core.storage.reader import StoredRun
from wf_core.values import Json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    ti: Any
    job: Job
    assignment: Assignment
    places: Places
    run: StoredRun
    record: TaskRecord
    exceptions: AirflowExceptions

    def conclude(self, execution: Execution, desk: Desk) -> Finished | Waiting:
        machine = execution.machine
        if fault := execution.error():
            # The traceback is logged here, masked, and not by way of the exception.
            if traceback := execution.traceback():
                log.error("%s", self.places.privacy.mask(traceback))
            self._fail(self._explained(fault, execution), retry=self._may_retry(execution))
        output = machine.result.output or {}
        if message := self.assignment.unfinished or (
            self.ti.task.do_xcom_push and fault_in_output(output)
        ):
            self._fail(WorkflowExecutionError(message), retry=False)
        failures, is_whole = len(machine.tally.failures), machine.result.outcome is not None
        if self.job.fail_if_items_failed and is_whole and failures:
            cause = (
                f"The run has finished, but has failed items: {failures:,}. A retry or a Clear "
                "repeats those, and the steps after their loop that their results change."
            )
            self._fail(
                WorkflowExecutionError(cause), retry=not self.exceptions.are_all_final(machine)
            )
        if self.record.hands_over and execution.status == RunStatus.INTERRUPTED:
            published = self.publish(location=self._hand_over())
            return Finished(published, published)
        published = self.publish()
        if execution.status == RunStatus.COMPLETED:
            return Finished(output, published)
        if execution.has_work_left:
            return Waiting(None, time.time())
        wake_at = min(filter(None, (execution.wake_at, desk.next_deadline())), default=None)
        if not machine.questions():
            return Waiting(None, wake_at)
        log.info("Waiting for answers, which can be given at %s", tab_url(self.places.address))
        return Waiting(desk.answers_seen, wake_at)

    def publish(self, status: RunStatus | None = None, location: Location | None = None) -> Json:
        """Push the `wf_run` XCom."""
        published = wf_run(self.run.head, location or self.places.location, status and str(status))
        if self.record.shards:
            published["shards"] = self.record.shards
        self.ti.xcom_push(RUN_XCOM, published)
        return published

    def _hand_over(self) -> Location | None:
        if self.record.heir is None:
            log.warning("The run stops at its question, and no WorkflowResumeSensor carries it on.")
            return None
        return self.places.hand_over(self.run)

    def _may_retry(self, execution: Execution) -> bool:
        if self.assignment.unfinished or self.exceptions.forbid_retry(execution.machine):
            return False
        return execution.machine.stopped is None

    def _explained(self, fault: WorkflowExecutionError, execution: Execution) -> Exception:
        stop, count = execution.machine.stopped, self.assignment.shard_count
        if stop is None or stop.kind != "max_cost" or count == 1:
            return fault
        return WorkflowExecutionError(f"{fault} That is this shard's part: {count} divide it.")

    def _fail(self, error: Exception, *, retry: bool) -> NoReturn:
        self.publish(RunStatus.FAILED)
        message = self.places.privacy.mask(str(error))
        raise (WorkflowExecutionError if retry else AirflowFailException)(message)
