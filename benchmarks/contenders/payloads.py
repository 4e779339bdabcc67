"""wf_core on real payloads: prompts, conversations, vectors and questions. Each is checked."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import wf_core as wf
from benchmarks.work import WIDTH, Measure, Trial, text_of

_TURNS = 80
_DIMENSIONS = 1536
IN_FLIGHT = 2000


async def _run(
    trial: Trial, each: Callable[[int], Awaitable[int]], width: int = WIDTH, **options: Any
) -> Any:
    @wf.workflow
    async def benchmark(numbers: list[int]) -> dict[str, Any]:
        done = await wf.foreach(numbers, each, max_active=width, max_outstanding=10**6)
        return {"results": done.results}

    with trial:
        given = {"numbers": trial.numbers}
        return await wf.execute_workflow_async(
            benchmark, given, **{"store": trial.folder} | options
        )


async def with_prompt(trial: Trial, length: int = 50_000) -> Measure:
    """Each call gets the prompt and a text of 200 bytes, and gives another."""
    prompt = text_of(-1, length)

    @wf.node
    async def complete(number: int, prompt: str, text: str) -> str:
        return text_of(trial.size + await trial.work(number), len(text) * (len(prompt) == length))

    async def each(number: int) -> int:
        return number + (len(await complete(number, prompt, text_of(number, 200))) == 200)

    measure = trial.measure((await _run(trial, each)).output["results"])
    return replace(measure, data_bytes=length + 400 * trial.size)


async def without_prompt(trial: Trial) -> Measure:
    return await with_prompt(trial, 0)


async def conversations(trial: Trial) -> Measure:
    """Each of an item's 80 calls gets all the replies so far, and adds one of 1 KB."""

    @wf.node
    async def reply(seed: int, messages: list[dict[str, str]]) -> str:
        return text_of(seed + len(messages), 1000)

    async def each(number: int) -> int:
        messages: list[dict[str, str]] = []
        for _ in range(_TURNS):
            messages.append({"role": "assistant", "content": await reply(number * 100, messages)})
        return number + (messages[-1]["content"] == text_of(number * 100 + _TURNS - 1, 1000))

    measure = trial.measure((await _run(trial, each)).output["results"])
    return replace(measure, data_bytes=1000 * _TURNS * trial.size)


async def vectors(trial: Trial) -> Measure:
    """Each vector is a different stretch of one list of random floats."""
    dice = random.Random(0)
    floats = [dice.gauss(0, 0.03) for _ in range(trial.size + _DIMENSIONS)]

    @wf.node
    async def embed(number: int) -> list[float]:
        await trial.work(number)
        return floats[number : number + _DIMENSIONS]

    async def each(number: int) -> int:
        return number + (await embed(number) == floats[number : number + _DIMENSIONS])

    measure = trial.measure((await _run(trial, each)).output["results"])
    return replace(measure, data_bytes=8 * _DIMENSIONS * trial.size)


async def replayed_vectors(trial: Trial) -> Measure:
    """A call would fail."""
    await vectors(trial)
    trial.forbid_calls()
    return await vectors(trial)


class _CountingStore:
    def __init__(self) -> None:
        self.blobs: dict[str, bytes] = {}
        self.written = 0

    def read(self, name: str) -> bytes | None:
        return self.blobs.get(name)

    def write(self, name: str, data: bytes) -> None:
        self.blobs[name] = data
        self.written += len(data)

    def delete(self, name: str) -> None:
        self.blobs.pop(name, None)


async def questions(trial: Trial) -> Measure:
    """They open one after another, over many commits, and none is answered."""

    async def each(number: int) -> int:
        await wf.call(trial.work, number)
        return (await wf.ask("check", text_of(number, 2000), draft=number)).payload

    run = await _run(trial, each, store=(store := _CountingStore()))
    measure = trial.measure(len(run.interrupts))
    return replace(measure, data_bytes=2000 * trial.size, written_bytes=store.written)


def _slow_echo(trial: Trial, record: Callable[[Any], Any]) -> Callable[[int], Awaitable[int]]:
    texts = [text_of(number, 4000) for number in trial.numbers]

    async def answer(number: int, text: str) -> str:
        await asyncio.sleep(1 if trial.size >= IN_FLIGHT else 0)
        return texts[number][len(text) :]

    async def each(number: int) -> int:
        return number + (await recorded(number, texts[number][:2000]) == texts[number][2000:])

    recorded = record(answer)
    return each


async def many_in_flight(trial: Trial) -> Measure:
    run = await _run(trial, _slow_echo(trial, wf.node), IN_FLIGHT)
    return trial.measure(run.output["results"])


async def many_in_flight_on_asyncio(trial: Trial) -> Measure:
    each, places = _slow_echo(trial, lambda function: function), asyncio.Semaphore(IN_FLIGHT)

    async def limited(number: int) -> int:
        async with places:
            return await each(number)

    with trial:
        results = await asyncio.gather(*map(limited, trial.numbers))
    return trial.measure(results)
