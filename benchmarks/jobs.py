"""A source whose items are all in batch jobs at once: its memory, and a wake that finds no news."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from cryptography.fernet import Fernet

from benchmarks.rows import Row
from tests.support.batch_server import BatchServer


def batch_jobs(scale: float, _rounds: int) -> Iterator[Row]:
    few, many = int(2000 * scale), int(200_000 * scale)
    small, large = _run(few), _run(many)
    moments = ("are all in jobs", "waiting", 1), ("have their results", "ended", None)
    for moment, name, target in moments:
        work = f"peak memory of a task until {many:,} items {moment}"
        yield Row(work, "MB", large[name], "limit", 500, "within", target)
    work = f"a wake that finds nothing new, with {many:,} items in jobs"
    yield Row(work, "ms", large["wake"], f"with {few:,}", small["wake"], "within", 2)


def _run(count: int) -> dict[str, float]:
    """The task has a process of its own. It waits for a line before it goes on to the end."""
    with BatchServer(10**6).running() as server, tempfile.TemporaryDirectory() as home:
        settings = {
            "AIRFLOW_HOME": home,
            "AIRFLOW__CORE__FERNET_KEY": Fernet.generate_key().decode(),
        }
        program = [sys.executable, "-m", "benchmarks.contenders.in_jobs", server.url, str(count)]
        env, quiet = os.environ | settings, subprocess.DEVNULL
        with subprocess.Popen(program, env=env, stdin=subprocess.PIPE, stdout=quiet) as task:
            while task.poll() is None and not Path(home, "waiting").exists():
                time.sleep(0.1)
            if sum(server.sizes) != count:
                raise RuntimeError(f"The jobs have {server.sizes} requests.")
            server.finish()
            task.communicate(b"\n")
        if task.returncode or sum(server.sizes) != count:
            raise RuntimeError("The run has failed, or has submitted a request twice.")
        measures: dict[str, float] = json.loads(Path(home, "measures").read_text())
        return measures
