"""The sensor that carries on a run which stopped at a question."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Final

import msgspec
from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue, conf
from airflow.sdk.exceptions import AirflowFailException

from wf_airflow import compat
from wf_airflow.operators.base import JobOperator
from wf_airflow.options import config
from wf_airflow.options.budget import is_pooled
from wf_airflow.options.declaring import (
    JobPartial,
    budget_options,
    naming_task,
    require_same_iterations,
    with_defaults,
)
from wf_airflow.options.job import Job
from wf_airflow.state.address import ENDED_STATES, Address
from wf_airflow.state.location import Location
from wf_airflow.state.record import RUN_XCOM, SEE_SOURCE
from wf_airflow.state.supervisor import OwnState, task_state
from wf_airflow.state.text import TextStore
from wf_airflow.worker.role import Finished, RunRole, Waiting
from wf_core import Answer, InterruptRequest
from wf_core.platform import Json, encode

_SOURCE_INDEX: Final = "wf.source"


class WorkflowResumeSensor(JobOperator, BaseSensorOperator):
    """Waits for the answers that its source's run needs, finishes it, and returns its output.

    The workflow, handlers, budget and pool are the source's. Answers come from `answer`, from the
    routes and pages, or both.

    :param source: A workflow task with `on_interrupt="stop"`.
    :param answer: `answer(interrupt, context)` gives an `Answer`, or None for "not yet".
    :param deferrable: Whether to hold no worker between pokes. With a pool, that is the default.
    :param run: Only for a mapped source: `.partial(source=src).expand(run=src.output)`.
    """

    template_fields: Sequence[str] = ("run",)

    def __init__(
        self,
        *,
        source: Any,
        answer: Callable[[InterruptRequest, Context], Answer | None] | None = None,
        deferrable: bool | None = None,
        run: Any = None,
        **kwargs: Any,
    ) -> None:
        given = {**kwargs, "source": source, "deferrable": deferrable}
        is_declared = isinstance(kwargs.get("job"), Job)
        declared = given if is_declared else _declare(given, is_mapped=False)
        self.source: str = declared.pop("source")
        self.deferrable: bool = declared.pop("deferrable")
        super().__init__(
            **{k: v for k, v in declared.items() if k not in budget_options(declared["job"])}
        )
        self.answer = answer
        self.run = run
        if self.reschedule:
            self.poke_interval = max(self.poke_interval, config.MIN_DEFERRAL_SECONDS.number())
        if not is_declared:
            _set_successor(self.job, self.task_id)
            self.set_upstream(source)
            require_same_iterations(self, self.dag.get_task(self.source))

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        partial = JobPartial.of(super().partial(**_declare(kwargs, is_mapped=True)))
        partial.kwargs |= budget_options(partial.kwargs["job"])
        _set_successor(partial.kwargs["job"], partial.kwargs["task_id"])
        return partial

    def execute(self, context: Context) -> Any:
        return (
            self.wake(context, time.time())
            if self.deferrable
            else BaseSensorOperator.execute(self, context)
        )

    def poke(self, context: Context) -> PokeReturnValue:
        result = self._work(context, lambda: self._role(context))
        return PokeReturnValue(isinstance(result, Finished), getattr(result, "value", None))

    def wake(self, context: Context, started: float, event: object = None) -> Any:
        result = self._work(context, lambda: self._role(context))
        if isinstance(result, Waiting):
            if self.answer is not None:
                result = _no_later_than(result, time.time() + self.poke_interval)
            left = timedelta(seconds=max(started + self.timeout - time.time(), 0.001))
            self._defer(context, result, kwargs={"started": started}, timeout=left)
        return result.value

    def _role(self, context: Context) -> RunRole | Finished | Waiting:
        ti, answer = context["ti"], self.answer
        index = self._source_index(ti)
        if task_state(ti.id, Address.of(ti).beside(self.source, index)) not in ENDED_STATES:
            self.log.info('"%s" is to run again, so this waits for it.', self.source)
            return Waiting(None, time.time())
        wf_run = self._source_run(ti, index)
        location = msgspec.convert(wf_run["location"], Location)
        state = TextStore(OwnState(ti.id))
        if wf_run["status"] == "interrupted":
            state.delete(SEE_SOURCE)
            ask = (lambda question: answer(question, context)) if answer else None
            return RunRole(upstream_runs=[location], is_sensor=True, ask=ask)
        self.log.info('"%s" completed its run without a question.', self.source)
        state.write(SEE_SOURCE, encode(location))
        ti.xcom_push(RUN_XCOM, wf_run)
        return Finished(ti.xcom_pull(self.source, map_indexes=index), wf_run)

    def _source_index(self, ti: Any) -> int:
        """The map index of the source that this sensor carries on.

        It is fixed for each try, as `run` is another index's while a source is run again.
        """
        if ti.map_index < 0:
            return -1
        state = OwnState(ti.id)
        ti_id, index = state.get(_SOURCE_INDEX) or ("", -1)
        if ti_id != str(ti.id):
            # A source that stopped at a question has returned its `wf_run`, with its map index.
            run = self.run if isinstance(self.run, dict) else {}
            is_handed_over = run.get("status") == "interrupted" and "location" in run
            index = run["location"]["map_index"] if is_handed_over else ti.map_index
            state.set(_SOURCE_INDEX, [str(ti.id), index])
        return int(index)

    def _source_run(self, ti: Any, index: int) -> Json:
        wf_run: Json | None = ti.xcom_pull(self.source, key=RUN_XCOM, map_indexes=index)
        if wf_run is None or wf_run["status"] not in ("interrupted", "completed"):
            raise AirflowFailException(
                f'"{self.source}" has handed over no run. Clear it, so that it runs first.'
            )
        return wf_run


def _no_later_than(waiting: Waiting, moment: float) -> Waiting:
    return replace(waiting, wake_at=min(moment, waiting.wake_at or moment))


def _declare(arguments: Mapping[str, Any], *, is_mapped: bool) -> Json:
    """The arguments, with the source's job and pool, and the source as its task id."""
    given = with_defaults(arguments)
    source: Any = getattr(given.get("source"), "operator", given.get("source"))
    source_is_mapped = isinstance(source, compat.MappedOperator)
    job = source.partial_kwargs.get("job") if source_is_mapped else getattr(source, "job", None)
    with naming_task(given):
        if not isinstance(job, Job) or job.on_interrupt != "stop":
            raise ValueError('its source must be a workflow task with on_interrupt="stop".')
        if source_is_mapped != is_mapped:
            raise ValueError(
                "it must be mapped exactly if its source is. For a mapped source, write "
                "WorkflowResumeSensor.partial(source=src, …).expand(run=src.output)."
            )
        pool = arguments.get("pool") or source.pool
        slots = arguments.get("pool_slots") or (source.pool_slots if pool == source.pool else None)
        slots = job.budget.slots_to_reserve(pool, slots)
        deferrable = _defers(given, pool)
    fixed = {"job": job, "source": source.task_id, "pool": pool, "pool_slots": slots}
    return {**arguments, **fixed, "deferrable": deferrable}


def _defers(given: Json, pool: str) -> bool:
    mode, deferrable = given.get("mode"), given.get("deferrable")
    if deferrable is None and mode is None:
        deferrable = is_pooled(pool) or conf.getboolean(
            "operators", "default_deferrable", fallback=False
        )
    if is_pooled(pool) and not deferrable and mode != "reschedule":
        raise ValueError(
            f'in poke mode it would hold its slots of the pool "{pool}" for as long as it waits. '
            'Use deferrable=True or mode="reschedule".'
        )
    return bool(deferrable)


def _set_successor(job: Job, task_id: str) -> None:
    if job.successor not in (None, task_id):
        raise ValueError(
            f'task "{task_id}": "{job.successor}" resumes this source already, and two sensors '
            "would each pay for the rest of its run. Keep one."
        )
    job.successor = task_id
