"""Runs a loop: it admits items, and hands their results over in item order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import Any
from zlib import crc32

from msgspec import Raw

from wf_core.compiler.reads import Item
from wf_core.compiler.redaction import without
from wf_core.errors import RuleError
from wf_core.journal.records import Forgot
from wf_core.machine.context import StepContext
from wf_core.machine.effects import ForEach
from wf_core.machine.failure_limit import FailureLimit
from wf_core.machine.failures import Failure
from wf_core.machine.frames import Frame, PauseScope, Window, WindowEntry
from wf_core.machine.groups import Group
from wf_core.machine.sampling import Sample, SampledLoop
from wf_core.machine.scheduler import Scheduler
from wf_core.machine.sharding import Shard
from wf_core.machine.stops import Stop, StopReason
from wf_core.values import encode, encode_sorted


class Loop(Group):
    """Carries out a `ForEach` effect. With a `share`, it runs some items, and stops the run."""

    def __init__(
        self,
        scheduler: Scheduler,
        context: StepContext,
        effect: ForEach,
        share: Shard | Sample | None,
    ) -> None:
        super().__init__(scheduler, context, effect)
        frame, policy = effect.frame, effect.step.model.item_error
        self._step, self._key, self._body = effect.step, effect.key, effect.body
        self._values, self._labels = effect.values, effect.labels
        self._handles_failures = policy.action != "fail"
        self._failure_limit = effect.failure_limit or FailureLimit(policy, len(self._values))
        self._counts_in_order = frame.failure_is_handled and effect.failure_limit is None
        self._is_sharded = isinstance(share, Shard)
        self._sampled: SampledLoop | None = None
        self._indices = self._choose_items(share)
        # How many of those have been admitted in their turn, and how many handed over.
        self._admitted = self._handed_over = 0
        # The items that a replay has admitted before their turn.
        self._replayed: set[int] = set()
        # Results that wait for those of earlier items.
        self._early_results: dict[int, Any] = {}
        self._is_outermost = not any(outer.item for outer in frame.ancestry())
        if self._is_outermost:
            context.stats.items += len(self._indices)

        concurrent = effect.step.model.concurrent
        self._parks = concurrent is not None and concurrent.interrupt == "park"
        self.window: Window | None = None
        if concurrent is None:
            self._admit_serially()
        else:
            self.window = Window(frame, self, concurrent.max_active, concurrent.max_outstanding)
            scheduler.add_window(self.window, self._replay(self.window) if context.traced else None)

    def _choose_items(self, share: Shard | Sample | None) -> Sequence[int]:
        length, concurrent = len(self._values), self._step.model.concurrent
        if share is None:
            return range(length)
        if isinstance(share, Shard):
            return share.of(self._labels)
        indices = share.of(length, is_serial=concurrent is None)
        max_active = 1 if concurrent is None else concurrent.max_active
        self._sampled = SampledLoop(self._key, length, max_active, [*map(self._frame_id, indices)])
        self._context.stats.sampled_loops.append(self._sampled)
        return indices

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

    def _admit_serially(self) -> None:
        if self._effect.failure is None and self.has_next():
            self.admit_next(None)

    def _replay(self, window: Window) -> Iterator[bool]:
        """Start the items that an earlier session had started, even if the window is full."""
        for index in self._indices:
            if index <= self._cutoff and self._frame_id(index) in self._context.traced:
                self._replayed.add(index)
                self._admit(index, WindowEntry(window))
                self.has_next()  # This keeps `_replayed` small.
                yield True

    def _frame_id(self, index: int) -> str:
        return f"{self._key}:{self._labels[index]}"

    def _admit(self, index: int, entry: WindowEntry | None) -> None:
        parent, journal, value = self._frame, self._context.journal, self._values[index]
        label = f":{self._labels[index]}"
        child = parent.child(self._key + label, "item", index)
        child.item = Item(self._step.id, index, value, parent.item)
        child.item_labels += label
        identity = parent.item_digest + encode_sorted(value)
        if child.id in journal.salts:
            if journal.began_in_format_1:
                identity += journal.salts[child.id]
            else:
                child.salt += journal.salts[child.id]
        child.item_digest = blake2b(identity, digest_size=16).digest()
        child.failure_is_handled |= self._handles_failures
        if entry is not None:
            child.entry = entry
        if self._parks:
            child.pause_scope = PauseScope(parent.pause_scope)
        mark = crc32(child.salt, int.from_bytes(child.item_digest[:4])) or 1
        if self._context.traced.get(child.id) != mark:
            self._trace_admission(child, value, mark)
        self._body.start(child)
        self._spawn(child)

    def _trace_admission(self, child: Frame, value: Any, mark: int) -> None:
        context, step = self._context, self._step
        row = context.row(child.id, self._frame, step, step.links["loop"], context.now, mark)
        item = without(value, step.hidden) if step.hidden else value
        active = 0 if self.window is None else self.window.active
        shown = {"item": item, "index": child.position, "active_count": active}
        row.resolved_input = Raw(encode(shown))
        context.log.append(row)

    def _may_wake_parent(self) -> bool:
        if self.has_next() or not super()._may_wake_parent():
            return False
        if self._sampled is not None:
            return self._end_sample(self._sampled)
        if self._is_sharded:  # The merge goes on from here, with the items of all shards.
            self._scheduler.stop(Stop(StopReason.SHARD_DONE))
        return not self._is_sharded

    def _end_sample(self, sampled: SampledLoop) -> bool:
        """Says whether the parent goes on, which it does only to take a failure."""
        loops = self._context.stats.sampled_loops
        has_failed = self._effect.failure is not None or self._frame.is_abandoned
        if not has_failed:
            sampled.has_ended = True
        elif sampled in loops:
            loops.remove(sampled)
        return has_failed

    def _take_result(self, child: Frame) -> None:
        if self.window is not None and child.entry is not None:
            self._scheduler.leave_window(child.entry)
        if child.is_abandoned:
            return
        if self._is_outermost:
            self._context.stats.items_done += 1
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
        stats = self._context.stats
        stats.items_failed += self._is_outermost
        if not self._handles_failures:
            self._fail(child.position, failure)
            return
        stats.failures.append(failure.as_item(child, handled=True))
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
        error = self._failure_limit.add(self._frame_id(index), failure)
        if error is None:
            return
        if not self._frame.failure_is_handled:
            # These items have failed the run after all, so a resume repeats them.
            failed = self._failure_limit.frame_ids
            self._context.log.append(Forgot(failed[-1:] if self._effect.failure else failed.copy()))
        self.fail_step(index, error)
