"""Runs a loop whose items are handed to it a part at a time. It keeps none that has ended."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from wf_core.compiler.reads import Item
from wf_core.compiler.redaction import Hidden
from wf_core.errors import RuleError
from wf_core.journal.records import Forgot
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Items
from wf_core.machine.failures import Failure
from wf_core.machine.frames import Frame, Window, WindowEntry
from wf_core.machine.hiding import Hiding
from wf_core.machine.loops import Loop
from wf_core.machine.sampling import Sample
from wf_core.machine.scheduler import Scheduler
from wf_core.machine.sharding import Shard


class FedItem(Protocol):
    """An item that waits for its turn. `label` is the last part of its frame's id."""

    index: int
    label: int | str

    def open(self) -> tuple[Any, Hidden, Hiding]:
        """Put its records into the journal. Gives its value as JSON, and what is hidden of it."""

    def start(self, frame: Frame) -> None:
        """Give its frame the `steps`."""


class Feed(Protocol):
    """What hands a loop its items, and takes their results."""

    def begin(self, loop: FedLoop) -> None: ...

    def note_idle(self) -> None:
        """No item is running or waiting."""

    def end_item(self, frame: Frame) -> RuleError | None:
        """Take a result, or a failure that the loop handles. Gives the error of one too many."""


class ForEachFed(Items):
    """The items come from a feed, which has `length` in all."""

    length: int
    feed: Feed


class FedLoop(Loop):
    """Carries out a `ForEachFed` effect. Call `Bridge.run` after any of its methods."""

    def __init__(
        self,
        scheduler: Scheduler,
        context: StepContext,
        effect: ForEachFed,
        share: Shard | Sample | None,
    ) -> None:
        super().__init__(scheduler, context, effect, share)
        self.shard = share if isinstance(share, Shard) else None
        # The positions of the items to run, in a sample.
        self.sample = self._take_sample(share, effect.length) if isinstance(share, Sample) else None
        self._waiting: deque[FedItem] = deque()
        self._feed = effect.feed
        # No item that is still to be fed has a lower index.
        self._next_index = 0
        self._is_closed = False
        self._feed.begin(self)

    @property
    def is_running(self) -> bool:
        return self._frame.waiting_for is self and not self._is_closed

    def wants(self, index: int) -> bool:
        """Whether an item would be run. Those after a failed one are not."""
        return index <= self._cutoff

    @property
    def is_idle(self) -> bool:
        """Whether every item that it was given, and wants, has ended."""
        return not self._children and not self.has_next()

    def count_waiting(self) -> int:
        return len(self._waiting) if self.has_next() else 0

    def add(self, items: Sequence[FedItem]) -> None:
        """Queue the next items."""
        if not self.has_next():  # Any that are left come after a failed item.
            self._waiting.clear()
        self._waiting.extend(items)
        if self.window is not None:
            self._scheduler.add_window(self.window, None)
        elif not self._children:
            self._admit_serially()

    def expect_from(self, index: int | None) -> None:
        """Say that no item which is still to come has a lower index. None if no more follow."""
        self._next_index = sys.maxsize if index is None else index
        self._wake_parent_if_done()

    def resume(self, items: Sequence[FedItem]) -> None:
        """Start items that an earlier session had started, even if the window is full."""
        assert self.window is not None
        self._scheduler.add_window(self.window, self._replay(items, self.window))

    def close(self) -> None:
        """Say that every item has ended, and that the feed has nothing left to do."""
        self._is_closed = True
        self._wake_parent_if_done()

    def has_next(self) -> bool:
        return bool(self._waiting) and self._waiting[0].index <= self._cutoff

    def admit_next(self, entry: WindowEntry | None) -> None:
        self._admit(self._waiting.popleft(), entry)

    def fail(self, index: int, error: RuleError) -> None:
        """Fail the loop, because too many items have failed by this one."""
        if not self._frame.failure_is_handled:
            # These items have failed the run after all, so a resume repeats them.
            self._context.log.append(Forgot([self._key]))
        self.fail_step(index, error)

    def _replay(self, items: Sequence[FedItem], window: Window) -> Iterator[bool]:
        for item in items:
            if self.wants(item.index):
                self._admit(item, window.new_entry())
                yield True

    def _admit(self, item: FedItem, entry: WindowEntry | None) -> None:
        value, hidden, hiding = item.open()
        opened = Item(self._step.id, item.index, value, self._frame.item, hidden)
        child = self._new_item(opened, item.label, hiding, entry)
        item.start(child)
        self._spawn(child)

    def _may_wake_parent(self) -> bool:
        is_cut_short = self._cutoff < self._next_index
        return (self._is_closed or is_cut_short) and super()._may_wake_parent()

    def child_ended(self, child: Frame) -> None:
        super().child_ended(child)
        if self.is_idle:
            self._feed.note_idle()

    def _take_result(self, child: Frame) -> None:
        if self.window is not None and child.entry is not None:
            self._scheduler.leave_window(child.entry)
        if child.is_abandoned:
            return
        if self.is_outermost:
            self._context.journal.spending.end_item(child.id)
        if isinstance(child.result, Failure) and not self._handles_failures:
            self._context.stats.end_items(self._step, 0, 1, is_outermost=self.is_outermost)
            self._fail(child.position, child.result)
        else:
            if isinstance(child.result, Failure):
                self._list_failure(child, child.result)
            error = self._feed.end_item(child)
            if error is not None:
                self.fail(child.position, error)
        if self.window is None:
            self._admit_serially()
