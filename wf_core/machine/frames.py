"""Frames, and the data by which the scheduler tracks them. `scheduler.py` has the rules.

A frame is one thread of control. A run has one for the workflow, and one for each item, branch and
subgraph. These classes refer to one another, so they share a file.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, Final, Protocol, Self

from msgspec import Struct, field

from wf_core.compiler.plan import Step
from wf_core.compiler.reads import Item
from wf_core.errors import RuleError
from wf_core.journal.progress import FailedItem
from wf_core.machine.hiding import Hiding

# The kind of a frame that carries out one `await` of a body. It has that body's id.
AWAIT: Final = "await"

_NOT_STARTED: Final[Iterator[Effect]] = iter(())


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


class Effect(Struct, eq=False):
    """Something that a frame asks the machine to do. `effects.py` has the kinds."""

    frame: Frame


class FrameGroup(Protocol):
    """The children of one step, which their parent waits for."""

    def child_ended(self, child: Frame) -> None: ...

    def fail_step(self, position: int, error: RuleError) -> None: ...


class PartOfLoop(Protocol):
    """A part of a loop over a source. It keeps its own list of failures."""

    def list_failure(self, frame: Frame, failure: FailedItem) -> None: ...


class PauseScope:
    """The part of a run that an open question pauses: all of it, or one item of a parking loop."""

    __slots__ = ("held", "open_questions", "outer")

    def __init__(self, outer: PauseScope | None) -> None:
        self.outer = outer
        self.open_questions = 0
        # What goes on when the last of those questions is answered.
        self.held: dict[Effect | Window, None] = {}

    def paused_by(self) -> PauseScope | None:
        """This scope or one around it, if it has an open question."""
        scope: PauseScope | None = self
        while scope is not None and not scope.open_questions:
            scope = scope.outer
        return scope


class ItemSource(Protocol):
    """The loop that a window admits items from."""

    def has_next(self) -> bool: ...

    def admit_next(self, entry: WindowEntry) -> None: ...


class Window(Struct, eq=False):
    """Counts the active and the outstanding items of one concurrent loop."""

    # The frame that runs the loop.
    frame: Frame
    source: ItemSource
    max_active: int
    max_outstanding: int
    active: int = 0
    outstanding: int = 0
    # The items that have not ended: the outstanding ones, and those that have only replayed.
    open: int = 0
    # Items that wait to be active: those that are outstanding, and those that have only replayed.
    returning: deque[WindowEntry] = field(default_factory=deque)
    replayed: deque[WindowEntry] = field(default_factory=deque)
    has_answered_item: bool = False

    def new_entry(self) -> WindowEntry:
        self.open += 1
        return WindowEntry(self)

    def has_room_for_item(self) -> bool:
        """Whether one more item can become outstanding. Those that replay may yet do so too."""
        if self.replayed:
            return self.outstanding < self.max_outstanding
        return self.open < self.max_outstanding and self.source.has_next()

    def has_item_to_add(self) -> bool:
        """Whether some item is not outstanding yet, and wants to be."""
        return bool(self.replayed) or self.source.has_next()

    def is_at_max_outstanding(self) -> bool:
        """Whether `max_outstanding` alone keeps further items out."""
        return (
            self.active < self.max_active
            and self.outstanding >= self.max_outstanding
            and self.has_item_to_add()
        )


class WindowEntry(Struct, eq=False):
    """Whether one item is active, and outstanding, in its window."""

    window: Window
    is_active: bool = False
    is_outstanding: bool = False
    # How many effects, and active items of inner loops, keep this item active.
    users: int = 0
    # What goes on when this item is active again. None unless the item has asked to be.
    held: dict[Effect | Window, None] | None = None


class Frame(Struct, eq=False):
    """One thread of control. `steps` yields its effects, and returns its result or its failure."""

    id: str
    kind: str
    parent: Frame | None
    # Its order among its siblings: an item's index, or a branch's.
    position: int
    pause_scope: PauseScope
    hiding: Hiding
    item: Item | None = None
    # A digest of the items that it belongs to.
    item_digest: bytes = b""
    # The index or key of each of those items, and what a restart of one adds to idempotency keys.
    item_labels: str = ""
    salt: bytes = b""
    # The entry of the nearest item around it that is in a concurrent loop.
    entry: WindowEntry | None = None
    # Whether a loop around it will skip or collect its failure.
    failure_is_handled: bool = False
    part: PartOfLoop | None = None
    step: Step | None = None
    prior_outcome: str | None = None
    status: FrameStatus = FrameStatus.PENDING
    steps: Iterator[Effect] = _NOT_STARTED
    result: Any = None
    # The group that it is a child of.
    group: FrameGroup | None = None
    waiting_for: Effect | FrameGroup | None = None
    # Whether the effect that it waits for is one of its entry's `users`.
    keeps_item_active: bool = False
    # From a new answer until its next call starts. That call goes before all others.
    just_answered: bool = False
    is_abandoned: bool = False

    def __repr__(self) -> str:
        return f"<frame {self.id}>"

    @property
    def node_id(self) -> str:
        return self.step.id if self.step else ""

    def child(self, frame_id: str, kind: str, position: int) -> Self:
        return type(self)(
            frame_id,
            kind,
            self,
            position,
            self.pause_scope,
            self.hiding,
            self.item,
            self.item_digest,
            self.item_labels,
            self.salt,
            self.entry,
            self.failure_is_handled,
            self.part,
        )

    def ancestry(self) -> list[Frame]:
        """The root first, and this frame last."""
        frames: list[Frame] = []
        frame: Frame | None = self
        while frame is not None:
            frames.append(frame)
            frame = frame.parent
        return frames[::-1]

    def outermost_item(self) -> Frame | None:
        return next((frame for frame in self.ancestry() if frame.kind == "item"), None)

    def snapshot(self) -> ExecutionFrame:
        parent = self.parent.id if self.parent else None
        return ExecutionFrame(self.id, self.kind, self.node_id, parent, self.status)
