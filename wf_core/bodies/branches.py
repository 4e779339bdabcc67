"""A branch: one asyncio task of a body, such as one argument of `asyncio.gather`."""

from __future__ import annotations

from typing import Any, Final

from msgspec import Struct

from wf_core.bodies.scope import Line
from wf_core.compiler.plan import Step

# A step, and the outcome by which it was left.
End = tuple[Step, str]

_RECENT: Final = 8


class Branch(Struct, eq=False):
    """What one task of a body has done. Its times are counts of the body's awaits and new tasks."""

    # Where the next edges of the graph start.
    ends: tuple[End, ...]
    parent: Branch | None = None
    began_at: int = 0
    # Its latest awaits, the last one last. They tell its calls from equal ones of other branches.
    recent: tuple[str, ...] = ("",)
    children_since: int = 0
    # The ends of the branches that it started, and that have finished since its latest await.
    joined: tuple[End, ...] = ()
    has_awaited: bool = False
    last_success_at: int = 0
    # Sets its awaits apart from the body's others. A replay may skip all that have one prefix.
    prefix: str = ""
    # How often it has gone on, and the awaits that the branches below it have begun since then.
    moves: int = 0
    awaits_below: list[Any] = []
    # Where another item has used its task.
    shared_at: Line | None = None

    def child(self, now: int) -> Branch:
        self.children_since += 1
        recent = (f"{self.recent[-1]}/{self.children_since}",)
        return Branch(self.joined or self.ends, self, now, recent, prefix=self.prefix)

    def begin(self, name: str, step: Step) -> None:
        """Note that it has begun an await."""
        self.recent, self.children_since = (*self.recent[-_RECENT:], name), 0
        self.ends, self.joined, self.has_awaited = ((step, "ok"),), (), True

    def join_parent(self) -> None:
        parent = self.parent
        if parent is None or not self.has_awaited:
            return
        parent.has_awaited = True
        parent.joined = tuple(dict.fromkeys(parent.joined + (self.joined or self.ends)))
        if self.last_success_at:
            parent.last_success_at = max(parent.last_success_at, self.began_at)

    def ancestry(self) -> list[Branch]:
        """This branch first, and the body's main one last."""
        branches = [self]
        while branches[-1].parent is not None:
            branches.append(branches[-1].parent)
        return branches
