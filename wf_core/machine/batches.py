"""Gathers the calls of batch handlers.

A call that joins a batch is blocked, so its item is outstanding and not active. When the batch is
full, its first call is queued as any call is, and stands for them all. So a batch takes one place
in its loop's window, and one in the budget.
"""

from __future__ import annotations

from collections.abc import Hashable
from numbers import Real

from wf_core.machine.effects import Call
from wf_core.machine.scheduler import Scheduler


class Batches:
    """The batches that are filling, and those that wait for their turn."""

    def __init__(self, scheduler: Scheduler) -> None:
        # When a call last joined one.
        self.grown_at = 0.0
        self._scheduler = scheduler
        self._filling: dict[Hashable, list[Call]] = {}
        # By their first call.
        self._queued: dict[Call, list[Call]] = {}

    def add(self, call: Call, now: float) -> None:
        self.grown_at = now
        self._scheduler.block(call)
        key = call.element().batch_key()
        calls = self._filling.setdefault(key, [])
        calls.append(call)
        if len(calls) == call.step.batch:
            calls[:] = _still_wanted(calls)
            if len(calls) == call.step.batch:
                self._queue(self._filling.pop(key))

    def has_unsent(self) -> bool:
        """Whether some calls will start only after `send_all`."""
        return bool(self._filling) or any(not _is_wanted(first) for first in self._queued)

    def send_all(self) -> None:
        """Queue the batches that are filling, and again those whose first call was given up."""
        lost = [first for first in self._queued if not _is_wanted(first)]
        filling, self._filling = self._filling, {}
        for calls in (*map(self._queued.pop, lost), *filling.values()):
            if wanted := _still_wanted(calls):
                self._queue(wanted)

    def take(self, first: Call) -> list[Call]:
        """The calls that go with this one, and itself."""
        calls = _still_wanted(self._queued.pop(first, [first]))
        count = len(calls)
        while count > 1 and _needs_too_many_tokens(calls[:count]):
            count = (count + 1) // 2
        if calls[count:]:
            self._queue(calls[count:])
        return calls[:count]

    def _queue(self, calls: list[Call]) -> None:
        self._queued[calls[0]] = calls
        self._scheduler.enqueue(calls[0])


def _needs_too_many_tokens(calls: list[Call]) -> bool:
    limit = calls[0].step.limit
    if limit is None or limit.tokens is None:
        return False
    try:
        estimate = calls[0].element().estimate_batch([call.element() for call in calls])
    except Exception:  # The driver asks again, and fails the calls with this error.
        return False
    return isinstance(estimate, Real) and float(estimate) > limit.tokens


def _is_wanted(call: Call) -> bool:
    return call.frame.waiting_for is call


def _still_wanted(calls: list[Call]) -> list[Call]:
    return list(filter(_is_wanted, calls))
