"""Tracks the calls that `@node(undoes=…)` reverses, so that a retry goes back to before them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from wf_core.bodies.awaits import Branch
from wf_core.bodies.scope import Line, at_line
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
    leave_cache: Callable[[], None]
    # If an item of a loop made it: that item's log, and the call as that log has it.
    inner: tuple[UndoLog, Undoable] | None = None


@dataclass(frozen=True)
class Undo:
    """A call that reverses one of `callee`. `values` are the text and numbers in its arguments."""

    callee: Callee
    values: frozenset[Hashable]
    key: str
    line: Line


class UndoLog:
    """The calls of one body that can be undone, and those that have been."""

    def __init__(self, visits: Sequence[Visit]) -> None:
        self._visits = visits
        self._undoing_keys: list[str] = []
        self.open: dict[Undoable, None] = {}
        self._undone: list[Undoable] = []
        # The undos that could mean several calls, with those calls.
        self._doubts: list[tuple[Undo, dict[Undoable, None]]] = []
        # The open calls of a handler by each of their values, and all of them under None.
        self._by_value: dict[tuple[Callee, Hashable], dict[Undoable, None]] = defaultdict(dict)

    def add(self, call: Undoable) -> None:
        self.open[call] = None
        for value in (*call.values, None):
            self._by_value[call.callee, value][call] = None

    def undo(self, undo: Undo) -> list[Undoable] | None:
        """Mark the call that is meant, and give each that may be. None if this body made none.

        That is the one open call which has all the values that the undo shares with any.
        """
        candidates = self._candidates(undo)
        if candidates is None:
            return None
        self._undoing_keys.append(undo.key)
        if candidates:
            self._doubts.append((undo, dict.fromkeys(candidates)))
            self._settle_doubts()
        return candidates

    def _candidates(self, undo: Undo) -> list[Undoable] | None:
        found = (self._by_value.get((undo.callee, value)) for value in undo.values)
        groups = sorted(filter(None, found), key=len)
        shared = {value for value in undo.values if (undo.callee, value) in self._by_value}
        matches = [call for call in groups[0] if shared <= call.values] if groups else []
        undone = (call for call in self._undone if call.callee is undo.callee)
        if shared and not matches and any(shared <= call.values for call in undone):
            return []  # It repeats an earlier undo.
        if shared:
            return matches or list({call: None for group in groups for call in group})
        return list(self._by_value.get((undo.callee, None), ())) or None

    def _settle_doubts(self) -> None:
        """Some undos that can only mean as many calls have undone all those, in whatever order."""
        _, latest = self._doubts[-1]
        alike = [each for each in self._doubts if each[1].keys() <= latest.keys()]
        if len(alike) < len(latest):
            return
        for call in list(latest):
            for value in (*call.values, None):
                del self._by_value[call.callee, value][call]
            del self.open[call]
            self._undone.append(call)
        doubts, self._doubts = self._doubts, []
        for undo, calls in doubts:
            if still_open := {call: None for call in calls if call in self.open}:
                self._doubts.append((undo, still_open))
                self._settle_doubts()

    def refusal(self) -> str:
        """Why the body cannot be retried. Empty if it can."""
        if not self._doubts:
            return ""
        undo, calls = self._doubts[0]
        return at_line(
            undo.line,
            f"this undid one of {len(calls)} calls of {undo.callee.name}(), and its arguments do "
            "not say which. A retry could use a result that no longer exists, or make a call "
            "twice. Undo the others yourself, and restart the item or start over. So that this "
            "does not happen again, pass the undo a value that only its call has, such as its "
            "result.",
        )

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
