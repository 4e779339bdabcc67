"""Delays attempts, so that each keeps to its limits. `database/schedule.py` has the rules.

A `RateLimit` is shared with other processes, so its schedule is in the database. A platform may
also give a handler a limit of its own, whose schedule is in memory. When a handler raises
`RetryAfter`, or its service refuses a request, the shared limit goes lower, and the other calls
under its limits may pause.
"""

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

from wf_core.calls.call import Call, CallStep
from wf_core.database.pace import Refusal
from wf_core.database.schedule import HORIZON_SECONDS, Reservation, Schedule, margin_of
from wf_core.errors import RetryAfter, requested_wait
from wf_core.handlers.policies import MAX_PERIOD_SECONDS, RateLimit
from wf_core.machine.limits import HandlerLimit
from wf_core.runtime.context import Environment
from wf_core.runtime.database_client import DatabaseClient
from wf_core.services.errors import Busy
from wf_core.services.responses import Response

if TYPE_CHECKING:
    from wf_core.database.connection import Database
    from wf_core.database.limits import Granted

log = logging.getLogger(__name__)

# How often a process whose calls wait asks again. It also hears of a pause within this time.
POLL_SECONDS: Final = 0.1
_MAX_ASKED_AT_ONCE: Final = 2000
# A limit without numbers meets the service's every few seconds. A shorter wait pauses nobody.
_LONG_WAIT_SECONDS: Final = 2.0
# A call that is refused more often says nothing about the rate. The fault may be its own.
_REFUSALS_COUNTED: Final = 3

LastWait = Callable[[], Awaitable[None]] | None


@dataclass
class _Entry:
    reservation: Reservation | None = None
    tokens_before: int = 0


class Limiter:
    """All the limits of one session. A call that waits here counts against the budget."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        limits = environment.handler_limits or {}
        self._own = {name: _OwnLimit(limit) for name, limit in limits.items()}
        # The attempts that hold a place. A call has two while a thread that timed out still runs.
        self.entered: dict[Call, list[_Entry]] = {}
        self._shared: dict[RateLimit, _SharedLimit] = {}
        self._rates = environment.context.stats.rates
        # How many calls wait here.
        self.waiting = 0

    def applies_to(self, step: CallStep) -> bool:
        """Whether the step's calls must `enter` before each attempt."""
        return step.limit is not None or step.handler_name in self._own

    async def enter(self, call: Call, last_wait: LastWait = None) -> None:
        """Wait until an attempt may start. It returns early if the database has failed.

        `last_wait` is awaited when its time has come. If that takes too long, it gets another time.
        """
        self.waiting += 1
        try:
            await self._enter(call, last_wait)
        finally:
            self.waiting -= 1

    async def _enter(self, call: Call, last_wait: LastWait) -> None:
        own, limit = self._own.get(call.step.handler_name), call.step.limit
        if own is not None and own.places is not None:
            await own.places.acquire()
        self.entered.setdefault(call, []).append(entry := _Entry())

        async def wait_for_shared() -> None:
            database = self._environment.database
            if (
                limit is not None
                and database is not None
                and self._environment.dispatcher.may_pay()
            ):
                if limit not in self._shared:
                    self._shared[limit] = _SharedLimit(database, limit, self._rates)
                shared = self._shared[limit]
                entry.reservation = await shared.wait_for_turn(call.estimated_tokens, last_wait)
                entry.tokens_before, call.has_reported_tokens = call.tokens, False

        try:
            if own is None:
                await wait_for_shared()
            else:
                await own.wait_for_turn(last_wait, None if limit is None else wait_for_shared)
        except asyncio.CancelledError:
            self.leave(call, None)
            raise

    def leave(self, call: Call, error: BaseException | None) -> None:
        name, limit = call.step.handler_name, call.step.limit
        if call in self.entered:
            entry = self.entered[call].pop()
            if not self.entered[call]:
                del self.entered[call]
            if name in self._own and (places := self._own[name].places) is not None:
                places.release()
            if limit is not None and entry.reservation is not None:
                shared = self._shared[limit]
                if call.has_reported_tokens:
                    used = call.tokens - entry.tokens_before
                    shared.note_used(entry.reservation, used, call.estimated_tokens)
                if error is not None:
                    _report_refusal(shared, entry.reservation, call, error)
        if error is not None:
            self.pause_shared_limit(call, error)
            seconds = self._pause_for(call, error)
            if self._environment.handler_limits is not None and seconds:
                self.pause(name, seconds)

    def _pause_for(self, call: Call, error: BaseException) -> float:
        """For how long the other calls of its handler, or under its limit, must pause."""
        signals, limit = call.signals_of(error), call.step.limit
        if limit is None:  # Its calls may go to many sites, of which only one is busy.
            signals = [s for s in signals if not isinstance(s, Busy) or s.response.is_from_model]
        is_learnt = limit is not None and limit.requests is None and limit.tokens is None
        seconds, shortest = requested_wait(signals), _LONG_WAIT_SECONDS if is_learnt else 0
        return seconds if shortest < seconds <= self._environment.limits.max_retry_wait else 0

    def pause_shared_limit(self, call: Call, error: BaseException) -> None:
        if call.step.limit in self._shared and (seconds := self._pause_for(call, error)):
            self._shared[call.step.limit].pause(seconds)

    def pause(self, handler_name: str, seconds: float) -> None:
        self._own.setdefault(handler_name, _OwnLimit(HandlerLimit(None, None))).pause(seconds)

    def paused_until(self, call: Call) -> float:
        """The Unix time before which its handler, or its limit, has asked not to be called."""
        step = call.step
        limits = self._own.get(step.handler_name), step.limit and self._shared.get(step.limit)
        return max((each.paused_until_unix_time() for each in limits if each), default=0.0)

    def pauses(self) -> dict[str, float]:
        """The Unix time at which each paused handler may be called again."""
        times = {name: own.paused_until_unix_time() for name, own in self._own.items()}
        return {name: until for name, until in times.items() if until > time.time()}


def _report_refusal(
    shared: _SharedLimit, reservation: Reservation, call: Call, error: BaseException
) -> None:
    signal = next((each for each in call.signals_of(error) if isinstance(each, RetryAfter)), None)
    if signal is None or (isinstance(signal, Busy) and not signal.is_over_limit):
        return
    call.times_refused += 1
    if call.times_refused <= _REFUSALS_COUNTED:
        shared.refuse(reservation, signal.response if isinstance(signal, Busy) else None)


class _Limit:
    """One limit. Its times are those of `time.monotonic`."""

    def __init__(self, rate: RateLimit | None) -> None:
        self.paused_until = 0.0
        self._tolerance = math.inf if rate is None else margin_of(rate) / 2

    def pause(self, seconds: float) -> None:
        self.paused_until = max(self.paused_until, time.monotonic() + seconds)

    def paused_until_unix_time(self) -> float:
        return self.paused_until - time.monotonic() + time.time()

    async def _is_reached_in_time(self, start: float, last_wait: LastWait) -> bool:
        while (early := start - time.monotonic()) > 0:
            await asyncio.sleep(early)
        if last_wait is not None:
            await last_wait()
        return time.monotonic() - start <= self._tolerance and self.paused_until <= start


class _OwnLimit(_Limit):
    """The limit of one handler, in this process. Its calls start in the order that they came."""

    def __init__(self, limit: HandlerLimit) -> None:
        self._rate = None
        if limit.per_second is not None:
            requests = max(1, math.floor(limit.per_second))
            per = min(requests / limit.per_second, MAX_PERIOD_SECONDS)
            self._rate = RateLimit("per_second", requests=requests, per=per)
        super().__init__(self._rate)
        self.places = asyncio.Semaphore(limit.max_active) if limit.max_active else None
        self._schedule = Schedule()
        self._line = asyncio.Lock()

    async def wait_for_turn(self, last_wait: LastWait, wait_for_shared: LastWait) -> None:
        """The shared limit comes last, as it gives an exact time to start."""
        async with self._line:
            while not await self._is_reached_in_time(self._reserve(), last_wait):
                pass
            if wait_for_shared is not None and self._rate is not None:
                # That may take long, so the next call's spacing counts from when it has ended.
                await wait_for_shared()
                self._schedule = Schedule()
                self._reserve()
                return
        if wait_for_shared is not None:
            await wait_for_shared()

    def _reserve(self) -> float:
        now = time.monotonic()
        if self._rate is None:
            return max(now, self.paused_until)
        # A busy event loop may fall a little behind the even spacing, and still catch up.
        earliest = max(now - self._tolerance / 2, self.paused_until)
        return self._schedule.reserve(self._rate, now, earliest, [0], has_one=False)[0].start


@dataclass(eq=False)
class _Waiter:
    tokens: int
    reservation: asyncio.Future[Reservation | None]


class _SharedLimit(_Limit):
    """The calls that wait for one limit. One task asks the database for them all, in order."""

    def __init__(self, database: DatabaseClient, limit: RateLimit, rates: dict[str, float]) -> None:
        super().__init__(limit)
        self._rates = rates
        self._database = database
        self._limit = limit
        self._waiting: deque[_Waiter] = deque()
        # The start times that calls hold, and have not reached.
        self._reserved: dict[_Waiter, float] = {}
        self._corrections: list[tuple[int, int]] = []
        self._refusals: list[Refusal] = []
        # The tokens that a request has lately used, on average.
        self._usual_tokens = 0.0
        self._has_new_pause = False
        self._lead = 0.0
        self._has_warned = self._has_visited = False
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
                if reservation is None or await self._is_reached_in_time(
                    reservation.start, last_wait
                ):
                    return reservation
            finally:
                self._reserved.pop(waiter, None)
                if not self._reserved:
                    self._visit_within(0)
            self._correct(reservation, -tokens)
            join = self._waiting.appendleft
        return None

    def note_used(self, reservation: Reservation, tokens: int, estimate: int) -> None:
        self._usual_tokens += (tokens - self._usual_tokens) / (20 if self._usual_tokens else 1)
        self._correct(reservation, tokens - estimate)

    def refuse(self, reservation: Reservation, response: Response | None) -> None:
        most = None
        if response is not None:
            tokens = response.refill_rate("tokens") if self._usual_tokens else None
            rates = response.refill_rate("requests"), tokens and tokens / self._usual_tokens
            most = min(filter(None, rates), default=None)
        self._refusals.append(Refusal(reservation.rate, most))
        self._visit_within(0)

    def _correct(self, reservation: Reservation, tokens: int) -> None:
        if tokens and self._limit.tokens is not None:
            self._corrections.append((reservation.bucket, tokens))
            self._visit_within(POLL_SECONDS if self._reserved else 0)

    def pause(self, seconds: float) -> None:
        super().pause(seconds)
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
        has_news = self._corrections or self._refusals or self._has_new_pause
        return bool(self._waiting or self._reserved or has_news)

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
        refusals, self._refusals = self._refusals, []
        paused_until = self.paused_until if self._has_new_pause else 0.0
        self._has_new_pause, self._visit_at = False, math.inf
        has_one, is_first, self._has_visited = bool(self._reserved), not self._has_visited, True

        def reserve(database: Database) -> Granted:
            from wf_core.database import limits

            return limits.reserve(
                database,
                self._limit,
                tokens=[waiter.tokens for waiter in asked],
                has_one=has_one,
                is_first=is_first,
                lead=self._lead,
                corrections=corrections,
                refusals=refusals,
                paused_until=paused_until,
            )

        reply = await self._database.run(reserve)
        if reply is not None:
            self._take(asked, reply)

    def _take(self, asked: list[_Waiter], reply: Granted) -> None:
        now = time.monotonic()
        self.paused_until = max(self.paused_until, reply.paused_until)
        if reply.rate is not None:
            self._rates[self._limit.name] = reply.rate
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
