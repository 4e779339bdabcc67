"""One thing that a body awaits of the engine, and its failure."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Any

from wf_core.bodies.branches import Branch
from wf_core.bodies.scope import Line
from wf_core.compiler.plan import Step
from wf_core.machine.failures import Failure


class Await:
    """One call, question, wait or loop that a body has asked for."""

    __slots__ = ("branch", "future", "key", "line", "step", "time")

    # These are set when the body begins to await it.
    key: str
    branch: Branch
    time: int
    future: asyncio.Future[Any]

    def __init__(self, step: Step, line: Line) -> None:
        self.step = step
        self.line = line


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
