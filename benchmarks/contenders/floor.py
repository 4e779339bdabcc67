"""Bare asyncio: a semaphore and `gather`. It traces, checks and stores nothing."""

from __future__ import annotations

import asyncio

from benchmarks.work import WIDTH, Measure, Trial


async def fan_out(trial: Trial) -> Measure:
    places = asyncio.Semaphore(WIDTH)

    async def limited(number: int) -> int:
        async with places:
            return await trial.work(number)

    with trial:
        results = await asyncio.gather(*map(limited, trial.numbers))
    return trial.measure(results)
