"""Handlers, and the marks that `@node` and `threaded` leave on them."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, Self

from pydantic import BaseModel, ConfigDict

from wf_core.errors import InvalidWorkflowError
from wf_core.handlers.callees import Callee
from wf_core.handlers.policies import CachePolicy
from wf_core.models.reducers import ReducerDefinition
from wf_core.models.workflow import NodeDef, Workflow
from wf_core.values import Json
from wf_core.values.annotations import name_of

Registry = Mapping[str, Callable[..., Any]] | Iterable[Callable[..., Any]]
Reducers = Mapping[str, ReducerDefinition]

MARK: Final = "__wf_handler__"


class TypedCall(ABC):
    """A handler whose type hints say what its payload and its output stand for."""

    # Whether its result is no object, and so goes into the output's field `value`.
    wraps_result: bool
    # Whether its one parameter gets the whole payload.
    takes_whole: bool
    function: Callable[..., Any]

    @abstractmethod
    def __call__(self, payload: Json, context: Any) -> Any: ...

    @abstractmethod
    def arguments(self, payload: Json) -> Json:
        """The values that a payload stands for, by parameter name."""

    @abstractmethod
    def store(self, output: object) -> Json:
        """What the function returned, in its JSON form."""

    @abstractmethod
    def needs_more_than_schema(self, payload: Json) -> bool:
        """Whether the hints may take this payload even if their JSON Schema does not."""

    @abstractmethod
    def takes(self, payload: Json) -> bool:
        """Whether its hints take this payload."""

    @abstractmethod
    def may_give(self, output: Json) -> bool:
        """Whether its return hint takes what `store` has given."""

    @abstractmethod
    def around(self, wrapper: Callable[..., Any]) -> Self:
        """The same for a wrapper around the function, which takes the function's arguments."""

    @abstractmethod
    def without_arguments(self) -> Self | None:
        """The same for a step that passes nothing, if that differs from passing an empty object."""


@dataclass(frozen=True, slots=True)
class Handler:
    """A function as the engine calls it: `call(payload, ctx)`. A `@node` has it as `typed`."""

    call: Callable[..., Any]
    definition: NodeDef | None = None
    threaded: bool = False
    is_async: bool = False
    typed: TypedCall | None = None
    callee: Callee | None = None

    @property
    def version(self) -> bytes:
        """Its `version`, as JSON. A handler without one adds nothing to a digest."""
        return b"" if self.callee is None else self.callee.version

    @property
    def cache(self) -> CachePolicy | None:
        return None if self.callee is None else self.callee.cache

    def with_typed(self, typed: TypedCall) -> Self:
        return replace(self, call=typed, typed=typed)


@dataclass(frozen=True)
class PreparedSubgraph:
    """A workflow that subgraph steps can run, with its own handlers and reducers."""

    workflow: Workflow
    registry: Registry
    reducers: Reducers | None = None


def handler_of(function: Callable[..., Any]) -> Handler:
    marked = getattr(function, MARK, None)
    if not isinstance(marked, tuple):
        return Handler(function, is_async=is_async(function))
    handler: Handler = marked[1]
    if marked[0] is function:
        return handler
    # `functools.wraps` copies the mark onto a user's wrapper, which must not be bypassed.
    if handler.typed is not None:
        return handler.with_typed(handler.typed.around(function))
    return replace(handler, call=function)


def is_users_wrapper(function: Callable[..., Any]) -> bool:
    """Whether a handler's mark was only copied onto this function, by `functools.wraps`."""
    return getattr(function, MARK)[0] is not getattr(function, "__func__", function)


def is_async(function: Callable[..., Any]) -> bool:
    """Whether calling it is known to give a coroutine."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def require_blocking(function: Callable[..., Any]) -> None:
    if handler_of(function).is_async:
        raise TypeError(f"{name_of(function)} is async, so it overlaps already. Drop threaded.")


def mark(function: Callable[..., Any], handler: Handler) -> None:
    setattr(function, MARK, (function, handler))


def threaded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have the async runtime call a blocking handler on a thread, so that its calls overlap."""
    require_blocking(function)

    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    mark(marked, replace(handler_of(function), threaded=True))
    return marked


def by_name(registry: Registry) -> dict[str, Handler]:
    """The handlers of a registry, by name.

    A registry is `{name: function}`, or functions that go by their own names.
    """
    named = isinstance(registry, Mapping)
    entries = registry.items() if isinstance(registry, Mapping) else (("", f) for f in registry)
    handlers: dict[str, Handler] = {}
    for given, function in entries:
        if not callable(function):
            raise InvalidWorkflowError(f"The handler {given or function!r} is not a function.")
        handler = handler_of(function)
        own = handler.definition.name if handler.definition else getattr(function, "__name__", "")
        name = given if named else own
        if handlers.setdefault(name, handler) != handler or not name:
            raise InvalidWorkflowError(
                f'Two handlers are named "{name}", or one has no name. Pass {{name: function}}.'
            )
    return handlers


class NodeResult(BaseModel):
    """A handler's output, with the outcome that picks the next edge."""

    model_config = ConfigDict(extra="forbid")

    outcome: str = "ok"
    output: Any = {}
