"""DBOS on SQLite, its default: async steps gathered in one workflow, which is its lightest form.

Steps must start in a fixed order, so they go in batches.
"""

import asyncio
import sqlite3
from contextlib import closing
from dataclasses import replace

from dbos import DBOS

from benchmarks.work import WIDTH, Measure, Trial


async def fan_out(trial: Trial) -> Measure:
    assert trial.folder is not None
    path = trial.folder / "runs.sqlite"
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", "log_level": "ERROR"})

    @DBOS.step(name="work")
    async def work(number: int) -> int:
        return await trial.work(number)

    @DBOS.workflow(name="benchmark")
    async def benchmark(numbers: list[int]) -> list[int]:
        results = []
        for first in range(0, len(numbers), WIDTH):
            results += await asyncio.gather(*map(work, numbers[first : first + WIDTH]))
        return results

    def size() -> int:
        with closing(sqlite3.connect(path)) as database:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return int(database.execute(query).fetchone()[0])

    await asyncio.to_thread(DBOS.launch)
    empty = size()
    with trial:
        results = await benchmark(trial.numbers)
    measure = replace(trial.measure(results), stored_bytes=size() - empty)
    DBOS.destroy()
    return measure
