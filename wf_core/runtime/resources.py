"""Shared clients, opened once for all the calls of an execution."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from inspect import isawaitable
from typing import Any

from wf_core.errors import suggest


class Resources(dict[str, Any]):
    """What handlers see as `ctx.resources`."""

    def __missing__(self, name: str) -> Any:
        remedy = suggest(name, self) if self else "Pass it in resources."
        raise KeyError(f'there is no resource "{name}". {remedy}')

    async def open(self, given: Mapping[str, Any], stack: AsyncExitStack) -> None:
        """Each is a context manager, sync or async, or a function that gives one or a client."""
        for name, source in given.items():
            is_factory = callable(source) and (isinstance(source, type) or not _is_manager(source))
            resource = source() if is_factory else source
            if isinstance(resource, AbstractAsyncContextManager):
                resource = await stack.enter_async_context(resource)
            elif isinstance(resource, AbstractContextManager):
                resource = stack.enter_context(resource)
            elif isawaitable(resource):
                resource = await resource
            self[name] = resource


def _is_manager(value: object) -> bool:
    return isinstance(value, AbstractAsyncContextManager | AbstractContextManager)
