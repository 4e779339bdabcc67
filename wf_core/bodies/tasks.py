"""Asyncio's tasks: which body each belongs to, and what each is waiting for."""

from __future__ import annotations

import asyncio
from enum import Enum, auto
from typing import Any

from wf_core.bodies.scope import current


class TaskOwner:
    """A scope that is told of the tasks that its code starts."""

    __slots__ = ()

    def add_task(self, task: asyncio.Future[Any]) -> None:
        raise NotImplementedError


class TaskFactory:
    """An event loop's task factory while bodies run on it. It uses the one that it replaces."""

    def __init__(self, earlier: Any) -> None:
        self._earlier = earlier
        self._users = 0

    @classmethod
    def install(cls, loop: asyncio.AbstractEventLoop) -> TaskFactory:
        found: Any = loop.get_task_factory()
        factory = found if isinstance(found, cls) else cls(found)
        factory._users += 1
        loop.set_task_factory(factory)
        return factory

    def remove(self, loop: asyncio.AbstractEventLoop) -> None:
        self._users -= 1
        if not self._users and loop.get_task_factory() is self:
            loop.set_task_factory(self._earlier)

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        if self._earlier is None:
            task = asyncio.Task(coroutine, loop=loop, **options)
        else:
            task = self._earlier(loop, coroutine, **options)
        context = options.get("context")
        scope = current.get() if context is None else context.get(current)
        if isinstance(scope, TaskOwner):
            scope.add_task(task)
        return task


class Awaits(Enum):
    """What a suspended task is waiting for, other than the engine."""

    # Other tasks, or an event or a queue that they serve.
    TASKS = auto()
    # A lock or a semaphore, which another item may hold.
    LOCK = auto()
    # A sleep, a thread or a socket. These end without the run.
    OUTSIDE = auto()


def waiter_of(task: asyncio.Future[Any]) -> asyncio.Future[Any] | None:
    """The future that a task is suspended on. None if the task is about to run.

    Asyncio has no public way to ask this. A test fails if a Python version renames the attribute.
    """
    waiter: asyncio.Future[Any] | None = task._fut_waiter  # type: ignore[attr-defined]
    return None if waiter is None or waiter.done() else waiter


def has_listener(task: Any) -> bool:
    """Whether something besides its body, such as `as_completed`, is told when a task ends."""
    return len(task._callbacks or ()) > 1


def kind_of_wait(task: Any, waiter: asyncio.Future[Any]) -> Awaits:
    if type(waiter).__name__ == "_GatheringFuture":
        return Awaits.TASKS
    coroutine = task.get_coro()
    while hasattr(getattr(coroutine, "cr_await", None), "cr_frame"):
        coroutine = coroutine.cr_await
    frame = getattr(coroutine, "cr_frame", None)
    module, function = (
        (frame.f_globals.get("__name__"), frame.f_code.co_name) if frame else ("", "")
    )
    if module == "asyncio.locks" and function == "acquire":
        return Awaits.LOCK
    if module in ("asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks"):
        return Awaits.OUTSIDE if function == "sleep" else Awaits.TASKS
    return Awaits.OUTSIDE
