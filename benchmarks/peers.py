"""A stored body with three calls an item, beside other engines that store their steps."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import servers
from benchmarks.rows import Row
from benchmarks.trials import Entry, contest

_OURS = "ours.three_calls_in_body"
# For each server: its contenders, and whether each stores a step before it goes on.
_PEERS = {
    servers.temporal: [
        ("Temporal, local activities", "on_temporal.local_activities", False),
        ("Temporal", "on_temporal.activities", True),
    ],
    servers.restate: [("Restate", "on_restate.three_calls", True)],
    servers.postgres: [("DBOS on PostgreSQL", "on_dbos.three_calls", True)],
}


def _row(work: str, size: int, ours: float, peer: str, theirs: float) -> Row:
    each = 1e6 / (3 * size)
    return Row(work, "µs a call", ours * each, peer, theirs * each, "faster", None)


def durable_peers(scale: float, rounds: int) -> Iterator[Row]:
    size = int(2000 * scale)
    work = f"{size:,} items of three calls"
    for start_server, peers in _PEERS.items():
        try:
            with (
                tempfile.TemporaryDirectory(prefix="wf-bench-") as folder,
                start_server(Path(folder)) as address,
            ):
                theirs = contest(*(Entry(p[1], size, server=address) for p in peers), rounds=rounds)
        except servers.MissingServerError as missing:
            print(f"{peers[-1][0]} is left out: {missing}", file=sys.stderr)
            continue
        entries = (Entry(name, size, True) for name in (_OURS, "ours.three_calls_strictly"))
        ours, strict = contest(*entries, rounds=rounds)
        for (name, _, is_strict), peer in zip(peers, theirs, strict=True):
            yield _row(work, size, ours.seconds, name, peer.seconds)
            if is_strict:
                yield _row(f"{work}, strict", size, strict.seconds, name, peer.seconds)


def langgraph_on_disk(scale: float, rounds: int) -> Iterator[Row]:
    size, name = int(10_000 * scale), "LangGraph with SQLite"
    entries = (Entry(each, size, True) for each in (_OURS, "on_langgraph.three_calls"))
    ours, peer = contest(*entries, rounds=rounds)
    yield _row(f"{size:,} items of three calls", size, ours.seconds, name, peer.seconds)
    figures = ours.stored_bytes / size, name, peer.stored_bytes / size
    yield Row("their stored size, with the trace", "bytes an item", *figures, "faster", None)
