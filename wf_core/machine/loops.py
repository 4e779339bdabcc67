"""What every loop does: it starts items within its window, and ends a sample or a shard."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import blake2b
from zlib import crc32

from msgspec import Raw

from wf_core.compiler.reads import Item
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Items
from wf_core.machine.failures import Failure
from wf_core.machine.frames import Frame, PauseScope, Window, WindowEntry
from wf_core.machine.groups import Group
from wf_core.machine.hiding import Hiding
from wf_core.machine.sampling import Sample, SampledLoop
from wf_core.machine.scheduler import Scheduler
from wf_core.machine.sharding import Shard
from wf_core.machine.stops import Stop, StopReason
from wf_core.values import encode, encode_sorted


class Loop(Group):
    """The base of `ListLoop` and `FedLoop`. With a `share`, it runs only some items."""

    def __init__(
        self,
        scheduler: Scheduler,
        context: StepContext,
        effect: Items,
        share: Shard | Sample | None,
    ) -> None:
        super().__init__(scheduler, context, effect)
        frame, concurrent = effect.frame, effect.step.model.concurrent
        self.is_outermost = not any(outer.item for outer in frame.ancestry())
        self.window: Window | None = None
        if concurrent is not None:
            self.window = Window(frame, self, concurrent.max_active, concurrent.max_outstanding)
        self._step, self._key = effect.step, effect.key
        self._handles_failures = effect.step.model.item_error.action != "fail"
        self._parks = concurrent is not None and concurrent.interrupt == "park"
        self._is_sharded = isinstance(share, Shard)
        self._sampled: SampledLoop | None = None

    def has_next(self) -> bool:
        raise NotImplementedError

    def admit_next(self, entry: WindowEntry | None) -> None:
        raise NotImplementedError

    def _take_sample(self, sample: Sample, length: int) -> Sequence[int]:
        """The positions of the items to run."""
        max_active = 1 if self.window is None else self.window.max_active
        self._sampled = SampledLoop(self._key, length, max_active, [])
        self._context.stats.sampled_loops.append(self._sampled)
        return sample.of(length, is_serial=self.window is None)

    def _admit_serially(self) -> None:
        if self._effect.failure is None and self.has_next():
            self.admit_next(None)

    def _new_item(
        self, item: Item, label: int | str, hiding: Hiding, entry: WindowEntry | None
    ) -> Frame:
        """An item's frame, traced and ready for its steps."""
        parent, journal, suffix = self._frame, self._context.journal, f":{label}"
        child = parent.child(self._key + suffix, "item", item.index)
        child.item, child.hiding = item, hiding
        child.item_labels += suffix
        identity = parent.item_digest + encode_sorted(item.value)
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
        traced = self._context.traced.get(child.id)
        if traced != mark:
            if traced is not None:
                self._context.stats.readmitted.add(child.id)
            self._trace_admission(child, item, mark)
        if self._sampled is not None:
            self._sampled.frame_ids.append(child.id)
        return child

    def _trace_admission(self, child: Frame, item: Item, mark: int) -> None:
        context, step = self._context, self._step
        row = context.row(child.id, self._frame, step, step.links["loop"], context.now, mark)
        value = child.hiding.shown(item.value, item.hidden)
        active = 0 if self.window is None else self.window.active
        shown = {"item": value, "index": child.position, "active_count": active}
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

    def _list_failure(self, child: Frame, failure: Failure) -> None:
        """List a failure that the loop skips or collects."""
        item = failure.as_item(child, handled=True)
        if child.part is None:
            self._context.stats.failures.append(item)
        else:
            child.part.list_failure(child, item)
