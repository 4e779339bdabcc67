"""Runs each trial in a process of its own, so that none inherits another's heap or imports."""

from __future__ import annotations

import asyncio
import importlib
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks import work
from benchmarks.work import Measure, Trial

# An entry that has run for this long gets no further round.
ENOUGH_SECONDS = 10


@dataclass(frozen=True)
class Entry:
    """`contender` is a module of `contenders` and a function in it, such as `floor.fan_out`.

    With `source`, it runs the `wf_core` of that folder.
    """

    contender: str
    size: int
    stored: bool = False
    work: work.Work = work.instant
    server: str | None = None
    source: Path | None = None

    def run_here(self) -> Measure:
        if self.source is not None:
            for name in [name for name in sys.modules if name.partition(".")[0] == "wf_core"]:
                del sys.modules[name]
            sys.path.insert(0, str(self.source))
            found = Path(importlib.import_module("wf_core").__file__ or "")
            assert found.is_relative_to(self.source), f"{found} is not the code to measure."
        module, function = self.contender.split(".")
        contend = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)
        with tempfile.TemporaryDirectory(prefix="wf-bench-") as folder:
            warm_up = Trial(5, work.instant, self._folder(folder, "warm-up"), self.server)
            asyncio.run(contend(warm_up))
            trial = Trial(self.size, self.work, self._folder(folder, "run"), self.server)
            return asyncio.run(contend(trial))

    def _folder(self, parent: str, name: str) -> Path | None:
        Path(parent, name).mkdir()
        return Path(parent, name) if self.stored else None


def contest(*entries: Entry, rounds: int) -> list[Measure]:
    """The median round of each entry. They take turns, so that a busy spell hits them alike."""
    measures: dict[Entry, list[Measure]] = {entry: [] for entry in entries}
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, max_tasks_per_child=1) as pool:
        for entry in entries * rounds:
            if sum(measure.seconds for measure in measures[entry]) < ENOUGH_SECONDS:
                measures[entry].append(pool.submit(entry.run_here).result())
    return [sorted(found)[(len(found) - 1) // 2] for found in measures.values()]
