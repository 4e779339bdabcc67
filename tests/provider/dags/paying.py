"""DAGs that use the cache, batches, a shared rate limit, a sample and a spending cap."""

from datetime import timedelta

import httpx
from airflow.sdk import DAG, Variable, task
from bodies import orders
from probe import AT_ONCE, FILES, items, note, operator
from probe import work as probe_work

import wf_core as wf
from wf_airflow import WorkflowResumeSensor, sharded_workflow

DAY = timedelta(days=1)
PROMPT = "Label this."
STYLE = "old"


@wf.node(cache=DAY)
async def clean(value: int) -> int:
    return (await probe_work({"value": value}, wf.context()))["value"]


@wf.node(cache=DAY, version=PROMPT)
async def label(value: int) -> int:
    wf.context().charge(tokens=100)
    return (await probe_work({"value": value}, wf.context()))["value"]


async def handle(number):
    if number in orders().get("doubtful", ()):
        await wf.ask("check", {"value": number}, cache=DAY)
    return await label(await clean(number))


@wf.workflow
async def nightly(items: list[int]):
    return sum((await wf.foreach(items, handle, max_active=orders().get("active", 64))).results)


def nightly_dag(dag_id, **options):
    with DAG(dag_id) as dag:
        operator(nightly, handlers=[], **options) >> operator(nightly, "later", handlers=[])
    return dag


def alone(dag_id, **options):
    with DAG(dag_id) as dag:
        operator(nightly, handlers=[], **options)
    return dag


@wf.node(cache=DAY)
async def describe(value: int) -> str:
    await probe_work({"value": value}, wf.context())
    return STYLE


@wf.workflow
async def described(items: list[int]):
    globals()["STYLE"] = orders().get("style", "old")  # As an edit to this file would.
    return (await wf.foreach(items, describe, max_active=1)).results


with DAG("edited"):
    operator(described, handlers=[], max_repeats=1)

with DAG("edited_shards"):
    sharded_workflow(
        group_id="big",
        workflow=described,
        workflow_input=items,
        foreach="describe",
        shards=2,
        store=FILES,
        max_repeats=0,
    )

cached = alone("cached")
cached_too = alone("cached_too")
cached_default = alone("cached_default", answer_timeout=0.05, default_answer=wf.Answer())
sampled = nightly_dag("sampled", sample=4)
cached_capped = alone("cached_capped", max_cost=4, call_budget=1)
sampled_and_capped = alone("sampled_and_capped", sample=10, max_cost=3, call_budget=4)

for dag_id, options in {"sampled_shards": {"sample": 4}, "capped_shards": {"max_cost": 8}}.items():
    with DAG(dag_id):
        sharded_workflow(
            group_id="big",
            workflow=nightly,
            workflow_input=items,
            foreach="handle",
            shards=2,
            store=FILES,
            call_budget=1,
            **options,
        )

with DAG("sampled_sensor"):
    WorkflowResumeSensor(
        task_id="resume",
        source=operator(nightly, handlers=[], on_interrupt="stop", sample=2),
        deferrable=True,
        answer=lambda *_: wf.Answer(),
    )

with DAG("cached_secret"):

    @wf.node(cache=DAY)
    async def sign(text: str) -> str:
        note(wf.context().platform, step="sign")
        return f"{text} {Variable.get('signing_secret')}"

    @task.workflow
    async def run():
        await sign("a private text")

    run()


def open_client():
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{orders()['port']}", trust_env=False)


@wf.node(limit=wf.RateLimit("provider", requests=200, per=5))
async def request(value: int) -> int:
    ctx = wf.context()
    note(ctx.platform, step="request", value=value)
    return (await ctx.resources["api"].post("/")).raise_for_status().status_code


@wf.workflow
async def limited(items: list[int]):
    return (await wf.foreach(items, request, max_active=16)).count


@wf.node(batch=100)
async def embed(texts: list[str]) -> list[list[float]]:
    ctx = wf.context()
    note(ctx.platform, step="embed", value=texts[0])
    body = {"model": "text-embedding-3-small", "input": texts}
    reply = (await ctx.resources["api"].post("/v1/embeddings", json=body)).raise_for_status().json()
    ctx.charge(tokens=reply["usage"]["total_tokens"])
    return [each["embedding"] for each in reply["data"]]


@wf.workflow
async def embedded(items: list[int]):
    done = await wf.foreach([f"text {number}" for number in items], embed, max_active=16)
    return [int(vector[0]) for vector in done.results] == items


USES_API = {"handlers": [], "resources": {"api": open_client}, "retries": 1, **AT_ONCE}

for name in "abc":
    with DAG(f"limited_{name}"):
        operator(limited, **USES_API)

with DAG("embedded"):
    operator(embedded, strict=True, call_budget=4, **USES_API)
