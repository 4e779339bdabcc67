"""DBOS on PostgreSQL, which it advises for production, with async steps."""

import asyncio

from dbos import DBOS

from benchmarks.work import WIDTH, Measure, Trial, in_lanes


async def three_calls(trial: Trial) -> Measure:
    settings = {"system_database_url": trial.server, "sys_db_pool_size": WIDTH}
    DBOS(config={"name": "bench", "log_level": "ERROR", **settings})

    @DBOS.step(name="work")
    async def work(number: int) -> int:
        return await trial.work(number)

    @DBOS.workflow(name="lane")
    async def lane(numbers: list[int]) -> list[int]:
        return [await work(await work(await work(number))) - 2 for number in numbers]

    await asyncio.to_thread(DBOS.launch)
    with trial:
        results = await in_lanes(trial.numbers, lane)
    await asyncio.to_thread(DBOS.destroy, destroy_registry=True)
    return trial.measure(results)
