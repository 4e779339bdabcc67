"""Runs a loop over a list: it admits items, and hands their results over in item order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from wf_core.compiler.reads import Item
from wf_core.errors import RuleError
from wf_core.journal.records import Forgot
from wf_core.machine.context import StepContext
from wf_core.machine.effects import ForEach
from wf_core.machine.failure_limit import FailureLimit
from wf_core.machine.failures import Failure
from wf_core.machine.frames import Frame, Window, WindowEntry
from wf_core.machine.loops import Loop
from wf_core.machine.sampling import Sample
from wf_core.machine.scheduler import Scheduler
from wf_core.machine.sharding import Shard


class ListLoop(Loop):
    """Carries out a `ForEach` effect."""

    def __init__(
        self,
        scheduler: Scheduler,
        context: StepContext,
        effect: ForEach,
        share: Shard | Sample | None,
    ) -> None:
        super().__init__(scheduler, context, effect, share)
        self._body, self._values, self._labels = effect.body, effect.values, effect.labels
        policy = effect.step.model.item_error
        self._failure_limit = effect.failure_limit or FailureLimit(policy, len(self._values))
        self._failed_frames: list[str] = []
        self._counts_in_order = effect.frame.failure_is_handled and effect.failure_limit is None
        self._indices = self._choose_items(share)
        # How many of those have been admitted in their turn, and how many handed over.
        self._admitted = self._handed_over = 0
        # The items that a replay has admitted before their turn.
        self._replayed: set[int] = set()
        # Results that wait for those of earlier items.
        self._early_results: dict[int, Any] = {}
        if self.is_outermost:
            context.stats.add_items(self._step.id, len(self._indices))
        if self.window is None:
            self._admit_serially()
        else:
            scheduler.add_window(self.window, self._replay(self.window) if context.traced else None)

    def _choose_items(self, share: Shard | Sample | None) -> Sequence[int]:
        if isinstance(share, Sample):
            return self._take_sample(share, len(self._values))
        return range(len(self._values)) if share is None else share.of(self._labels)

    def has_next(self) -> bool:
        while self._admitted < len(self._indices):
            index = self._indices[self._admitted]
            if index not in self._replayed:
                return index <= self._cutoff
            self._replayed.remove(index)
            self._admitted += 1
        return False

    def admit_next(self, entry: WindowEntry | None) -> None:
        self._admitted += 1
        self._admit(self._indices[self._admitted - 1], entry)

    def _replay(self, window: Window) -> Iterator[bool]:
        """Start the items that an earlier session had started, even if the window is full."""
        for index in self._indices:
            if index <= self._cutoff and self._frame_id(index) in self._context.traced:
                self._replayed.add(index)
                self._admit(index, window.new_entry())
                self.has_next()  # This keeps `_replayed` small.
                yield True

    def _frame_id(self, index: int) -> str:
        return f"{self._key}:{self._labels[index]}"

    def _admit(self, index: int, entry: WindowEntry | None) -> None:
        step, frame = self._step, self._frame
        item = Item(step.id, index, self._values[index], frame.item, step.hidden)
        child = self._new_item(item, self._labels[index], frame.hiding, entry)
        self._body.start(child)
        self._spawn(child)

    def _take_result(self, child: Frame) -> None:
        if self.window is not None and child.entry is not None:
            self._scheduler.leave_window(child.entry)
        if child.is_abandoned:
            return
        failed = isinstance(child.result, Failure)
        self._context.stats.end_items(
            self._step, not failed, failed, is_outermost=self.is_outermost
        )
        if self.is_outermost:
            self._context.journal.spending.end_item(child.id)
        if isinstance(child.result, Failure):
            self._take_failure(child, child.result)
        else:
            try:
                self._early_results[child.position] = self._body.result_of(child)
            except RuleError as error:
                self.fail_step(child.position, error)
        while self._early_results:
            index = self._indices[self._handed_over]
            if index not in self._early_results or index > self._cutoff:
                break
            self._handed_over += 1
            self._hand_over(index, self._early_results.pop(index))
        if self.window is None:
            self._admit_serially()

    def _take_failure(self, child: Frame, failure: Failure) -> None:
        if not self._handles_failures:
            self._fail(child.position, failure)
            return
        self._list_failure(child, failure)
        self._early_results[child.position] = failure
        # Too many failures stop the run at once. If an outer loop would handle that, they are
        # counted in item order instead, so that its result does not depend on timing.
        if not self._counts_in_order:
            self._count_failure(child.position, failure)

    def _hand_over(self, index: int, result: Any) -> None:
        if isinstance(result, Failure):
            if self._counts_in_order:
                self._count_failure(index, result)
            self._body.add_failure(index, self._frame_id(index), result)
            return
        try:
            self._body.add_result(index, result)
        except RuleError as error:
            self.fail_step(index, error)

    def _count_failure(self, index: int, failure: Failure) -> None:
        failed = self._failed_frames
        failed.append(self._frame_id(index))
        error = self._failure_limit.error_for(len(failed), failure)
        if error is None:
            return
        if not self._frame.failure_is_handled:
            # These items have failed the run after all, so a resume repeats them.
            self._context.log.append(Forgot(failed[-1:] if self._effect.failure else failed.copy()))
        self.fail_step(index, error)
