"""Reads each file of a bucket in a cached handler. Arguments: a folder, and the night's name."""

from __future__ import annotations

import asyncio
import json
import sys
import time
from datetime import timedelta
from pathlib import Path

import wf_core as wf
from benchmarks.work import peak_megabytes


@wf.node(cache=timedelta(days=1))
async def first_line(scan: wf.File) -> str:
    wf.context().charge(1)
    return (await scan.read()).partition(b"\n")[0].decode()


@wf.workflow
async def lines() -> list[str]:
    return list(
        (await wf.foreach(wf.files("s3://lake/in/*.pdf"), first_line, max_active=32)).results
    )


if __name__ == "__main__":
    folder, began = Path(sys.argv[1]), time.monotonic()
    store, database = folder / sys.argv[2], f"sqlite:///{folder}/cache.db"
    run = asyncio.run(wf.execute_workflow_async(lines, {}, store=store, database=database))
    measures = {"megabytes": peak_megabytes(), "seconds": time.monotonic() - began}
    print(json.dumps(measures | {"calls": run.cost, "results": run.output["value"]}))
