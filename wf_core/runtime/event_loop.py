"""The event loops that the engine starts itself, and how it runs coroutines on one."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Self, TypeVar

from wf_core.errors import CallerError
from wf_core.runtime.threads import CallThreads

T = TypeVar("T")


def require_no_running_loop(user: str, awaitable: object = None) -> None:
    """Refuse to run `user` in a thread that has a running loop, as a notebook's has."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    if inspect.iscoroutine(awaitable):
        awaitable.close()
    raise CallerError(
        f"{user} is async, and an event loop is running here already. "
        "Use `await execute_workflow_async(…)`, or `await resume_workflow_async(…)`."
    )


class OwnLoop:
    """An event loop for sync code, which is started when something is first awaited.

    Its `asyncio.to_thread` has no cap on threads, and one that never returns is not waited for.
    """

    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._runner is not None:
            self._runner.close()

    def run(
        self, coroutine: Coroutine[Any, Any, T], variables: contextvars.Context | None = None
    ) -> T:
        if self._runner is None:
            self._runner = asyncio.Runner()
            self._runner.get_loop().set_default_executor(CallThreads())
        return self._runner.run(coroutine, context=variables)


def run_on_own_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    with OwnLoop() as loop:
        return loop.run(coroutine)


@types.coroutine
def with_variables(
    variables: contextvars.Context, coroutine: Coroutine[Any, Any, Any]
) -> Generator[Any, Any, Any]:
    """Await a coroutine with its own context variables. A task for each would cost more."""
    resume: Callable[[Any], Any] = coroutine.send
    given: Any = None
    while True:
        try:
            awaited = variables.run(resume, given)
        except StopIteration as done:
            return done.value
        try:
            resume, given = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, given = coroutine.throw, error
