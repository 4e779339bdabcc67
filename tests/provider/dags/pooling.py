"""DAGs whose Airflow tasks share pools, or shard a loop."""

import httpx
from airflow.sdk import DAG, task
from probe import (
    AT_ONCE,
    FILES,
    control,
    fan_out,
    folder_of,
    items,
    note,
    operator,
    reviewed,
    single,
    work,
)

from tests.support.documents import call, document, loop
from wf_airflow import WorkflowOperator, sharded_workflow
from wf_core import RateLimit, RetryAfter, context, foreach, node


async def request(payload, ctx):
    await ctx.resources["http"].get(control(folder_of(ctx.platform))["url"])
    return payload


def client():
    return httpx.AsyncClient(trust_env=False, timeout=60)


with DAG("sharing", default_args={"call_budget": 4, "pool": "eight"}):
    options = {"handlers": {"work": request}, "resources": {"http": client}}
    for number in range(3):
        operator(fan_out(), f"plain_{number}", **options)
    WorkflowOperator.partial(task_id="mapped", workflow=fan_out(), **options).expand(
        workflow_input=[{"items": list(range(16))}] * 3
    )

sliced = single("sliced", fan_out(), pool="small", call_budget=2, time_slice=4, retries=1)
sliced_briefly = single("sliced_briefly", fan_out(), call_budget=2, time_slice=0.15)
urgent = single("urgent", fan_out(), pool="small", call_budget=2, priority_weight=100)


def come_back_later(payload, ctx):
    note(ctx.platform, step="work", key=ctx.idempotency_key)
    if not (marker := folder_of(ctx.platform) / "refused").exists():
        marker.touch()
        raise RetryAfter(1.5)
    return payload


with DAG("idle", default_args={"pool": "small", "call_budget": 1}):
    pause = {"id": "pause", "type": "wait", "seconds": 1.5}
    operator(document(pause, call("work", read=None)), "waiting")
    operator(document(call("work", read=None)), "refused", handlers={"work": come_back_later})


def never_works(payload, ctx):
    note(ctx.platform, step="work")
    raise RetryAfter(0.6)


with DAG("idle_for_good", default_args={"pool": "small", "call_budget": 1}):
    operator(document(call("work", read=None)), handlers={"work": never_works}, max_retry_wait=1)


@node(retry=1, limit=RateLimit("outage", requests=1000, per=1))
async def fetch(number: int) -> int:
    resources = context().resources
    url = control(folder_of(context().platform))["url"]
    (await resources["http"].post(url, json={"number": number})).raise_for_status()
    context().charge({"model": "house-model", "usage": {"prompt_tokens": 5}})
    return number


with DAG("outage"):

    @task.workflow(task_id="run", pool="small", call_budget=2, resources={"http": client})
    async def fetch_all(count: int) -> dict[str, int]:
        done = await foreach(range(int(count)), fetch, max_active=32, on_error="collect")
        return {"count": done.count, "failed": len(done.failures)}

    fetch_all("{{ dag_run.conf.count }}")

with DAG("misfit"):
    operator(fan_out(), "too_wide", pool="eight", call_budget=16)
    operator(fan_out(), "homeless", pool="absent", call_budget=6, calls_per_slot=2)
    operator(fan_out(), "hoarding", pool="counts_deferred")


def sharded(dag_id, workflow, shards, **options):
    with DAG(dag_id) as dag:
        given = {"handlers": [work], "workflow_input": items, "store": FILES, **AT_ONCE, **options}
        sharded_workflow(group_id="big", workflow=workflow, foreach="each", shards=shards, **given)
    return dag


each = loop("each", [call("work", to="state.seen")], active=32, on_error="collect")
framed = document(call("first", "work", read=None), each, call("last", "work", read=None))
sharded_three = sharded("sharded_three", framed, 3)
sharded_capped = sharded("sharded_capped", fan_out(1), 2, max_cost=6)
sharded_failing = sharded("sharded_failing", fan_out(), 2)
sharded_asking = sharded("sharded_asking", reviewed(), 2)
