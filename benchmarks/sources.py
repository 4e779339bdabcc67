"""Loops from Parquet to Parquet: their memory, their time an item, and their resume."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from benchmarks.rows import Row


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
