"""Sees whether the items of a loop change a variable around them, as by adding to a list."""

from __future__ import annotations

import dataclasses
import functools
import io
import itertools
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Final

from pydantic import BaseModel

from wf_core.values.notes import SCALARS

# Looking at large values takes at most this share of the loop's time.
_SHARE_OF_TIME: Final = 0.02


class WatchedVariables:
    """`is_users` says whether a class is the user's own, and not a library's."""

    def __init__(self, is_users: Callable[[type], bool]) -> None:
        self._is_users: Callable[[type], bool] = functools.cache(is_users)
        self._variables: list[tuple[str, Callable[[], Any], int]] = []
        self._next_look = 0.0

    def add(self, name: str, read: Callable[[], Any]) -> None:
        self._variables.append((name, read, self._state_of(read())))

    def changed(self, *, may_skip: bool) -> str | None:
        """The name of one that has changed. `may_skip` says that it will be asked again."""
        began = time.monotonic()
        if may_skip and began < self._next_look:
            return None
        changed = (name for name, read, was in self._variables if self._state_of(read()) != was)
        name = next(changed, None)
        self._next_look = began + (time.monotonic() - began) / _SHARE_OF_TIME
        return name

    def _state_of(self, value: Any) -> int:
        """A hash of all the data in a value. An object such as a client counts as itself."""
        facts: list[object] = []
        seen: set[int] = set()
        pending = [value]
        while pending:
            value = pending.pop()
            if type(value) in SCALARS or type(value) is bytes:
                facts.append(value if type(value) is str else repr(value))
            elif id(value) not in seen:
                seen.add(id(value))
                members = list(self._data_in(value))
                facts.append(len(members))
                pending += members
        return hash(tuple(facts))

    def _data_in(self, value: Any) -> Iterable[Any]:
        if isinstance(value, dict):
            return [*value, *value.values()]
        if isinstance(value, list | tuple | set | deque):
            return value
        is_users = not isinstance(value, type) and self._is_users(type(value))
        if isinstance(value, SimpleNamespace) or (is_users and isinstance(value, BaseModel)):
            return self._data_in(vars(value))
        if is_users and dataclasses.is_dataclass(value):
            return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        if isinstance(value, io.StringIO | io.BytesIO) and not value.closed:
            return [value.getvalue()]
        if isinstance(value, itertools.count):
            return [repr(value)]
        with suppress(TypeError, ValueError):  # An array has a buffer, and most objects have none.
            return [zlib.crc32(memoryview(value).tobytes())]
        is_collection = isinstance(value, Sized) and hasattr(value, "clear")
        return [id(value), len(value) if is_collection else 0]
