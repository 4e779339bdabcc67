"""DAGs whose workflows are plain Python."""

import asyncio
import json
from datetime import timedelta

from airflow.sdk import DAG, Connection, Variable, get_current_context, task
from probe import AT_ONCE, FILES, control, folder_of, items, operator
from probe import work as probe_work
from pydantic import BaseModel

import wf_core as wf
from wf_airflow import WorkflowResumeSensor, sharded_workflow


def orders():
    return control(folder_of(get_current_context()))


def handler(name):
    @wf.node(name=name)
    async def call(value: int) -> int:
        return (await probe_work({"value": value}, wf.context()))["value"]

    return call


first, second, third, added, opening, closing = map(
    handler, ["first", "second", "third", "added", "opening", "closing"]
)


class Label(BaseModel):
    value: int
    note: str


async def handle(number):
    await first(number)
    await second(number)
    if number in orders().get("doubtful", ()):
        draft = Label(value=number, note="a draft")
        number = (await wf.ask("label", {"value": number}, draft=draft)).payload.value
    await wf.wait(orders().get("wait", 0))
    return await third(number)


@wf.workflow
async def labelled(items: list[int]):
    await opening(-1)
    on_error = orders().get("on_error", "fail")
    done = await wf.foreach(items, handle, max_active=64, on_error=on_error)
    await closing(-2)
    return {"seen": done.results, "failed": [failure["item"] for failure in done.failures]}


def single(dag_id, **options):
    with DAG(dag_id) as dag:
        operator(labelled, handlers=[], **options)
    return dag


body = single("body")
body_strict = single("body_strict", call_budget=64, strict=True, retries=2)
body_sliced = single("body_sliced", call_budget=2, time_slice=0.15)
body_pooled = single("body_pooled", pool="small", call_budget=2)
body_deadline = single("body_deadline", answer_timeout=timedelta(seconds=0.2))

with DAG("body_sensed"):
    source = operator(labelled, handlers=[], on_interrupt="stop")
    WorkflowResumeSensor(
        task_id="resume",
        source=source,
        deferrable=True,
        answer=lambda question, _: wf.Answer(payload={"value": 100}),
    )

with DAG("body_sharded"):
    sharded_workflow(
        group_id="big",
        workflow=labelled,
        workflow_input=items,
        foreach="handle",
        shards=2,
        store=FILES,
        call_budget=16,
        **AT_ONCE,
    )

with DAG("body_beside_shards"):

    @wf.workflow
    async def beside(items: list[int]):
        async def chain():
            return await closing(await opening(-1) - 1)

        done, last = await asyncio.gather(wf.foreach(items, first, max_active=2), chain())
        return {"seen": [*done.results, last]}

    sharded_workflow(
        group_id="big", workflow=beside, workflow_input=items, foreach="call", shards=2, store=FILES
    )

with DAG("body_tasks"):

    @task.workflow(call_budget=4)
    async def scaled(numbers: list[int], scale: int = 2) -> dict[str, list[int]]:
        return {"all": [scale * number for number in await asyncio.gather(*map(first, numbers))]}

    scaled([1, 2])
    scaled.override(task_id="mapped").partial(scale=3).expand(numbers=[[1], [2, 3]])

with DAG("body_reading"):

    @task.workflow(call_budget=8)
    async def run():
        async def read(number):
            blocking = json.loads(Variable.get("settings"))["scale"]
            connection = await Connection.async_get("service")
            return await first(number * blocking) + connection.port

        return (await wf.foreach(range(20), read, max_active=8)).results

    run()
