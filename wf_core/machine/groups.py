"""The children of one step (items, branches or a subgraph), and what a failure does to them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from wf_core.errors import RuleError
from wf_core.machine.context import StepContext
from wf_core.machine.frames import Effect, Frame, FrameStatus, Steps, perform
from wf_core.machine.scheduler import Scheduler
from wf_core.machine.stops import Failure


class Group(Effect):
    """Runs child frames, and wakes their parent when they are done. `failure` is then set, or None.

    A failure that no loop will handle stops the run at once. Any other must not depend on timing.
    So the children before the failed one run to their end, those after it are abandoned, and the
    first failure in order counts.
    """

    def __init__(self, context: StepContext, frame: Frame) -> None:
        super().__init__(frame)
        self.failure: Failure | None = None
        self._context = context
        self._scheduler = context.scheduler
        self._children: dict[Frame, None] = {}
        # Children past this position are abandoned, or never start.
        self._cutoff = sys.maxsize

    def run(self) -> Steps[None]:
        """Wait for the children. Raises the failure of one, or if the parent was abandoned."""
        yield from perform(self)
        if self.failure is not None:
            raise self.failure

    def begin(self) -> bool:
        # So that nothing can wake the parent before it is known whether it has to wait.
        self.frame.waiting_for = None
        self._start()
        self.frame.waiting_for, self.frame.status = self, FrameStatus.BLOCKED
        return not self._may_wake_parent()

    def _start(self) -> None:
        raise NotImplementedError

    def child_ended(self, child: Frame) -> None:
        del self._children[child]
        self._take_result(child)
        if not self._children:
            self._wake_parent_if_done()

    def fail_step(self, position: int, error: RuleError) -> None:
        """Fail the parent's own step, because of what the child at `position` did."""
        if self.failure is None or self.frame.failure_is_handled:
            self._fail(position, self._context.failure_of(self.frame, error, position))

    def give_up_if_failed(self) -> bool:
        """Stop waiting for the children before a failed one. Says whether there were any."""
        if self.failure is None or self._cutoff < 0:
            return False
        self._abandon_after(-1)
        return True

    def _take_result(self, child: Frame) -> None:
        raise NotImplementedError

    def _spawn(self, child: Frame) -> None:
        child.group = self
        self._children[child] = self._context.stats.open_frames[child] = None
        self._scheduler.add_frame(child)

    def _may_wake_parent(self) -> bool:
        has_failed_run = self.failure is not None and not self.frame.failure_is_handled
        return not self._children and not has_failed_run

    def _wake_parent_if_done(self) -> None:
        if self.frame.waiting_for is self and self._may_wake_parent():
            self._scheduler.wake(self.frame)

    def _fail(self, position: int, failure: Failure) -> None:
        if not self.frame.failure_is_handled:
            self.failure = failure
            self._context.fail_run(failure)
        elif position <= self._cutoff:
            self.failure = failure
            self._abandon_after(position)

    def _abandon_after(self, position: int) -> None:
        self._cutoff = position
        abandon(self._scheduler, [child for child in self._children if child.position > position])


def abandon(scheduler: Scheduler, frames: list[Frame]) -> None:
    """Abandon these frames, and all frames inside them. Calls in flight finish first."""
    for frame in frames:
        if frame.is_abandoned:
            continue
        frame.is_abandoned = True
        inner = frame.waiting_for
        if isinstance(inner, Group):
            inner._cutoff = -1
            frames += inner._children
            inner._wake_parent_if_done()
        elif inner is not None and not is_with_driver(frame):
            scheduler.wake(frame)


def is_with_driver(frame: Frame) -> bool:
    """Whether a frame waits for a call that a driver has taken. That call runs to its end."""
    effect = frame.waiting_for
    return effect is not None and effect.is_call and frame.status is FrameStatus.RUNNING


class Spawn(Group):
    """Runs these frames.

    `on_completed` gets each child that completes, and the last position that may still run. It
    may return one more child to run, or raise a `Failure`.
    """

    def __init__(
        self,
        context: StepContext,
        frame: Frame,
        children: Sequence[Frame],
        on_completed: Callable[[Any, int], Frame | None] | None = None,
    ) -> None:
        super().__init__(context, frame)
        self._first_children = children
        self._on_completed = on_completed

    def _start(self) -> None:
        for child in self._first_children:
            self._spawn(child)

    def _take_result(self, child: Frame) -> None:
        if child.is_abandoned:
            return
        if isinstance(child.result, Failure):
            self._fail(child.position, child.result)
        elif self._on_completed is not None:
            try:
                another = self._on_completed(child, self._cutoff)
            except Failure as failure:
                self._fail(failure.frame.position, failure)
            else:
                if another is not None:
                    self._spawn(another)
