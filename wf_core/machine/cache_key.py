"""What a call or a question is known by in the cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Protocol

from wf_core.handlers.policies import CachePolicy
from wf_core.identity.findings import Fingerprint
from wf_core.journal.records import CacheEntry


class Dated(Protocol):
    """What can be read of an entry without its encryption key."""

    origin: str
    created_at: float
    expires_at: float


@dataclass(slots=True)
class CachedCall:
    """What a cached call asks for.

    :param identity: Its handler's name and version, and its arguments.
    :param in_schema_1: Gives its identity in the cache's first schema, and the part of that which
        came from the object whose method it is.
    :param number: An item's second equal call has the number 2, and so an entry of its own.
    """

    handler: str
    policy: CachePolicy
    identity: bytes
    fingerprint: Fingerprint
    in_schema_1: Callable[[], tuple[bytes, bytes]]
    number: int = 1


@dataclass(eq=False)
class CacheKey:
    """Equal calls that are under way at the same time share one of these objects.

    `call` is a digest of all but the handler's code, and `digest` of that too. So a miss can tell
    whether other code has made this very call.

    One that bypasses the cache takes only an entry of its own `origin`. So it replaces an older
    entry, and equal calls are still made once.
    """

    digest: str
    call: str
    code: str
    scope: str
    asked: CachedCall
    origin: str
    bypasses: bool
    # What one of those calls has given since the first of them was looked up.
    new_entry: CacheEntry | None = None
    # For questions: the id of the one that is open.
    question_id: str | None = None

    def takes(self, entry: Dated, now: float) -> bool:
        is_fresh = now < min(entry.expires_at, entry.created_at + self.asked.policy.seconds)
        return is_fresh and (not self.bypasses or entry.origin == self.origin)

    def in_schema_1(self) -> tuple[str, str]:
        """Its key there, and a digest of the callable alone, as far as that schema knew it."""
        (identity, owner), policy = self.asked.in_schema_1(), self.asked.policy
        names = f"{self.asked.handler}\0{policy.version}\0".encode()
        return (
            digest_in(self.scope, identity + policy.bound_in_schema_1),
            digest_in(self.scope, names + owner + policy.bound_in_schema_1),
        )


def digest_in(scope: str, identity: bytes) -> str:
    return blake2b(scope.encode() + b"\0" + identity, digest_size=16).hexdigest()
