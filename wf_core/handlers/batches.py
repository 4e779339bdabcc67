"""A batch handler takes and gives lists. Its callers pass and get one element."""

from __future__ import annotations

import collections.abc
import functools
import inspect
import operator
import types
import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence, Set, Sized
from typing import Annotated, Any, Concatenate, Final, ParamSpec, Protocol, TypeVar, overload

from wf_core.errors import RuleError
from wf_core.values import Json

_LISTS: Final = (list, collections.abc.Sequence)


def hints_of_element(hints: Json, parameters: list[inspect.Parameter]) -> Json:
    """The hints as a caller sees them. `parameters` are those that the caller fills."""
    if not parameters:
        raise RuleError("with batch, its first parameter gets a list. Give it one.")
    first = parameters[0].name
    returned = _element_of(hints.get("return", Any), "its return hint")
    return hints | {
        first: _element_of(hints.get(first, Any), f"the hint of {first}"),
        "return": _without_exceptions(returned),
    }


def _element_of(hint: Any, what: str) -> Any:
    if typing.get_origin(hint) is Annotated:
        hint = typing.get_args(hint)[0]
    if hint is Any or hint in _LISTS:
        return Any
    if typing.get_origin(hint) not in _LISTS:
        raise RuleError(
            f"with batch, it takes a list and returns one of the same length, but {what} is "
            f"{inspect.formatannotation(hint)}. Write list[…]."
        )
    return next(iter(typing.get_args(hint)), Any)


def _without_exceptions(hint: Any) -> Any:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    members = [
        member
        for member in (typing.get_args(hint) if is_union else [hint])
        if not (inspect.isclass(member) and issubclass(member, BaseException))
    ]
    return functools.reduce(operator.or_, members) if members else Any


def elements_of(returned: object, count: int) -> list[Any]:
    """Raises `RuleError` unless a batch handler has returned one result for each element."""
    is_list = isinstance(returned, Sized) and not isinstance(returned, str | bytes | Mapping | Set)
    results = list(returned) if is_list and isinstance(returned, Iterable) else None
    if results is None or len(results) != count:
        gave = f"a {type(returned).__name__}" if results is None else f"a list of {len(results):,}"
        raise RuleError(
            f"it was given a batch of {count:,}, and returned {gave}. Return a list with one "
            "result, or one exception, for each element."
        )
    return results


def for_one_element(function: Callable[..., Any], name: str, position: int) -> Callable[..., Any]:
    """The handler as an ordinary function of one element, which is the parameter `name`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], [args[position]], *args[position + 1 :])
        elif name in kwargs:
            kwargs[name] = [kwargs[name]]
        returned = function(*args, **kwargs)
        return _await_only(returned) if inspect.isawaitable(returned) else _only(returned)

    return call


async def _await_only(returned: collections.abc.Awaitable[Any]) -> Any:
    return _only(await returned)


def _only(returned: object) -> Any:
    (result,) = elements_of(returned, 1)
    if isinstance(result, BaseException):
        raise result
    return result


# Tells type checkers what `@node(batch=…)` makes of a function.

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
Owner = TypeVar("Owner")


class BatchDecorator(Protocol):
    """Turns a function of a list into a function of one element.

    The overloads are for async and blocking functions, and then for such methods.
    """

    @overload
    def __call__(
        self, function: Callable[Concatenate[list[T], P], Awaitable[Sequence[R | BaseException]]], /
    ) -> Callable[Concatenate[T, P], Coroutine[Any, Any, R]]: ...

    @overload
    def __call__(
        self, function: Callable[Concatenate[list[T], P], Sequence[R | BaseException]], /
    ) -> Callable[Concatenate[T, P], R]: ...

    @overload
    def __call__(
        self,
        function: Callable[Concatenate[Owner, list[T], P], Awaitable[Sequence[R | BaseException]]],
        /,
    ) -> Callable[Concatenate[Owner, T, P], Coroutine[Any, Any, R]]: ...

    @overload
    def __call__(
        self, function: Callable[Concatenate[Owner, list[T], P], Sequence[R | BaseException]], /
    ) -> Callable[Concatenate[Owner, T, P], R]: ...
