"""Restate, with `ctx.run_typed` for each call. The service is in this process, over HTTP/2."""

import asyncio

import httpx
import restate
from hypercorn.asyncio import serve
from hypercorn.config import Config

from benchmarks.work import Measure, Trial, in_lanes
from dev.private_airflow import free_port


async def three_calls(trial: Trial) -> Measure:
    admin, ingress = str(trial.server).split()
    service, config, is_over = restate.Service("bench"), Config(), asyncio.Event()
    config.bind, config.loglevel = [f"127.0.0.1:{free_port()}"], "ERROR"

    @service.handler()
    async def lane(ctx: restate.Context, numbers: list[int]) -> list[int]:
        async def work(number: int) -> int:
            return await ctx.run_typed("work", trial.work, number=number)

        return [await work(await work(await work(number))) - 2 for number in numbers]

    async def run_lane(numbers: list[int]) -> list[int]:
        return (await client.post(f"{ingress}/bench/lane", json=numbers)).raise_for_status().json()

    serving = asyncio.create_task(
        serve(restate.app([service]), config, shutdown_trigger=is_over.wait)
    )
    async with httpx.AsyncClient(timeout=600, trust_env=False) as client:
        deployment = {"uri": f"http://{config.bind[0]}", "force": True}
        (await client.post(f"{admin}/deployments", json=deployment)).raise_for_status()
        with trial:
            results = await in_lanes(trial.numbers, run_lane)
    is_over.set()
    await serving
    return trial.measure(results)
