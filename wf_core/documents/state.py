"""A document's state: what each frame sees of it, how it is written, and which writes conflict."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

from msgspec import Raw, Struct

from wf_core.documents.compiled import BoundStep
from wf_core.documents.reducers import SET_UNION, Changes, Members, Owned
from wf_core.documents.writes import Target, Write
from wf_core.errors import RuleError
from wf_core.journal.trace import Row
from wf_core.machine.frames import Frame
from wf_core.values import MISSING, Json, encode, look_up
from wf_core.values.conversion import to_json
from wf_core.values.hidden import hidden_texts, without
from wf_core.values.paths import format_path, overlap
from wf_core.values.schemas import EVERY


class State:
    """A workflow's committed state. A write lands at once."""

    __slots__ = ("_inherited_from", "_owned", "_sets", "values")

    def __init__(self, values: Json) -> None:
        self.values = values
        self._owned = Owned()
        self._inherited_from: dict[str, State] = {}
        # What its `set_union` fields hold, so that each item that inherits one need not find out.
        self._sets: dict[Target, Members] = {}

    def read(self, field: str) -> Any:
        return self.values.get(field, MISSING)

    def holder_of(self, _field: str) -> State:
        return self

    def inherit(self, field: str, outer: State) -> None:
        """Start from the value of a state that does not change while this one lives."""
        if field in outer.values:
            self.values[field] = outer.values[field]
            self._inherited_from[field] = outer

    def apply(self, writes: Sequence[Write]) -> None:
        """Reduce the writes into the state, all or none."""
        changes = Changes()
        unchecked: dict[Target, None] = {}
        try:
            for target, value in writes:
                self._reduce(target, value, changes)
                if target.whole is not None:
                    unchecked[target] = None
            for target in unchecked:
                self._check(target, changes)
        except RuleError:
            changes.undo()
            self._owned, self._sets = Owned(), {}
            raise

    def _reduce(self, target: Target, value: Any, changes: Changes) -> None:
        holder, owned, name = self.values, self._owned, target.field
        try:
            for inner in target.parts[1:]:
                owned = owned[name]
                changes.put(holder, name, owned.claim_to_write(holder.get(name), inner))
                holder, name = holder[name], inner
            if target.reducer is SET_UNION and target.field in self._inherited_from:
                sets = self._inherited_from[target.field]._sets
                owned[name].outer = sets.setdefault(target, Members())
            reduced = target.reducer.reduce(holder.get(name), value, owned[name], changes)
        except RuleError as error:
            refusal = target.refusal(error)
            refusal.hidden_texts = hidden_texts(
                [value, holder.get(name)], tuple((EVERY, *p) for p in target.hidden)
            )
            raise refusal from error.__cause__
        changes.put(holder, name, reduced)

    def _check(self, target: Target, changes: Changes) -> None:
        if target.reducer.custom:
            holder, name = look_up(self.values, target.parts[:-1]), target.parts[-1]
            if isinstance(holder, dict) and name in holder:
                changes.put(holder, name, to_json(holder[name], target.name))
        if target.whole and (value := look_up(self.values, target.whole[0])) is not MISSING:
            target.whole[1].check(value, format_path(("state", *target.whole[0])))


class Overlay(Struct, eq=False):
    """An item's or a branch's writes, over a parent that does not change while it lives.

    They are only listed. A field is reduced when the frame reads it, or when its schema must see
    the reduced value.
    """

    _parent: State | Overlay
    writes: list[Write] = []
    _view: State | None = None
    # Those of the first `_sorted` writes that are not reduced yet, by their field.
    _unreduced: dict[str, list[Write]] = {}
    _sorted: int = 0

    def read(self, field: str) -> Any:
        return self.holder_of(field).read(field)

    def holder_of(self, field: str) -> State:
        """The state that has the field's current value."""
        if self._sorted < len(self.writes):
            self._sort(self.writes[self._sorted :])
            self._sorted = len(self.writes)
        if field in self._unreduced:
            self._reduce(self._unreduced[field])
            del self._unreduced[field]
        if self._view is not None and field in self._view.values:
            return self._view
        return self._parent.holder_of(field)

    def _sort(self, writes: Iterable[Write]) -> None:
        for write in writes:
            self._unreduced.setdefault(write[0].field, []).append(write)

    def apply(self, writes: Sequence[Write]) -> None:
        """Keep the writes, all or none."""
        for target, _ in writes:
            if target.whole is not None and not target.reducer.custom:
                self._check_whole(writes)
                break
        self.writes += writes

    def _check_whole(self, writes: Sequence[Write]) -> None:
        fields = {target.field for target, _ in writes if target.whole is not None}
        for field in fields:
            self.read(field)
        self._reduce([write for write in writes if write[0].field in fields])
        self._sort(write for write in writes if write[0].field not in fields)
        self._sorted += len(writes)

    def _reduce(self, writes: Sequence[Write]) -> None:
        if not writes:
            return
        if self._view is None:
            self._view = State({})
        for field in {target.field for target, _ in writes}:
            if field not in self._view.values:
                self._view.inherit(field, self._parent.holder_of(field))
        self._view.apply(writes)


# The rule for siblings' writes: which of them can be merged, and which conflict.


class SiblingWrites:
    """Tracks which siblings have written which paths, in order to find conflicts.

    `describe` names two siblings in a message. Writes to `dropped_scopes` never reach the barrier.
    """

    __slots__ = ("_by_field", "_describe", "_dropped_scopes", "_writers")

    def __init__(
        self, describe: Callable[[int, int], str], dropped_scopes: tuple[str, ...] = ()
    ) -> None:
        self._describe = describe
        self._dropped_scopes = dropped_scopes
        # Two different writers of a path are enough to conflict with any third sibling.
        self._writers: dict[Target, list[int]] = {}
        self._by_field: dict[str, list[Target]] = {}

    def add(self, sibling: int, writes: Iterable[Write]) -> None:
        """Note what a sibling writes. Raises `RuleError` if that conflicts with another's."""
        for target, _ in writes:
            writers = self._writers.get(target)
            if writers is None:
                if target.scope in self._dropped_scopes:
                    continue
                writers = self._writers[target] = []
                self._by_field.setdefault(target.field, []).append(target)
            if len(writers) < 2 and sibling not in writers:
                self._check(sibling, target)
                writers.append(sibling)

    def _check(self, sibling: int, target: Target) -> None:
        writers = self._writers[target]
        if writers and not target.reducer.mergeable:
            raise RuleError(
                f"{self._describe(*sorted((writers[0], sibling)))} both write {target.name}, which "
                "needs a mergeable reducer. Give it one (such as wf.std.append), or mark it "
                '"scope: item" if it only passes values within an item.'
            )
        for other in self._by_field[target.field]:
            if other is target or not overlap(other.parts, target.parts):
                continue
            others = [writer for writer in self._writers[other] if writer != sibling]
            if others:
                pair = (others[0], other.name), (sibling, target.name)
                (first, one), (second, two) = sorted(pair)
                raise RuleError(
                    f"{self._describe(first, second)} write {one} and {two}, which overlap. "
                    "Write to separate paths, or to one path that has a mergeable reducer."
                )


_NO_STATE: Final = State({})


class GraphFrame(Frame):
    """A frame with all that a document's paths can read."""

    state: State | Overlay = _NO_STATE
    # What an item or a branch has written, which waits for its barrier.
    pending_writes: Sequence[Write] = ()
    input: Json | Any = None
    # How many subgraphs it is inside.
    depth: int = 0
    answered_by: str | None = None
    answered_at: str | None = None
    # Set where a conflict with a sibling is sure to fail the run, and so is reported at once.
    sibling_writes: SiblingWrites | None = None

    def branch_off(self, parent: GraphFrame, seen: State | Overlay) -> None:
        """Make this an item or a branch of `parent`, whose writes go on top of `seen`."""
        self.state = overlay = Overlay(seen)
        self.pending_writes = overlay.writes
        self.input, self.depth = parent.input, parent.depth
        self.answered_by, self.answered_at = parent.answered_by, parent.answered_at

    def write(self, step: BoundStep, output: Any, row: Row | None) -> None:
        """Write an output that fits its step's schema to the state, and show that in `row`."""
        writes = step.outputs.writes(output)
        self.state.apply(writes)
        if row is None:
            return
        if type(self.state) is State:
            row.state_changes = _changes(writes)
        else:
            row.buffered = step.outputs.names

    def commit_barrier(self, writes: list[Write], row: Row) -> None:
        """Write what this frame's items or branches have written, and show that in `row`."""
        self.state.apply(writes)
        targets = dict.fromkeys(target for target, _ in writes)
        if isinstance(self.state, State):
            values = self.state.values
            row.state_changes = _changes([(t, look_up(values, t.parts)) for t in targets])
        else:
            row.buffered = tuple(target.name for target in targets)


def _changes(writes: Sequence[Write]) -> Raw:
    return Raw(encode({t.name: without(v, t.hidden) for t, v in writes if () not in t.hidden}))
