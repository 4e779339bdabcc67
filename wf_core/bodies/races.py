"""Makes a race in a body go the same way on a replay.

A recorded result comes at once, so on a replay it would win every race, even against a timeout
that it lost to. So an await that loses a race is recorded as such. It can lose in two ways:

- It is *given up*: the body cancels it, as `asyncio.wait_for` does.
- It is *overtaken*: a task that has started its task goes on without it, as after `asyncio.wait`.

A replay holds such an await back until the body has cancelled it or has gone on, as before. If the
code was edited, that may never happen. So a hold also ends when nothing else can move the body,
and at the latest when the body is older than it was then.
"""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Final

from wf_core.bodies.awaits import Await, FailedAwait
from wf_core.bodies.branches import Branch
from wf_core.journal.records import LostRace
from wf_core.machine.context import StepContext

# A replay's timer may end this much later than the first one did.
_MARGIN_SECONDS: Final = 2.0


@dataclass(eq=False)
class _Hold:
    awaited: Await
    record: LostRace
    timer: asyncio.TimerHandle


class Races:
    """The races of one body. `on_move` is told when a hold begins or ends."""

    def __init__(self, context: StepContext, began_at: float, on_move: Callable[[], None]) -> None:
        self.holds: dict[asyncio.Future[None], _Hold] = {}
        # The awaits that were given up. If one has failed the body, its retry may take longer.
        self.given_up: list[FailedAwait] = []
        self._context = context
        self._began_at = began_at
        self._on_move = on_move

    def give_up(self, awaited: Await, now: int, error: BaseException) -> None:
        """Note that the body has cancelled an await. `now` is the body's own time."""
        self.given_up.append(FailedAwait(awaited.key, awaited.branch, now, error))
        earlier = self._context.journal.lost_race(awaited.key)
        if earlier is None or earlier.moves is not None:
            self._record(awaited, None)
        self._context.journal.drop_unused(awaited.key)

    def note_move(self, branch: Branch, open_futures: Collection[asyncio.Future[object]]) -> None:
        """A task has gone on: it has begun an await, started or left a task, or returned."""
        below, branch.awaits_below = branch.awaits_below, []
        for awaited in below:
            is_open = awaited.future in open_futures and not awaited.future.done()
            if is_open and self._context.journal.lost_race(awaited.key) is None:
                self._record(awaited, _moves_above(awaited.branch))
        for future, hold in list(self.holds.items()):
            if _has_been_overtaken(hold.awaited, hold.record):
                self._release(future)

    def note_end(self, awaited: Await) -> None:
        """A call has ended. If it was overtaken, the body may have gone further since then."""
        lost = self._context.journal.lost_race(awaited.key)
        moves = _moves_above(awaited.branch)
        if lost is not None and lost.moves is not None and moves > lost.moves:
            self._record(awaited, moves)

    def _record(self, awaited: Await, moves: int | None) -> None:
        age = round(time.monotonic() - self._began_at, 3)
        self._context.record(LostRace(awaited.key, moves, age))

    def hold(self, awaited: Await, record: LostRace) -> asyncio.Future[None] | None:
        """A future that is done once the await may go on. None if it may already."""
        if _has_been_overtaken(awaited, record):
            return None
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        longest, no_scope = record.seconds + _MARGIN_SECONDS, contextvars.Context()
        timer = loop.call_later(longest, self._release, future, context=no_scope)
        self.holds[future] = _Hold(awaited, record, timer)
        future.add_done_callback(self.drop, context=no_scope)
        self._on_move()
        return future

    def release_one(self) -> None:
        """The body is stuck. An await that was given up is the last to be let go."""
        self._release(min(self.holds, key=lambda future: self.holds[future].record.moves is None))

    def holds_back(self, awaited: Await) -> bool:
        return any(hold.awaited is awaited for hold in self.holds.values())

    def drop(self, future: asyncio.Future[None]) -> None:
        """End a hold, and leave what waits for it where it is."""
        if future in self.holds:
            self.holds.pop(future).timer.cancel()
            self._on_move()

    def _release(self, future: asyncio.Future[None]) -> None:
        self.drop(future)
        if not future.done():
            future.set_result(None)


def _has_been_overtaken(awaited: Await, record: LostRace) -> bool:
    return record.moves is not None and _moves_above(awaited.branch) >= record.moves


def _moves_above(branch: Branch) -> int:
    return sum(each.moves for each in branch.ancestry()[1:])
