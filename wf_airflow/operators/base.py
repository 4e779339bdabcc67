"""What the operator and the sensor have in common."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NoReturn

from airflow.sdk import BaseOperator, Context
from msgspec.structs import astuple

from wf_airflow.links.workflow import WorkflowLink
from wf_airflow.options import config
from wf_airflow.options.job import Job
from wf_airflow.state.address import Address
from wf_airflow.state.supervisor import restore_run
from wf_airflow.worker.role import Finished, RunRole, Waiting
from wf_airflow.worker.signals import StopSignal, off_main_thread


class JobOperator(BaseOperator):
    """The base of every task that runs a workflow. It runs the job, and defers when that waits."""

    operator_extra_links = (WorkflowLink(),)
    ui_color = "#e3f2fd"

    def __init__(self, *, job: Job, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job = job
        self._stop = StopSignal()

    @property
    def call_budget(self) -> int | None:
        return self.job.budget.within(self.pool, self.pool_slots)

    @classmethod
    def get_serialized_fields(cls) -> frozenset[str]:
        """The fields that Airflow stores with the DAG.

        The budget is stored with the DAG, for `airflow wf pools`.
        """
        inherited = super().get_serialized_fields()  # type: ignore[no-untyped-call]
        return frozenset({*inherited, "call_budget"})

    def on_kill(self) -> None:
        self._stop.has_sigterm = True
        self._stop.set()

    def _work(
        self, context: Context, get_role: Callable[[], RunRole | Finished | Waiting]
    ) -> Finished | Waiting:
        # Parsing a DAG file needs none of the runtime.
        from wf_airflow.worker.asset_events import add_figures
        from wf_airflow.worker.runner import TaskRunner

        def work() -> Finished | Waiting:
            restore_run(context["ti"], context["dag_run"])
            result = get_role()
            if isinstance(result, RunRole):
                result = TaskRunner(self.job, context, result, self._stop).run()
            if isinstance(result, Finished):
                add_figures(context, self.outlets, result.wf_run)
            return result

        return off_main_thread(work, self._stop)

    def _defer(self, context: Context, waiting: Waiting, **options: Any) -> NoReturn:
        from wf_airflow.triggers.required_action import open_request
        from wf_airflow.triggers.wake import WorkflowTrigger

        ti = context["ti"]
        if waiting.answers_seen is not None:
            off_main_thread(lambda: open_request(ti), self._stop)
        trigger = WorkflowTrigger(
            ti_id=str(ti.id),
            address=list(astuple(Address.of(ti))),
            not_before=time.time() + config.MIN_DEFERRAL_SECONDS.number(),
            answers_seen=waiting.answers_seen,
            wake_at=waiting.wake_at,
        )
        self.defer(trigger=trigger, method_name="wake", **options)
