"""Spreading one concurrent foreach over mapped tasks: a plan, its shards, and their merge."""

from __future__ import annotations

from typing import Any, Final

import msgspec
from airflow.sdk import Context, TaskGroup, TriggerRule
from airflow.sdk.exceptions import AirflowFailException

from wf_airflow.operators.workflow import WorkflowOperator
from wf_airflow.options.declaring import declare, naming_task, with_defaults
from wf_airflow.options.job import TASK_STATE, XCOM, Job
from wf_airflow.state.location import Location
from wf_airflow.state.record import RUN_XCOM
from wf_airflow.worker.role import Finished, RunRole
from wf_core.platform import Json, Shard, require_count

# Arguments that concern the group's start or its result, and so only its first or last task.
_PLAN_ONLY: Final = ("workflow_input", "trigger_rule", "inlets")
_MERGE_ONLY: Final = ("outlets", "on_success_callback", "multiple_outputs", "do_xcom_push")


def sharded_workflow(*, group_id: str, foreach: str, shards: int, **arguments: Any) -> TaskGroup:
    """A task group that gives what one `WorkflowOperator` with these arguments would.

    `<group_id>.plan` runs the workflow up to the loop `foreach`, each of `shards` mapped tasks runs
    a share of its items, and `<group_id>.merge` runs the rest. `group.output` is the output.
    """
    placement = {name: arguments.pop(name, None) for name in ("dag", "task_group")}
    given = with_defaults({**arguments, **placement, "task_id": group_id})
    shared = declare({**arguments, **placement, "task_id": group_id})
    job: Job = shared["job"]
    with naming_task(given):
        require_count("shards", shards)
        _check_sharding(job, foreach)
    del shared["task_id"]
    first: Json = {name: shared.pop(name) for name in _PLAN_ONLY if name in shared}
    last: Json = {name: shared.pop(name) for name in _MERGE_ONLY if name in shared}
    group = ShardedGroup(
        group_id=group_id,
        dag=given["dag"],
        **({"parent_group": placement["task_group"]} if placement["task_group"] else {}),
    )
    shared |= {"dag": given["dag"], "task_group": group, "foreach": foreach}
    plan = WorkflowPlanOperator(**shared | first, task_id="plan", shards=shards)
    shared["plan_id"] = plan.task_id
    shard = WorkflowShardOperator.partial(**shared, task_id="shard").expand(number=plan.output)
    # It runs after a failed shard too, to say which of the failures counts.
    last["trigger_rule"] = TriggerRule.ALL_DONE_MIN_ONE_SUCCESS
    merge = WorkflowMergeOperator(**shared | last, task_id="merge", shard_id=shard.task_id)
    merge.set_upstream([plan, shard])
    job.successor = merge.task_id
    return group


class ShardedGroup(TaskGroup):
    """The plan, the shards and the merge. Its `output` is the workflow's."""

    @property
    def output(self) -> Any:
        merge: Any = self.get_child_by_label("merge")
        return merge.output


def _check_sharding(job: Job, foreach: str) -> None:
    obstacle = job.plan.obstacle_to_sharding(foreach)
    if obstacle:
        raise ValueError(f'"{foreach}" cannot be sharded: {obstacle}')
    if job.store in (TASK_STATE, XCOM) or str(job.store).startswith("memory://"):
        raise ValueError(
            f'the store "{job.store}" cannot carry items between workers. Give one that they all '
            "reach, such as file:///mnt/runs or s3://conn@bucket/prefix."
        )
    if job.on_interrupt != "wait":
        raise ValueError("a shard waits for its own answers. Leave on_interrupt out.")


class WorkflowPlanOperator(WorkflowOperator):
    """Runs the workflow up to the loop, and returns the numbers of the shards."""

    def __init__(self, *, foreach: str, shards: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.foreach = foreach
        self.shards = shards

    def _role(self, context: Context) -> RunRole:
        return RunRole(
            workflow_input=self._given_input(), shard=Shard(self.foreach), shards=self.shards
        )

    def _result(self, result: Finished) -> list[int]:
        return list(range(result.wf_run["shards"]))


class _AfterPlan(WorkflowOperator):
    def __init__(self, *, foreach: str, plan_id: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.foreach = foreach
        self.plan_id = plan_id

    def _plan_run(self, context: Context) -> Json:
        wf_run: Json | None = context["ti"].xcom_pull(self.plan_id, key=RUN_XCOM, map_indexes=-1)
        if wf_run is None or wf_run["status"] != "completed":
            raise AirflowFailException(
                f'"{self.plan_id}" has not completed. Clear the whole group.'
            )
        return wf_run


class WorkflowShardOperator(_AfterPlan):
    """Runs one share of the loop's items."""

    def __init__(self, *, number: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.number = number

    def _role(self, context: Context) -> RunRole:
        plan = self._plan_run(context)
        return RunRole(
            upstream_runs=[_location(plan)], shard=Shard(self.foreach, self.number, plan["shards"])
        )

    def _result(self, result: Finished) -> None:
        return None


class WorkflowMergeOperator(_AfterPlan):
    """Replays all shards, and runs the rest of the workflow."""

    def __init__(self, *, shard_id: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shard_id = shard_id

    def _role(self, context: Context) -> RunRole:
        plan = self._plan_run(context)
        upstream_runs, unfinished = [_location(plan)], []
        for number in range(plan["shards"]):
            shard = context["ti"].xcom_pull(self.shard_id, key=RUN_XCOM, map_indexes=number) or {}
            if shard.get("id") == plan["id"]:
                upstream_runs.append(_location(shard))
            if (shard.get("id"), shard.get("status")) != (plan["id"], "completed"):
                unfinished.append(str(number))
        cause = (
            f'"{self.shard_id}" has not completed at map index {", ".join(unfinished)}, where its '
            "log says why. Fix that, and clear it and this task."
        )
        return RunRole(upstream_runs=upstream_runs, unfinished=cause if unfinished else None)


def _location(wf_run: Json) -> Location:
    return msgspec.convert(wf_run["location"], Location)
