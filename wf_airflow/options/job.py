"""What a workflow task is to run, and how: its options, checked when the DAG file is parsed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import Any, Final, Literal

from wf_airflow.options import config
from wf_airflow.options.budget import Budget
from wf_airflow.options.node_limit import NodeLimit
from wf_airflow.options.plans import document_of, plan_of
from wf_core import Answer, PreparedSubgraph, RunLimits, RunStore, Workflow
from wf_core.platform import (
    Json,
    Plan,
    Reducers,
    Registry,
    RuleError,
    handlers_in,
    is_near_miss,
    record_of,
    require_amount,
    require_count,
    suggest,
)

Document = Workflow | Json | str | os.PathLike[str]
Duration = timedelta | float
Callbacks = Callable[[Any], object] | Sequence[Callable[[Any], object]]

TASK_STATE: Final = "task_state"
XCOM: Final = "xcom"

_CHOICES: Final = {"on_interrupt": ("wait", "stop"), "on_clear": ("restart", "resume")}


@dataclass(kw_only=True, eq=False, repr=False)
class Job:
    """A workflow with its options, as `docs/reference.md` describes them."""

    workflow: Document
    handlers: Registry = ()
    reducers: Reducers | None = None
    subgraphs: Mapping[str, PreparedSubgraph | Document] | None = None
    resources: Mapping[str, Any] = field(default_factory=dict)
    call_budget: int | None = None
    calls_per_slot: int = 1
    node_limits: Mapping[str, NodeLimit] = field(default_factory=dict)
    max_cost: float | None = None
    sample: int | None = None
    max_steps: int = RunLimits.max_steps
    max_retry_wait: float = RunLimits.max_retry_wait
    time_slice: Duration | None = None
    store: str | RunStore = field(default_factory=config.STORE.text)
    xcom_holder: Any = None
    strict: bool = False
    retention: Duration | None = None
    max_repeats: float = field(default_factory=config.MAX_REPEATS.number)
    fail_if_items_failed: bool = False
    on_clear: Literal["restart", "resume"] = "restart"
    on_interrupt: Literal["wait", "stop"] = "wait"
    on_question: Callbacks = ()
    answer_timeout: Duration | None = None
    default_answer: Answer | None = None

    plan: Plan = field(init=False)
    budget: Budget = field(init=False)
    # The sensor or the merge task that carries the run on.
    successor: str | None = field(init=False, default=None)

    def __repr__(self) -> str:
        """Airflow stores this for a mapped task, so it must not vary between parses."""
        return f"<workflow {self.plan.name}>"

    def __deepcopy__(self, _memo: object) -> Job:
        return self

    def check(self, folder: Path) -> None:
        """Compile the workflow. Paths are relative to `folder`."""
        self.budget = Budget(self.call_budget, self.calls_per_slot)
        self.limits(None)
        for name, choices in _CHOICES.items():
            given = getattr(self, name)
            if given not in choices:
                raise ValueError(f"{name} is {given!r}. {suggest(str(given), choices)}")
        for name in ("time_slice", "retention", "answer_timeout", "max_repeats"):
            require_amount(name, seconds(getattr(self, name)) or 0)
        if self.sample is not None:
            require_count("sample", self.sample)
        self._check_store()
        self._check_answering()
        handlers = self.handlers if isinstance(self.handlers, Mapping) else list(self.handlers)
        subgraphs = {
            name: child
            if isinstance(child, PreparedSubgraph)
            else PreparedSubgraph(document_of(child, folder), handlers)
            for name, child in (self.subgraphs or {}).items()
        }
        self.plan = plan_of(self.workflow, folder, handlers, self.reducers, subgraphs)
        self._check_node_limits()

    def limits(self, budget: int | None) -> RunLimits:
        return RunLimits(budget, self.max_steps, self.max_cost, self.max_retry_wait)

    def _check_store(self) -> None:
        store = self.store
        if not isinstance(store, str) and not isinstance(store, RunStore):
            raise ValueError(
                f"store is a {type(store).__name__}. Give a name, a URL as text, or a RunStore."
            )
        if isinstance(store, str) and store not in (TASK_STATE, XCOM) and "://" not in store:
            raise ValueError(
                f'store is "{store}". Use "task_state", "xcom", or a URL such as '
                "file:///mnt/runs or s3://conn@bucket/prefix."
            )
        if self.xcom_holder is not None and store != XCOM:
            raise ValueError('xcom_holder needs store="xcom". Set that, or leave the holder out.')

    def _check_answering(self) -> None:
        if self.default_answer is None:
            return
        if self.answer_timeout is None:
            raise ValueError("default_answer is used at a deadline. Set answer_timeout too.")
        try:
            record_of("", self.default_answer)
        except RuleError as error:
            raise ValueError(f"default_answer is refused: {error}") from None

    def _check_node_limits(self) -> None:
        if not self.node_limits:
            return
        called = self.plan.calls()
        bodies = [plan.body for plan in self.plan.with_subgraphs() if plan.body]
        called += (name for body in bodies for name in handlers_in(body))
        for name, limit in self.node_limits.items():
            # A body may reach handlers that its code does not name. Only a near miss is refused.
            is_unknown = not bodies or any(is_near_miss(name, real) for real in called)
            if name not in called and is_unknown:
                raise ValueError(
                    f'node_limits has "{name}", which no step calls. {suggest(name, called)}'
                )
            if not isinstance(limit, NodeLimit):
                raise ValueError(f'node_limits["{name}"] is {limit!r}. Give a NodeLimit(…).')


OPTION_NAMES: Final = tuple(option.name for option in fields(Job) if option.init)


def seconds(duration: Duration | None) -> float | None:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration
