"""What a call or a question is known by in the cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from wf_core.handlers.cache_policy import CachePolicy
from wf_core.journal.records import CacheEntry


class Dated(Protocol):
    """What can be read of an entry without its encryption key."""

    origin: str
    created_at: float
    expires_at: float


@dataclass(eq=False)
class CacheKey:
    """Equal calls that are under way at the same time share one of these objects.

    One that bypasses the cache takes only an entry of its own `origin`. So it replaces an older
    entry, and equal calls are still made once.
    """

    digest: str
    scope: str
    handler: str
    policy: CachePolicy
    origin: str
    bypasses: bool
    # What one of those calls has given since the first of them was looked up.
    new_entry: CacheEntry | None = None
    # For questions: the id of the one that is open.
    question_id: str | None = None

    def takes(self, entry: Dated, now: float) -> bool:
        is_fresh = now < min(entry.expires_at, entry.created_at + self.policy.seconds)
        return is_fresh and (not self.bypasses or entry.origin == self.origin)
