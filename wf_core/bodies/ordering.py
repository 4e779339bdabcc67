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
import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Final

from wf_core.bodies.activity import QUIET_TURNS
from wf_core.bodies.branches import Branch
from wf_core.journal.records import Claimed, Keyed, Record
from wf_core.machine.context import StepContext

# How long a call waits for another branch to take its own number, if the body is never blocked.
CONTEST_SECONDS: Final = 5.0


class Numbers:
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
        self._numbers: dict[str, Numbers] = {}
        self._results: list[tuple[int, str, asyncio.Future[None]]] = []
        self._positions: dict[str, int] = {}

    def has_numbered(self, key: str) -> bool:
        return key in self._numbers

    async def number(self, key: str, taken: int, branch: Branch, *, is_alone: bool) -> int:
        """The number of this call. `taken` is how many the body had made with a single task."""
        numbers = self._numbers.get(key)
        if numbers is None:
            numbers = self._numbers[key] = Numbers(self._context.journal.claims.get(key, {}), taken)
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
