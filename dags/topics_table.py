"""Labels tickets each night, and keeps a table in step by writing only what has changed.

It needs no key. Trigger it twice, the second time with other tickets. Then open Compare in the
Workflow tab of `topics`, and the log of `update_table`.
"""

import os
import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Param, task

import wf_airflow
import wf_core as wf

DATABASE = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "topics.sqlite").expanduser()
TICKETS = {"T-1": "I was charged twice", "T-2": "The app shows an error", "T-3": "Thank you"}
WORDS = {"charged": "billing", "refund": "billing", "error": "bug"}


@wf.node(cache=timedelta(days=30), version=WORDS)
async def topic_of(text: str) -> str:
    """Call your own model here."""
    wf.context().charge(0.001, tokens=len(text))
    return next((topic for word, topic in WORDS.items() if word in text), "other")


async def label(ticket: dict[str, str]) -> dict[str, str]:
    return {"id": ticket["id"], "topic": await topic_of(ticket["text"])}


with DAG("topics_table", doc_md=__doc__, params={"tickets": Param(TICKETS, type="object")}):

    @task
    def fetch(params):
        return [{"id": name, "text": text} for name, text in params["tickets"].items()]

    # A later task can read this store, or one such as s3://conn@bucket/prefix.
    # The holder keeps the run when the task is retried.
    holder = EmptyOperator(task_id="holder")

    @task.workflow(store="xcom", xcom_holder=holder, retries=2, retry_delay=timedelta(seconds=10))
    async def topics(tickets: list[dict[str, str]]) -> dict[str, str]:
        done = await wf.foreach(tickets, label, key="id", max_active=8, on_error="collect")
        return {each["id"]: each["topic"] for each in done.results}

    @task(max_active_tis_per_dag=1)
    def update_table(topic_by_id: dict[str, str]):
        changes = wf_airflow.changes("topics")
        with closing(sqlite3.connect(DATABASE)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS topics (id TEXT PRIMARY KEY, topic TEXT)")
            if changes.since is None:
                db.execute("DELETE FROM topics")
            rows = [(key, topic_by_id[key]) for key in changes.changed + changes.new]
            db.executemany("REPLACE INTO topics VALUES (?, ?)", rows)
            db.executemany("DELETE FROM topics WHERE id = ?", zip(changes.gone + changes.failed))
        print(changes)

    update_table(topics(fetch()))
