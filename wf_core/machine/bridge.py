"""How bodies, which run on asyncio, move their frames."""

from __future__ import annotations

from collections.abc import Callable

from wf_core.machine.context import StepContext
from wf_core.machine.frames import Frame
from wf_core.machine.groups import Group, abandon
from wf_core.machine.scheduler import Scheduler


class Bridge:
    """The part of the machine that bodies use. No frame moves until `run` is called."""

    def __init__(
        self, context: StepContext, scheduler: Scheduler, check_repeats: Callable[[], None]
    ) -> None:
        self._context = context
        self._scheduler = scheduler
        self.add = scheduler.add_frame
        self.wake = scheduler.wake
        self.keep_item_active = scheduler.keep_item_active
        self.release_item = scheduler.release_item
        self.stop = scheduler.stop
        self.check_repeats = check_repeats

    def run(self, now: float) -> None:
        self._context.now = now
        self._scheduler.run_ready()

    @property
    def is_stopped(self) -> bool:
        return self._scheduler.stopped is not None

    def abandon(self, frame: Frame) -> None:
        abandon(self._scheduler, [frame])

    def give_up_if_failed(self, frame: Frame) -> bool:
        """If this frame's loop has failed, stop waiting for its items. Says whether it has."""
        return isinstance(frame.waiting_for, Group) and frame.waiting_for.give_up_if_failed()

    def awaits_answer_or_time(self) -> bool:
        return bool(self._scheduler.questions) or self._scheduler.next_timer() is not None
