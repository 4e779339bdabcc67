"""The DAGs that the benchmarks run on a live Airflow. A run's `conf` gives their sizes."""

import asyncio
import os
import time
from datetime import timedelta

from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
from airflow.sdk import DAG, task

import wf_core as wf
from benchmarks.contenders.ours import fan_out_workflow
from benchmarks.work import text_of
from wf_airflow import WorkflowOperator, WorkflowResumeSensor, sharded_workflow


def numbers(context, jinja_env):
    return {"numbers": list(range(context["dag_run"].conf["size"]))}


async def add_one(payload, _ctx):
    return {"number": payload["number"] + 1}


async def fail_some(payload, ctx):
    if payload["number"] % 100 == 7:
        raise ValueError(f"refused {payload['number']}")
    return await add_one(payload, ctx)


def compute(payload, _ctx):
    """Keeps a core busy, and says when."""
    began = time.time()
    total = sum(range(2_000_000))
    return {"number": {"result": payload["number"] + bool(total), "at": [began, time.time()]}}


with DAG("mapped"):

    @task
    def spread(dag_run):
        return list(range(dag_run.conf["size"]))

    @task
    def work(number):
        return number + 1

    @task
    def run(results):
        return {"results": list(results)}

    run(work.expand(number=spread()))

with DAG("ours"):
    WorkflowOperator(
        task_id="run",
        workflow=fan_out_workflow(),
        handlers={"work": add_one},
        workflow_input=numbers,
    )

with DAG("failing"):
    skipping = fan_out_workflow().model_dump(by_alias=True)
    skipping["nodes"][0]["item_error"] = "skip"
    skipping["edges"].append({"from": "each", "outcome": "completed_with_errors", "to": "__end__"})
    WorkflowOperator(
        task_id="run", workflow=skipping, handlers={"work": fail_some}, workflow_input=numbers
    )


async def take_time(payload, _ctx):
    await asyncio.sleep(0.05)
    return {"number": {"result": payload["number"] + 1, "at": time.time()}}


with DAG("busy"):
    WorkflowOperator(
        task_id="run",
        workflow=fan_out_workflow(),
        handlers={"work": take_time},
        workflow_input=numbers,
        store=f"file://{os.environ['AIRFLOW_HOME']}/runs",
    )


async def review(number):
    return (await wf.ask("check", {"text": text_of(number, 2000)}, draft=number)).payload


@wf.workflow
async def reviews(numbers: list[int]):
    return (await wf.foreach(numbers, review, max_active=32, max_outstanding=100_000)).count


with DAG("asking"):
    # It does not wake for an answer, which would take a core from the server.
    asking = WorkflowOperator(
        task_id="run", workflow=reviews, workflow_input=numbers, on_interrupt="stop"
    )
    later = TimeDeltaSensor(task_id="later", delta=timedelta(days=1), deferrable=True)
    asking >> later >> WorkflowResumeSensor(task_id="resume", source=asking)

for shards in (1, 2):
    with DAG(f"shards_{shards}"):
        sharded_workflow(
            group_id="big",
            workflow=fan_out_workflow(),
            handlers={"work": compute},
            workflow_input=numbers,
            foreach="each",
            shards=shards,
            store=f"file://{os.environ['AIRFLOW_HOME']}/runs",
        )
