"""`make bench`: prints the table, in Markdown, a row at a time."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks import (
    cache,
    comparing,
    documents,
    engine,
    hidden_limits,
    jobs,
    live,
    payloads,
    peers,
    releases,
    slow_store,
    sources,
)
from benchmarks.chart import chart

SECTIONS = {
    section.__name__: section
    for section in (
        releases.releases,
        peers.durable_peers,
        peers.langgraph_on_disk,
        payloads.payloads,
        payloads.shapes,
        payloads.tenfold,
        engine.in_memory,
        engine.bodies,
        cache.cache_hits,
        engine.loop,
        engine.slow_calls,
        slow_store.slow_store,
        hidden_limits.hidden_limits,
        jobs.batch_jobs,
        engine.growth,
        engine.memory,
        sources.reading,
        documents.documents,
        comparing.comparing,
        sources.large_results,
        sources.sources,
        sources.ten_million,
        engine.start_up,
        live.on_airflow,
    )
}

# These take long, so they run only when they are named.
LONG = (
    "tenfold",
    "bodies",
    "cache_hits",
    "slow_store",
    "hidden_limits",
    "batch_jobs",
    "documents",
    "comparing",
    "memory",
    "large_results",
    "sources",
    "ten_million",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--only", nargs="+", choices=SECTIONS)
    parser.add_argument("--tiny", action="store_true", help="only check that it all runs")
    parser.add_argument("--chart", type=Path, help="also draw a chart into this SVG file")
    args = parser.parse_args()
    scale, rounds = (0.01, 1) if args.tiny else (1, 5)
    print("| work | wf-airflow | beside | ratio | target |\n" + "| --- " * 5 + "|")
    rows = []
    left_out = ("ten_million",) if args.tiny else LONG
    for name in args.only or [name for name in SECTIONS if name not in left_out]:
        for row in SECTIONS[name](scale, rounds):
            rows.append(row)
            print(f"| {' | '.join(row.cells())} |", flush=True)
    if args.chart:
        args.chart.write_text(chart(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
