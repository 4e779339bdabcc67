"""The frame that runs a document's steps, and how those write to its state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

from msgspec import Raw

from wf_core.compiler.plan import BoundStep, Link
from wf_core.compiler.redaction import without
from wf_core.compiler.writes import Write
from wf_core.graph.barrier import SiblingWrites
from wf_core.graph.state import Overlay, State
from wf_core.journal.trace import Row
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Steps
from wf_core.machine.failures import Failure
from wf_core.machine.frames import Frame
from wf_core.values import Json, encode, look_up

_NO_STATE: Final = State({})


class GraphFrame(Frame):
    """A frame with all that a document's paths can read."""

    state: State | Overlay = _NO_STATE
    # What an item or a branch has written, which waits for its barrier.
    pending_writes: Sequence[Write] = ()
    input: Json | Any = None
    # How many subgraphs it is inside.
    depth: int = 0
    answered_by: str | None = None
    answered_at: str | None = None
    # Set where a conflict with a sibling is sure to fail the run, and so is reported at once.
    sibling_writes: SiblingWrites | None = None

    def branch_off(self, parent: GraphFrame, seen: State | Overlay) -> None:
        """Make this an item or a branch of `parent`, whose writes go on top of `seen`."""
        self.state = overlay = Overlay(seen)
        self.pending_writes = overlay.writes
        self.input, self.depth = parent.input, parent.depth
        self.answered_by, self.answered_at = parent.answered_by, parent.answered_at

    def write(self, step: BoundStep, output: Any, row: Row | None) -> None:
        """Write an output that fits its step's schema to the state, and show that in `row`."""
        writes = step.outputs.writes(output)
        self.state.apply(writes)
        if row is None:
            return
        if type(self.state) is State:
            row.state_changes = _changes(writes)
        else:
            row.buffered = step.outputs.names

    def commit_barrier(self, writes: list[Write], row: Row) -> None:
        """Write what this frame's items or branches have written, and show that in `row`."""
        self.state.apply(writes)
        targets = dict.fromkeys(target for target, _ in writes)
        if isinstance(self.state, State):
            values = self.state.values
            row.state_changes = _changes([(t, look_up(values, t.parts)) for t in targets])
        else:
            row.buffered = tuple(target.name for target in targets)


def _changes(writes: Sequence[Write]) -> Raw:
    return Raw(encode({t.name: without(v, t.hidden) for t, v in writes if () not in t.hidden}))


# Makes the code of a frame that starts at a link. Loops and forks get it from `walk.py`.
Walk = Callable[[StepContext, GraphFrame, Link], Steps[Link | Failure | None]]
