"""The rows that need no Airflow."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.rows import Row
from benchmarks.trials import Entry, contest
from benchmarks.work import Measure, uneven
from dev.private_airflow import BIN

LANGGRAPH = "on_langgraph.fan_out"


def _each(measure: Measure, size: int) -> float:
    return measure.seconds / size * 1e6


def in_memory(scale: float, rounds: int) -> Iterator[Row]:
    size = int(10_000 * scale)
    contenders = ("documents.fan_out", LANGGRAPH, "floor.fan_out")
    measures = contest(*(Entry(name, size) for name in contenders), rounds=rounds)
    ours, peer, floor = (_each(measure, size) for measure in measures)
    work = f"fan-out of {size:,} in memory"
    yield Row(work, "µs an item", ours, "LangGraph", peer, "faster", None)
    yield Row(work, "µs an item", ours, "asyncio", floor, "within", None)


def bodies(scale: float, rounds: int) -> Iterator[Row]:
    # The two figures are close, so many short rounds keep the machine's drift out of their ratio.
    size, rounds = int(2000 * scale), rounds * 4
    contenders = ("ours.three_calls_in_body", "ours.three_calls_in_document")
    for where, stored in (("in memory", False), ("on disk", True)):
        body, document = contest(*(Entry(c, size, stored) for c in contenders), rounds=rounds)
        figures = _each(body, size), "a document", _each(document, size)
        yield Row(
            f"a body with three calls an item, {where}", "µs an item", *figures, "within", 1.25
        )


def loop(scale: float, rounds: int) -> Iterator[Row]:
    size = int(1000 * scale)
    ours, peer = contest(
        Entry("documents.loop", size), Entry("on_langgraph.loop", size), rounds=rounds
    )
    figures = _each(ours, size), "LangGraph", _each(peer, size)
    yield Row(f"loop of {size:,} steps", "µs a step", *figures, "faster", None)


def slow_calls(scale: float, rounds: int) -> Iterator[Row]:
    size = int(1000 * scale)
    entries = {
        "": Entry("documents.fan_out", size, work=uneven),
        ", on disk": Entry("documents.fan_out", size, True, uneven),
        "LangGraph": Entry(LANGGRAPH, size, work=uneven),
        "asyncio": Entry("floor.fan_out", size, work=uneven),
    }
    took = dict(zip(entries, contest(*entries.values(), rounds=rounds), strict=True))
    for ours, peer in (("", "asyncio"), (", on disk", "asyncio"), ("", "LangGraph")):
        figures = took[ours].seconds, peer, took[peer].seconds
        target = 1.05 if peer == "asyncio" else None
        yield Row(f"{size:,} calls of 10 or 200 ms{ours}", "s", *figures, "within", target)


def growth(scale: float, rounds: int) -> Iterator[Row]:
    small, large, rounds = int(10_000 * scale), int(100_000 * scale), min(rounds, 3)
    for work, contender, stored in (
        ("concurrent", "documents.fan_out", False),
        ("serial", "documents.serial", False),
        ("on disk", "documents.fan_out", True),
        ("resuming", "documents.resume", True),
    ):
        few, many = contest(*(Entry(contender, n, stored) for n in (small, large)), rounds=rounds)
        figures = _each(many, large), f"at {small:,}", _each(few, small)
        target = 1.2 if work == "concurrent" else 1.3
        yield Row(f"{large:,} items, {work}", "µs an item", *figures, "within", target)


def memory(scale: float, _rounds: int) -> Iterator[Row]:
    size = int(1_000_000 * scale)
    (ours,) = contest(Entry("documents.fan_out", size, True), rounds=1)
    figures = ours.peak_bytes / 1e6, "limit", 1000
    yield Row(f"peak memory, {size:,} items on disk", "MB", *figures, "within", 1)


def start_up(_scale: float, rounds: int) -> Iterator[Row]:
    def took(*command: object) -> float:
        began = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return (time.perf_counter() - began) * 1000

    commands = (BIN / "wf", "--help"), (sys.executable, "-c", "import pydantic, typer")
    times = [[took(*command) for command in commands] for _ in range(3 * rounds)]
    ours, floor = map(min, zip(*times, strict=True))
    yield Row("`wf --help`", "ms", ours, "importing pydantic and typer", floor, "within", 2)
