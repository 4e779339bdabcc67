"""Tracks the calls that `@node(undoes=…)` reverses, so that a retry goes back to before them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from wf_core.bodies.branches import Branch
from wf_core.handlers.callees import Callee

# One await of a body: when it began, its key and its branch.
Visit = tuple[int, str, Branch]


@dataclass(eq=False)
class Undoable:
    """A call that can be undone. `values` are the text and numbers in its arguments and result."""

    callee: Callee
    values: frozenset[Hashable]
    time: int
    branch: Branch
    # Its own key, and others to go back on that its body's visits do not have.
    keys: list[str] = field(default_factory=list)

    def keys_since(self, visits: Sequence[Visit]) -> list[str]:
        """Its keys, and those of the later awaits that may depend on it."""
        later = (key for time, key, by in visits if time > self.time and self._leads_to(by))
        return [*self.keys, *later]

    def _leads_to(self, branch: Branch) -> bool:
        return branch.follows(self.branch, self.time)


class UndoLog:
    """The calls of one body that can be undone, and those that have been."""

    def __init__(self) -> None:
        self.open: dict[Undoable, None] = {}
        self.undone: list[Undoable] = []
        # The open calls of a handler by each of their values, and all of them under None.
        self._by_value: dict[tuple[Callee, Hashable], dict[Undoable, None]] = defaultdict(dict)

    def add(self, call: Undoable) -> None:
        self.open[call] = None
        for value in (*call.values, None):
            self._by_value[call.callee, value][call] = None

    def undo(self, callee: Callee, values: frozenset[Hashable], key: str, branch: Branch) -> bool:
        """Mark the call that shares most values with the undoing call, or else the latest.

        False if the body has no open call of that handler.
        """
        sharing = filter(
            None, (self._by_value.get((callee, value)) for value in sorted(values, key=repr))
        )
        groups = list(sharing) or [self._by_value[callee, None]]
        fewest = min(map(len, groups))
        candidates = [call for group in groups if len(group) == fewest for call in group]
        if not candidates:
            return False
        call = max(candidates, key=lambda c: (len(c.values & values), c.branch is branch, c.time))
        for value in (*call.values, None):
            del self._by_value[callee, value][call]
        del self.open[call]
        call.keys.append(key)
        self.undone.append(call)
        return True


def values_in(converted: Any) -> frozenset[Hashable]:
    return frozenset(_leaves(converted))


def _leaves(value: Any) -> Iterator[Hashable]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)
    elif value is not None and not isinstance(value, bool):
        yield value
