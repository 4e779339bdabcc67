"""The work that every contender does, and how one go at it is measured and checked."""

from __future__ import annotations

import asyncio
import base64
import random
import resource
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Final

WIDTH: Final = 32

Work = Callable[[int], Awaitable[int]]


async def instant(number: int) -> int:
    return number + 1


async def uneven(number: int) -> int:
    await asyncio.sleep(0.2 if number % 20 == 0 else 0.01)
    return number + 1


def text_of(seed: int, length: int) -> str:
    """Random text, which compresses less well than prose does."""
    return base64.b64encode(random.Random(seed).randbytes(length))[:length].decode()


async def slow(number: int) -> int:
    await asyncio.sleep(0.05)
    return number + 1


async def in_lanes(
    numbers: list[int], run: Callable[[list[int]], Awaitable[list[int]]]
) -> list[int]:
    """Give every 32nd number to each of 32 workflows, which is the peers' lightest form."""
    lanes = await asyncio.gather(*(run(numbers[first::WIDTH]) for first in range(WIDTH)))
    return [lanes[position % WIDTH][position // WIDTH] for position in range(len(numbers))]


@dataclass(frozen=True, order=True)
class Measure:
    seconds: float
    stored_bytes: int = 0
    peak_bytes: int = 0
    # What the payloads take, each counted once, and all that was written to the store.
    data_bytes: int = 0
    written_bytes: int = 0
    # Of all the process's threads.
    cpu_seconds: float = 0.0


@dataclass
class Trial:
    """`folder` is empty, and is given only to a contender that is to store its run.

    `server` is the address of the database or server that it uses.
    """

    size: int
    work: Work
    folder: Path | None
    server: str | None = None

    def __post_init__(self) -> None:
        self.numbers = list(range(self.size))
        self._seconds = self._cpu_seconds = 0.0

    def forbid_calls(self) -> None:
        """For a contender that is to reuse every result."""

        async def refuse(number: int) -> int:
            raise AssertionError(f"The call for {number} was made again.")

        self.work = refuse

    def __enter__(self) -> None:
        self._began = time.perf_counter(), time.process_time()

    def __exit__(self, *_: object) -> None:
        self._seconds = time.perf_counter() - self._began[0]
        self._cpu_seconds = time.process_time() - self._began[1]

    def measure(self, result: list[int] | int) -> Measure:
        """A fan-out gives each number plus one, in order. A loop counts up to the size."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if result not in (self.size, list(range(1, self.size + 1))):
            raise AssertionError(f"The result is wrong: {str(result)[:200]}")
        files = self.folder.rglob("*") if self.folder else ()
        stored = sum(file.stat().st_size for file in files)
        return Measure(self._seconds, stored, peak, cpu_seconds=self._cpu_seconds)


def peak_megabytes() -> float:
    # `ru_maxrss` would include the process that started this one.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
