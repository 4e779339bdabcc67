"""Shared clients, opened once for all the calls of a session."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
)
from inspect import isawaitable
from typing import Any

from wf_core.errors import MissingResourceError, suggest
from wf_core.runtime.event_loop import OwnLoop, require_no_running_loop


class Resources(dict[str, Any]):
    """What handlers see as `ctx.resources`."""

    def __missing__(self, name: str) -> Any:
        remedy = suggest(name, self) if self else "Pass it in resources."
        raise MissingResourceError(f'there is no resource "{name}". {remedy}')

    async def open(self, sources: Mapping[str, Any], stack: AsyncExitStack) -> None:
        """Open each source: a context manager, or a function that gives one or a client."""
        for name, source in sources.items():
            self[name] = await _enter(_made_by(source), stack)

    def open_sync(self, sources: Mapping[str, Any], stack: ExitStack, loop: OwnLoop) -> None:
        """Open them from sync code. An async one is entered on `loop`, where handlers run."""
        for name, source in sources.items():
            resource = _made_by(source)
            if isinstance(resource, AbstractAsyncContextManager) or isawaitable(resource):
                require_no_running_loop(f'The resource "{name}"', resource)
                resource = _enter_on(loop, resource, stack)
            elif isinstance(resource, AbstractContextManager):
                resource = stack.enter_context(resource)
            self[name] = resource


def _made_by(source: Any) -> Any:
    is_manager = isinstance(source, AbstractAsyncContextManager | AbstractContextManager)
    is_factory = callable(source) and (isinstance(source, type) or not is_manager)
    return source() if is_factory else source


async def _enter(resource: Any, stack: AsyncExitStack) -> Any:
    if isinstance(resource, AbstractAsyncContextManager):
        return await stack.enter_async_context(resource)
    if isinstance(resource, AbstractContextManager):
        return stack.enter_context(resource)
    return await resource if isawaitable(resource) else resource


def _enter_on(loop: OwnLoop, resource: Any, stack: ExitStack) -> Any:
    inner = AsyncExitStack()
    entered = loop.run(_enter(resource, inner))
    stack.push(lambda *exception: loop.run(inner.__aexit__(*exception)))
    return entered
