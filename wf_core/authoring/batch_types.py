"""Tells type checkers what `@node(batch=…)` makes of a function."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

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
