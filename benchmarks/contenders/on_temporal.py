"""Temporal, with activities or local activities. The worker is in this process, with no sandbox."""

import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.runtime import LoggingConfig, Runtime, TelemetryConfig
from temporalio.worker import PollerBehaviorAutoscaling, UnsandboxedWorkflowRunner, Worker

from benchmarks.work import Measure, Trial, in_lanes

_QUIET = Runtime(telemetry=TelemetryConfig(logging=LoggingConfig(filter="ERROR")))


@workflow.defn
class Lane:
    @workflow.run
    async def run(self, numbers: list[int], is_local: bool) -> list[int]:
        execute = workflow.execute_local_activity if is_local else workflow.execute_activity

        async def work(number: int) -> int:
            return await execute("work", number, start_to_close_timeout=timedelta(minutes=1))

        return [await work(await work(await work(number))) - 2 for number in numbers]


async def _run(trial: Trial, *, is_local: bool) -> Measure:
    @activity.defn
    async def work(number: int) -> int:
        return await trial.work(number)

    async def run_lane(numbers: list[int]) -> list[int]:
        return await client.execute_workflow(
            Lane.run, args=[numbers, is_local], id=uuid.uuid4().hex, task_queue=queue
        )

    client, queue = await Client.connect(str(trial.server), runtime=_QUIET), uuid.uuid4().hex
    async with Worker(
        client,
        task_queue=queue,
        workflows=[Lane],
        activities=[work],
        workflow_runner=UnsandboxedWorkflowRunner(),
        workflow_task_poller_behavior=PollerBehaviorAutoscaling(),
        activity_task_poller_behavior=PollerBehaviorAutoscaling(),
    ):
        with trial:
            results = await in_lanes(trial.numbers, run_lane)
    return trial.measure(results)


async def activities(trial: Trial) -> Measure:
    return await _run(trial, is_local=False)


async def local_activities(trial: Trial) -> Measure:
    return await _run(trial, is_local=True)
