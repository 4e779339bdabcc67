"""Tracks the calls that `@node(undoes=…)` reverses, so that a retry goes back to before them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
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
    key: str
    # If an item of a loop made it: that item's log, and the call as that log has it.
    inner: tuple[UndoLog, Undoable] | None = None


class UndoLog:
    """The calls of one body that can be undone, and those that have been."""

    def __init__(self, visits: Sequence[Visit]) -> None:
        self._visits = visits
        self._undoing_keys: list[str] = []
        self.open: dict[Undoable, None] = {}
        self._undone: list[Undoable] = []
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
        self._undoing_keys.append(key)
        self._undone.append(call)
        return True

    def keys_to_redo(self) -> list[str]:
        """The undone calls, and what may depend on them. A call that still holds is left alone."""
        still_holding = {call.key for call in self.open}
        keys = [*self._keys_since(self._undone), *self._undoing_keys]
        return [key for key in keys if key not in still_holding]

    def _keys_since(self, calls: Sequence[Undoable]) -> Iterator[str]:
        by_log: defaultdict[UndoLog, list[Undoable]] = defaultdict(list)
        # For each branch, the time of the first of these calls in it or in a branch below it.
        first: dict[Branch, int] = {}
        for call in calls:
            yield call.key
            if call.inner is not None:
                by_log[call.inner[0]].append(call.inner[1])
            for branch in call.branch.ancestry():
                first[branch] = min(call.time, first.get(branch, call.time))
        for log, inner_calls in by_log.items():
            yield from log._keys_since(inner_calls)
        for time, key, by in self._visits:
            # An await follows from what its branch did before it, and from what each branch above
            # did before it started the one below.
            branches = by.ancestry()
            before = [time, *(branch.began_at for branch in branches[:-1])]
            if any(first.get(b, limit) < limit for b, limit in zip(branches, before, strict=True)):
                yield key


def values_in(converted: Any) -> frozenset[Hashable]:
    return frozenset(_leaves(converted))


def _leaves(value: Any) -> Iterator[Hashable]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _leaves(member)
    elif value is not None and not isinstance(value, bool):
        yield value
