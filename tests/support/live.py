"""Driving a live Airflow from tests: its DAG runs, their calls, and the services around it."""

import json
import os
import shutil
import subprocess
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import httpx
import psutil
import pytest

from dev.private_airflow import BIN, ROOT, end_processes, free_port, listens, wait_for
from dev.private_postgres import PrivatePostgres, find_program
from tests.support.manual import write_files

IS_3_4 = metadata.version("apache-airflow-core").startswith("3.4.")


def deploy(home, only=""):
    """The examples and the test DAGs, in a folder of their own. Airflow may parse `only` one."""
    for source in (ROOT / "dags", ROOT / "tests/provider/dags"):
        shutil.copytree(source, home / "dags", dirs_exist_ok=True)
    for page in ("README.md", "docs/tutorial.md"):
        write_files(ROOT / page, home / "dags")
    if only:
        (home / "dags/.airflowignore").write_text(f"*.py\n!{only}.py\n")
    (home / "added_tasks.json").write_text("[]")
    return home / "dags"


def settings_for(s3):
    moto = {
        "conn_type": "aws",
        "login": "test",
        "password": "moto-secret",
        "extra": {"endpoint_url": s3, "region_name": "us-east-1"},
    }
    return {
        "PYTHONPATH": str(ROOT),
        "AIRFLOW_CONN_MOTO": json.dumps(moto),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
        "AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL": "0",
        "AIRFLOW__CORE__PARALLELISM": "6",
    }


def program(*names):
    for name in names:
        if found := shutil.which(name):
            return found
    return pytest.skip(f"{names[0]} is not installed")


def postgres(log, **settings):
    if find_program("initdb") is None:
        pytest.skip("PostgreSQL is not installed")
    return PrivatePostgres(log, **settings)


@contextmanager
def service(command, is_up, log, **options):
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        wait_for(is_up, f"{command[0]} (see {log})", 60)
        yield
    finally:
        end_processes([process])


@contextmanager
def s3_server(folder):
    port = free_port()
    command = [BIN / "moto_server", "-H", "127.0.0.1", "-p", str(port)]
    with service(command, lambda: listens(port), folder / "moto.log"):
        httpx.put(f"http://127.0.0.1:{port}/runs", trust_env=False).raise_for_status()
        yield f"http://127.0.0.1:{port}"


class Run:
    """One DAG run. Its keywords go to the probe's handlers."""

    def __init__(self, airflow, dag_id, conf=None, **orders):
        self.airflow, self.dag_id, self.id = airflow, dag_id, f"test__{uuid.uuid4().hex[:6]}:+00"
        self.folder = airflow.home / "probe" / self.id
        self.folder.mkdir(parents=True)
        (self.folder / "calls.jsonl").touch()
        self.orders, self._suspended = {}, set()
        self.order(**orders)
        airflow.trigger(dag_id, conf, self.id)

    def order(self, **orders):
        self.orders |= orders
        (self.folder / "control.json").write_text(json.dumps(self.orders))

    def calls(self, **wanted):
        lines = (self.folder / "calls.jsonl").read_text().split("\n")[:-1]
        return [c for c in map(json.loads, lines) if wanted.items() <= c.items()]

    def last_call(self):
        with (self.folder / "calls.jsonl").open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 1000, 0))
            lines = log.read().split(b"\n")[1:-1]
        return json.loads(lines[-1]) if lines else None

    def repeats(self):
        counts = Counter(
            (c["task"], c["index"], c["step"], str(c.get("value"))) for c in self.calls()
        )
        return sum(counts.values()) - len(counts)

    def wait(self, seconds=180):
        return self.airflow.wait_for_run(self.dag_id, self.id, seconds)

    def succeed(self, seconds=180):
        assert self.wait(seconds) == "success", self.log("*")[-6000:]
        return self

    def instances(self):
        return self.airflow.api(
            "GET", f"dags/{self.dag_id}/dagRuns/{self.id}/taskInstances?limit=100"
        )["task_instances"]

    def ti(self, task="run", index=-1):
        return next(
            (ti for ti in self.instances() if (ti["task_id"], ti["map_index"]) == (task, index)),
            {"state": None},
        )

    def until(self, condition, what):
        try:
            return wait_for(condition, what)
        except TimeoutError as error:
            raise AssertionError(self.log("*")[-6000:]) from error

    def reach(self, state, task="run", index=-1):
        self.until(lambda: self.ti(task, index)["state"] == state, f"{task} to be {state}")
        return self

    def output(self, task="run", key="return_value", index=-1):
        return self.airflow.xcom(self.dag_id, self.id, task, key, index)

    def log(self, task="run"):
        folder = Path(self.airflow.home, "logs", f"dag_id={self.dag_id}", f"run_id={self.id}")
        lines = [
            line
            for path in sorted(folder.glob(f"task_id={task}/**/*.log"))
            for line in path.read_text().splitlines()
        ]
        return "\n".join(
            f"{e.get('event')} {e.get('error_detail', '')}" for e in map(json.loads, lines)
        )

    def clear(self, *tasks):
        body = {
            "dry_run": False,
            "only_failed": False,
            "dag_run_id": self.id,
            "task_ids": list(tasks) or None,
        }
        self.airflow.api("POST", f"dags/{self.dag_id}/clearTaskInstances", body)
        return self

    def process(self, after, **wanted):
        """The task's process, once it has made so many calls."""
        calls = wait_for(
            lambda: found if len(found := self.calls(**wanted)) >= after else None, f"{after} calls"
        )
        return psutil.Process(calls[-1]["pid"])

    def suspended(self):
        """The task's process, once the order `suspend` has stopped it. It cannot finish first."""

        def stopped():
            for pid in {call["pid"] for call in self.calls()} - self._suspended:
                with suppress(psutil.NoSuchProcess):
                    if (process := psutil.Process(pid)).status() == psutil.STATUS_STOPPED:
                        return process
            return None

        process = self.until(stopped, "the task to suspend itself")
        self._suspended.add(process.pid)
        return process

    def mark_failed(self, task="run"):
        path = f"dags/{self.dag_id}/dagRuns/{self.id}/taskInstances/{task}"
        self.airflow.api("PATCH", path, {"new_state": "failed"})
        # A Clear is lost if the scheduler is just then marking the DAG run as failed.
        assert self.wait() == "failed"
        return self

    def path(self, task="run"):
        return f"/dags/{self.dag_id}/dagRuns/{self.id}/tasks/{task}"

    def link(self, task="run", index=-1, iteration=None):
        """The link to its Workflow tab that the task has given Airflow, as it gives people."""
        found = [ti for ti in self.instances() if (ti["task_id"], ti["map_index"]) == (task, index)]
        query = f"map_index={index}"
        if iteration:
            (ti,) = [ti for ti in found if ti["region_index"] == iteration]
            query = f"region_id={ti['region_id']}&region_index={iteration}"
        path = f"dags/{self.dag_id}/dagRuns/{self.id}/taskInstances/{task}/links?{query}"
        return self.airflow.api("GET", path)["extra_links"]["Workflow"]

    def get(self, route="", task="run", index=-1, user="admin", **query):
        given = {name: value for name, value in query.items() if value is not None}
        return self.airflow.client(user).get(
            f"/wf/api{self.path(task)}{route}", params={"map_index": index, **given}
        )

    def post(self, route, body=None, task="run", index=-1, user="admin", **query):
        return self.airflow.client(user).post(
            f"/wf/api{self.path(task)}{route}",
            params={"map_index": index, **query},
            json=body or {},
        )

    def questions(self, at_least=1, task="run", index=-1, iteration=None):
        def listed():
            reply = self.get("/interrupts", task, index, iteration=iteration)
            found = reply.json().get("interrupts", [])
            return found if len(found) >= at_least else None

        return self.until(listed, f"{at_least} questions")

    def answer(self, questions, value=lambda asked: asked["payload"]["value"], **where):
        answers = [
            {"interrupt_id": q["id"], "outcome": "submitted", "payload": {"value": value(q)}}
            for q in questions
        ]
        return self.post("/answers", {"answers": answers}, **where)

    def command(self, name, *arguments, task="run", check=True):
        return self.airflow.cli("wf", name, self.dag_id, self.id, task, *arguments, check=check)
