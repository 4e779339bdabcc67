"""The fork and gather steps: branches are lineages, merged by the barrier's rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

from wf_core.compiler.plan import ForkStep, GatherStep, Link, escape
from wf_core.compiler.writes import Write
from wf_core.errors import RuleError
from wf_core.machine.barrier import Claims
from wf_core.machine.failures import Failure
from wf_core.machine.frames import Frame
from wf_core.machine.groups import Group
from wf_core.machine.lineage import Overlay

if TYPE_CHECKING:
    from wf_core.machine.machine import Machine


def run_fork(
    machine: Machine, frame: Frame, step: ForkStep, key: str
) -> Generator[None, None, Link]:
    """Ends after the gather that covers all the branches, which the forking frame takes."""
    fork = Fork(machine, frame, step, key)
    yield from fork.wait()
    assert fork.last_gather is not None
    return fork.merge(frame, fork.last_gather)


class Fork(Group):
    def __init__(self, machine: Machine, frame: Frame, step: ForkStep, key: str) -> None:
        super().__init__(machine, frame)
        self.last_gather: GatherStep | None = None
        self._step = step
        self._key = key
        self._started = machine.now
        self._slots: defaultdict[GatherStep, dict[str, Frame]] = defaultdict(dict)
        self._covers: dict[Frame, list[int]] = {}
        self._claims = Claims(lambda one, other: self._describe([one], [other]))
        for position, branch in enumerate(step.branches):
            child, link = self._branch([position]), step.links[branch]
            machine.trace_once(machine.row(child.id, frame, step, link, machine.now), frame)
            self.spawn(child, link)

    def _name(self, covers: list[int]) -> str:
        return "+".join(escape(self._step.branches[position]) for position in covers)

    def _describe(self, one: list[int], other: list[int]) -> str:
        return f'branches "{self._name(one)}" and "{self._name(other)}"'

    def _branch(self, covers: list[int]) -> Frame:
        """A lineage of several branches stands where the last of them does."""
        frame_id, lineage = f"{self._key}:{self._name(covers)}", Overlay(self.frame.lineage)
        child = self.frame.child(frame_id, "branch", covers[-1], lineage)
        child.siblings = self
        self._covers[child] = covers
        return child

    def wrote(self, child: Frame, writes: Sequence[Write]) -> None:
        if not child.guarded and len(self._covers[child]) == 1:
            self.claim(self._claims, child.position, writes)

    def settle_child(self, child: Frame, end: Link | Failure | None) -> None:
        if not isinstance(end, Link) or (gather := end.gather) is None:
            super().settle_child(child, end)
            return
        filled = self._slots[gather]
        filled[end.slot] = child
        if len(filled) < len(gather.slots):
            return
        covers = sorted(position for frame in filled.values() for position in self._covers[frame])
        if len(covers) == len(self._step.branches):
            self.last_gather = gather
        elif covers[-1] <= self.cutoff:
            merged = self._branch(covers)
            try:
                self.spawn(merged, self.merge(merged, gather))
            except RuleError as error:
                self.fail(merged.position, self.machine.failure_of(merged, error))

    def merge(self, frame: Frame, gather: GatherStep) -> Link:
        """Take the gather step in `frame`: merge what fills its slots, in slot order."""
        frame.step = gather
        arrivals = [self._slots[gather][slot] for slot in gather.slots]
        covers = [self._covers[arrival] for arrival in arrivals]
        claims = Claims(lambda one, other: self._describe(covers[one], covers[other]))
        writes: list[Write] = []
        inherited = self.frame.answered_by, self.frame.answered_at
        for slot, arrival in enumerate(arrivals):
            assert isinstance(arrival.lineage, Overlay)
            claims.take(slot, arrival.lineage.writes)
            writes += arrival.lineage.writes
            if (arrival.answered_by, arrival.answered_at) != inherited:
                frame.answered_by, frame.answered_at = arrival.answered_by, arrival.answered_at
        link, key = gather.links["done"], f"{self._key}:+{gather.label}"
        self.machine.commit_barrier(frame, gather, key, link, writes, self._started)
        return link
