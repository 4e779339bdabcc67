"""With a folder, a night and a count, it makes that run. With only the folder, it compares both."""

from __future__ import annotations

import asyncio
import importlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import wf_core as wf
from benchmarks.work import peak_megabytes
from wf_core.cli.inspecting import stored_run
from wf_core.platform import Filter, Trace, compare, failures_in

_PAGE = 50


@wf.node
def tickets(first: int, count: int) -> Iterator[dict[str, Any]]:
    yield from ({"id": f"T-{n}", "text": f"ticket {n}"} for n in range(first, first + count))


@wf.node
async def topic_of(ticket: dict[str, Any], night: int) -> dict[str, Any]:
    number = int(ticket["id"][2:])
    is_changed = night and number % 100 == 0 and number < int(sys.argv[3])
    return {"topic": "other" if is_changed else "abc"[number % 3], "summary": ticket["text"]}


@wf.workflow
async def nightly(night: int, count: int) -> int:
    async def label(ticket: dict[str, Any]) -> dict[str, Any]:
        return await topic_of(ticket, night)

    return (await wf.foreach(tickets(10 * night, count), label, key="id", max_active=64)).count


def _milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        began = time.monotonic()
        work()
        times.append(time.monotonic() - began)
    return 1000 * min(times)


def _compare(folder: str) -> dict[str, Any]:
    importlib.import_module("wf_airflow.server.comparing")  # Its memory counts too.

    def runs() -> tuple[Any, Any]:
        return [stored_run(f"{folder}/0")], [stored_run(f"{folder}/1")]

    def page_of_items() -> None:
        later = runs()[1]
        trace, summary = Trace(later), later[0].summary()
        failed = {each.frame_id for _, each in failures_in(later, Filter())}
        items = [item for _, item in islice(trace.items(Filter(), summary, failed), _PAGE)]
        trace.results({item["frame_id"]: item["loop"] for item in items}, summary, 0)

    began = time.monotonic()
    report = (comparison := compare(*runs())).report
    return {
        "seconds": time.monotonic() - began,
        "megabytes": peak_megabytes(),
        "counts": [report.changed, report.new, report.gone],
        "page": _milliseconds(lambda: list(comparison.entries(*runs(), "changed", 0, _PAGE))),
        "items": _milliseconds(page_of_items),
    }


if __name__ == "__main__":
    if len(sys.argv) == 2:
        print(json.dumps(_compare(sys.argv[1])))
    else:
        given = {"night": int(sys.argv[2]), "count": int(sys.argv[3])}
        work = wf.execute_workflow_async(nightly, given, store=f"{sys.argv[1]}/{sys.argv[2]}")
        asyncio.run(work)
