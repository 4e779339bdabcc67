"""Numbers the equal cached calls of one item, so that each has its own entry in the cache.

Five equal calls may be five samples for a vote, and one entry would make them all the same.
"""

from __future__ import annotations

import heapq

from wf_core.journal.keys import digest_of
from wf_core.machine.cache_key import CachedCall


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
