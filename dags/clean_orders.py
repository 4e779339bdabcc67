"""Cleans a large file on several workers, from CSV to JSON Lines.

The run holds a few thousand rows at a time, however long the file is. A row that cannot be cleaned
goes to `_failures.jsonl`, with its line. With no `source` given, a sample file is made first.
"""

import os
from decimal import Decimal
from pathlib import Path

from airflow.sdk import DAG, AssetAlias, task
from pydantic import BaseModel

import wf_core as wf
from wf_airflow import sharded_workflow

# Every worker must see this folder.
SHARED = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser() / "runs"


class Order(BaseModel):
    id: int
    amount: Decimal
    currency: str = "EUR"


class CleanOrder(BaseModel):
    id: int
    cents: int


@wf.node(retry=2)
async def in_euro_cents(amount: Decimal, currency: str) -> int:
    return round(amount * {"EUR": 100, "USD": 90}[currency])  # Your call to a service goes here.


async def clean(order: Order) -> CleanOrder:
    return CleanOrder(id=order.id, cents=await in_euro_cents(order.amount, order.currency))


@wf.workflow
async def clean_file(source: str, target: str):
    orders = wf.read(source, Order)
    done = await wf.foreach(orders, clean, key="id", max_active=32, on_error="collect", into=target)
    return {"rows": done.count, "rejected": len(done.failures)}


with DAG("clean_orders", doc_md=__doc__, params={"source": ""}):

    @task
    def source(params: dict) -> str:
        if params["source"]:
            return params["source"]
        SHARED.mkdir(parents=True, exist_ok=True)
        rows = (f"{n},{'n/a' if n % 1000 == 7 else n % 500 + 0.25}\n" for n in range(10_000))
        (SHARED / "orders.csv").write_text("id,amount\n" + "".join(rows))
        return str(SHARED / "orders.csv")

    orders = sharded_workflow(
        group_id="orders",
        workflow=clean_file,
        workflow_input={"source": source(), "target": f"{SHARED}/cleaned/{{{{ run_id }}}}.jsonl"},
        foreach="clean",
        shards=4,
        store=f"file://{SHARED}",
        outlets=[AssetAlias("clean_orders")],
        retries=2,
    )
