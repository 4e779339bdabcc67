"""The foreach step: admits items, takes their results in item order, and commits the barrier."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, Any
from zlib import crc32

from msgspec import Raw

from wf_core.compiler.plan import ForeachStep, Link
from wf_core.compiler.reads import Item
from wf_core.compiler.redaction import without
from wf_core.compiler.writes import ANY_ITEM, Write
from wf_core.errors import RuleError
from wf_core.journal.keys import item_labels
from wf_core.journal.records import Forgot
from wf_core.machine.barrier import Claims
from wf_core.machine.failures import Failure
from wf_core.machine.frames import Frame, Halt
from wf_core.machine.groups import Group
from wf_core.machine.lineage import Overlay
from wf_core.machine.window import Seat, Window
from wf_core.values import Json, encode, encode_sorted, kind_of

if TYPE_CHECKING:
    from wf_core.machine.machine import Machine


def run_foreach(
    machine: Machine, frame: Frame, step: ForeachStep, key: str
) -> Generator[None, None, Link]:
    started = machine.now
    values = step.over(frame)
    if not isinstance(values, list):
        raise RuleError(
            f"{step.model.over} is {kind_of(values)}, and a foreach needs a list. "
            'Point "over" at a list.'
        )
    loop = Loop(machine, frame, step, key, values.copy())
    yield from loop.wait()
    if loop.is_sharded:
        machine.shard_done = True
        yield  # For good: the barrier is the merge's to commit.
    link = step.links["completed_with_errors" if loop.errors else "done"]
    writes = loop.merged.writes
    if step.collect_to is not None:
        writes.append(step.collect_to.write(loop.records))
    machine.commit_barrier(frame, step, key, link, writes, started)
    return link


class Loop(Group):
    """One entry into a foreach. Results are folded into `merged` in item order as they come."""

    def __init__(
        self, machine: Machine, frame: Frame, step: ForeachStep, key: str, values: list[Any]
    ) -> None:
        super().__init__(machine, frame)
        self.merged = Overlay(frame.lineage)
        self.records: list[Json] = []
        self.errors: list[str] = []
        self._step = step
        self._key = key
        self._values = values
        self._labels = item_labels(step, values, lambda label: f"{key}:{label}" in machine.traced)
        self._policy = step.model.item_error
        self._guards = frame.guarded or self._policy.action != "fail"
        self._tolerated = self._failures_tolerated()
        shard = machine.shard
        self.is_sharded = shard is not None and frame.parent is None and shard.loop_id == step.id
        # The items that are passed over: another shard's, and those that a replay has admitted.
        self._indices, self._passed = range(len(values)), set[int]()
        if shard and self.is_sharded:
            self._indices, self._passed = shard.of(self._labels)
        self._next = self._folded = self._indices.start
        self._arrived: dict[int, list[Write] | Failure] = {}
        self._dropped = (ANY_ITEM, step.id)
        self._claims = Claims(lambda one, other: f"items {one} and {other}")
        self._is_outermost = not any(outer.item for outer in frame.ancestry())
        self._window: Window | None = None
        if self._is_outermost:
            machine.tally.items += len(self._indices) - len(self._passed)
        if (concurrent := step.model.concurrent) is None:
            self._parks = False
            self._admit_serially()
        else:
            self._parks = concurrent.interrupt == "park"
            self._window = Window(machine.scheduler, frame, concurrent, self)
            machine.scheduler.unfilled[self._window] = None
            if machine.traced:
                machine.scheduler.replays.append(self._replay(self._window))

    def _failures_tolerated(self) -> float:
        count, ratio = self._policy.max_failures, self._policy.max_failure_ratio
        everything = len(self._values)
        # The margin keeps 0.29 of 100 items from coming out as 28.99….
        by_ratio = everything if ratio is None else ratio * everything + 1e-9
        return min(everything if count is None else count, by_ratio)

    def is_clogged(self) -> bool:
        return self._window is not None and self._window.is_clogged()

    def is_done(self) -> bool:
        return not self.children and not self.has_next() and super().is_done()

    def has_next(self) -> bool:
        while self._next in self._passed:
            self._passed.remove(self._next)
            self._next += 1
        return self._next < self._indices.stop and self._next <= self.cutoff

    def admit_next(self, seat: Seat | None) -> None:
        self._next += 1
        self._admit(self._next - 1, seat)

    def _admit_serially(self) -> None:
        if self.failure is None and self.has_next():
            self.admit_next(None)

    def _replay(self, window: Window) -> Iterator[bool]:
        """Start the items that an earlier execution had, one at a time, whatever the window."""
        for index in self._indices:
            if index <= self.cutoff and self._frame_id(index) in self.machine.traced:
                self._passed.add(index)
                self._admit(index, Seat(window))
                self.has_next()
                yield True

    def _frame_id(self, index: int) -> str:
        return f"{self._key}:{self._labels[index]}"

    def _admit(self, index: int, seat: Seat | None) -> None:
        machine, parent, step, value = self.machine, self.frame, self._step, self._values[index]
        lineage = Overlay(self.merged if seat is None else parent.lineage)
        label = f":{self._labels[index]}"
        child = parent.child(self._key + label, "item", index, lineage)
        child.item = Item(step.id, index, value, parent.item)
        child.item_labels = parent.item_labels + label
        identity = parent.item_digest + encode_sorted(value)
        if salt := machine.journal.salts.get(child.id):
            if machine.journal.began_in_format_1:
                identity += salt
            else:
                child.salt += salt
        child.item_digest = blake2b(identity, digest_size=16).digest()
        child.guarded = self._guards
        if seat is not None:
            child.seat = seat
        if self._parks:
            child.halt = Halt(parent.halt)
        link = step.links["loop"]
        mark = crc32(child.salt, int.from_bytes(child.item_digest[:4])) or 1
        if machine.is_new(child.id, mark):
            row = machine.row(child.id, parent, step, link, machine.now, mark)
            active = self._window.active if self._window else 0
            item = without(value, step.hidden) if step.hidden else value
            row.resolved_input = Raw(encode({"item": item, "index": index, "active_count": active}))
            machine.log.append(row)
        self.spawn(child, link)

    def wrote(self, child: Frame, writes: Sequence[Write]) -> None:
        # Where any failure fails the run, each write will reach the barrier or nothing will.
        if self._window is not None and not child.guarded:
            self.claim(self._claims, child.position, self._lasting(writes))

    def _lasting(self, writes: Sequence[Write]) -> list[Write]:
        lasting = []
        for write in writes:  # Before Python 3.12, a comprehension costs a call.
            if write[0].scope not in self._dropped:
                lasting.append(write)
        return lasting

    def settle_child(self, child: Frame, end: Link | Failure | None) -> None:
        if self._window is not None and child.seat is not None:
            self._window.leave(child.seat)
        if end is None:
            return
        self.machine.tally.items_done += self._is_outermost
        if isinstance(end, Failure):
            self._take_failure(child, end)
        else:
            assert isinstance(child.lineage, Overlay)
            writes = self._arrived[child.position] = self._lasting(child.lineage.writes)
            if self._window is not None and child.guarded and not self.frame.guarded:
                self.claim(self._claims, child.position, writes)
        while self._folded in self._arrived and self._folded <= self.cutoff:
            self._fold(self._folded, self._arrived.pop(self._folded))
            self._folded += 1
        if self._window is None:
            self._admit_serially()

    def _take_failure(self, child: Frame, failure: Failure) -> None:
        index = child.position
        self.machine.tally.items_failed += self._is_outermost
        if self._policy.action == "fail":
            self.fail(index, failure)
            return
        self.machine.tally.failures.append(failure.as_item(child, handled=True))
        self._arrived[index] = failure
        if not self.frame.guarded:
            self._count_failure(index, failure)

    def _fold(self, index: int, result: list[Write] | Failure) -> None:
        in_order = self.frame.guarded
        if isinstance(result, Failure):
            if in_order:
                self._count_failure(index, result)
            if self._step.collect_to is not None:
                self.records.append(self._record(index, result))
        elif not in_order or self._window is None or self.claim(self._claims, index, result):
            self.merged.writes += result

    def _count_failure(self, index: int, failure: Failure) -> None:
        self.errors.append(self._frame_id(index))
        if len(self.errors) <= self._tolerated:
            return
        if not self.frame.guarded:
            # They have failed the run after all, so a resume repeats them.
            self.machine.log.append(
                Forgot(self.errors[-1:] if self.failure else self.errors.copy())
            )
        by_count = self._tolerated == self._policy.max_failures
        error = RuleError(
            f"{len(self.errors):,} of {len(self._values):,} items have failed, which is more than "
            f"{'max_failures' if by_count else 'max_failure_ratio'} allows. Mend the cause, or "
            f"raise the limit. The last was {failure}"
        )
        error.__cause__, error.hidden_texts = failure.cause, failure.hidden_texts
        self.break_rule(index, error)

    def _record(self, index: int, failure: Failure) -> Json:
        return {
            "index": index,
            "frame_id": self._frame_id(index),
            "node_id": failure.node_id,
            "error_type": failure.error_type,
            "message": failure.message,
            "item": self._values[index],
        }
