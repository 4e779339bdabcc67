"""Numbers the equal cached calls of one item, so that each has its own entry in the cache.

Five equal calls may be five samples for a vote, and one entry would make them all the same.
"""

from __future__ import annotations

import heapq
from collections.abc import Awaitable, Callable

from wf_core.bodies.branches import Branch
from wf_core.journal.keys import digest_of
from wf_core.machine.cache_key import CachedCall


class Samples:
    """`count` gives the next number of a name, and on a replay the same one."""

    def __init__(self, count: Callable[[str, Branch], Awaitable[int]]) -> None:
        self._count = count
        # The numbers that have no entry, as their calls have failed.
        self._free: dict[str, list[int]] = {}

    async def number(self, asked: CachedCall, branch: Branch) -> None:
        name = _name_of(asked)
        number, free = await self._count(name, branch), self._free.get(name)
        asked.number = heapq.heappushpop(free, number) if free else number

    def give_back(self, asked: CachedCall) -> None:
        """The body's next try of a failed call takes its place. So a later run's first finds it."""
        heapq.heappush(self._free.setdefault(_name_of(asked), []), asked.number)


def _name_of(asked: CachedCall) -> str:
    fingerprint = asked.fingerprint
    return f"sample {digest_of(fingerprint.carried.encode() + asked.identity)}"
