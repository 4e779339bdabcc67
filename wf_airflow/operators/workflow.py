"""The operator that runs a workflow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from airflow.sdk import Context

from wf_airflow.operators.base import JobOperator
from wf_airflow.options.declaring import (
    JobPartial,
    budget_options,
    declare,
    is_operator_resources,
    link_holder,
)
from wf_airflow.options.job import OPTION_NAMES, Callbacks, Document, Duration, Job
from wf_airflow.options.node_limit import NodeLimit
from wf_airflow.worker.role import Finished, RunRole, Waiting
from wf_core import Answer, PreparedSubgraph, RunStore
from wf_core.platform import Reducers, Registry, shown_input


class WorkflowOperator(JobOperator):
    """Runs a workflow inside one task, and returns its output.

    The run is stored as it goes, so a retry, a Clear or a wake repeats no recorded call. An option
    that is None has its default; `docs/reference.md` lists them all.

    :param workflow: A `Workflow`, a dict, or a JSON or YAML path relative to the DAG file.
    :param handlers: `@node` functions, or `{name: function}`.
    :param workflow_input: The input. It takes templates and upstream outputs, and can be mapped.
    :param resources: Context managers by name, entered once for all calls: `ctx.resources`.
    :param call_budget: How many calls may be in flight. With a `pool`, it reserves the slots.
    :param sample: Run so many items, forecast the cost of all, and then skip the task.
    :param store: `"task_state"`, `"xcom"`, an object-storage URL, or a `RunStore`.
    :param fail_if_items_failed: Finish every item, then fail the task if any of them failed.
    :param on_interrupt: `"wait"` for answers, or `"stop"` and leave them to a sensor.
    """

    template_fields: Sequence[str] = ("workflow_input",)
    template_fields_renderers = {"workflow_input": "json"}

    def __init__(
        self,
        *,
        workflow: Document | None = None,
        handlers: Registry | None = None,
        workflow_input: Any = None,
        reducers: Reducers | None = None,
        subgraphs: Mapping[str, PreparedSubgraph | Document] | None = None,
        resources: Mapping[str, Any] | None = None,
        call_budget: int | None = None,
        calls_per_slot: int | None = None,
        node_limits: Mapping[str, NodeLimit] | None = None,
        time_slice: Duration | None = None,
        max_cost: float | None = None,
        sample: int | None = None,
        max_steps: int | None = None,
        max_retry_wait: float | None = None,
        store: str | RunStore | None = None,
        xcom_holder: Any = None,
        strict: bool | None = None,
        retention: Duration | None = None,
        max_repeats: int | None = None,
        fail_if_items_failed: bool | None = None,
        on_clear: Literal["restart", "resume"] | None = None,
        on_interrupt: Literal["wait", "stop"] | None = None,
        on_question: Callbacks | None = None,
        answer_timeout: Duration | None = None,
        default_answer: Answer | None = None,
        **kwargs: Any,
    ) -> None:
        given = locals()
        is_declared = isinstance(kwargs.get("job"), Job)
        if is_declared:
            kwargs["resources"] = resources if is_operator_resources(resources) else None
        else:
            kwargs = declare({name: given[name] for name in OPTION_NAMES} | kwargs)
        super().__init__(**kwargs)
        self.workflow_input = workflow_input
        self._whole_input: Any = None
        if not is_declared:
            link_holder(self, self.job)

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        """Begin a mapped task.

        Airflow fixes a mapped task's slots before `__init__` runs, so they are set here.
        """
        declared = kwargs if "job" in kwargs else declare(kwargs)
        return JobPartial.of(super().partial(**declared, **budget_options(declared["job"])))

    def _do_render_template_fields(self, parent: Any, *args: Any, **kwargs: Any) -> None:
        """Airflow stores and shows what is rendered, so the hidden fields are taken out of that.

        For a mapped task, this is the only method of ours that Airflow calls to render.
        """
        super()._do_render_template_fields(parent, *args, **kwargs)
        if parent is not self or not self.job.plan.hidden or self._whole_input is not None:
            return
        self._whole_input = self._given_input()
        self._replace_rendered_input(shown_input(self.job.plan, self._whole_input))

    def _rendered_input(self) -> Any:
        return self.workflow_input

    def _replace_rendered_input(self, shown: Any) -> None:
        self.workflow_input = shown

    def _given_input(self) -> Any:
        return self._rendered_input() if self._whole_input is None else self._whole_input

    def execute(self, context: Context) -> Any:
        return self.wake(context)

    def wake(self, context: Context, event: object = None) -> Any:
        result = self._work(context, lambda: self._role(context))
        if isinstance(result, Waiting):
            self._defer(context, result)
        return self._result(result)

    def _role(self, context: Context) -> RunRole:
        return RunRole(workflow_input=self._given_input())

    def _result(self, result: Finished) -> Any:
        return result.value
