"""The `@task.workflow` decorator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def workflow_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """Make an `async def` a workflow task, whose arguments are the workflow's input.

    It takes the options of `WorkflowOperator`. Airflow loads this module for every decorator that
    it lists, so the engine is imported only on use.
    """
    from wf_airflow.decorators.workflow import WorkflowTask

    if python_callable is None:
        return lambda function: WorkflowTask.of(function, kwargs)
    return WorkflowTask.of(python_callable, kwargs)
