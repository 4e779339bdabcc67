"""A body as a TaskFlow task."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory

import wf_core
from wf_airflow.operators.workflow import WorkflowOperator
from wf_airflow.options.declaring import budget_options, declare, link_holder
from wf_core.platform import Json


class _WorkflowDecoratedOperator(DecoratedOperator, WorkflowOperator):
    custom_operator_name = "@task.workflow"
    template_fields: Sequence[str] = DecoratedOperator.template_fields
    template_fields_renderers = DecoratedOperator.template_fields_renderers

    def _rendered_input(self) -> Any:
        bound = inspect.signature(self.python_callable).bind(*self.op_args, **self.op_kwargs)
        return dict(bound.arguments)

    def _replace_rendered_input(self, shown: Any) -> None:
        self.op_args, self.op_kwargs = (), shown


@dataclass(frozen=True)
class WorkflowTask:
    """What `@task.workflow` gives.

    Has the methods of any TaskFlow task.

    A task's slots follow from its DAG's `default_args` too, so they are worked out when it is
    called or expanded, and only then is Airflow's own decorator made.
    """

    function: Callable[..., Any]
    options: Json
    fixed: Json = field(default_factory=dict)

    @classmethod
    def of(cls, function: Callable[..., Any], options: Json) -> Self:
        made = wf_core.workflow(function)
        return cls(function, {"task_id": function.__name__, **options, "workflow": made})

    @property
    def workflow(self) -> Any:
        """The workflow alone, to test without Airflow."""
        return self.options["workflow"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._add(lambda task: task(*args, **self.fixed, **kwargs))

    def override(self, **options: Any) -> Self:
        return replace(self, options=self.options | options)

    def partial(self, **arguments: Any) -> Self:
        return replace(self, fixed=self.fixed | arguments)

    def expand(self, **arguments: Any) -> Any:
        return self._add(lambda task: task.partial(**self.fixed).expand(**arguments))

    def expand_kwargs(self, arguments: Any, *, strict: bool = True) -> Any:
        return self._add(
            lambda task: task.partial(**self.fixed).expand_kwargs(arguments, strict=strict)
        )

    def _add(self, use: Callable[[Any], Any]) -> Any:
        declared = declare(self.options)
        job = declared["job"]
        output = use(
            task_decorator_factory(
                self.function,
                decorated_operator_class=_WorkflowDecoratedOperator,
                **budget_options(job),
                **declared,
            )
        )
        link_holder(output.operator, job)
        return output
