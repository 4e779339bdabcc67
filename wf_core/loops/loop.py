"""A loop: it starts items within its window, and decides what a failed item does to it.

`Loop` has those rules. Its two kinds differ in where the items come from. A `ListLoop` has them
all, and hands their results over in item order. A `FedLoop` is given them a part at a time, and
keeps none that has ended.
"""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Protocol
from zlib import crc32

from msgspec import Raw

from wf_core.errors import RuleError
from wf_core.journal.keys import is_inside
from wf_core.journal.records import Forgot
from wf_core.journal.trace import digest_of_value
from wf_core.loops.labels import item_labels, items_of_shard
from wf_core.loops.outages import OutageWatch
from wf_core.machine.context import StepContext
from wf_core.machine.frames import F, Frame, Item, PauseScope, Step, Steps, Window, WindowEntry
from wf_core.machine.groups import Group
from wf_core.machine.limits import SampledLoop, Shard, spread_position
from wf_core.machine.stops import Failure, Stop, StopReason
from wf_core.values import encode, encode_sorted
from wf_core.values.hidden import Hidden
from wf_core.values.hiding import Hiding
from wf_core.values.paths import Parts


@dataclass(eq=False, repr=False, kw_only=True)
class LoopStep(Step):
    """A step that runs each of some items. Without `max_active`, they run one by one."""

    max_active: int | None
    max_outstanding: int
    # Whether a question pauses only its own item.
    parks: bool
    # Whether the loop goes on when an item has failed.
    handles_failures: bool
    max_failures: int | None
    max_failure_ratio: float | None
    key: Parts | None

    def __post_init__(self) -> None:
        self.detail = "serial" if self.max_active is None else f"{self.max_active} at a time"


class FailureLimit:
    """Holds the failed items of one loop to `max_failures` and `max_failure_ratio`."""

    # Whether the loop fails if its first items all do.
    needs_success = False

    def __init__(self, step: LoopStep, item_count: int) -> None:
        self.has_success = False
        self._item_count = item_count
        count, ratio = step.max_failures, step.max_failure_ratio
        # The margin keeps 0.29 of 100 items from coming out as 28.99….
        by_ratio = item_count if ratio is None else ratio * item_count + 1e-9
        self._allowed = min(item_count if count is None else count, by_ratio)
        self._option = "max_failures" if self._allowed == count else "max_failure_ratio"

    @property
    def awaits_outages(self) -> bool:
        """If nothing has succeeded, the fault may be a wrong URL. A limit then ends the loop."""
        return self.has_success or not (self.needs_success or self._allowed < self._item_count)

    def error_for(self, count: int, last: Failure | None) -> RuleError | None:
        """The loop's error, if so many failed items are too many."""
        cause = self._cause(count)
        if cause is None:
            return None
        if last is None:
            return RuleError(cause)
        error = RuleError(f"{cause} The last was {last}")
        error.__cause__, error.hidden_texts = last.cause, last.hidden_texts
        error.passing = last.passing
        return error

    def _cause(self, count: int) -> str | None:
        if count <= self._allowed:
            return None
        return (
            f"{count:,} of {self._item_count:,} items have failed, which is more than "
            f"{self._option} allows. Fix the cause, or raise the limit."
        )


class Loop(Group):
    """One visit to a loop of `length` items. In a sample or a shard, it runs only some."""

    def __init__(
        self,
        context: StepContext,
        frame: Frame,
        step: LoopStep,
        key: str,
        length: int,
        limit: FailureLimit,
    ) -> None:
        super().__init__(context, frame)
        self._limit = limit
        # Whether what an item does may depend on what the items before it have done.
        self.items_depend: Callable[[], bool] = bool
        self._serial_allowance = math.inf
        is_watched = step.handles_failures and not context.journal.keeps_failures
        self._outages = OutageWatch(context, self, key) if is_watched else None
        self.is_outermost = not any(outer.item for outer in frame.ancestry())
        self.window: Window | None = None
        if step.max_active is not None:
            self.window = Window(frame, self, step.max_active, step.max_outstanding)
        self.shard: Shard | None = None
        # The positions of the items to run, in a sample.
        self.sample: Sequence[int] | None = None
        # The position of the one item to run, if that is asked for and this is the first loop.
        self.chosen: Sequence[int] = ()
        self._step, self._key, self._length = step, key, length
        self._sampled: SampledLoop | None = None
        context.stats.loop_keys[step.id, step.key] = None

    def run(self) -> Steps[None]:
        if self._outages is not None:
            self._outages.begin()
        try:
            yield from super().run()
        finally:
            if self._outages is not None:
                self._outages.end()

    def has_next(self) -> bool:
        raise NotImplementedError

    def admit_next(self, entry: WindowEntry | None) -> None:
        raise NotImplementedError

    def _keep(self, child: Frame) -> None:
        """Take an item that has completed, or whose failure the loop handles."""
        raise NotImplementedError

    def _take_share(self) -> None:
        """Find out whether only some items run. A loop inside a sampled item runs whole."""
        sample, shard = self._context.sample, self._context.shard
        loops = self._context.stats.sampled_loops
        is_sampled = sample is not None and (self._length > sample.size or sample.item is not None)
        if sample and is_sampled and not is_inside(self._key, {each.key for each in loops}):
            self._sampled = SampledLoop(self._key, self._length, self._step.max_active or 1, [])
            loops.append(self._sampled)
            spread = sample.of(self._length, is_serial=self.window is None)
            self.sample = spread if sample.item is None else self.chosen
        elif shard is not None and shard.loop_key == self._key:
            self.shard = shard

    def _admit_serially(self) -> None:
        awaits_replay = self._outages is not None and self._outages.awaits_replay
        if (
            self.failure is None
            and self._serial_allowance
            and not awaits_replay
            and self.has_next()
        ):
            self._serial_allowance -= 1
            self.admit_next(None)

    def _choose_among(self, waiting: int) -> int:
        """Which of the waiting items starts next, counted from the first.

        A probe is taken from further on, as the next items may all be on one dead host.
        """
        watch = self._outages
        if watch is None or not watch.is_paused or (self._step.max_active or 1) == 1:
            return 0
        return spread_position(watch.probes, waiting)

    def _admit(
        self, cls: type[F], item: Item, label: int | str, hiding: Hiding, entry: WindowEntry | None
    ) -> F:
        """Start an item, and trace that. The caller gives its frame the steps."""
        context, parent, suffix = self._context, self.frame, f":{label}"
        child = parent.child(cls, self._key + suffix, "item", item.index)
        child.item, child.hiding = item, hiding
        child.item_labels += suffix
        identity = parent.item_digest + encode_sorted(item.value)
        if child.id in context.journal.salts:
            if context.journal.rules.salt_is_in_digest:
                identity += context.journal.salts[child.id]
            else:
                child.salt += context.journal.salts[child.id]
        child.item_digest = digest = blake2b(identity, digest_size=16).digest()
        if self._step.handles_failures:
            child.failure_is_handled, child.served = True, {}
        if entry is not None:
            child.entry = entry
        if self._step.parks:
            child.pause_scope = PauseScope(parent.pause_scope)
        mark = crc32(child.salt, int.from_bytes(digest[:4])) or 1
        traced = context.traced.get(child.id)
        if traced != mark:
            if traced is not None:
                context.stats.readmitted.add(child.id)
            step = self._step
            row = context.row(child.id, parent, step, step.links["loop"], context.now, mark)
            value = hiding.shown(item.value, item.hidden)
            active = 0 if self.window is None else self.window.active
            row.resolved_input = Raw(
                encode({"item": value, "index": item.index, "active_count": active})
            )
            if step.key is None and value is not item.value:
                row.whole = digest_of_value(item.value)
            context.log.append(row)
        if self._sampled is not None:
            self._sampled.frame_ids.append(child.id)
        self._spawn(child)
        return child

    def _take_result(self, child: Frame) -> None:
        if self.window is not None and child.entry is not None:
            self._scheduler.leave_window(child.entry)
        if child.is_set_aside:
            self._set_aside(child)
        if child.is_abandoned:
            return
        if self.is_outermost:
            self._context.journal.spending.end_item(child.id)
        watch = self._outages
        if watch is None or not watch.take(child, may_hold=self._limit.awaits_outages):
            self.let_stand(child)
        if watch is not None:
            watch.decide()
        if self.window is None:
            self._admit_serially()

    def _set_aside(self, child: Frame) -> None:
        """An item that only waits for jobs has left memory. A replay starts it again."""
        raise NotImplementedError

    def only_waits_for_jobs(self) -> bool:
        may_start_more = self.window is not None and self.has_untried_item()
        is_away = (child.is_away for child in reversed(self._children))
        return bool(self._children) and not may_start_more and all(is_away)

    def let_stand(self, child: Frame) -> None:
        """Take how an item has ended."""
        if not isinstance(child.result, Failure):
            self._limit.has_success = True
            self._keep(child)
        elif self._step.handles_failures:
            listed = child.result.as_item(child, handled=True)
            if child.part is None:
                self._context.stats.failures.append(listed)
            else:
                child.part.list_failure(child, listed)
            self._keep(child)
        else:
            self._context.stats.end_items(self._step, 0, 1, is_outermost=self.is_outermost)
            self._fail(child.position, child.result)

    # What its `OutageWatch` needs.

    @property
    def is_serial(self) -> bool:
        return self.window is None

    @property
    def allowance(self) -> float:
        return self._serial_allowance if self.window is None else self.window.allowance

    def allow(self, count: float) -> None:
        if self.window is None:
            self._serial_allowance = count
        else:
            self.window.allowance = count

    def has_untried_item(self) -> bool:
        window = self.window
        return self.has_next() or (window is not None and bool(window.returning or window.replayed))

    def has_active_item(self) -> bool:
        return bool(self._children if self.window is None else self.window.active)

    def waiting_items(self) -> list[Frame]:
        return [each for each in self._children if each.entry and not each.entry.is_active]

    def go_on(self) -> None:
        if self.frame.waiting_for is not self:
            return
        if self.window is not None:
            self._scheduler.add_window(self.window, None)
        elif not self._children:
            self._admit_serially()
        self._wake_parent_if_done()

    # Its end.

    def fail_for_failures(self, index: int, error: RuleError, frames: list[str]) -> None:
        """Fail the loop, as too many items have failed by this one. `frames` hold those items."""
        if not self.frame.failure_is_handled:
            # These items have failed the run after all, so a resume repeats them.
            self._context.log.append(Forgot(frames))
        self.fail_step(index, error)

    def _may_wake_parent(self) -> bool:
        if self.has_next() or not super()._may_wake_parent():
            return False
        watch = self._outages
        if watch is not None and self.failure is None and not self.frame.is_abandoned:
            watch.decide()  # No item is left to try, so the failures that it holds stand.
            if watch.awaits_replay or not super()._may_wake_parent():
                return False
        if self._sampled is not None:
            return self._end_sample(self._sampled)
        if self.shard is not None:  # The merge goes on from here, with the items of all shards.
            self._scheduler.stop(Stop(StopReason.SHARD_DONE))
        return self.shard is None

    def _end_sample(self, sampled: SampledLoop) -> bool:
        """Says whether the parent goes on, which it does only to take a failure."""
        loops = self._context.stats.sampled_loops
        has_failed = self.failure is not None or self.frame.is_abandoned
        if not has_failed:
            sampled.has_ended = True
        elif sampled in loops:
            loops.remove(sampled)
        return has_failed


class ListWork(Protocol):
    """What a list's items do, and what becomes of their results. A `RuleError` fails the loop."""

    @property
    def frame_class(self) -> type[Frame]: ...

    def start(self, frame: Any) -> None:
        """Give an item's frame its `steps`."""

    def result_of(self, frame: Any) -> Any:
        """What to keep of an item that has just completed."""

    def add_result(self, index: int, result: Any) -> None:
        """Take what `result_of` gave. Results and failures come in item order."""

    def add_failure(self, index: int, frame_id: str, failure: Failure) -> None:
        """Take a failure that the loop skips or collects."""


class ListLoop(Loop):
    """Its items are `values`, of which `hidden` is not shown. Raises `RuleError` for a bad key.

    With a `limit` of its own, it counts each failure as it happens.
    """

    def __init__(
        self,
        context: StepContext,
        frame: Frame,
        step: LoopStep,
        key: str,
        values: list[Any],
        hidden: Hidden,
        work: ListWork,
        limit: FailureLimit | None = None,
    ) -> None:
        super().__init__(
            context, frame, step, key, len(values), limit or FailureLimit(step, len(values))
        )
        self.labels = item_labels(context, frame, key, values, step.key, hidden)
        if (sample := context.item_to_find()) is not None:
            self.chosen = [sample.position_among(self.labels)]
        self._values, self._hidden, self._work = values, hidden, work
        self._failed_frames: list[str] = []
        # Too many failures stop the run at once. If an outer loop would handle that, they are
        # counted in item order instead, so that its result does not depend on timing.
        self._counts_in_order = frame.failure_is_handled and limit is None
        self._indices: Sequence[int] = range(len(values))
        # How many of those have been admitted in their turn, and how many handed over.
        self._admitted = self._handed_over = 0
        # The items that were admitted before their turn: by a replay, or as probes.
        self._replayed: set[int] = set()
        # Results that wait for those of earlier items.
        self._early_results: dict[int, Any] = {}

    def _start(self) -> None:
        self._take_share()
        if self.sample is not None:
            self._indices = self.sample
        elif self.shard is not None:
            self._indices = items_of_shard(self.shard, self.labels)
        if self.is_outermost:
            self._context.stats.add_items(self._step.id, len(self._indices))
        if self.window is None:
            self._admit_serially()
        else:
            replay = self._replay(self.window) if self._context.traced else None
            self._scheduler.add_window(self.window, replay)

    def has_next(self) -> bool:
        while self._admitted < len(self._indices):
            index = self._indices[self._admitted]
            if index not in self._replayed:
                return index <= self._cutoff
            self._replayed.remove(index)
            self._admitted += 1
        return False

    def admit_next(self, entry: WindowEntry | None) -> None:
        ahead = self._choose_among(len(self._indices) - self._admitted)
        index = self._indices[self._admitted + ahead]
        if ahead and index not in self._replayed and index <= self._cutoff:
            self._replayed.add(index)
        else:
            index = self._indices[self._admitted]
            self._admitted += 1
        self._admit_at(index, entry)

    def _replay(self, window: Window) -> Iterator[bool]:
        """Start the items that an earlier session had started, even if the window is full."""
        for index in self._indices:
            if index <= self._cutoff and self.frame_id(index) in self._context.traced:
                self._replayed.add(index)
                self._admit_at(index, window.new_entry())
                self.has_next()  # This keeps `_replayed` small.
                yield True

    def frame_id(self, index: int) -> str:
        return f"{self._key}:{self.labels[index]}"

    def _admit_at(self, index: int, entry: WindowEntry | None) -> None:
        frame, work = self.frame, self._work
        item = Item(self._step.id, index, self._values[index], frame.item, self._hidden)
        work.start(self._admit(work.frame_class, item, self.labels[index], frame.hiding, entry))

    def _keep(self, child: Frame) -> None:
        has_failed, early = isinstance(child.result, Failure), self._early_results
        self._context.stats.end_items(
            self._step, not has_failed, has_failed, is_outermost=self.is_outermost
        )
        try:
            early[child.position] = child.result if has_failed else self._work.result_of(child)
        except RuleError as error:
            self.fail_step(child.position, error)
        if has_failed and not self._counts_in_order:
            self._count_failure(child.position, child.result)
        while early:
            index = self._indices[self._handed_over]
            if index not in early or index > self._cutoff:
                break
            self._handed_over += 1
            result = early.pop(index)
            if isinstance(result, Failure):
                if self._counts_in_order:
                    self._count_failure(index, result)
                self._work.add_failure(index, self.frame_id(index), result)
                continue
            try:
                self._work.add_result(index, result)
            except RuleError as error:
                self.fail_step(index, error)

    def _count_failure(self, index: int, failure: Failure) -> None:
        failed = self._failed_frames
        failed.append(self.frame_id(index))
        error = self._limit.error_for(len(failed), failure)
        if error is not None:
            self.fail_for_failures(index, error, failed[-1:] if self.failure else failed.copy())


class FedItem(Protocol):
    """An item that waits for its turn."""

    index: int
    label: int | str

    def open(self) -> tuple[Any, Hidden, Hiding]:
        """Put its records into the journal. Gives its value as JSON, and what is hidden of it."""

    def start(self, frame: Frame) -> None:
        """Give its frame the `steps`."""


class Feed(Protocol):
    """What hands a loop its items, and takes their results."""

    def begin(self, loop: FedLoop) -> None: ...

    def wake(self) -> None:
        """No item is running or waiting."""

    def end_item(self, frame: Frame) -> None:
        """Take a result, or a failure that the loop handles."""

    def set_aside(self, frame: Frame) -> None:
        """Let go of an item that has not ended."""


class FedLoop(Loop):
    """Its items come from a feed. Let the scheduler run after any of its methods."""

    def __init__(
        self,
        context: StepContext,
        frame: Frame,
        step: LoopStep,
        key: str,
        length: int,
        limit: FailureLimit,
        feed: Feed,
    ) -> None:
        super().__init__(context, frame, step, key, length, limit)
        self._feed = feed
        self._waiting: deque[FedItem] = deque()
        # No item that is still to be fed has a lower index.
        self._next_index = 0
        self._is_closed = False

    def _start(self) -> None:
        self._take_share()
        self._feed.begin(self)

    @property
    def is_running(self) -> bool:
        return self.frame.waiting_for is self and not self._is_closed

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
        if self._outages is not None and self.frame.waiting_for is self:
            self._outages.decide()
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
        ahead = self._choose_among(len(self._waiting))
        ahead = ahead if ahead and self.wants(self._waiting[ahead].index) else 0
        item = self._waiting[ahead]
        del self._waiting[ahead]
        self._admit_fed(item, entry)

    def has_untried_item(self) -> bool:
        is_more_to_come = self._next_index < sys.maxsize and self.wants(self._next_index)
        return is_more_to_come or super().has_untried_item()

    def _replay(self, items: Sequence[FedItem], window: Window) -> Iterator[bool]:
        for item in items:
            if self.wants(item.index):
                self._admit_fed(item, window.new_entry())
                yield True

    def _admit_fed(self, fed: FedItem, entry: WindowEntry | None) -> None:
        value, hidden, hiding = fed.open()
        item = Item(self._step.id, fed.index, value, self.frame.item, hidden)
        fed.start(self._admit(Frame, item, fed.label, hiding, entry))

    def _keep(self, child: Frame) -> None:
        self._feed.end_item(child)

    def _set_aside(self, child: Frame) -> None:
        self._feed.set_aside(child)

    def child_ended(self, child: Frame) -> None:
        super().child_ended(child)
        if self.is_idle:
            self._feed.wake()

    def _may_wake_parent(self) -> bool:
        is_cut_short = self._cutoff < self._next_index
        return (self._is_closed or is_cut_short) and super()._may_wake_parent()
