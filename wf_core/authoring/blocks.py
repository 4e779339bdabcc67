"""What the builder's blocks give to a `with` statement."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn, ParamSpec, TypeVar

from wf_core.authoring.block_checks import BlockChecks
from wf_core.authoring.draft import current_draft
from wf_core.authoring.placeholders import mistake, users_line
from wf_core.authoring.python_checks import with_at

P = ParamSpec("P")
T = TypeVar("T")


def checked_block(function: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    """As `contextmanager`, but the user's Python in and around the block is checked."""
    make = contextmanager(function)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return _CheckedBlock(function.__name__, make(*args, **kwargs))

    return checked


class _CheckedBlock(AbstractContextManager[T]):
    def __init__(self, name: str, manager: AbstractContextManager[T]) -> None:
        self._manager = manager
        self._draft = current_draft()
        self._remedy = f"flow.{name}() does nothing by itself. Write `with flow.{name}(…):`."
        self._draft.blocks_not_entered[self] = f"{users_line()}: {self._remedy}"
        self._checks: list[BlockChecks] = []

    def __bool__(self) -> NoReturn:
        raise mistake(self._remedy)

    __iter__ = __bool__

    def __enter__(self) -> T:
        del self._draft.blocks_not_entered[self]
        entered = self._manager.__enter__()
        self._block = self._draft.blocks[-1]
        if self._block.kind in ("when", "foreach", "repeat"):
            for frame in self._draft.python.users_frames():
                found = with_at(frame)
                if found:
                    self._checks.append(BlockChecks(frame, *found, self._block.kind))
                # A context manager of the user's own stands for the block that it has entered.
                code = frame.f_code
                if not code.co_flags & inspect.CO_GENERATOR and code.co_name != "__enter__":
                    break
        return entered

    def __exit__(self, *exception: Any) -> bool | None:
        for checks in self._checks if exception[0] is None else ():
            checks.leave(self._block)
        return self._manager.__exit__(*exception)
