"""Asyncio's tasks: which body each belongs to, and what each is waiting for.

Asyncio has no public way to ask these things, so this module reads private attributes of its tasks.
The tests of bodies fail if a version of Python changes one.
"""

from __future__ import annotations

import asyncio
import gc
from enum import Enum, auto
from types import AsyncGeneratorType, CoroutineType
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
    """The future that a task is suspended on. None if the task is about to run."""
    waiter: asyncio.Future[Any] | None = task._fut_waiter  # type: ignore[attr-defined]
    return None if waiter is None or waiter.done() else waiter


def has_listener(task: Any) -> bool:
    """Whether something such as `gather` is told when a task ends. One callback is its body's."""
    return len(task._callbacks or ()) > 1


def has_unseen_exception(task: Any) -> bool:
    """Whether a task has raised, and no code has asked for its result."""
    return bool(task._log_traceback)


def kind_of_wait(task: Any, waiter: Any) -> Awaits:
    callbacks = (getattr(callback, "__qualname__", "") for callback, _ in waiter._callbacks or ())
    is_shield = any(name.startswith("shield.") for name in callbacks)
    if is_shield or type(waiter).__name__ == "_GatheringFuture":
        return Awaits.TASKS
    module, function = _innermost_function(task.get_coro())
    if function == "acquire" and module.startswith(("asyncio.", "anyio.")):
        return Awaits.LOCK
    if module in ("asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks"):
        return Awaits.OUTSIDE if function == "sleep" else Awaits.TASKS
    return Awaits.OUTSIDE


def _innermost_function(awaitable: Any) -> tuple[str, str]:
    """The module and the name of the function that a coroutine is suspended in."""
    frame = None
    while True:
        if isinstance(awaitable, CoroutineType):
            frame, awaitable = awaitable.cr_frame, awaitable.cr_await
        elif isinstance(awaitable, AsyncGeneratorType):
            frame, awaitable = awaitable.ag_frame, awaitable.ag_await
        elif type(awaitable).__name__.startswith("async_generator_a"):
            # What `async for` awaits has no attribute for its generator.
            awaitable = gc.get_referents(awaitable)[0]
        else:
            break
    return (frame.f_globals.get("__name__", ""), frame.f_code.co_name) if frame else ("", "")
