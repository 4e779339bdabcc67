"""Finds out whether a body can still move by itself.

A body is *busy* until it is seen to be *blocked*: each of its tasks then awaits the engine, or only
other tasks. A busy body keeps its item active, and keeps the run from being put aside.

Asyncio does not say when a task suspends, so the tasks are looked at. That costs time, so only a
body that awaits a question, a wait or a loop is looked at at once. Others are, ten times a second.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from typing import Any, Final

from wf_core.bodies.awaits import Branch
from wf_core.bodies.tasks import Awaits, TaskOwner, kind_of_wait, waiter_of, when_done
from wf_core.machine.frames import Frame, FrameStatus
from wf_core.machine.scheduler import Scheduler

# A result needs a turn of the event loop for each `gather` that it passes on its way to a task.
# So a body is looked at only when nothing has happened in it for this many turns.
QUIET_TURNS: Final = 4
# A body with more tasks than this is looked at only with all the others.
_MAX_TASKS_TO_CHECK: Final = 50


class Activity(TaskOwner):
    """The tasks of one body, and what they await of the engine."""

    __slots__ = ("awaited", "branches", "frame")

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.branches: dict[asyncio.Future[Any], Branch] = {}
        # The future of each await that has not ended, and the frame that carries it out.
        self.awaited: dict[asyncio.Future[Any], Frame] = {}

    def held_back(self) -> Collection[asyncio.Future[Any]] | None:
        """The futures of tasks that wait for the others to block. None if it is not settled."""
        raise NotImplementedError

    def wake(self, _waiter: object) -> None:
        """Something that a blocked task awaited has ended."""
        raise NotImplementedError

    def can_move(self) -> bool:
        """Whether it may still change the run."""
        raise NotImplementedError

    def on_quiet(self, outside: list[asyncio.Future[Any]], *, is_blocked: bool) -> bool:
        """None of its tasks is about to run. Says whether this has made one move.

        `outside` has the tasks that await a sleep, a thread or a socket.
        """
        raise NotImplementedError


class Watcher:
    """Knows which bodies are busy. `on_change` is called when some no longer are."""

    def __init__(self, scheduler: Scheduler, on_change: Callable[[], None]) -> None:
        self.busy: dict[Activity, None] = {}
        # Bodies that wait for a lock. They cannot move, but their items stay active.
        self.locked_out: dict[Activity, None] = {}
        # Grows whenever something happens in a body.
        self.events = 0
        self._scheduler = scheduler
        self._on_change = on_change
        self._turns_left: dict[Activity, int] = {}
        self._is_counting = False

    def mark_busy(self, body: Activity, *, check: bool) -> None:
        """Note that something has happened in a body. With `check`, look at it once it is quiet."""
        self.events += 1
        if body not in self.busy:
            self.busy[body] = None
            self.locked_out.pop(body, None)
            body.frame.status = FrameStatus.RUNNING
        if not body.frame.keeps_item_active:
            self._scheduler.keep_item_active(body.frame)
        if (check and len(body.branches) <= _MAX_TASKS_TO_CHECK) or body in self._turns_left:
            self._turns_left[body] = QUIET_TURNS
            self._count_next_turn()

    def forget(self, body: Activity) -> None:
        self.events += 1
        self.busy.pop(body, None)
        self.locked_out.pop(body, None)
        self._turns_left.pop(body, None)

    def check_all(self) -> None:
        for body in self.busy:
            self._turns_left.setdefault(body, QUIET_TURNS)
        self._count_next_turn()

    def _count_next_turn(self) -> None:
        if self._turns_left and not self._is_counting:
            self._is_counting = True
            asyncio.get_running_loop().call_soon(self._count_turn)

    def _count_turn(self) -> None:
        self._is_counting = False
        turns, self._turns_left = self._turns_left, {}
        self._turns_left.update((body, left - 1) for body, left in turns.items() if left > 1)
        due = [body for body, left in turns.items() if left == 1]
        for body in due:
            if body in self.busy and body.can_move():
                self._check(body)
        if due:
            self._on_change()
        self._count_next_turn()

    def _check(self, body: Activity) -> None:
        held_back = body.held_back()
        if held_back is None:
            return
        waits: dict[asyncio.Future[Any], Awaits] = {}
        outside = []
        for task in body.branches:
            waiter = waiter_of(task)
            if waiter is None:
                self._turns_left[body] = QUIET_TURNS
                return
            if waiter in body.awaited or waiter in body.branches or waiter in held_back:
                continue
            is_others = isinstance(waiter, asyncio.Task)
            waits[waiter] = Awaits.LOCK if is_others else kind_of_wait(task, waiter)
            if waits[waiter] is Awaits.OUTSIDE:
                outside.append(task)
        # With nothing awaited of the engine, an event or a queue must be served from outside.
        has_cause = bool(body.awaited or held_back) or Awaits.LOCK in waits.values()
        is_blocked = has_cause and not outside
        if body.on_quiet(outside, is_blocked=is_blocked) or not is_blocked:
            return
        for waiter in waits:
            when_done(waiter, body.wake)
        del self.busy[body]
        if not body.awaited:
            self.locked_out[body] = None
            return
        self._scheduler.release_item(body.frame)
        statuses = {frame.status for frame in body.awaited.values()}
        is_asking = FrameStatus.INTERRUPTED in statuses
        body.frame.status = FrameStatus.INTERRUPTED if is_asking else FrameStatus.BLOCKED
