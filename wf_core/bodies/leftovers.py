"""What a body has left behind when its function returns. None of it is dropped without a word."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Collection, Coroutine, Mapping
from typing import Any, Final

from wf_core.bodies.awaits import Await
from wf_core.bodies.branches import Branch
from wf_core.bodies.tasks import has_listener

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
