"""Decides when a task that holds pool slots is idle enough to give them back."""

from __future__ import annotations


class Idleness:
    """Keeps a balance of time: idle seconds add to it, and busy ones take from it.

    A deferral lasts at least `min_deferral` seconds, so a task sleeps until it has wasted as long.
    """

    def __init__(self, min_deferral: float, now: float) -> None:
        self._min_deferral = min_deferral
        self._balance = 0.0
        self._seen_at = now

    def should_defer(self, now: float, idle_until: float | None) -> bool:
        """`idle_until` is None while the run has work to do. Call this many times a second."""
        elapsed, self._seen_at = now - self._seen_at, now
        if idle_until is None:
            self._balance = max(self._balance - elapsed, 0.0)
            return False
        self._balance += elapsed
        return self._balance + idle_until - now > self._min_deferral
