"""A concurrent loop's sliding window: which items are active, and which outstanding.

An item needs its active place only for live work. So one that replays recorded results runs
whether the window is full or not, and asks for a place when its records run out.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from wf_core.machine.frames import Frame
from wf_core.machine.work import Work
from wf_core.models.steps import ForeachConcurrentPolicy

if TYPE_CHECKING:
    from wf_core.machine.scheduler import Scheduler


class Seat(Struct, eq=False):
    """One item's standing in its window."""

    window: Window
    active: bool = False
    outstanding: bool = False
    # The live work, and the active inner items, that keep this item active.
    holds: int = 0
    # What waits for this item to be active again. None unless it has asked to be.
    held: dict[Work | Window, None] | None = None

    def hold(self, waiter: Work | Window, *, first: bool) -> None:
        if self.held is None:
            self.held = {}
            self.window.enqueue(self, first=first)
        self.held[waiter] = None

    def stand(self) -> None:
        """Make the item, and those around it, outstanding."""
        seat: Seat | None = self
        while seat is not None and not seat.outstanding:
            seat.outstanding = True
            seat.window.outstanding += 1
            seat = seat.window.frame.seat


class Source(Protocol):
    """The loop that a window admits items from."""

    def has_next(self) -> bool: ...

    def admit_next(self, seat: Seat) -> None: ...


class Window:
    def __init__(
        self, scheduler: Scheduler, frame: Frame, policy: ForeachConcurrentPolicy, source: Source
    ) -> None:
        self.frame = frame
        self.active = 0
        self.outstanding = 0
        self._scheduler = scheduler
        self._max_active = policy.max_active
        self._max_outstanding = policy.max_outstanding
        self._source = source
        self._returning: deque[Seat] = deque()
        self._replayed: deque[Seat] = deque()
        self._urgent = False

    def is_clogged(self) -> bool:
        """Whether `max_outstanding` is what keeps further items out."""
        return (
            self.active < self._max_active
            and self.outstanding >= self._max_outstanding
            and (bool(self._replayed) or self._source.has_next())
        )

    def enqueue(self, seat: Seat, *, first: bool) -> None:
        if first:
            seat.stand()
            self._returning.appendleft(seat)
            self._urgent = True
        else:
            (self._returning if seat.outstanding else self._replayed).append(seat)
        self._scheduler.unfilled[self] = None

    def refill(self) -> None:
        """Give each free place to an item: first those that were here before, then new ones."""
        outer = self.frame.seat
        while self.active < self._max_active and self._has_candidate():
            if halt := self.frame.halt.in_force():
                halt.held[self] = None
                return
            if outer is not None and not outer.active:
                outer.hold(self, first=self._urgent)
                return
            if waiting := self._returning or self._replayed:
                if (seat := waiting.popleft()).held is not None:
                    self._activate(seat)
            else:
                self._source.admit_next(seat := Seat(self))
                self._activate(seat)
        self._urgent = False

    def _has_candidate(self) -> bool:
        """A blocked item gives up its active place but stays outstanding."""
        return bool(self._returning) or (
            self.outstanding < self._max_outstanding
            and (bool(self._replayed) or self._source.has_next())
        )

    def _activate(self, seat: Seat) -> None:
        seat.stand()
        seat.active = True
        self.active += 1
        if self.frame.seat is not None:
            self.frame.seat.holds += 1
        if (held := seat.held) is not None:
            seat.held = None
            self._scheduler.resume(held)
            self._scheduler.idle.append(seat)

    def deactivate(self, seat: Seat) -> None:
        seat.active = False
        self.active -= 1
        self._scheduler.unfilled[self] = None
        if (outer := self.frame.seat) is not None:
            outer.holds -= 1
            self._scheduler.idle.append(outer)

    def leave(self, seat: Seat) -> None:
        seat.held = None
        if seat.active:
            self.deactivate(seat)
        if seat.outstanding:
            self.outstanding -= 1
            self._scheduler.unfilled[self] = None
