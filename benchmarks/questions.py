"""What a reviewer waits for among many open questions of 2 KB, on a live API server."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.rows import Row
from dev.private_airflow import PrivateAirflow, wait_for


class _Reviewer:
    """Sends the requests that the queue's page sends."""

    def __init__(self, airflow: PrivateAirflow, size: int) -> None:
        self._client, self._size = airflow.client(), size
        self._run_id = run_id = airflow.trigger("asking", {"size": size})
        path = f"dags/asking/dagRuns/{run_id}"
        wait_for(
            lambda: airflow.api("GET", f"{path}/taskInstances/later")["state"] == "deferred",
            "the questions",
            600,
        )
        self._task = f"{path}/tasks/run"
        self._next: dict[str, Any] = {}

    def open_queue(self) -> None:
        wanted = {"dag": "asking", "run": self._run_id, "task": "run"}
        self._client.get("/wf/queue", params=wanted).raise_for_status()
        need = {"reviewer": "benchmark", "count": 20}
        reply = self._client.post("/wf/pages/queue", params=wanted, json=need).json()
        if reply["open"] != self._size:
            raise AssertionError(f"{reply['open']} questions are open, and not {self._size}.")
        self._next = reply["questions"][0]

    def save_answer(self) -> None:
        answers = [{"interrupt_id": self._next["id"], "outcome": self._next["outcomes"][0]}]
        reply = self._client.post(self._next["answerUrl"], json={"answers": answers}).json()
        if reply["verdicts"][0]["result"] != "saved":
            raise AssertionError(f"The answer is not saved: {reply}")
        self._size -= 1

    def list_some(self) -> None:
        reply = self._client.get(f"/wf/api/{self._task}/interrupts", params={"limit": 50}).json()
        if len(reply["interrupts"]) != min(50, self._size):
            raise AssertionError(f"The page has {len(reply['interrupts'])} questions.")


def _milliseconds(work: Callable[[_Reviewer], None], reviewer: _Reviewer) -> float:
    began = time.perf_counter()
    work(reviewer)
    return (time.perf_counter() - began) * 1000


def review_queue(airflow: PrivateAirflow, scale: float, rounds: int) -> Iterator[Row]:
    small, large = 100, max(int(10_000 * scale), 200)
    few, many = _Reviewer(airflow, small), _Reviewer(airflow, large)
    works = {
        "opening the queue": _Reviewer.open_queue,
        "saving an answer": _Reviewer.save_answer,
        "`GET /interrupts?limit=50`": _Reviewer.list_some,
    }
    times: dict[tuple[str, _Reviewer], list[float]] = {}
    for reviewer in (few, many) * (4 * rounds):
        for name, work in works.items():
            times.setdefault((name, reviewer), []).append(_milliseconds(work, reviewer))
    for name in works:
        ours, theirs = (statistics.median(times[name, each]) for each in (many, few))
        yield Row(f"{name}, {large:,} open", "ms", ours, f"at {small}", theirs, "within", 2)
