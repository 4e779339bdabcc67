"""DAGs whose runs are compared, added up and forgotten."""

import asyncio
import os
from datetime import UTC, datetime, timedelta

import httpx
from airflow.sdk import DAG, Variable
from bodies import orders
from probe import FILES, note, operator
from storing import each_store

import wf_core as wf
from wf_airflow import WorkflowResumeSensor, sharded_workflow


def customers(context, jinja_env):
    rows = context["dag_run"].conf.get("customers", {})
    return {"rows": [{"id": name, "note": text} for name, text in rows.items()]}


@wf.node(cache=timedelta(days=1), version="first prompt")
async def rate(text: str) -> dict[str, str]:
    note(wf.context().platform, step="rate", value=text)
    wf.context().charge(0.25, tokens=100)
    if "bad" in text:
        raise ValueError(f"cannot rate {text}")
    return {"mood": text.split()[0], "summary": f"It says: {text}"}


async def handle(row: dict[str, str]) -> dict[str, str]:
    rating = await rate(row["note"])
    if orders().get("asks"):
        return (await wf.ask("check", row, draft=rating)).payload
    return rating


@wf.workflow
async def rated(rows: list[dict[str, str]]):
    done = await wf.foreach(rows, handle, key="id", max_active=8, on_error="collect")
    return [each["summary"] for each in done.results]


GIVEN = {"handlers": [], "workflow_input": customers}

for name in ("rated", "rated_too", "rated_in_browser"):
    with DAG(name):
        operator(rated, **GIVEN)

for name in ("xcom", "task_state", "file", "own"):
    with DAG(f"rated_in_{name}"):
        operator(rated, **GIVEN, **each_store()[name])

with DAG("rated_by_sensor"):
    source = operator(rated, on_interrupt="stop", **GIVEN)
    WorkflowResumeSensor(task_id="resume", source=source, deferrable=True)

with DAG("rated_in_shards"):
    sharded_workflow(
        group_id="big", workflow=rated, foreach="handle", shards=2, store=FILES, **GIVEN
    )


@wf.workflow
async def many_items(count: int):
    return (await wf.foreach(range(count), lambda n: asyncio.sleep(0, n), name="each")).count


with DAG("many_items"):
    operator(many_items, handlers=[], workflow_input=lambda context, **_: context["dag_run"].conf)


def open_client():
    port = Variable.get("billing_port")
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False)


@wf.node
async def buy(number: int) -> int:
    ctx = wf.context()
    body = {"pid": os.getpid(), "key": ctx.idempotency_key, "number": number}
    bill = (await ctx.resources["api"].post("/", json=body)).json()
    ctx.charge(bill["price"], tokens=bill["tokens"])
    if number == 3:
        raise ValueError("paid, and of no use")
    return number


@wf.workflow
async def billed():
    return (await wf.foreach(range(40), buy, max_active=4, on_error="collect")).count


BILLED = {"store": FILES, "resources": {"api": open_client}, "retention": 1, "retries": 1}
WEEK = {
    "start_date": datetime(2026, 1, 1, tzinfo=UTC),
    "end_date": datetime(2026, 1, 7, tzinfo=UTC),
}

with DAG("billed", schedule="@daily", **WEEK):
    operator(billed, handlers=[], workflow_input={}, **BILLED)

with DAG("billed_sample"):
    operator(billed, handlers=[], workflow_input={}, sample=5, **BILLED)

with DAG("billed_shards"):
    sharded_workflow(group_id="big", workflow=billed, foreach="buy", shards=2, **BILLED)
