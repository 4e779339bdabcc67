"""Sees whether the items of a loop change a variable around them, as by adding to a set.

What one such item does may depend on the items before it, so a resume replays those first.
"""

from __future__ import annotations

import io
import itertools
import queue
import time
import zlib
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from typing import Any, Final

from wf_core.identity.forms import COLLECTIONS, MAPPINGS
from wf_core.identity.libraries import attributes_of, is_plain_data, is_users
from wf_core.identity.reach import Purpose, Reach
from wf_core.values.annotations import is_record
from wf_core.values.notes import SCALARS

# Looking at large values takes at most this share of the loop's time.
_SHARE_OF_TIME: Final = 0.02


def changes_variables(body: Callable[..., Any]) -> bool:
    """Whether the code of a loop's body, or of its helpers, can change a variable around it."""
    reach = Reach(Purpose.VARIABLES)
    reach.add_callable(body)
    return bool(reach.changed)


def reads_what_it_changes(body: Callable[..., Any]) -> bool:
    """The same, but a list does not count if the code only appends to it."""
    reach = Reach(Purpose.VARIABLES)
    reach.add_callable(body)
    lists = {id(leaf.value) for leaf in reach.leaves if type(leaf.value) is list} - reach.looked_at
    return any(holder not in lists for holder, _ in reach.changed)


class WatchedVariables:
    """The variables that a loop's body and its helpers name. Those of handlers are left out."""

    def __init__(self, body: Callable[..., Any]) -> None:
        reach = Reach(Purpose.VARIABLES)
        reach.add_callable(body)
        self._steps = reach.probes
        self._values = [(leaf, _state_of(leaf.value)) for leaf in reach.leaves]
        self._next_look = 0.0

    def changed(self, *, may_skip: bool) -> str | None:
        """The name of one that has changed. `may_skip` says that it will be asked again."""
        began = time.monotonic()
        if may_skip and began < self._next_look:
            return None
        assigned = (found for found, read in self._steps if read() is not found.value)
        altered = (found for found, state in self._values if _state_of(found.value) != state)
        found = next(itertools.chain(assigned, altered), None)
        self._next_look = began + (time.monotonic() - began) / _SHARE_OF_TIME
        return None if found is None else found.name


def _state_of(value: Any) -> int:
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
            members = list(_data_in(value))
            facts.append(len(members))
            pending += members
    return hash(tuple(facts))


def _data_in(value: Any) -> Iterable[Any]:
    if isinstance(value, MAPPINGS):
        return [*value, *value.values()]
    if isinstance(value, COLLECTIONS):
        return value
    if is_plain_data(value) and (not is_record(value) or is_users(type(value), "")):
        return attributes_of(value).values()
    if isinstance(value, itertools.count):
        return [repr(value)]
    if isinstance(value, queue.Queue | queue.SimpleQueue):
        return [value.qsize()]
    with suppress(TypeError, ValueError, OSError):  # Most objects are neither a file nor an array.
        return [
            value.tell()
            if isinstance(value, io.IOBase)
            else zlib.crc32(memoryview(value).tobytes())
        ]
    is_collection = isinstance(value, Sized) and hasattr(value, "clear")
    return [id(value), len(value) if is_collection else 0]
