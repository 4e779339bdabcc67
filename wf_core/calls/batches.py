"""Calls of a batch handler: how they gather, are made as one, and are split if that is refused.

A call that joins a batch is blocked, so its item is outstanding and not active. When the batch is
full, its first call is queued as any call is, and stands for them all. So a batch takes one place
in its window, and one in the budget.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from hashlib import blake2b
from numbers import Real
from typing import Any, Final, Protocol, cast

from wf_core.calls.call import Call
from wf_core.handlers.batches import elements_of
from wf_core.machine.limits import spread_position
from wf_core.machine.scheduler import Scheduler

# If so many elements are each refused alone, and nothing else succeeds, the request is at fault.
_ELEMENTS_TRIED_ALONE: Final = 6


class Element(Protocol):
    """A call of a batch handler. It is recorded alone, and made together with others."""

    def batch_key(self) -> Hashable:
        """The same for calls that may go together: they differ only in their first argument."""

    def invoke_batch(self, elements: Sequence[Any], context: Any) -> Any:
        """Call the function once, for all these elements."""

    def estimate_batch(self, elements: Sequence[Any]) -> object: ...


class Batch(Call):
    """Calls that a driver makes as one. `elements` has those of the next attempt.

    One bad element may make a service refuse the whole request. Such a batch is halved, and the
    halves are sent in turn, until each bad element is refused alone. If both of the first halves
    are refused, the fault may not be an element's. So a few elements are then tried alone. If all
    of those are refused too, the rest are not sent again.
    """

    def __init__(self, elements: list[Call]) -> None:
        first = elements[0]
        super().__init__(first.frame, first.context, first.step, first.key, first.digest)
        self.elements = elements
        # The parts that are still to be sent. The last goes first.
        self._parts: list[list[Call]] = []
        self._refusals = self._refused_alone = 0
        self._has_succeeded = False

    def members(self) -> list[Call]:
        return self.elements

    def unfinished(self) -> list[Call]:
        return [*self.elements, *(call for part in self._parts for call in part)]

    def note_success(self) -> None:
        self._has_succeeded = True

    def split(self) -> bool:
        """The service has refused `elements`. False if those are to fail, and else takes a part."""
        self._refusals += 1
        self._refused_alone += len(self.elements) == 1
        if not self._has_succeeded and self._refused_alone >= _ELEMENTS_TRIED_ALONE:
            self.elements, self._parts = self.unfinished(), []
            return False
        if len(self.elements) == 1:
            return False
        middle = len(self.elements) // 2
        # Until something has succeeded, both halves are tried before either is halved again.
        at = len(self._parts) if self._has_succeeded else 0
        self._parts[at:at] = [self.elements[middle:], self.elements[:middle]]
        self.take_next_part()
        return True

    def take_next_part(self) -> None:
        """Replace `elements`. They stay empty if no part is left."""
        if self._parts and not self._has_succeeded and self._refusals >= 3:
            waiting = [call for part in self._parts for call in part]
            alone = waiting[spread_position(self._refusals, len(waiting))]
            others = ([call for call in part if call is not alone] for part in self._parts)
            self._parts = [*filter(None, others), [alone]]
        self.elements = self._parts.pop() if self._parts else []

    def invoke(self, context: Any) -> Any:
        return cast("Element", self.elements[0]).invoke_batch(self.elements, context)

    def estimate_tokens(self) -> object:
        return cast("Element", self.elements[0]).estimate_batch(self.elements)

    def result_of(self, returned: Any) -> tuple[str, Any]:
        """Its output has each element's output, or its error."""
        results = elements_of(returned, len(self.elements))
        return "ok", list(map(_output_of_element, self.elements, results))

    def idempotency_key(self) -> str:
        keys = " ".join(call.idempotency_key() for call in self.elements)
        return blake2b(keys.encode(), digest_size=16).hexdigest()

    def charge(self, amount: float, tokens: int, *, is_unpriced: bool) -> None:
        self.cost += amount
        self.tokens += tokens
        super().charge(amount, tokens, is_unpriced=is_unpriced)


def _output_of_element(call: Call, returned: Any) -> Any:
    try:
        return returned if isinstance(returned, BaseException) else call.result_of(returned)[1]
    except Exception as error:
        return error


class Batches:
    """The batches that are filling, and those that wait for their turn."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._grown_at = 0.0
        self._filling: dict[Hashable, list[Call]] = {}
        # By their first call.
        self._queued: dict[Call, list[Call]] = {}

    def add(self, call: Call, now: float) -> None:
        self._grown_at = now
        self._scheduler.block(call)
        key = cast("Element", call).batch_key()
        calls = self._filling.setdefault(key, [])
        calls.append(call)
        if len(calls) == call.step.batch:
            calls[:] = _still_wanted(calls)
            if len(calls) == call.step.batch:
                self._queue(self._filling.pop(key))

    @property
    def is_filling(self) -> bool:
        return bool(self._filling) and self._scheduler.stopped is None

    def grew_at(self) -> float | None:
        """When a call last joined a batch. None unless some will start only after `send_all`."""
        has_unsent = self._filling or not all(map(_is_wanted, self._queued))
        return self._grown_at if has_unsent and self._scheduler.stopped is None else None

    def send_all(self) -> None:
        """Queue the batches that are filling, and again those whose first call was given up."""
        lost = [first for first in self._queued if not _is_wanted(first)]
        filling, self._filling = self._filling, {}
        for calls in (*map(self._queued.pop, lost), *filling.values()):
            if wanted := _still_wanted(calls):
                self._queue(wanted)
        self._scheduler.run_ready()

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
        estimate = Batch(calls).estimate_tokens()
    except Exception:  # The driver asks again, and fails the calls with this error.
        return False
    return isinstance(estimate, Real) and float(estimate) > limit.tokens


def _is_wanted(call: Call) -> bool:
    return call.frame.waiting_for is call


def _still_wanted(calls: list[Call]) -> list[Call]:
    return list(filter(_is_wanted, calls))
