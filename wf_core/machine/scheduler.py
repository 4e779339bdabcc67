"""The queues that decide which frame moves next.

Control flow and replay cost nothing, and always go ahead. Live work (a call, a new question, a new
wait) needs its item to be active, then takes its turn, and is held while a question halts it.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable, Iterator

from wf_core.machine.frames import Frame, FrameStatus
from wf_core.machine.window import Seat, Window
from wf_core.machine.work import Call, Question, Timer, Work


class Scheduler:
    def __init__(self) -> None:
        self.ready: deque[Frame] = deque()
        # Each admits the items of one loop that an earlier execution had started.
        self.replays: list[Iterator[bool]] = []
        self.unfilled: dict[Window, None] = {}
        self.idle: list[Seat] = []
        self.questions: dict[str, Question] = {}
        self.closed = False
        self._live: deque[Work] = deque()
        self._timers: list[Timer] = []

    def settle(self) -> None:
        """Move until all that is left is calls, answers and time."""
        ready = self.ready
        while True:
            if ready:
                frame = ready.popleft()
                next(frame.steps, None)
                if (seat := frame.seat) is not None and seat.active and not seat.holds:
                    self.idle.append(seat)
            elif self.replays:
                if not next(self.replays[-1], False):
                    self.replays.pop()
            elif self.closed:
                return
            elif self.unfilled:
                self.unfilled.popitem()[0].refill()
            elif self.idle:
                if (seat := self.idle.pop()).active and not seat.holds:
                    seat.window.deactivate(seat)
            elif not self._live or not self._take_turn(self._live[0]):
                return

    def _take_turn(self, work: Work) -> bool:
        """Deal with the first live work, unless it is a call that is ready for the driver."""
        frame = work.frame
        if frame.waiting_for is work:
            if self.questions and (halt := frame.halt.in_force()):
                self._let_go(frame)
                frame.status = FrameStatus.BLOCKED
                halt.held[work] = None
            elif type(work) is Call:
                return False
            else:
                self.wake(frame)
        self._live.popleft()
        return True

    def first_call(self) -> Call | None:
        call = self._live[0] if self._live and not self.closed else None
        return call if type(call) is Call else None

    def start(self, call: Call) -> None:
        self._live.popleft()
        call.frame.status = FrameStatus.RUNNING
        call.frame.just_answered = False
        if self._live:
            self.settle()

    def offer(self, work: Work) -> None:
        frame, seat = work.frame, work.frame.seat
        frame.waiting_for = work
        frame.status = FrameStatus.PENDING
        if seat is not None:
            if not seat.active:
                seat.hold(work, first=frame.just_answered)
                return
            seat.holds += 1
            frame.holds_seat = True
        if frame.just_answered:
            self._live.appendleft(work)
        else:
            self._live.append(work)

    def resume(self, held: Iterable[Work | Window]) -> None:
        for waiter in held:
            if isinstance(waiter, Window):
                self.unfilled[waiter] = None
            elif waiter.frame.waiting_for is not waiter:
                continue
            elif isinstance(waiter, Timer):
                heapq.heappush(self._timers, waiter)
            else:
                self.offer(waiter)

    def block(self, work: Question | Timer) -> None:
        """The frame waits for an answer or a time."""
        frame = work.frame
        frame.waiting_for = work
        frame.just_answered = False
        if frame.seat is not None:
            frame.seat.stand()
        if isinstance(work, Timer):
            frame.status = FrameStatus.BLOCKED
            heapq.heappush(self._timers, work)
        else:
            frame.status = FrameStatus.INTERRUPTED
            frame.halt.questions += 1
            self.questions[work.request.id] = work

    def wake(self, frame: Frame) -> None:
        """End a frame's wait. Its work may stay in a queue, where it is passed over."""
        work, frame.waiting_for = frame.waiting_for, None
        self.ready.append(frame)
        if isinstance(work, Question):
            del self.questions[work.request.id]
            frame.halt.questions -= 1
            if not frame.halt.questions:
                held, frame.halt.held = frame.halt.held, {}
                self.resume(held)
        else:
            self._let_go(frame)

    def _let_go(self, frame: Frame) -> None:
        if frame.holds_seat and (seat := frame.seat) is not None:
            frame.holds_seat = False
            seat.holds -= 1
            self.idle.append(seat)

    def next_timer(self) -> Timer | None:
        """The first wait that would move the run when it is due."""
        while self._timers and not self.closed:
            timer = self._timers[0]
            if timer.frame.waiting_for is timer:
                if not (halt := timer.frame.halt.in_force()):
                    return timer
                halt.held[timer] = None
            heapq.heappop(self._timers)
        return None
