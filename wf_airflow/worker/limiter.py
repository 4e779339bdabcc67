"""Delays attempts so that each handler keeps to its `NodeLimit` and its `RetryAfter`."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Final

from wf_airflow.options.node_limit import NodeLimit
from wf_core.platform import Call, LastWait, requested_wait

# Starts are spread a little wider than the rate demands, as requests do not all travel alike.
_MARGIN: Final = 1.04
# How far a busy event loop may fall behind the even spacing, and still catch up.
_CATCH_UP_SECONDS: Final = 0.02


class _Pace:
    """Spaces starts evenly, and never lets a second hold more of them than the rate."""

    def __init__(self, per_second: float) -> None:
        self._gap = _MARGIN / per_second
        self._burst = max(1, math.floor(per_second))
        self._starts: deque[float] = deque(maxlen=self._burst)
        self._due = -math.inf

    def opens_at(self) -> float:
        is_full = len(self._starts) == self._burst
        return max(self._due, self._starts[0] + self._gap * self._burst if is_full else self._due)

    def start(self, now: float) -> None:
        self._starts.append(now)
        self._due = max(self._due, now - _CATCH_UP_SECONDS) + self._gap


class _Queue:
    """The calls of one handler that wait to start. They start in the order that they came."""

    def __init__(self, limit: NodeLimit) -> None:
        self.semaphore = asyncio.Semaphore(limit.max_active) if limit.max_active else None
        self.paused_until = 0.0
        self._pace = _Pace(limit.per_second) if limit.per_second else None
        self._lock = asyncio.Lock()

    async def wait_for_turn(self, last_wait: LastWait) -> None:
        if self._pace is None and not self.paused_until:
            if last_wait is not None:
                await last_wait()
            return
        async with self._lock:
            while (delay := self._opens_at() - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            self.paused_until = 0.0
            if last_wait is not None:
                await last_wait()
            if self._pace is not None:
                self._pace.start(time.monotonic())

    def _opens_at(self) -> float:
        return max(self.paused_until, self._pace.opens_at() if self._pace else 0.0)


class HandlerLimiter:
    """Holds each attempt to its handler's limit, and to any `RetryAfter` that it has raised."""

    def __init__(self, limits: Mapping[str, NodeLimit], longest_pause: float) -> None:
        self._queues = {name: _Queue(limit) for name, limit in limits.items()}
        self._longest_pause = longest_pause

    async def enter(self, call: Call, last_wait: LastWait = None) -> None:
        queue = self._queues.get(call.step.handler_name)
        if queue is None:
            return
        if queue.semaphore is not None:
            await queue.semaphore.acquire()
        try:
            await queue.wait_for_turn(last_wait)
        except asyncio.CancelledError:
            self.leave(call, None)
            raise

    def paused_until(self, call: Call) -> float:
        queue = self._queues.get(call.step.handler_name)
        return 0.0 if queue is None else queue.paused_until - time.monotonic() + time.time()

    def leave(self, call: Call, error: BaseException | None) -> None:
        queue = self._queues.get(name := call.step.handler_name)
        if queue is not None and queue.semaphore is not None:
            queue.semaphore.release()
        if error is not None and 0 < (pause := requested_wait(error)) <= self._longest_pause:
            self.pause(name, pause)

    def pause(self, handler_name: str, seconds: float) -> None:
        queue = self._queues.setdefault(handler_name, _Queue(NodeLimit()))
        queue.paused_until = max(queue.paused_until, time.monotonic() + seconds)

    def pauses(self) -> dict[str, float]:
        """The Unix time at which each paused handler may be called again."""
        left = {name: queue.paused_until - time.monotonic() for name, queue in self._queues.items()}
        return {name: time.time() + seconds for name, seconds in left.items() if seconds > 0}
