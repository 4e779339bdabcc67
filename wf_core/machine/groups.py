"""The children of one step (items, branches or a subgraph), and what a failure does to them."""

from __future__ import annotations

import sys

from wf_core.errors import RuleError
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Call, Children, Spawn
from wf_core.machine.failures import Failure
from wf_core.machine.frames import Frame, FrameStatus
from wf_core.machine.scheduler import Scheduler
from wf_core.machine.stops import Stop


class Group:
    """Runs child frames, and wakes their parent when they are done.

    A failure that no loop will handle stops the run at once. Any other must not depend on timing.
    So the children before the failed one run to their end, those after it are abandoned, and the
    first failure in order counts.
    """

    def __init__(self, scheduler: Scheduler, context: StepContext, effect: Children) -> None:
        self._scheduler = scheduler
        self._context = context
        self._effect = effect
        self._frame = effect.frame
        self._children: dict[Frame, None] = {}
        # Children past this position are abandoned, or never start.
        self._cutoff = sys.maxsize

    def block_parent(self) -> bool:
        """Have the parent wait for the children. False if there is nothing to wait for."""
        self._frame.waiting_for = self
        self._frame.status = FrameStatus.BLOCKED
        if self._may_wake_parent():
            self._frame.waiting_for = None
        return self._frame.waiting_for is self

    def child_ended(self, child: Frame) -> None:
        del self._children[child]
        self._take_result(child)
        if not self._children:
            self._wake_parent_if_done()

    def fail_step(self, position: int, error: RuleError) -> None:
        """Fail the parent's own step, because of what the child at `position` did."""
        if self._effect.failure is None or self._frame.failure_is_handled:
            self._fail(position, self._context.failure_of(self._frame, error, position))

    def give_up_if_failed(self) -> bool:
        """Stop waiting for the children before a failed one. Says whether there were any."""
        if self._effect.failure is None or self._cutoff < 0:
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
        has_failed_run = self._effect.failure is not None and not self._frame.failure_is_handled
        return not self._children and not has_failed_run

    def _wake_parent_if_done(self) -> None:
        if self._frame.waiting_for is self and self._may_wake_parent():
            self._scheduler.wake(self._frame)

    def _fail(self, position: int, failure: Failure) -> None:
        if not self._frame.failure_is_handled:
            self._effect.failure = failure
            fail_run(self._scheduler, self._context, failure)
        elif position <= self._cutoff:
            self._effect.failure = failure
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
        elif inner is not None and not (
            type(inner) is Call and frame.status is FrameStatus.RUNNING
        ):
            scheduler.wake(frame)


class SpawnGroup(Group):
    """Carries out a `Spawn` effect."""

    def __init__(self, scheduler: Scheduler, context: StepContext, effect: Spawn) -> None:
        super().__init__(scheduler, context, effect)
        self._on_completed = effect.on_completed
        for child in effect.children:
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


def fail_run(scheduler: Scheduler, context: StepContext, failure: Failure) -> None:
    """Stop the run for a failure that nothing will handle."""
    for frame in failure.frame.ancestry():
        frame.status = FrameStatus.FAILED
    context.stats.failures.append(failure.as_item(failure.frame, handled=False))
    scheduler.stop(Stop.at_failure(failure))
