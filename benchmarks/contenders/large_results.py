"""One stored run whose results are large, as a program: `FOLDER SIZE COUNT`.

It writes them as Parquet, and feeds them to a second loop.
"""

from __future__ import annotations

import asyncio
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import wf_core as wf
from benchmarks.contenders.from_files import note


@wf.node
def numbers(count: int) -> Iterator[int]:
    yield from range(count)


@wf.node
async def page(number: int, size: int) -> str:
    return random.Random(number).randbytes(size // 2).hex()


@wf.node
async def length(text: str) -> int:
    return len(text)


@wf.workflow
async def job(folder: str, size: int, count: int) -> int:
    async def fetch(number: int) -> str:
        return await page(number, size)

    pages = await wf.foreach(numbers(count), fetch, max_active=64, into=f"{folder}/out.parquet")
    return sum((await wf.foreach(pages.results, length, max_active=64)).results)


def main(folder: str, size: int, count: int) -> None:
    given = {"folder": folder, "size": size, "count": count}
    run = asyncio.run(wf.execute_workflow_async(job, given, store=f"{folder}/run"))
    if run.output != {"value": size * count}:
        raise RuntimeError("The output is wrong.")
    note(Path(folder), "end")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
