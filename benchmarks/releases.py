"""Today's code beside earlier releases, in CPU time."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.rows import Row
from benchmarks.trials import Entry, contest
from dev.releases import FIRST, LATEST, extract

# Each has its contender, its size, its calls for each item, the release and the target.
_ROWS = {
    "a call": (Entry("ours.three_calls_in_body", 5000, True), 3, LATEST, 2.5),
    "a call in strict mode": (Entry("ours.three_calls_strictly", 2000, True), 3, LATEST, 2),
    "a replayed call": (Entry("ours.three_calls_replayed", 5000, True), 3, LATEST, 2.5),
    "a document's fan-out in memory": (Entry("documents.fan_out", 10_000), 1, FIRST, 1),
}


def releases(scale: float, rounds: int) -> Iterator[Row]:
    for work, (entry, calls, commit, target) in _ROWS.items():
        entry = replace(entry, size=int(entry.size * scale))
        with tempfile.TemporaryDirectory(prefix="wf-bench-") as folder:
            earlier = replace(entry, source=extract(commit, Path(folder)))
            ours, theirs = contest(entry, earlier, rounds=rounds)
        each = 1e6 / (calls * entry.size)
        figures = ours.cpu_seconds * each, commit, theirs.cpu_seconds * each
        yield Row(work, "µs of CPU", *figures, "faster", target)
