"""Asyncio's tasks: which body each belongs to, and what each is waiting for.

Asyncio has no public way to ask these things, so this module reads private attributes of its tasks.
The tests of bodies fail if a version of Python changes one.
"""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Callable, Collection, Generator
from enum import Enum, auto
from types import AsyncGeneratorType, CoroutineType
from typing import Any

from wf_core.bodies.scope import current


class TaskOwner:
    """A scope that is told of the tasks that its code starts."""

    __slots__ = ()

    def add_task(self, task: asyncio.Future[Any]) -> None:
        raise NotImplementedError

    def note_use(self, task: OwnedTask) -> None:
        """Its code uses a task that another owner has started."""
        raise NotImplementedError

    def note_left(self, task: OwnedTask) -> None:
        """Its code has stopped waiting for a task of its own, which has not ended."""
        raise NotImplementedError

    def before_task(self) -> None:
        """Its code is about to start a task. This may refuse that."""
        raise NotImplementedError


class OwnedTask(asyncio.Task[Any]):
    """A task that a body has started. It notices when another body waits for it, or reads it."""

    owner: TaskOwner | None = None
    branch: Any = None

    def __await__(self) -> Generator[Any, None, Any]:
        self._note_use()
        return super().__await__()

    def result(self) -> Any:
        self._note_use()
        return super().result()

    def add_done_callback(self, callback: Any, /, **options: Any) -> None:
        self._note_use()
        super().add_done_callback(callback, **options)

    def remove_done_callback(self, callback: Any, /) -> int:
        """`asyncio.wait` and `asyncio.shield` call this when their time is up."""
        if self.owner is not None and not self.done():
            self.owner.note_left(self)
        return super().remove_done_callback(callback)

    def _note_use(self) -> None:
        scope = current.get()
        if self.owner not in (scope, None) and isinstance(scope, TaskOwner):
            scope.note_use(self)


def when_done(future: asyncio.Future[Any], callback: Callable[[Any], object]) -> None:
    """Add a callback of the engine's own, once. That is no body's use of a task, and no move."""
    cls = asyncio.Task if isinstance(future, OwnedTask) else type(future)
    cls.remove_done_callback(future, callback)
    cls.add_done_callback(future, callback)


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
        context = options.get("context")
        scope = current.get() if context is None else context.get(current)
        if not isinstance(scope, TaskOwner):
            return self._plain_task(loop, coroutine, options)
        try:
            scope.before_task()
        except BaseException:
            coroutine.close()
            raise
        if self._earlier is None:
            task = OwnedTask(coroutine, loop=loop, **options)
            task.owner = scope
        else:
            task = self._earlier(loop, coroutine, **options)
        scope.add_task(task)
        return task

    def _plain_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, options: Any) -> Any:
        if self._earlier is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        return self._earlier(loop, coroutine, **options)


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


def has_timer(loop: asyncio.AbstractEventLoop, owners: Collection[object]) -> bool:
    """Whether code of these owners has a timer running, as `wait_for` does. In doubt, it has."""
    if not isinstance(loop, asyncio.BaseEventLoop):
        return True
    # A timer that is due is among the ready callbacks.
    handles = (*loop._scheduled, *loop._ready)  # type: ignore[attr-defined]
    timers = (each for each in handles if isinstance(each, asyncio.TimerHandle))
    return any(not t.cancelled() and t._context.get(current) in owners for t in timers)  # type: ignore[attr-defined]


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
    if module.startswith("anyio.") and function == "__aexit__":  # That of a task group.
        return Awaits.TASKS
    if module == "pydantic_ai._agent_graph":  # Another task of the agent opens its stream.
        return Awaits.TASKS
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
