"""What a body awaits of the engine, the task that awaits it, and what the body leaves behind."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Collection, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, Final

from msgspec import Struct

from wf_core.bodies.scope import Line
from wf_core.bodies.tasks import has_listener
from wf_core.machine.frames import Frame, Step
from wf_core.machine.stops import Failure

# A step, and the outcome by which it was left.
End = tuple[Step, str]

RECENT_AWAITS: Final = 8


class Branch(Struct, eq=False):
    """One asyncio task of a body, such as one argument of `asyncio.gather`, and what it has done.

    Its times are counts of the body's awaits and new tasks.
    """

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


LATER: Final[Any] = None


class Await(Frame):
    """The frame that carries out one call, question, wait or loop. It has its body's id."""

    step: Step = LATER
    line: Line = LATER
    # These are set when the body begins to await it.
    key: str = ""
    branch: Branch = LATER
    time: int = 0
    future: asyncio.Future[None] = LATER


@dataclass(eq=False)
class FailedAwait:
    """An await that has failed, and how its item fails if the body does not catch `error`."""

    key: str
    branch: Branch
    time: int
    error: BaseException | None = None
    failure: Failure | None = None

    def is_dealt_with(self) -> bool:
        """Whether the body has gone on from it, to a loop or to something that succeeded."""
        return any(branch.last_success_at > self.time for branch in self.branch.ancestry())


# What a body has left behind when its function returns. None of it is dropped without a word.

TOO_LATE: Final = (
    "this was reached after its body had returned. Await the task that it is in, or start that "
    "task in an asyncio.TaskGroup."
)
LEFT_RUNNING: Final = (
    "the body has returned while a task that makes calls still runs. Await that task, or cancel it."
)
SHARED_TASK: Final = (
    "this uses a task of another item, and that task makes calls. On a resume this item may come "
    "first, and pay for them again. Make them before the loop, or have each item call a handler "
    "that has cache=, which makes equal calls once."
)


def never_started(coroutines: Mapping[Await, Coroutine[Any, Any, Any]]) -> Await | None:
    """An await whose coroutine the body made, and neither awaited nor closed."""
    for awaited, coroutine in coroutines.items():
        if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
            return awaited
    return None


def never_awaited(
    open_awaits: Collection[Await], branches: Mapping[asyncio.Future[Any], Branch]
) -> Await | None:
    """An open question or loop in a task that nothing awaits, not even a race."""
    heard = {branch for task, branch in branches.items() if has_listener(task)}
    for awaited in open_awaits:
        is_open = awaited.step.type != "wait" and not awaited.future.done()
        if is_open and heard.isdisjoint(awaited.branch.ancestry()):
            return awaited
    return None
