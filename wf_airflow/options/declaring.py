"""From a task's arguments to its job and its pool slots, the same way however it is declared."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, TypeVar

import attrs
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import BaseOperator

from wf_airflow import compat
from wf_airflow.options.job import OPTION_NAMES, XCOM, Job
from wf_airflow.versions import installed
from wf_core.platform import InvalidWorkflowError, Json

T = TypeVar("T", BaseOperator, compat.MappedOperator)

_AIRFLOW_RESOURCES: Final = frozenset({"cpus", "ram", "disk", "gpus"})
_HOLDER_MUST_LACK: Final = (
    "inlets",
    "outlets",
    "on_execute_callback",
    "on_success_callback",
)


def with_defaults(arguments: Mapping[str, Any]) -> Json:
    """The arguments over the `default_args` of their task group and DAG, with `dag` filled in."""
    dag = arguments.get("dag") or compat.DagContext.get_current()
    group = arguments.get("task_group") or compat.TaskGroupContext.get_current(dag)
    defaults, _ = compat.get_merged_defaults(
        dag=dag, task_group=group, task_params=None, task_default_args=arguments.get("default_args")
    )
    return {**defaults, **arguments, "dag": dag}


@contextmanager
def naming_task(given: Mapping[str, Any]) -> Iterator[None]:
    """Put the DAG file and the task in front of what is wrong with the task's arguments."""
    try:
        yield
    except ValueError as error:
        file = f"{Path(given['dag'].fileloc).name}, " if given.get("dag") else ""
        kind = InvalidWorkflowError if isinstance(error, InvalidWorkflowError) else ValueError
        raise kind(f'{file}task "{given.get("task_id")}": {error}') from None


def declare(arguments: Mapping[str, Any]) -> Json:
    """The arguments, with the workflow's options folded into `job`, and `pool_slots` set."""
    given = with_defaults(arguments)
    options = {name: given[name] for name in OPTION_NAMES if given.get(name) is not None}
    rest = {name: value for name, value in arguments.items() if name not in OPTION_NAMES}
    rest["resources"] = None
    if is_operator_resources(options.get("resources", {})):
        rest["resources"] = options.pop("resources", None)
    with naming_task(given):
        if "workflow" not in options:
            raise ValueError("it has no workflow. Pass workflow=, which cannot be mapped.")
        job = Job(**options)
        job.check(Path(given["dag"].fileloc).parent if given["dag"] else Path.cwd())
        _check_outlets(job, given)
        _check_holder(job, given)
        slots = job.budget.slots_to_reserve(given.get("pool"), given.get("pool_slots"))
    return {**rest, "job": job, "pool_slots": slots}


def budget_options(job: Job) -> Json:
    """For a mapped task's fixed arguments.

    There Airflow stores them for `airflow wf pools`, and refuses others from `expand_kwargs`.
    """
    return {"call_budget": job.call_budget, "calls_per_slot": job.calls_per_slot}


def is_operator_resources(resources: Any) -> bool:
    """Whether `resources` is Airflow's own argument, and not ours.

    Every operator has an argument of this name, for amounts of CPU and memory.
    """
    return not isinstance(resources, Mapping) or all(
        name in _AIRFLOW_RESOURCES and isinstance(amount, int | float)
        for name, amount in resources.items()
    )


def _check_outlets(job: Job, given: Json) -> None:
    if job.on_interrupt == "stop" and given.get("outlets"):
        raise ValueError(
            'with on_interrupt="stop" it may succeed while its run is unfinished, so outlets '
            "would announce work that is not done. Put them on its WorkflowResumeSensor."
        )


def _check_holder(job: Job, given: Json) -> None:
    holder = job.xcom_holder
    if holder is None:
        if job.store == XCOM and given.get("retries"):
            warnings.warn(
                f'Task "{given.get("task_id")}" has retries and store="xcom", but Airflow wipes a '
                "task's XComs when it retries, so every call would be paid for again. Pass "
                "xcom_holder=EmptyOperator(…), or use the default store.",
                stacklevel=2,
            )
    elif not isinstance(holder, EmptyOperator) or any(
        getattr(holder, n) for n in _HOLDER_MUST_LACK
    ):
        raise ValueError(
            "xcom_holder must be an EmptyOperator with no callbacks, inlets or outlets. Any other "
            "task starts, and Airflow then wipes its XComs."
        )


def refuse_mapped_options(task_id: str, mapped: Any) -> None:
    """Refuse to map anything but the input.

    `mapped` is what `expand` or `expand_kwargs` was given.
    """
    for arguments in mapped if isinstance(mapped, list | tuple) else [mapped]:
        for name in (*OPTION_NAMES, "pool", "pool_slots"):
            if isinstance(arguments, Mapping) and name in arguments:
                raise ValueError(
                    f'task "{task_id}": {name} cannot be mapped, as slots are reserved and the '
                    "workflow is checked before the task is expanded. Pass it to partial()."
                )


@attrs.define(kw_only=True, repr=False)
class JobPartial(compat.OperatorPartial):
    """What `.partial()` gives: only the input can be mapped."""

    @classmethod
    def of(cls, partial: compat.OperatorPartial) -> JobPartial:
        compat.retire(partial)
        return cls(
            operator_class=partial.operator_class, kwargs=partial.kwargs, params=partial.params
        )

    def expand(self, **mapped: Any) -> compat.MappedOperator:
        refuse_mapped_options(self.kwargs["task_id"], mapped)
        return self._linked(super().expand(**mapped))

    def expand_kwargs(self, kwargs: Any, *, strict: bool = True) -> compat.MappedOperator:
        refuse_mapped_options(self.kwargs["task_id"], kwargs)
        return self._linked(super().expand_kwargs(kwargs, strict=strict))

    def _linked(self, task: compat.MappedOperator) -> compat.MappedOperator:
        if self.kwargs["job"].successor == task.task_id and task.dag is not None:
            require_same_iterations(task, task.dag.get_task(self.kwargs["source"]))
        return link_holder(task, self.kwargs["job"])


def link_holder(task: T, job: Job) -> T:
    if job.xcom_holder is not None and job.successor != task.task_id:
        require_same_iterations(task, job.xcom_holder)
        task.set_downstream(job.xcom_holder)
    return task


def require_same_iterations(task: Any, partner: Any) -> None:
    """Two tasks that share a run, such as a sensor and its source, must repeat together."""
    if installed.repeating_group_of(task) is not installed.repeating_group_of(partner):
        raise ValueError(
            f'task "{task.task_id}": it shares its run with "{partner.task_id}", but the two are '
            "not in the same repeating task group. Each iteration has a run of its own, so put "
            "both tasks inside the group, or both outside."
        )
