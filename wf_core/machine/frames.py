"""Frames: the threads of a run, one for the workflow and one for each item, branch and subgraph."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Final

from msgspec import Struct

from wf_core.compiler.plan import Step
from wf_core.compiler.reads import Item
from wf_core.machine.lineage import Lineage
from wf_core.values import Json

if TYPE_CHECKING:
    from wf_core.machine.groups import Group
    from wf_core.machine.window import Seat, Window
    from wf_core.machine.work import Work

_NOT_STARTED: Final[Iterator[None]] = iter(())


class FrameStatus(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    BLOCKED = "blocked"
    INTERRUPTED = "interrupted"
    COMPLETED = "completed"
    FAILED = "failed"


class ExecutionFrame(Struct, frozen=True, gc=False):
    """A frame as it was when the run returned. `node_id` is the step that it had reached."""

    id: str
    kind: str
    node_id: str
    parent_frame_id: str | None
    status: FrameStatus


class Halt:
    """The part of a run that a question stops: all of it, or one item of a loop that parks."""

    __slots__ = ("held", "outer", "questions")

    def __init__(self, outer: Halt | None) -> None:
        self.outer = outer
        self.questions = 0
        self.held: dict[Work | Window, None] = {}

    def in_force(self) -> Halt | None:
        """This halt or one around it, if it has an open question."""
        halt: Halt | None = self
        while halt is not None and not halt.questions:
            halt = halt.outer
        return halt


class Frame(Struct, eq=False):
    id: str
    kind: str
    parent: Frame | None
    # Its place among its siblings: an item's index, or a branch's.
    position: int
    lineage: Lineage
    input: Json
    halt: Halt
    item: Item | None = None
    # A digest of the items that it belongs to.
    item_digest: bytes = b""
    # The index or key of each of those items, and what a restart of one adds to idempotency keys.
    item_labels: str = ""
    salt: bytes = b""
    # The place in a window that it needs for live work: that of its nearest concurrent item.
    seat: Seat | None = None
    # Whether a loop around it will skip or collect its failure.
    guarded: bool = False
    depth: int = 0
    answered_by: str | None = None
    answered_at: str | None = None
    prior_outcome: str | None = None
    step: Step | None = None
    status: FrameStatus = FrameStatus.PENDING
    steps: Iterator[None] = _NOT_STARTED
    siblings: Group | None = None
    waiting_for: Work | Group | None = None
    # Whether the live work that it waits for keeps its item active.
    holds_seat: bool = False
    just_answered: bool = False
    abandoned: bool = False

    def __repr__(self) -> str:
        return f"<frame {self.id}>"

    @property
    def node_id(self) -> str:
        return self.step.id if self.step else ""

    def child(self, frame_id: str, kind: str, position: int, lineage: Lineage) -> Frame:
        return Frame(
            frame_id,
            kind,
            self,
            position,
            lineage,
            self.input,
            self.halt,
            self.item,
            self.item_digest,
            self.item_labels,
            self.salt,
            self.seat,
            self.guarded,
            self.depth,
            self.answered_by,
            self.answered_at,
        )

    def ancestry(self) -> list[Frame]:
        """The root first, and this frame last."""
        frames = [self]
        while (parent := frames[-1].parent) is not None:
            frames.append(parent)
        return frames[::-1]

    def snapshot(self) -> ExecutionFrame:
        parent = self.parent.id if self.parent else None
        return ExecutionFrame(self.id, self.kind, self.node_id, parent, self.status)
