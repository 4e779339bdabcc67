"""Finding the workflow tasks that a pool would leave `scheduled` for ever."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.links.workflow import WorkflowLink
from wf_airflow.options.budget import DEFAULT_POOL, Budget, is_pooled
from wf_core.platform import Json


@dataclass(frozen=True)
class PoolUser:
    """A task that takes slots of a pool."""

    task: str
    slots: int
    budget: int | None


@dataclass(frozen=True)
class PoolReport:
    """A pool, and the workflow tasks that use it.

    `slots` is None for a pool that is missing, and -1 for one without a limit.
    """

    name: str
    slots: int | None
    counts_deferred: bool
    users: list[PoolUser]
    # The task that takes the fewest slots. It need not be a workflow task.
    smallest: PoolUser

    @property
    def slots_needed(self) -> int:
        return max(user.slots for user in self.users)

    def warning(self) -> str | None:
        """Warn if smaller tasks can keep a larger one waiting.

        Airflow keeps no slots free for a task that waits, whatever its priority.
        """
        largest = max(self.users, key=lambda user: user.slots)
        if self.slots == -1 or largest.slots <= self.smallest.slots:
            return None
        return (
            f"{largest.task} needs {largest.slots} slots at once, and smaller tasks such as "
            f"{self.smallest.task} can keep it waiting, whatever its priority_weight. Give the "
            "tasks of this pool the same number of slots, or give it a pool of its own."
        )

    def faults(self) -> Iterator[str]:
        enough = max(self.slots_needed, self.slots or 0)
        fix = shlex.join(["airflow", "pools", "set", self.name, str(enough), "Workflow calls"])
        for user in self.users:
            if self.slots is None:
                yield f'{user.task} needs the pool "{self.name}", which is missing. Run: {fix}'
            elif 0 <= self.slots < user.slots:
                yield (
                    f'{user.task} needs {user.slots} slots, but the pool "{self.name}" has '
                    f"{self.slots}, so it would never start. Lower its call_budget, or run: {fix}"
                )
            elif self.counts_deferred:
                yield (
                    f'{user.task} would hold slots while it waits, as the pool "{self.name}" '
                    f"counts deferred tasks. Turn include_deferred off: {fix}"
                )


def pool_reports(session: Session) -> list[PoolReport]:
    """Report on each pool that a workflow task uses.

    From the DAGs as Airflow has stored them, so no DAG file is run.
    """
    users, everyone = defaultdict(list), defaultdict(list)
    dag = compat.DagModel
    dag_ids = list(session.scalars(select(dag.dag_id).where(~dag.is_stale)))
    for stored in compat.SerializedDagModel.get_latest_serialized_dags(
        dag_ids=dag_ids, session=session
    ):
        data = stored.data or {}
        for encoded in data["dag"]["tasks"]:
            task: Json = encoded.get("__var", encoded)
            is_ours = WorkflowLink().xcom_key in task.get("_operator_extra_links", {}).values()
            task = {
                **data.get("client_defaults", {}).get("tasks", {}),
                **task,
                **task.get("partial_kwargs", {}),
            }
            pool, slots = task.get("pool") or DEFAULT_POOL, task.get("pool_slots") or 1
            budget = task.get("call_budget")
            if is_ours and budget is None and is_pooled(pool):
                budget = Budget(None, task.get("calls_per_slot") or 1).within(pool, slots)
            everyone[pool].append(PoolUser(f"{stored.dag_id}.{task['task_id']}", slots, budget))
            if is_ours:
                users[pool].append(everyone[pool][-1])
    pools = {pool.pool: pool for pool in compat.Pool.get_pools(session=session)}
    return [
        PoolReport(
            name,
            pools[name].slots if name in pools else None,
            name in pools and pools[name].include_deferred,
            sorted(found, key=lambda user: user.task),
            min(everyone[name], key=lambda user: (user.slots, user.task)),
        )
        for name, found in sorted(users.items())
    ]


def create_pool(session: Session, report: PoolReport) -> None:
    compat.Pool.create_or_update_pool(
        report.name, report.slots_needed, "Workflow calls", include_deferred=False, session=session
    )


def pool_use(session: Session, name: str) -> tuple[int, int] | None:
    """The pool's occupied slots, and all its slots."""
    pool = session.scalar(select(compat.Pool).where(compat.Pool.pool == name))
    return None if pool is None else (pool.occupied_slots(session=session), pool.slots)
