"""Runs a task's tries and wakes in this process, with Airflow's task runner and no scheduler.

Arguments: the URL of a stand-in for OpenAI, and a number of items.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import openai
from airflow.sdk import DAG

import wf_core as wf
from benchmarks.work import peak_megabytes
from tests.support.simulated import Run, SimulatedAirflow
from wf_airflow import WorkflowOperator

URL, COUNT, HOME = sys.argv[1], int(sys.argv[2]), Path(os.environ["AIRFLOW_HOME"])
WAKES = 15

send = wf.node(wf.OpenAIBatch("openai"), name="send", poll_seconds=0.01)


@wf.node
def tickets() -> Iterator[str]:
    yield from (f"ticket {number} " + "about an order " * 20 for number in range(COUNT))


async def label(ticket: str) -> dict[str, bool]:
    reply = await send({"model": "gpt-5", "messages": [{"role": "user", "content": ticket}]})
    return {"is_right": reply.choices[0].message.content == ticket.upper()}


@wf.workflow
async def labels() -> None:
    await wf.foreach(tickets(), label, max_active=32, into=f"{HOME}/out.jsonl")


def main() -> None:
    airflow = SimulatedAirflow()
    client = {"openai": lambda: openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="key")}
    with DAG("in_jobs") as dag:
        WorkflowOperator(
            task_id="run", workflow=labels, store=f"file://{HOME}/runs", resources=client
        )
    airflow.deploy(dag)
    run, wakes = Run(airflow, "in_jobs"), []
    while len(wakes) < WAKES:
        time.sleep(0.05)
        began = time.perf_counter()
        if airflow.advance(run.dag_id, run.id):
            raise RuntimeError(run.log())
        if run.log().count("No job has news") > len(wakes):
            wakes.append(time.perf_counter() - began)
    measures = {"waiting": peak_megabytes(), "wake": 1000 * statistics.median(wakes)}
    (HOME / "waiting").touch()
    sys.stdin.readline()
    while not airflow.advance(run.dag_id, run.id):
        time.sleep(0.05)
    measures["ended"] = peak_megabytes()
    if sum(row["is_right"] for row in wf.read(f"{HOME}/out.jsonl")) != COUNT:
        raise RuntimeError("The output is wrong.")
    (HOME / "measures").write_text(json.dumps(measures))


if __name__ == "__main__":
    main()
