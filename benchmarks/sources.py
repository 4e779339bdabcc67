"""Loops from file to file: their reading, their memory, their time an item, and their resume."""

from __future__ import annotations

import csv
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet
from pydantic import BaseModel

import wf_core as wf
from benchmarks.rows import Row


class Sale(BaseModel):
    id: int
    text: str
    score: float
    day: date


# What version 0.1 took, beside the same plain readers.
_READING_TARGETS = {"csv": 2.85, "jsonl": 1.5, "parquet": 2.3}


def reading(scale: float, rounds: int) -> Iterator[Row]:
    count = int(100_000 * scale)
    rows = [Sale(id=n, text=f"sale {n}", score=n / 7, day=date(2026, 3, 4)) for n in range(count)]
    table = pyarrow.Table.from_pylist([row.model_dump() for row in rows])
    plain_readers: dict[str, Callable[[Path], Iterable[Any]]] = {
        "csv": lambda path: csv.DictReader(path.read_text().splitlines()),
        "jsonl": lambda path: map(json.loads, path.read_text().splitlines()),
        "parquet": lambda path: pyarrow.parquet.read_table(path, use_threads=False).to_pylist(),
    }
    with tempfile.TemporaryDirectory(prefix="wf-bench-") as name:
        pyarrow.csv.write_csv(table, f"{name}/in.csv")
        pyarrow.parquet.write_table(table, f"{name}/in.parquet")
        Path(name, "in.jsonl").write_text("\n".join(row.model_dump_json() for row in rows))
        for kind, read in plain_readers.items():
            path, ours, theirs = Path(name, f"in.{kind}"), [], []
            for _ in range(rounds):
                ours.append(_micros_a_row(partial(wf.read, path, Sale), rows))
                theirs.append(_micros_a_row(partial(_validated, read, path), rows))
            figures = min(ours), "its library and pydantic", min(theirs)
            work = f"reading {count:,} rows of .{kind} with a model"
            yield Row(work, "µs a row", *figures, "within", _READING_TARGETS[kind])


def _validated(read: Callable[[Path], Iterable[Any]], path: Path) -> Iterable[Sale]:
    return map(Sale.model_validate, read(path))


def _micros_a_row(read: Callable[[], Iterable[Sale]], expected: list[Sale]) -> float:
    began = time.process_time()
    (last,) = deque(read(), maxlen=1)
    took = time.process_time() - began
    if last != expected[-1]:
        raise RuntimeError("The rows are wrong.")
    return took / len(expected) * 1e6


def large_results(scale: float, _rounds: int) -> Iterator[Row]:
    """The second run is a resume, which replays every item."""
    for size, count in ((20_000, 10_000), (50_000, 4000), (1_000_000, 400)):
        arguments = str(size), str(int(count * scale))
        with tempfile.TemporaryDirectory(prefix="wf-bench-") as folder:
            program = [sys.executable, "-m", "benchmarks.contenders.large_results", folder]
            for _ in range(2):
                subprocess.run([*program, *arguments], check=True)
            lines = Path(folder, "measures").read_text().splitlines()
        peak = max(json.loads(line)["megabytes"] for line in lines)
        work = f"peak memory, {int(count * scale):,} results of {size // 1000:,} KB"
        yield Row(work, "MB", peak, "limit", 500, "within", 1)


def sources(scale: float, _rounds: int) -> Iterator[Row]:
    few, many = int(100_000 * scale), int(1_000_000 * scale)
    with _job(few) as folder:
        small = _run(folder)
    peak = 0.0
    for version, how, end_target in (("1", "with version=", 0.1), ("", "with the replay", None)):
        with _job(many) as folder:
            killed = _run(folder, version=version, kill_at=many * 95 // 100)
            resumed = _run(folder, version=version)
        peak = max(peak, *(run["end"]["megabytes"] for run in (killed, resumed)))
        spent = killed["end"]["at"] - killed["launch"]
        for event, target in (("first call", 0.05), ("end", end_target)):
            work = f"the {event} after a kill at 95% of {many:,}, {how}"
            delay = resumed[event]["at"] - resumed["launch"]
            yield Row(work, "s", delay, "spent before", spent, "within", target)
    figures = peak, f"at {few:,}", small["end"]["megabytes"]
    yield Row(f"peak memory, {many:,} items of a source", "MB", *figures, "within", 1.3)


def ten_million(scale: float, _rounds: int) -> Iterator[Row]:
    """The smaller job runs before and after, as the machine's speed drifts."""
    few, many = int(100_000 * scale), int(10_000_000 * scale)
    micros = []
    for count in (few, many, few):
        with _job(count) as folder:
            run = _run(folder, key="id")
            if count == many:
                peak = run["end"]["megabytes"]
                size = sum(path.stat().st_size for path in (folder / "run").iterdir())
        micros.append((run["end"]["at"] - run["start"]["at"]) / count * 1e6)
    work = f"{many:,} items with a key"
    figures = micros[1], f"at {few:,}", (micros[0] + micros[2]) / 2
    yield Row(work, "µs an item", *figures, "within", 1.2)
    yield Row(f"peak memory, {work}", "MB", peak, "limit", 400, "within", 1)
    print(f"Its store holds {size / 1e6:,.0f} MB.", file=sys.stderr)


@contextmanager
def _job(count: int) -> Iterator[Path]:
    """A folder with the input. On the way out, every row of the output is checked."""
    ids = pyarrow.array(range(count))
    texts = pyarrow.compute.binary_join_element_wise("ticket", ids.cast("string"), " ")
    with tempfile.TemporaryDirectory(prefix="wf-bench-") as name:
        folder = Path(name)
        pyarrow.parquet.write_table(
            pyarrow.table({"id": ids, "text": texts}), folder / "in.parquet"
        )
        yield folder
        lengths = pyarrow.compute.utf8_length(texts).cast("int64")
        expected = pyarrow.table({"id": ids, "length": lengths})
        if not pyarrow.parquet.read_table(folder / "out.parquet").equals(expected):
            raise RuntimeError("The output is wrong.")


def _run(folder: Path, key: str = "", version: str = "", kill_at: int = -1) -> dict[str, Any]:
    """The measures of one process, by their event."""
    (folder / "measures").write_text("")
    launch = time.time()
    program = [sys.executable, "-m", "benchmarks.contenders.from_files"]
    status = subprocess.run([*program, folder, key, version, str(kill_at)], check=False).returncode
    if status != (0 if kill_at < 0 else -signal.SIGKILL):
        raise RuntimeError(f"The run ended with the status {status}.")
    lines = map(json.loads, (folder / "measures").read_text().splitlines())
    return {"launch": launch} | {line["event"]: line for line in lines}
