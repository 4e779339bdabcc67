"""The rows that run on a live Airflow: SQLite, the local executor and the default store."""

from __future__ import annotations

import compileall
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks.questions import review_queue
from benchmarks.rows import Row
from benchmarks.trials import ENOUGH_SECONDS
from dev.private_airflow import ROOT, PrivateAirflow


@contextmanager
def live_airflow() -> Iterator[PrivateAirflow]:
    with tempfile.TemporaryDirectory(prefix="wf-bench-") as home:
        settings = {
            "PYTHONPATH": str(ROOT),
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
        }
        with PrivateAirflow(Path(home), ROOT / "benchmarks/dags", settings) as airflow:
            yield airflow


def on_airflow(scale: float, rounds: int) -> Iterator[Row]:
    with live_airflow() as airflow:
        yield _whole_runs(airflow, scale)
        yield from _pages(airflow, scale, rounds)
        yield from review_queue(airflow, scale, rounds)
        yield _requests(airflow, scale)
        yield _shards(airflow, scale)
        yield from _parsing(airflow.env, scale, rounds)


def _run(airflow: PrivateAirflow, dag_id: str, size: int, task_id: str = "run") -> tuple[str, Any]:
    run_id = airflow.trigger(dag_id, {"size": size})
    if airflow.wait_for_run(dag_id, run_id, 600, every=2) != "success":
        raise AssertionError(f"The DAG {dag_id} failed.")
    return run_id, airflow.xcom(dag_id, run_id, task_id)["results"]


def _check(results: list[int], expected: list[int] | range) -> None:
    if results != list(expected):
        raise AssertionError(f"The result is wrong: {str(results)[:200]}")


def _whole_runs(airflow: PrivateAirflow, scale: float) -> Row:
    def took(dag_id: str, size: int) -> float:
        run_id, results = _run(airflow, dag_id, size)
        _check(results, range(1, size + 1))
        run = airflow.api("GET", f"dags/{dag_id}/dagRuns/{run_id}")
        began, ended = (datetime.fromisoformat(run[name]) for name in ("start_date", "end_date"))
        return (ended - began).total_seconds()

    items, tasks = int(100_000 * scale), max(int(100 * scale), 1)
    figures = took("ours", items), f"{tasks:,} mapped tasks", took("mapped", tasks)
    return Row(f"a whole DAG run of {items:,} items", "s", *figures, "faster", 1)


def _pages(airflow: PrivateAirflow, scale: float, rounds: int) -> Iterator[Row]:
    """One item in a hundred has failed."""
    small, large, runs = int(1000 * scale), int(100_000 * scale), {}
    for size in (small, large):
        runs[size], results = _run(airflow, "failing", size)
        _check(results, [number + 1 for number in range(size) if number % 100 != 7])

    def took(pattern: str, size: int) -> float:
        began = time.perf_counter()
        page = airflow.client().get(pattern.format(f"dags/failing/dagRuns/{runs[size]}/tasks/run"))
        if "refused 7" not in page.text:
            raise AssertionError(f"The page lacks the first failure: {page.text[:200]}")
        return (time.perf_counter() - began) * 1000

    for work, pattern in (
        ("opening the tab", "/wf/{}"),
        ("listing failed items", "/wf/api/{}/items?status=failed"),
    ):
        times = [[took(pattern, size) for size in (small, large)] for _ in range(3 * rounds)]
        few, many = map(min, zip(*times, strict=True))
        yield Row(f"{work}, {large:,} items", "ms", many, f"at {small:,}", few, "within", 3)


def _shards(airflow: PrivateAirflow, scale: float) -> Row:
    """From the start of the first item to the end of the last."""
    size = int(500 * scale)
    # A scheduler that looks ten times a second, as the other rows have it, takes much of a core.
    airflow.stop("scheduler")
    del airflow.env["AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME"]
    airflow.start("scheduler")

    def took(shards: int) -> float:
        _, results = _run(airflow, f"shards_{shards}", size, "big.merge")
        _check([item["result"] for item in results], range(1, size + 1))
        moments = [moment for item in results for moment in item["at"]]
        return float(max(moments) - min(moments))

    return Row(
        f"{size:,} CPU-bound items in 2 shards", "s", took(2), "1 shard", took(1), "faster", 1.6
    )


def _requests(airflow: PrivateAirflow, scale: float) -> Row:
    """All that the API server's log has from workers, while the task's calls are made."""
    _, results = _run(airflow, "busy", size := int(10_000 * scale))
    _check([item["result"] for item in results], range(1, size + 1))
    began, ended = results[0]["at"], results[-1]["at"]
    log = (airflow.home / "api-server.log").read_text()
    stamps = re.findall(r"^(\S+Z) .* path=/execution/", log, re.MULTILINE)
    if not stamps:
        raise AssertionError("The API server's log shows no request.")
    count = sum(began <= datetime.fromisoformat(stamp).timestamp() <= ended for stamp in stamps)
    figures = count / (ended - began), "limit", 5
    return Row("a busy task's requests to Airflow's API", "a second", *figures, "within", 1)


def _parsing(env: dict[str, str], scale: float, rounds: int) -> Iterator[Row]:
    """The packages are compiled first, as an installation has them."""
    tasks = max(int(50 * scale), 2)
    for package in ("wf_core", "wf_airflow"):
        compileall.compile_dir(ROOT / package, quiet=1)
    for kind, work, limit in (
        ("python", "in plain Python", 1),
        ("shared-yaml", "that share a YAML of 200 steps", 1),
    ):
        command = [sys.executable, "-m", "benchmarks.parsing", kind, str(tasks)]
        times: list[float] = []
        while len(times) < min(rounds, 3) and sum(times) < ENOUGH_SECONDS:
            times.append(float(subprocess.check_output(command, env=env).split()[-1]))
        yield Row(f"parsing {tasks} tasks {work}", "s", min(times), "limit", limit, "within", 1)
