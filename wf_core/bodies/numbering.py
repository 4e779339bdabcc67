"""Numbers the equal calls of one item: the first, the second, and so on.

With one task, that is the order in which the body makes them. With several, the order depends on
timing, and a replay must not hand one branch the result of another. So each number is recorded
with what its branch did before, and goes to that branch again.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping


class Numbers:
    """The numbers of one call. `claims` has, by number, the `after` of the branch that took it."""

    __slots__ = ("_by_branch", "_claims", "_next", "_taken")

    def __init__(self, claims: Mapping[int, str]) -> None:
        self._claims = dict(sorted(claims.items()))
        self._by_branch: defaultdict[str, deque[int]] = defaultdict(deque)
        for number, after in self._claims.items():
            self._by_branch[after].append(number)
        self._taken: set[int] = set()
        self._next = 1

    def take_own(self, after: str) -> int | None:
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
