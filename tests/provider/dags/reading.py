"""DAGs that loop from files to files. A test gives their `source` and `target`."""

from airflow.sdk import DAG, AssetAlias, ObjectStoragePath
from bodies import orders
from probe import FILES, control, folder_of, note, operator
from pydantic import BaseModel

import wf_core as wf
from wf_airflow import WorkflowResumeSensor, sharded_workflow


class Row(BaseModel):
    id: int
    text: str


@wf.node
async def shout(number: int, text: str) -> str:
    context, given = wf.context(), orders()
    if number % given.get("note_every", 1) == 0:
        note(context.platform, step="shout", value=number)
    if number in given.get("refuse", ()):
        raise ValueError(f"refused {number}")
    return text.upper()


@wf.workflow
async def convert(source: str, target: str):
    doubtful = orders().get("doubtful", ())

    async def handle(row: Row) -> Row:
        if row.id in doubtful:
            await wf.ask("check", {"value": row.id})
        return Row(id=row.id, text=await shout(row.id, row.text))

    rows, into = wf.read(source, Row), ObjectStoragePath(target)
    done = await wf.foreach(rows, handle, key="id", max_active=32, on_error="collect", into=into)
    return {"count": done.count, "failed": len(done.failures)}


def paths(context, jinja_env):
    return {name: control(folder_of(context))[name] for name in ("source", "target")}


OPTIONS = {"handlers": [], "workflow_input": paths}

with DAG("converted"):
    operator(convert, outlets=[AssetAlias("converted")], retries=1, **OPTIONS)

with DAG("converted_strictly"):
    operator(convert, fail_if_items_failed=True, store=FILES, **OPTIONS)

with DAG("converted_by_sensor"):
    WorkflowResumeSensor(
        task_id="resume",
        source=operator(convert, on_interrupt="stop", **OPTIONS),
        deferrable=True,
        answer=lambda *_: wf.Answer(),
    )

with DAG("converted_in_shards"):
    sharded_workflow(
        group_id="big",
        workflow=convert,
        workflow_input=paths,
        foreach="handle",
        shards=4,
        store="s3://moto@runs/prefix",
        retries=1,
        retry_delay=0,
    )
