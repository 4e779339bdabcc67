"""Handlers for the test DAGs. They log each call to a file, and obey a file that tests write."""

import asyncio
import functools
import json
import os
import signal
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG

from tests.support.documents import ask, call, document, loop
from wf_airflow import WorkflowOperator
from wf_core import StopRun
from wf_core.storage.stores import FolderStore

HOME = Path(os.environ["AIRFLOW_HOME"])
FILES = f"file://{HOME}/runs"
AT_ONCE = {"retry_delay": timedelta(0)}
PARK = {"interrupt": "park", "max_outstanding": 1000}
TWO_LISTS = [{"items": [0, 1]}, {"items": [10, 11]}]
CALLS_OF_THIS_PROCESS = Counter()


def folder_of(context):
    return HOME / "probe" / context["run_id"]


def note(context, **facts):
    ti = context["ti"]
    facts |= {"task": ti.task_id, "index": ti.map_index, "try": ti.try_number, "pid": os.getpid()}
    with (folder_of(context) / "calls.jsonl").open("a") as log:
        log.write(json.dumps({**facts, "at": time.time()}) + "\n")
    suspend_if_ordered(control(folder_of(context)), facts)


def suspend_if_ordered(orders, facts):
    """Stops all threads of the process in the middle of a call, until the test sends a signal.

    An entry of `suspend` has the facts of the calls to count, and `after` how many to stop.
    """
    for number, entry in enumerate(orders.get("suspend", ())):
        if all(facts.get(name) == value for name, value in entry.items() if name != "after"):
            CALLS_OF_THIS_PROCESS[number] += 1
            if CALLS_OF_THIS_PROCESS[number] == entry["after"]:
                signal.raise_signal(signal.SIGSTOP)


@functools.cache
def control(folder):
    return json.loads((folder / "control.json").read_text())


async def work(payload, ctx):
    orders, value = control(folder_of(ctx.platform)), payload.get("value")
    note(ctx.platform, value=value, step=ctx.current_node_id, key=ctx.idempotency_key)
    await asyncio.sleep(orders.get("delay", 0))
    if value in orders.get("revoke", ()):
        raise StopRun("the key is revoked")
    ctx.charge(orders.get("cost", 0))
    if value in orders.get("refuse", ()):
        raise ValueError(f"refused {value}")
    return payload


def items(context, jinja_env):
    orders = control(folder_of(context))
    return {"items": orders.get("items") or list(range(orders.get("count", 3)))}


def fan_out(active=16, **options):
    return document(loop("each", [call("work", to="state.seen")], active=active, **options))


def reviewed(active=16, review=None, **options):
    body = [
        call("before", "work"),
        ask("review", to="state.seen", **(review or {})),
        call("after", "work"),
    ]
    return document(loop("each", body, active=active, **(PARK | options)))


def operator(workflow, task_id="run", **options):
    options = {"handlers": [work], "workflow_input": items, **AT_ONCE, **options}
    return WorkflowOperator(task_id=task_id, workflow=workflow, **options)


def mapped(workflow, task_id="run", inputs=TWO_LISTS, **options):
    fixed = {"task_id": task_id, "workflow": workflow, "handlers": [work], **AT_ONCE, **options}
    return WorkflowOperator.partial(**fixed).expand(workflow_input=inputs)


def single(dag_id, workflow, **options):
    with DAG(dag_id) as dag:
        operator(workflow, **options)
    return dag


def single_body(dag_id, workflow, **options):
    """A workflow in plain Python takes no handlers."""
    return single(dag_id, workflow, handlers=[], **options)


class OwnStore:
    """A user's store, which also counts the bytes written to it."""

    def __init__(self):
        self.files = FolderStore(HOME / "own")
        self.read, self.delete = self.files.read, self.files.delete

    def write(self, name, data):
        self.files.write(name, data)
        with (HOME / "own" / name).with_name("written").open("a") as sizes:
            sizes.write(f"{len(data)}\n")
