"""Frames, their effects, and what the scheduler tracks of them. `scheduler.py` has the rules.

A frame is one thread of control. A run has one for the workflow, and one for each item, branch and
subgraph, and for each thing that a body awaits. A frame's code is a generator. It yields an effect,
and is resumed once that has happened. These classes refer to one another, so they share a file.
"""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar, Final, Protocol, TypeVar

from msgspec import Struct, field

from wf_core.errors import RuleError
from wf_core.journal.progress import FailedItem
from wf_core.values.hidden import Hidden
from wf_core.values.hiding import Hiding

T = TypeVar("T")
F = TypeVar("F", bound="Frame")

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


@dataclass(frozen=True, slots=True)
class Link:
    """An edge of the graph. A body's edges lead to no fixed step, so they have only an outcome."""

    outcome: str
    to: str | None = None
    step: Step | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class Step:
    """A step of the graph that people see. `label` is its part of a key, and `detail` is shown."""

    id: str
    type: str
    label: str
    subgraph: str | None
    detail: str = ""
    links: dict[str, Link] = dataclasses.field(default_factory=dict)


class Item(Struct, gc=False):
    """One element of a loop's list, and the item of the loop around it."""

    loop_id: str
    index: int
    value: Any
    outer: Item | None
    # The paths in the value that people are not shown.
    hidden: Hidden = ()


@dataclass(slots=True, eq=False, repr=False)
class Effect:
    """Something that a frame waits for. This base waits until other code wakes the frame."""

    # Whether it starts something that no earlier session has started.
    is_new_work: ClassVar[bool] = False
    # Whether it is live work, which is queued. A call stays in the queue until a driver takes it.
    takes_turn: ClassVar[bool] = False
    is_call: ClassVar[bool] = False

    frame: Frame

    def begin(self) -> bool:
        """Start an effect that is not queued. Says whether its frame has to wait for it."""
        return True


class Turn(Effect):
    """Wait until this frame may start something new, such as a question or a wait."""

    __slots__ = ()
    is_new_work = takes_turn = True


@dataclass(slots=True, eq=False, repr=False)
class Question(Effect):
    """Wait for the answer to the question with this id."""

    is_new_work = True

    id: str


@dataclass(slots=True, eq=False, repr=False)
class Timer(Effect):
    """Wait until a time."""

    due: float

    def __lt__(self, other: Timer) -> bool:
        return (self.due, self.frame.id) < (other.due, other.frame.id)


class InJob(Effect):
    """Wait for a job. Only a replay takes its results, so nothing in this session ends this."""

    __slots__ = ()


# The code of a step, or of a whole frame.
Steps = Generator[Effect, None, T]


class AbandonedError(Exception):
    """Unwinds a frame whose result no longer matters, as when an earlier sibling has failed."""


def perform(effect: Effect) -> Steps[None]:
    """Wait for an effect. Raises if the frame was abandoned meanwhile."""
    yield effect
    if effect.frame.is_abandoned:
        raise AbandonedError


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
    # How many more items may become active. Only an outage limits that.
    allowance: float = math.inf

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
    # Whether it waits for a job, and so is no longer counted as open or outstanding.
    is_away: bool = False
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
    waiting_for: Effect | None = None
    # Whether the effect that it waits for is one of its entry's `users`.
    keeps_item_active: bool = False
    # From a new answer until its next call starts. That call goes before all others.
    just_answered: bool = False
    is_abandoned: bool = False
    # For an item: that it only waits for jobs, and that it was abandoned to free its memory.
    is_away: bool = False
    is_set_aside: bool = False
    # Takes the place of what the scheduler does when a frame ends.
    on_end: Callable[[Any], None] | None = None
    # For an item whose loop watches for outages: the latest attempt of each handler that succeeded.
    served: dict[str, int] | None = None
    # For a body's item that has failed: has a replay make the calls again that led to that.
    retry: Callable[[], None] | None = None

    def __repr__(self) -> str:
        return f"<frame {self.id}>"

    @property
    def node_id(self) -> str:
        return self.step.id if self.step else ""

    def child(self, cls: type[F], frame_id: str, kind: str, position: int) -> F:
        return cls(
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

    def is_in_item_set_aside(self) -> bool:
        return any(frame.is_set_aside for frame in self.ancestry())

    def outermost_item(self) -> Frame | None:
        return next((frame for frame in self.ancestry() if frame.kind == "item"), None)

    def snapshot(self) -> ExecutionFrame:
        parent = self.parent.id if self.parent else None
        return ExecutionFrame(self.id, self.kind, self.node_id, parent, self.status)
