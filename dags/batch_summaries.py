"""Sums up each installed package, and then titles the summary, in two rounds of batch jobs.

It needs no key. A folder stands in for a slow service, whose jobs take 20 seconds. The task defers
while they run, and its Workflow tab lists them. For a real service, change the four methods.
"""

import json
import os
import time
from datetime import timedelta
from importlib import metadata
from pathlib import Path

from airflow.sdk import DAG, task

import wf_core as wf

SERVICE = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "batch_service").expanduser()
SECONDS = 20


class Shortening(wf.BatchJob[tuple[str, int], str]):
    """A request is a text, and how many of its words to keep."""

    async def submit(self, requests: dict[str, tuple[str, int]], tag: str) -> str:
        SERVICE.mkdir(exist_ok=True)
        (SERVICE / f"{tag}.part").write_text(json.dumps(requests))
        return (SERVICE / f"{tag}.part").rename(SERVICE / tag).name

    async def find(self, tag: str) -> str | None:
        return tag if (SERVICE / tag).exists() else None

    async def results(self, job: str) -> dict[str, str | Exception] | None:
        file = SERVICE / job
        if time.time() < file.stat().st_mtime + SECONDS:
            return None
        requests = json.loads(file.read_text())
        wf.context().charge(0.0001 * len(requests))
        return {
            name: " ".join(text.split()[:words]) or ValueError("There is no text.")
            for name, (text, words) in requests.items()
        }

    async def cancel(self, job: str) -> None:
        (SERVICE / job).write_text("{}")


shorten = wf.node(
    Shortening(), name="shorten", batch=200, poll_seconds=SECONDS / 2, deadline=timedelta(hours=1)
)


def descriptions() -> list[dict[str, str]]:
    found = {each.name: each.metadata.get("Summary") or "" for each in metadata.distributions()}
    return [{"package": name, "text": text} for name, text in sorted(found.items())]


async def describe(row: dict[str, str]) -> dict[str, str]:
    summary = await shorten((row["text"], 12))
    return {"package": row["package"], "title": await shorten((summary, 4)), "summary": summary}


with DAG("batch_summaries", doc_md=__doc__):

    @task.workflow(retries=2, retry_delay=timedelta(seconds=10))
    async def summaries():
        rows = await wf.call(descriptions)
        done = await wf.foreach(rows, describe, max_active=16, key="package", on_error="collect")
        return {"packages": done.results, "without_text": len(done.failures)}

    summaries()
