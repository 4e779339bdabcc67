"""Cleans a large file on several workers.

Each item is a range of bytes, which its handler reads and writes, so the run holds only the ranges,
the counts and the rejected rows. With no `source` given, a sample file is made first.
"""

import json
import os
from pathlib import Path

from airflow.sdk import DAG, task
from pydantic import BaseModel

import wf_core as wf
from wf_airflow import sharded_workflow

# Every worker must see this folder.
SHARED = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser() / "runs"
RANGE_BYTES = 250_000


class Range(BaseModel):
    start: int
    end: int


class Part(BaseModel):
    path: str
    rows: int
    rejected: list[dict]


@wf.node
def split(source: str) -> list[Range]:
    starts = range(0, Path(source).stat().st_size, RANGE_BYTES)
    return [Range(start=start, end=start + RANGE_BYTES) for start in starts]


@wf.node(retry=2)
def clean(source: str, target: str, span: Range) -> Part:
    """A line belongs to the range that it starts in. A repeat overwrites the same part."""
    part = Part(path=f"{target}/part-{span.start:015}.jsonl", rows=0, rejected=[])
    Path(target).mkdir(parents=True, exist_ok=True)
    with Path(source).open("rb") as lines, Path(part.path).open("w") as out:
        if span.start:
            lines.seek(span.start - 1)
            lines.readline()
        while (offset := lines.tell()) < span.end and (line := lines.readline()):
            try:
                order = json.loads(line)
                cleaned = {"id": order["id"], "cents": round(float(order["amount"]) * 100)}
            except (ValueError, KeyError, TypeError, OverflowError) as error:
                part.rejected.append({"offset": offset, "cause": repr(error)})
            else:
                out.write(json.dumps(cleaned) + "\n")
                part.rows += 1
    return part


@wf.workflow
async def clean_file(source: str, target: str):
    async def clean_range(span: Range) -> Part:
        return await wf.call(clean, source, target, span)

    done = await wf.foreach(await wf.call(split, source), clean_range, max_active=2)
    return {"parts": done.results}


with DAG("clean_orders", doc_md=__doc__, params={"source": ""}):

    @task
    def source(params: dict) -> str:
        if params["source"]:
            return params["source"]
        SHARED.mkdir(parents=True, exist_ok=True)
        amounts = (
            "n/a" if number % 10_000 == 7 else f"{number % 500}.25" for number in range(100_000)
        )
        rows = (
            json.dumps({"id": number, "amount": amount}) for number, amount in enumerate(amounts)
        )
        (SHARED / "orders.jsonl").write_text("\n".join(rows) + "\n")
        return str(SHARED / "orders.jsonl")

    @task
    def total(result: dict) -> dict:
        parts = result["parts"]
        return {
            "rows": sum(p["rows"] for p in parts),
            "rejected": sum(len(p["rejected"]) for p in parts),
        }

    orders = sharded_workflow(
        group_id="orders",
        workflow=clean_file,
        workflow_input={"source": source(), "target": f"{SHARED}/cleaned/{{{{ run_id }}}}"},
        foreach="clean_range",
        shards=4,
        store=f"file://{SHARED}",
        retries=2,
    )
    total(orders.output)
