"""Calls on a store whose requests are slow, and how many requests slow calls cause.

The trials of one table mostly sleep, so they all run at the same time, each on its own thread.
"""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Final

from benchmarks.rows import Row
from wf_airflow.state.mirror import MirroredStore
from wf_core import RunState, Workflow, context, execute_workflow_async, foreach, node, workflow
from wf_core.platform import REWRITE_SECONDS, Json, RunStores, SaveOptions, Session, SessionOptions
from wf_core.runtime.plans import compile_plan

IN_FLIGHT: Final = 64
OWN, DEFAULT, OBJECTS = "a `RunStore`", "Airflow's default store", "object storage in Airflow"


@dataclass
class SlowStore:
    """Keeps blobs in memory, and serves one request at a time, as a task's channel does."""

    delay: float
    blobs: dict[str, bytes] = field(default_factory=dict)
    requested_at: list[float] = field(default_factory=list)
    _channel: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    def __str__(self) -> str:
        return "the benchmark's slow store"

    async def poll(self) -> None:
        """While a task makes calls, it asks for its own state through the same channel."""
        while True:
            await asyncio.sleep(1)
            await asyncio.to_thread(self.request)

    def request(self) -> None:
        self.requested_at.append(time.perf_counter())
        self._channel.submit(time.sleep, self.delay).result()

    def read(self, name: str) -> bytes | None:
        self.request()
        return self.blobs.get(name)

    def write(self, name: str, data: bytes) -> None:
        self.request()
        self.blobs[name] = data

    def delete(self, name: str) -> None:
        self.request()
        self.blobs.pop(name, None)


@dataclass(frozen=True)
class Outcome:
    """`calls` is the seconds from the first call's start to the last one's end."""

    calls: float
    whole_run: float
    requests_a_second: float


@dataclass(frozen=True)
class Trial:
    kind: str
    delay: float
    size: int
    call_seconds: float
    strict: bool = False

    def run(self) -> Outcome:
        store, began = SlowStore(self.delay), time.perf_counter()
        first, *_, last = self._make_calls(store)
        requests = sum(first <= moment <= last for moment in store.requested_at)
        return Outcome(last - first, time.perf_counter() - began, requests / (last - first))

    def _make_calls(self, store: SlowStore) -> list[float]:
        """Gives the times at which calls started and ended."""
        moments: list[float] = []
        seconds = self.call_seconds

        @node
        async def work(number: int) -> int:
            note = context().resources["note"]
            note(time.perf_counter())
            await asyncio.sleep(seconds * random.Random(number).uniform(0.8, 1.2))
            note(time.perf_counter())
            return number + 1

        @workflow
        async def benchmark(numbers: list[int]) -> dict[str, Any]:
            return {"results": (await foreach(numbers, work, max_active=IN_FLIGHT)).results}

        run = asyncio.run(self._execute(benchmark, store, {"note": moments.append}))
        if run.output["results"] != list(range(1, self.size + 1)):
            raise AssertionError(f"The result is wrong: {str(run.output)[:200]}")
        return moments

    async def _execute(self, made: Workflow, store: SlowStore, resources: Json) -> RunState:
        given = {"numbers": list(range(self.size))}
        if self.kind == OWN:
            return await execute_workflow_async(
                made, given, store=store, strict=self.strict, resources=resources
            )
        stores = RunStores(store, store)
        if self.kind == OBJECTS:
            bucket = SlowStore(self.delay)
            heads = MirroredStore(store, bucket, REWRITE_SECONDS * self.call_seconds)
            stores = RunStores(heads, bucket, mirror=heads)
        options = SessionOptions(saving=SaveOptions(self.strict), resources=resources)
        session = Session(compile_plan(made, ()), given, options, stores.new_run(made.name))
        async with session.driving() as driver:
            polling = asyncio.create_task(store.poll())
            await driver.run()
            polling.cancel()
        return session.run_state()


def slow_store(scale: float, _rounds: int) -> Iterator[Row]:
    """`scale` shortens the calls and the requests alike."""
    size = IN_FLIGHT * max(int(30 * scale), 2)
    at_once = Trial(DEFAULT, 0, size, scale)
    slow = {
        (kind, delay, target): Trial(kind, delay * scale, size, scale)
        for delay, target in ((0.3, 1.15), (1, 1.5))
        for kind in (OWN, DEFAULT, OBJECTS)
    }
    strict = Trial(DEFAULT, 0.3 * scale, size, scale, strict=True)
    instant = Trial(DEFAULT, 2 * scale, 563, 0)
    trials = [at_once, *slow.values(), strict, instant]
    with ThreadPoolExecutor(len(trials)) as pool:
        took = dict(zip(trials, pool.map(Trial.run, trials), strict=True))

    calls, beside = f"{size:,} calls of about 1 s", ("with no delay", took[at_once].calls)
    for (kind, delay, target), trial in slow.items():
        work = f"{calls}, {delay:g} s a request to {kind}"
        yield Row(work, "s", took[trial].calls, *beside, "within", target)
    work = f"{calls}, strict, 0.3 s a request to {DEFAULT}"
    yield Row(work, "s", took[strict].calls, *beside, "within", None)
    work = f"a whole run of 563 instant calls, 2 s a request to {DEFAULT}"
    yield Row(work, "s", took[instant].whole_run, "one request", instant.delay, "within", None)
    work = f"{calls}, requests to {DEFAULT}"
    yield Row(work, "a second", took[at_once].requests_a_second, "limit", 5, "within", 1)
