"""Holds attempts to their `RateLimit`. `database/schedule.py` has the rules."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Final

from wf_core.database.schedule import HORIZON_SECONDS, Reservation, margin_of
from wf_core.errors import requested_wait
from wf_core.handlers.policies import RateLimit
from wf_core.machine.effects import Call
from wf_core.runtime.database_client import DatabaseClient

if TYPE_CHECKING:
    from wf_core.database.connection import Database
    from wf_core.database.limits import Reply

log = logging.getLogger(__name__)

# How often a process whose calls wait asks again. It also hears of a pause within this time.
POLL_SECONDS: Final = 0.1
_MAX_ASKED_AT_ONCE: Final = 2000

LastWait = Callable[[], Awaitable[None]] | None


class RateLimiter:
    """All the limits of one session. A `RetryAfter` of over `longest_pause` pauses nobody."""

    def __init__(self, database: DatabaseClient, longest_pause: float) -> None:
        self._database = database
        self._longest_pause = longest_pause
        self._queues: dict[RateLimit, _Queue] = {}
        self._started: dict[Call, tuple[Reservation, int]] = {}

    async def enter(self, call: Call, limit: RateLimit, last_wait: LastWait = None) -> None:
        """Wait until an attempt may start. It returns early if the database has failed.

        `last_wait` is awaited when its time has come. If that takes too long, it gets another time.
        """
        if limit not in self._queues:
            self._queues[limit] = _Queue(self._database, limit)
        reservation = await self._queues[limit].wait_for_turn(call.estimated_tokens, last_wait)
        if reservation is not None:
            call.has_reported_tokens = False
            self._started[call] = reservation, call.tokens

    def leave(self, call: Call, limit: RateLimit, error: BaseException | None) -> None:
        reservation, tokens_before = self._started.pop(call, (None, 0))
        if reservation is not None and call.has_reported_tokens:
            used = call.tokens - tokens_before
            self._queues[limit].correct(reservation, used - call.estimated_tokens)
        if error is not None:
            self.pause_if_asked(limit, error)

    def pause_if_asked(self, limit: RateLimit, error: BaseException) -> None:
        if 0 < (seconds := requested_wait(error)) <= self._longest_pause:
            self._queues[limit].pause(seconds)

    def paused_until(self, limit: RateLimit | None) -> float:
        """A Unix time."""
        queue = None if limit is None else self._queues.get(limit)
        return 0.0 if queue is None else queue.paused_until - time.monotonic() + time.time()


@dataclass(eq=False)
class _Waiter:
    tokens: int
    reservation: asyncio.Future[Reservation | None]


class _Queue:
    """The calls that wait for one limit. One task asks the database for them all, in order."""

    def __init__(self, database: DatabaseClient, limit: RateLimit) -> None:
        self.paused_until = 0.0
        self._database = database
        self._limit = limit
        self._tolerance = margin_of(limit) / 2
        self._waiting: deque[_Waiter] = deque()
        # The start times that calls hold, and have not reached.
        self._reserved: dict[_Waiter, float] = {}
        self._corrections: list[tuple[int, int]] = []
        self._has_new_pause = False
        self._lead = 0.0
        self._has_warned = False
        self._serving: asyncio.Task[None] | None = None
        self._visit_at = math.inf
        self._is_hurried = asyncio.Event()

    async def wait_for_turn(self, tokens: int, last_wait: LastWait) -> Reservation | None:
        join = self._waiting.append
        while self._database.error is None:
            waiter = _Waiter(tokens, asyncio.get_running_loop().create_future())
            if not self._waiting:
                self._visit_within(0)
            join(waiter)
            try:
                reservation = await waiter.reservation
                if reservation is None or await self._is_reached_in_time(reservation, last_wait):
                    return reservation
            finally:
                self._reserved.pop(waiter, None)
                if not self._reserved:
                    self._visit_within(0)
            self.correct(reservation, -tokens)
            join = self._waiting.appendleft
        return None

    async def _is_reached_in_time(self, reservation: Reservation, last_wait: LastWait) -> bool:
        while (early := reservation.start - time.monotonic()) > 0:
            await asyncio.sleep(early)
        if last_wait is not None:
            await last_wait()
        late = time.monotonic() - reservation.start
        return late <= self._tolerance and self.paused_until <= reservation.start

    def correct(self, reservation: Reservation, tokens: int) -> None:
        if tokens and self._limit.tokens is not None:
            self._corrections.append((reservation.bucket, tokens))
            self._visit_within(POLL_SECONDS if self._reserved else 0)

    def pause(self, seconds: float) -> None:
        self.paused_until = max(self.paused_until, time.monotonic() + seconds)
        self._has_new_pause = True
        self._visit_within(0)

    def _visit_within(self, seconds: float) -> None:
        if time.monotonic() + seconds < self._visit_at:
            self._visit_at = time.monotonic() + seconds
            self._is_hurried.set()
        if self._serving is None or self._serving.done():
            self._serving = self._database.start_task(self._serve())

    def _has_work(self) -> bool:
        while self._waiting and self._waiting[0].reservation.done():
            self._waiting.popleft()
        return bool(self._waiting or self._reserved or self._corrections or self._has_new_pause)

    async def _serve(self) -> None:
        try:
            while self._has_work() and self._database.error is None:
                delay = self._visit_at - time.monotonic()
                if delay <= 0:
                    await self._visit()
                    continue
                self._is_hurried.clear()
                timer = asyncio.get_running_loop().call_later(delay, self._is_hurried.set)
                await self._is_hurried.wait()
                timer.cancel()
        finally:
            while self._waiting:
                waiter = self._waiting.popleft()
                if not waiter.reservation.done():
                    waiter.reservation.set_result(None)

    async def _visit(self) -> None:
        asked = list(islice(self._waiting, _MAX_ASKED_AT_ONCE))
        corrections, self._corrections = self._corrections, []
        paused_until = self.paused_until if self._has_new_pause else 0.0
        self._has_new_pause, self._visit_at = False, math.inf
        has_one = bool(self._reserved)

        def reserve(database: Database) -> Reply:
            from wf_core.database import limits

            return limits.reserve(
                database,
                self._limit,
                tokens=[waiter.tokens for waiter in asked],
                has_one=has_one,
                lead=self._lead,
                corrections=corrections,
                paused_until=paused_until,
            )

        reply = await self._database.run(reserve)
        if reply is not None:
            self._take(asked, reply)

    def _take(self, asked: list[_Waiter], reply: Reply) -> None:
        now = time.monotonic()
        self.paused_until = max(self.paused_until, reply.paused_until)
        # A reply that takes long to arrive must bring times that have not passed by then.
        self._lead = min(max(2 * (now - reply.decided_at) - self._tolerance, 0.0), HORIZON_SECONDS)
        for waiter, reservation in zip(asked, reply.reservations, strict=False):
            self._waiting.remove(waiter)
            if not waiter.reservation.done():
                self._reserved[waiter] = reservation.start
                waiter.reservation.set_result(reservation)
        if self._reserved:
            first = min(self._reserved.values())
            self._visit_within(max(POLL_SECONDS, first - now - POLL_SECONDS))
        else:
            self._visit_within(max(self.paused_until - now, 0))
        if reply.other_definition is not None and not self._has_warned:
            self._has_warned = True
            log.warning(
                'The rate limit "%s" was last used with other numbers (%s). It holds only if all '
                "who use that name give it the same ones.",
                *(self._limit.name, reply.other_definition),
            )
