"""The fork and gather steps: branches run side by side, and a gather merges their writes."""

from __future__ import annotations

from collections import defaultdict

from wf_core.compiler.plan import ForkStep, GatherStep, Link, escape
from wf_core.compiler.writes import Write
from wf_core.errors import RuleError
from wf_core.graph.barrier import SiblingWrites
from wf_core.graph.frames import GraphFrame, Walk
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Spawn, Steps, perform
from wf_core.machine.frames import Frame


def run_fork(
    walk: Walk, context: StepContext, frame: GraphFrame, step: ForkStep, key: str
) -> Steps[Link]:
    """Run all branches, and then take the gather that joins them all."""
    branches = _Branches(walk, context, frame, step, key)
    yield from perform(Spawn(frame, branches.start(), branches.arrive))
    assert branches.last_gather is not None
    return branches.merge(frame, branches.last_gather)


class _Branches:
    """The branches of one fork. A gather that joins only some of them starts a frame for those."""

    def __init__(
        self, walk: Walk, context: StepContext, frame: GraphFrame, step: ForkStep, key: str
    ) -> None:
        self.last_gather: GatherStep | None = None
        self._walk = walk
        self._context = context
        self._frame = frame
        self._step = step
        self._key = key
        self._started = context.now
        self._slots: defaultdict[GatherStep, dict[str, GraphFrame]] = defaultdict(dict)
        # The positions of the branches that each frame carries on.
        self._covers: dict[GraphFrame, list[int]] = {}

    def start(self) -> list[Frame]:
        context, frame, step = self._context, self._frame, self._step
        sibling_writes = SiblingWrites(lambda one, other: self._describe([one], [other]))
        for position, branch in enumerate(step.branches):
            child, link = self._new_frame([position]), step.links[branch]
            if not child.failure_is_handled:
                child.sibling_writes = sibling_writes
            context.trace_once(context.row(child.id, frame, step, link, context.now), frame)
            child.steps = self._walk(context, child, link)
        return list(self._covers)

    def arrive(self, child: GraphFrame, cutoff: int) -> GraphFrame | None:
        """Put a branch into its gather's slot. Gives the frame that goes on from a full gather."""
        link: Link = child.result
        gather = link.gather
        if gather is None:
            return None
        filled = self._slots[gather]
        filled[link.slot] = child
        if len(filled) < len(gather.slots):
            return None
        covers = sorted(position for frame in filled.values() for position in self._covers[frame])
        if len(covers) == len(self._step.branches):
            self.last_gather = gather
            return None
        if covers[-1] > cutoff:
            return None
        merged = self._new_frame(covers)
        try:
            merged.steps = self._walk(self._context, merged, self.merge(merged, gather))
        except RuleError as error:
            raise self._context.failure_of(merged, error) from None
        return merged

    def merge(self, frame: GraphFrame, gather: GatherStep) -> Link:
        """Take the gather step in `frame`: merge what fills its slots, in slot order."""
        frame.step = gather
        arrivals = [self._slots[gather][slot] for slot in gather.slots]
        covers = [self._covers[arrival] for arrival in arrivals]
        sibling_writes = SiblingWrites(lambda one, two: self._describe(covers[one], covers[two]))
        writes: list[Write] = []
        inherited = self._frame.answered_by, self._frame.answered_at
        for slot, arrival in enumerate(arrivals):
            sibling_writes.add(slot, arrival.pending_writes)
            writes += arrival.pending_writes
            if (arrival.answered_by, arrival.answered_at) != inherited:
                frame.answered_by, frame.answered_at = arrival.answered_by, arrival.answered_at
        link = gather.links["done"]
        row = self._context.row(f"{self._key}:+{gather.label}", frame, gather, link, self._started)
        frame.commit_barrier(writes, row)
        self._context.trace_once(row, frame)
        return link

    def _new_frame(self, covers: list[int]) -> GraphFrame:
        """A frame for these branches. It has the position of the last of them."""
        child = self._frame.child(f"{self._key}:{self._name(covers)}", "branch", covers[-1])
        child.branch_off(self._frame, self._frame.state)
        self._covers[child] = covers
        return child

    def _name(self, covers: list[int]) -> str:
        return "+".join(escape(self._step.branches[position]) for position in covers)

    def _describe(self, one: list[int], other: list[int]) -> str:
        return f'branches "{self._name(one)}" and "{self._name(other)}"'
