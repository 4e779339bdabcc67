"""Makes a replay of a body that has several tasks go as its first run did.

Equal calls of one item are numbered in the order that they are made. With several tasks, that order
depends on timing, and a replay must not hand one branch the result of another. Two things see to
that:

- Recorded results are handed back one at a time, in the order that they were recorded.
- Each number is recorded with what its branch did before, and goes to that branch again. This holds
  even if the code has been edited, or sleeps between its calls.

The items of a loop that share a variable are handed their results in the same way.
"""

from __future__ import annotations

import asyncio
import contextvars
import heapq
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Final

from wf_core.bodies.activity import QUIET_TURNS
from wf_core.bodies.awaits import Await, Branch, FailedAwait
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Claimed, Keyed, LostRace, Record
from wf_core.machine.cache import CachedCall
from wf_core.machine.context import StepContext

# How long a call waits for another branch to take its own number, if the body is never blocked.
CONTEST_SECONDS: Final = 5.0


class _CallNumbers:
    """The numbers of one call. `claims` has, by number, the `after` of the branch that took it."""

    __slots__ = ("_by_branch", "_claims", "_next", "_taken")

    def __init__(self, claims: Mapping[int, str], taken: int) -> None:
        self._claims = {number: claims[number] for number in sorted(claims) if number > taken}
        self._by_branch: defaultdict[str, deque[int]] = defaultdict(deque)
        for number, after in self._claims.items():
            self._by_branch[after].append(number)
        self._taken: set[int] = set()
        self._next = taken + 1

    def take_own(self, branch: Branch) -> int | None:
        """An edit may have put other awaits before the call, so earlier ones count too."""
        for after in reversed(branch.recent) if self._claims else ():
            own = self._by_branch.get(after)
            while own:
                number = own.popleft()
                if self._claims.pop(number, None) is not None:
                    self._taken.add(number)
                    return number
        return None

    def is_contested(self) -> bool:
        """Whether the next number was another branch's, which may still come for it."""
        return self._lowest() in self._claims

    def take_next(self) -> int:
        number = self._lowest()
        self._claims.pop(number, None)
        self._next += 1
        return number

    def _lowest(self) -> int:
        while self._next in self._taken:
            self._next += 1
        return self._next


class Ordering:
    """Holds the tasks of one body back until it is their turn. `on_move` is told of each change."""

    def __init__(self, context: StepContext, on_move: Callable[[], None]) -> None:
        # The calls that wait for the other branches to take their own numbers.
        self.contests: dict[asyncio.Future[None], None] = {}
        self.is_handing_back = False
        self._context = context
        self._on_move = on_move
        self._loop = asyncio.get_running_loop()
        self._numbers: dict[str, _CallNumbers] = {}
        self._results: list[tuple[int, str, asyncio.Future[None]]] = []
        self._positions: dict[str, int] = {}

    def has_numbered(self, key: str) -> bool:
        return key in self._numbers

    async def number(self, key: str, taken: int, branch: Branch, *, is_alone: bool) -> int:
        """The number of this call. `taken` is how many the body had made with a single task."""
        numbers = self._numbers.get(key)
        if numbers is None:
            numbers = self._numbers[key] = _CallNumbers(
                self._context.journal.claims.get(key, {}), taken
            )
        number = numbers.take_own(branch)
        if number is not None:
            return number
        if numbers.is_contested() and not is_alone:
            await self._let_others_go_first()
        number = numbers.take_next()
        self._context.log.append(Claimed(key, number, branch.recent[-1]))
        return number

    async def _let_others_go_first(self) -> None:
        turn = self._loop.create_future()
        timer = self._loop.call_later(CONTEST_SECONDS, self.end_contests)
        self.contests[turn] = None
        self._on_move()
        try:
            await turn
        finally:
            timer.cancel()
            self.contests.pop(turn, None)

    def end_contests(self) -> None:
        contests, self.contests = self.contests, {}
        for turn in contests:
            if not turn.done():
                turn.set_result(None)
        self._on_move()

    def add_part(self, number: int, records: Iterable[Record]) -> None:
        """The journal gets a part's records item by item, so it does not have their order."""
        self._positions = {
            record.key: (number << 32) + position
            for position, record in enumerate(records)
            if isinstance(record, Keyed)
        }

    async def wait_for_turn(self, key: str, position: int) -> None:
        """Wait until the results before this position in the journal have been handed back."""
        turn, position = self._loop.create_future(), self._positions.get(key, position)
        heapq.heappush(self._results, (position, key, turn))
        if not self.is_handing_back:
            self.is_handing_back = True
            self._loop.call_soon(self._hand_back, QUIET_TURNS)
        await turn

    def _hand_back(self, turns_left: int) -> None:
        """Each result first gets the time to reach the next await of its branch."""
        if turns_left == 0:
            self.is_handing_back = bool(self._results)
            if self._results and not (turn := heapq.heappop(self._results)[2]).done():
                turn.set_result(None)
            self._on_move()
        if self.is_handing_back:
            self._loop.call_soon(self._hand_back, turns_left - 1 if turns_left else QUIET_TURNS)


# Makes a race in a body go the same way on a replay.
#
# A recorded result comes at once, so on a replay it would win every race, even against a timeout
# that it lost to. So an await that loses a race is recorded as such. It can lose in two ways:
#
# - It is *given up*: the body cancels it, as `asyncio.wait_for` does.
# - It is *overtaken*: a task that has started its task goes on without it, as after `asyncio.wait`.
#
# A replay holds such an await back until the body has cancelled it or has gone on, as before. If
# the code was edited, that may never happen. So a hold also ends when nothing else can move the
# body, and at the latest when the body is older than it was then.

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


# Numbers the equal cached calls of one item, so that each has its own entry in the cache.
#
# Five equal calls may be five samples for a vote, and one entry would make them all the same.


class Samples:
    """Those of one body."""

    __slots__ = ("_free",)

    def __init__(self) -> None:
        # The numbers that have no entry, as their calls have failed.
        self._free: dict[str, list[int]] = {}

    def take(self, name: str, number: int) -> int:
        """The number for a call that is the body's `number`-th of this name."""
        free = self._free.get(name)
        return heapq.heappushpop(free, number) if free else number

    def give_back(self, asked: CachedCall) -> None:
        """The body's next try of a failed call takes its place. So a later run's first finds it."""
        heapq.heappush(self._free.setdefault(name_of_sample(asked), []), asked.number)


def name_of_sample(asked: CachedCall) -> str:
    fingerprint = asked.fingerprint
    return f"sample {digest_of(fingerprint.carried.encode() + asked.identity)}"
