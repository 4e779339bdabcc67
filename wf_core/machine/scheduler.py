"""The scheduler: it decides which frame moves next.

How it works
------------

A frame is a generator. The scheduler runs it until it yields an effect, and runs it again when that
effect has happened. Moving from step to step costs nothing, and neither does replaying a recorded
call, so those always go ahead. The rules below hold only for *live work*: a call, a new question
or a new wait.

1. **Live work needs an active item** (`enqueue`). A concurrent loop has a window, in which at most
   `max_active` items are active. An item that only replays needs none of those, and asks to be
   active when its records run out.
2. **An item is active only while it has live work** (`_deactivate`). When it waits for an answer,
   a time or a batch that is filling, another item can start at once.
3. **A waiting item stays outstanding** (`_mark_outstanding`). While `max_outstanding` items are
   outstanding, no new one is admitted (`_refill`). One that waits for a job does not count
   (`_mark_away`), as a job may hold far more.
4. **Items that come back go before new ones** (`_refill`), and one that was just answered goes
   first of all (`_hold_until_active`).
5. **An inner loop works only while its outer item is active** (`_refill`), and each active inner
   item keeps that one active (`_activate`).
6. **An open question pauses its scope** (`block`): the whole run, or only its item if the loop has
   `interrupt: park`. There, no live work starts (`_take_turn`), no item is admitted (`_refill`)
   and no wait ends (`next_timer`).
7. **Live work starts in the order that it was asked for** (`_take_turn`). A call with
   nothing before it skips the queue (`start_now`).
8. **After a stop, nothing new starts** (`run_ready`, `first_call`). Calls in flight still end, and
   their results are recorded.

Other rules of concurrent loops
-------------------------------

- Results are combined in item order, whatever order the items end in: `loops/loop.py`.
- How many items may fail: `FailureLimit`, in the same file.
- When a loop pauses for an outage: `loops/outages.py`.
- Which failure counts when several items fail, and which items are abandoned: `groups.py`.
- When a body counts as live work: `bodies/activity.py`.
- Batches, equal calls of a cached handler, `max_cost` and `max_repeats`: `calls/dispatcher.py`.
- How many calls may be in flight over all loops (the budget): `runtime/async_driver.py`.
- What an item of a document sees of the state, and which writes conflict: `documents/state.py`.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from wf_core.machine.frames import (
    AbandonedError,
    Effect,
    Frame,
    FrameStatus,
    InJob,
    Question,
    Timer,
    Window,
    WindowEntry,
)
from wf_core.machine.stops import Stop


class Scheduler:
    """Keeps the queues of frames and of live work. `on_end` is told of each frame that ends."""

    def __init__(self, on_end: Callable[[Frame], None]) -> None:
        self.stopped: Stop | None = None
        self.questions: dict[str, Question] = {}
        # Others only read these two. Each may hold effects that their frames no longer wait for.
        self.live: deque[Effect] = deque()
        self.timers: list[Timer] = []
        # The further frames that wait for an open question, as they ask an equal, cached one.
        self._other_askers: dict[str, dict[Question, None]] = {}
        self._on_end = on_end
        self._ready: deque[Frame] = deque()
        # Each admits, one at a time, the items of a loop that an earlier session had started.
        self._replays: list[Iterator[bool]] = []
        self._to_refill: dict[Window, None] = {}
        # Items that may have no live work left.
        self._maybe_idle: list[WindowEntry] = []

    def run_ready(self) -> None:
        """Move frames until all that is left needs a call's result, an answer or a time."""
        ready = self._ready
        while True:
            if ready:
                frame = ready.popleft()
                self._advance(frame)
                entry = frame.entry
                if entry is not None and entry.is_active and not entry.users:
                    self._maybe_idle.append(entry)
            elif self._replays:
                if not next(self._replays[-1], False):
                    self._replays.pop()
            elif self.stopped is not None:
                return
            elif self._to_refill:
                window, _ = self._to_refill.popitem()
                self._refill(window)
            elif self._maybe_idle:
                entry = self._maybe_idle.pop()
                if entry.is_active and not entry.users:
                    self._deactivate(entry)
            elif not self.live or not self._take_turn(self.live[0]):
                return

    def _advance(self, frame: Frame) -> None:
        """Run a frame until it has to wait, or ends."""
        while True:
            try:
                effect = next(frame.steps)
            except StopIteration as end:
                frame.result = end.value
                break
            except AbandonedError:
                break
            if effect.takes_turn:
                return self.enqueue(effect)
            if isinstance(effect, (Question, Timer, InJob)):
                return self.block(effect)
            frame.waiting_for = effect
            if effect.begin():
                return None
            frame.waiting_for = None
        return (frame.on_end or self._on_end)(frame)

    def stop(self, stop: Stop) -> None:
        if self.stopped is None or stop.replaces(self.stopped):
            self.stopped = stop

    # Frames and their live work.

    def add_frame(self, frame: Frame) -> None:
        self._ready.append(frame)

    def enqueue(self, effect: Effect) -> None:
        """Queue a frame's live work."""
        frame, entry = effect.frame, effect.frame.entry
        frame.waiting_for = effect
        frame.status = FrameStatus.PENDING
        if entry is not None:
            if not entry.is_active:
                self._hold_until_active(entry, effect, goes_first=frame.just_answered)
                return
            entry.users += 1
            frame.keeps_item_active = True
        if frame.just_answered:
            self.live.appendleft(effect)
        else:
            self.live.append(effect)

    def start_now(self, call: Effect) -> bool:
        """Start a call without queueing it, if it would be the first there. Says whether it is."""
        frame, entry = call.frame, call.frame.entry
        if self.live or (self.questions and frame.pause_scope.paused_by()):
            return False
        if entry is not None:
            if not entry.is_active:
                return False
            entry.users += 1
            frame.keeps_item_active = True
        frame.waiting_for, frame.status = call, FrameStatus.RUNNING
        return True

    def end_now(self, frame: Frame) -> None:
        """End the frame of such a call. It has no steps to run."""
        frame.waiting_for = None
        (frame.on_end or self._on_end)(frame)
        self.release_item(frame)
        if self._ready or self._maybe_idle:
            self.run_ready()

    def _take_turn(self, effect: Effect) -> bool:
        """Deal with the first live work. False if it is a call, which only a driver can start."""
        frame = effect.frame
        if frame.waiting_for is effect:
            paused_by = frame.pause_scope.paused_by() if self.questions else None
            if paused_by is not None:
                self.release_item(frame)
                frame.status = FrameStatus.BLOCKED
                paused_by.held[effect] = None
            elif effect.is_call:
                return False
            else:
                self.wake(frame)
        self.live.popleft()
        return True

    def first_call(self) -> Any:
        """The call whose turn it is, or None."""
        effect = self.live[0] if self.live and self.stopped is None else None
        return effect if effect is not None and effect.is_call else None

    def start_first_call(self) -> None:
        frame = self.live.popleft().frame
        frame.status = FrameStatus.RUNNING
        frame.just_answered = False
        if self.live:
            self.run_ready()

    def block(self, effect: Effect) -> None:
        """Have a frame wait for an answer, for a time, a job, or its call's batch to fill."""
        frame = effect.frame
        frame.waiting_for = effect
        frame.just_answered = False
        _mark_outstanding(frame.entry)
        frame.status = FrameStatus.BLOCKED
        if isinstance(effect, Timer):
            heapq.heappush(self.timers, effect)
        elif isinstance(effect, InJob):
            self._mark_away(frame.entry)
        elif isinstance(effect, Question):
            frame.status = FrameStatus.INTERRUPTED
            frame.pause_scope.open_questions += 1
            if self.questions.setdefault(effect.id, effect) is not effect:
                self._other_askers.setdefault(effect.id, {})[effect] = None

    def keep_item_active(self, frame: Frame) -> None:
        """Count a running body, or a look-up in the cache, as live work if its item is active."""
        entry = frame.entry
        if entry is not None and entry.is_active and not frame.keeps_item_active:
            entry.users += 1
            frame.keeps_item_active = True

    def wake(self, frame: Frame) -> None:
        """End a frame's wait. Its effect may stay in a queue, where it is skipped."""
        effect, frame.waiting_for = frame.waiting_for, None
        self._ready.append(frame)
        if not isinstance(effect, Question):
            self.release_item(frame)
            return
        self._remove_question(effect)
        scope = frame.pause_scope
        scope.open_questions -= 1
        if not scope.open_questions:
            held, scope.held = scope.held, {}
            self._resume(held)

    def wake_askers(self, question_id: str) -> None:
        for question in (*self._other_askers.get(question_id, ()), self.questions[question_id]):
            self.wake(question.frame)

    def _remove_question(self, question: Question) -> None:
        """The question stays open for as long as some frame waits for it."""
        others = self._other_askers.get(question.id)
        if not others:
            del self.questions[question.id]
            self._other_askers.pop(question.id, None)
        elif question in others:
            del others[question]
        else:
            self.questions[question.id] = others.popitem()[0]

    def next_timer(self) -> Timer | None:
        """The first wait that would move the run when it is due."""
        while self.timers and self.stopped is None:
            timer = self.timers[0]
            if timer.frame.waiting_for is timer:
                paused_by = timer.frame.pause_scope.paused_by()
                if paused_by is None:
                    return timer
                paused_by.held[timer] = None
            heapq.heappop(self.timers)
        return None

    def end_waits(self, now: float) -> None:
        """End the waits that are due."""
        while (timer := self.next_timer()) is not None and timer.due <= now:
            self.wake(timer.frame)
            self.run_ready()

    def _resume(self, held: Iterable[Effect | Window]) -> None:
        for waiter in held:
            if isinstance(waiter, Window):
                self._to_refill[waiter] = None
            elif waiter.frame.waiting_for is not waiter:
                continue
            elif isinstance(waiter, Timer):
                heapq.heappush(self.timers, waiter)
            else:
                self.enqueue(waiter)

    def release_item(self, frame: Frame) -> None:
        if frame.keeps_item_active and (entry := frame.entry) is not None:
            frame.keeps_item_active = False
            entry.users -= 1
            if not entry.users:
                self._maybe_idle.append(entry)

    # Windows.

    def add_window(self, window: Window, replay: Iterator[bool] | None) -> None:
        self._to_refill[window] = None
        if replay is not None:
            self._replays.append(replay)

    def leave_window(self, entry: WindowEntry) -> None:
        """Take an item that has ended out of its window."""
        entry.held = None
        if entry.is_active:
            self._deactivate(entry)
        self._uncount(entry)

    def _mark_away(self, entry: WindowEntry | None) -> None:
        while entry is not None and not entry.is_away:
            self._uncount(entry)
            entry.is_away, entry = True, entry.window.frame.entry

    def _uncount(self, entry: WindowEntry) -> None:
        if not entry.is_away:
            entry.window.open -= 1
            entry.window.outstanding -= entry.is_outstanding
        self._to_refill[entry.window] = None

    def _refill(self, window: Window) -> None:
        """Make items active, up to `max_active`."""
        outer = window.frame.entry
        while (
            window.active < window.max_active
            and window.allowance
            and (window.returning or window.has_room_for_item())
        ):
            paused_by = window.frame.pause_scope.paused_by()
            if paused_by is not None:
                paused_by.held[window] = None
                return
            if outer is not None and not outer.is_active:
                self._hold_until_active(outer, window, goes_first=window.has_answered_item)
                return
            waiting = window.returning or window.replayed
            if not waiting:
                entry = window.new_entry()
                window.source.admit_next(entry)
            else:
                entry = waiting.popleft()
                if entry.held is None:  # It has ended since it asked.
                    continue
            window.allowance -= 1
            self._activate(entry)
        window.has_answered_item = False

    def _hold_until_active(
        self, entry: WindowEntry, waiter: Effect | Window, *, goes_first: bool
    ) -> None:
        if entry.held is None:
            entry.held, window = {}, entry.window
            if goes_first:
                _mark_outstanding(entry)
                window.returning.appendleft(entry)
                window.has_answered_item = True
            elif entry.is_outstanding:
                window.returning.append(entry)
            else:
                window.replayed.append(entry)
            self._to_refill[window] = None
        entry.held[waiter] = None

    def _activate(self, entry: WindowEntry) -> None:
        _mark_outstanding(entry)
        entry.is_active = True
        entry.window.active += 1
        outer = entry.window.frame.entry
        if outer is not None:
            outer.users += 1
        if entry.held is not None:
            held, entry.held = entry.held, None
            self._resume(held)
            self._maybe_idle.append(entry)

    def _deactivate(self, entry: WindowEntry) -> None:
        entry.is_active = False
        entry.window.active -= 1
        self._to_refill[entry.window] = None
        outer = entry.window.frame.entry
        if outer is not None:
            outer.users -= 1
            self._maybe_idle.append(outer)


def _mark_outstanding(entry: WindowEntry | None) -> None:
    """Make an item, and the items around it, outstanding."""
    while entry is not None and not entry.is_outstanding:
        entry.is_outstanding = True
        entry.window.outstanding += 1
        entry = entry.window.frame.entry
