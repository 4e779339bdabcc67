"""Two large runs, compared as the API server has it done: time, memory, and the next page."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.rows import Row

_PROGRAM = [sys.executable, "-m", "benchmarks.contenders.two_nights"]


def comparing(scale: float, _rounds: int) -> Iterator[Row]:
    count = int(1_000_000 * scale)
    with tempfile.TemporaryDirectory() as folder:
        nights = [subprocess.Popen([*_PROGRAM, folder, str(night), str(count)]) for night in (0, 1)]
        if [night.wait() for night in nights] != [0, 0]:
            raise RuntimeError("A run has failed.")
        printed = subprocess.check_output(
            [*_PROGRAM, folder], env=os.environ | {"AIRFLOW_HOME": folder}
        )
    found = json.loads(printed.splitlines()[-1])
    if found["counts"] != [count // 100 - 1, 10, 10]:
        raise RuntimeError(f"The counts are wrong: {found['counts']}.")
    work = f"comparing two runs of {count:,} items"
    yield Row(work, "s", found["seconds"], "limit", 60, "within", 1)
    yield Row(f"peak memory, {work}", "MB", found["megabytes"], "limit", 400, "within", 1)
    yield Row(
        "a page of changed items", "ms", found["page"], "of items", found["items"], "within", 1
    )
