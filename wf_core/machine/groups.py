"""The children of one step (items, branches or a subgraph), and what a failure does to them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from wf_core.compiler.plan import Link
from wf_core.compiler.writes import Write
from wf_core.errors import RuleError
from wf_core.machine.barrier import Claims
from wf_core.machine.failures import AbandonedError, Failure
from wf_core.machine.frames import Frame, FrameStatus

if TYPE_CHECKING:
    from wf_core.machine.machine import Machine


class Group:
    """Children that a frame waits for.

    A failure that no loop will handle fails the run at once. Any other must not depend on timing:
    the siblings before the failed one run to their end, and the first failure in order stands.
    """

    def __init__(self, machine: Machine, frame: Frame) -> None:
        self.machine = machine
        self.frame = frame
        self.children: dict[Frame, None] = {}
        self.failure: Failure | None = None
        # Children past this position are abandoned, or never start.
        self.cutoff = sys.maxsize

    def spawn(self, child: Frame, link: Link) -> None:
        child.siblings = self
        self.children[child] = None
        self.machine.spawn(child, link)

    def wait(self) -> Iterator[None]:
        """Block the frame until the children are done, and raise the failure that stands."""
        while not self.is_done():
            self.frame.waiting_for = self
            self.frame.status = FrameStatus.BLOCKED
            yield
        if self.frame.abandoned:
            raise AbandonedError
        if self.failure is not None:
            raise self.failure

    def is_done(self) -> bool:
        return not self.children and (self.failure is None or self.frame.guarded)

    def wrote(self, child: Frame, writes: Sequence[Write]) -> None:
        """A child's lineage has taken these writes."""

    def ended(self, child: Frame, end: Link | Failure | None) -> None:
        """A child has left by a link, failed, or been abandoned."""
        del self.children[child]
        self.settle_child(child, None if child.abandoned else end)
        self.wake_if_done()

    def settle_child(self, child: Frame, end: Link | Failure | None) -> None:
        if isinstance(end, Failure):
            self.fail(child.position, end)

    def wake_if_done(self) -> None:
        if self.frame.waiting_for is self and self.is_done():
            self.machine.scheduler.wake(self.frame)

    def fail(self, position: int, failure: Failure) -> None:
        if not self.frame.guarded:
            self.failure = failure
            self.machine.fail(failure)
        elif position <= self.cutoff:
            self.failure = failure
            self.cut(position)

    def break_rule(self, position: int, error: RuleError) -> None:
        """The step itself fails, over what the child at `position` did."""
        if self.failure is None or self.frame.guarded:
            self.fail(position, self.machine.failure_of(self.frame, error, position))

    def claim(self, claims: Claims, position: int, writes: Sequence[Write]) -> bool:
        try:
            claims.take(position, writes)
        except RuleError as error:
            self.break_rule(position, error)
            return False
        return True

    def cut(self, position: int) -> None:
        """Abandon the children past `position`. Their calls in flight finish first."""
        self.cutoff = position
        doomed = [child for child in self.children if child.position > position]
        for frame in doomed:
            if frame.abandoned:
                continue
            frame.abandoned = True
            if isinstance(inner := frame.waiting_for, Group):
                inner.cutoff = -1
                doomed += inner.children
                inner.wake_if_done()
            elif inner is not None and frame.status is not FrameStatus.RUNNING:
                self.machine.scheduler.wake(frame)
