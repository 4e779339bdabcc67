"""Finds the items to forget in the trace, and says whose each key is."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Final

from wf_core.journal.keys import enclosing, label_of
from wf_core.journal.trace import LIST_CHANGED, RESULT, Row, digest_of_value
from wf_core.storage.browsing import result_in
from wf_core.storage.loops import ADMITTED, TracedLoop, declared_keys
from wf_core.storage.reader import StoredRun
from wf_core.values import MISSING, decode, look_up
from wf_core.values.paths import Parts

_SAMPLES: Final = 20
_MAX_KEY_DEPTH: Final = 4


class Owner(Enum):
    FORGOTTEN = auto()
    OTHER_ITEM = auto()
    # The workflow itself, or an item around a forgotten one.
    OUTSIDE = auto()


@dataclass(eq=False)
class Loop(TracedLoop):
    """All the visits to an inner loop count as one. `samples` has some items, with their index."""

    is_outermost: bool = True
    samples: dict[str, tuple[int, Any]] = field(default_factory=dict)

    def key_paths(self) -> set[Parts]:
        """A run of an earlier format does not say. There it is a field that gives each label."""
        if declared := {path for path in self.declared if path is not None}:
            return declared
        items = {label: item for label, (_, item) in self.samples.items()}
        return {
            path
            for path in _paths_in(next(iter(items.values()), None), ())
            if all(label_at(item, path) == label for label, item in items.items())
        }


def label_at(value: Any, path: Parts) -> str | None:
    key = look_up(value, path)
    return None if key is MISSING or key is None else label_of(key, secret=False)


def _paths_in(value: Any, path: Parts) -> Iterator[Parts]:
    yield path
    if isinstance(value, dict | list) and len(path) < _MAX_KEY_DEPTH:
        for name in value if isinstance(value, dict) else map(str, range(min(len(value), 10))):
            yield from _paths_in(look_up(value, [name]), (*path, name))


class Frames:
    """`forgotten` has the index of each item, by its frame. `around` has those that hold one."""

    def __init__(self, runs: Sequence[StoredRun], labels: Collection[str]) -> None:
        self._runs = runs
        self.outermost: dict[str, Loop] = {}
        self._inner: dict[str, Loop] = {}
        self.around: dict[str, int] = {}
        # The other items inside those.
        self._beside: set[str] = set()
        declared, found = declared_keys(runs), []
        for row in self._rows():
            if row.outcome == LIST_CHANGED:
                self._loop_of(row, declared).has_changed_list = True
            elif row.is_admission:
                loop, label = self._loop_of(row, declared), row.key.rpartition(":")[2]
                admitted = ADMITTED.decode(row.resolved_input)
                loop.note(row, admitted.index)
                # A row with too many cells has its number after what may be its key.
                if is_wanted := label.partition("+")[0] in labels:
                    found.append((loop, row.key, admitted.index))
                if (is_wanted or len(loop.samples) < _SAMPLES) and "+" not in label:
                    loop.samples[label] = admitted.index, decode(admitted.item)
        self.forgotten = {frame: index for loop, frame, index in found if loop.is_keyed}
        while self._add_derived():
            pass
        self._find_those_around()

    def _add_derived(self) -> bool:
        """A loop whose items are another's results has what a forgotten item has become there."""
        losing = {frame.rpartition(":")[0] for frame in self.forgotten} & self.outermost.keys()
        if not losing or len(self.outermost) == 1:
            return False
        own, others = set[str](), set[int]()
        for row in self._rows():
            if row.step_type == RESULT and row.frame_id.rpartition(":")[0] in losing:
                digest = digest_of_value(result_in(row))
                if row.frame_id in self.forgotten:
                    own.add(digest)
                else:
                    others.add(hash(digest))
        fed = {
            key
            for key, loop in self.outermost.items()
            if all(
                (digest := digest_of_value(item)) in own or hash(digest) in others
                for _, item in loop.samples.values()
            )
        }
        count, seen = len(self.forgotten), set[str]()
        for row in self._rows() if fed else ():
            if row.step_type == RESULT and row.frame_id in self.forgotten:
                seen.add(digest_of_value(result_in(row)))
            elif row.is_admission and row.key.rpartition(":")[0] in fed:
                admitted = ADMITTED.decode(row.resolved_input)
                digest = digest_of_value(decode(admitted.item))
                if digest in seen and hash(digest) not in others:
                    self.forgotten[row.key] = admitted.index
        return len(self.forgotten) > count

    @property
    def loops(self) -> list[Loop]:
        return [*self.outermost.values(), *self._inner.values()]

    def add_linked(self, indices: dict[str, set[int]]) -> None:
        """Add the items that have these indices in the loops with these keys."""
        for row in self._rows() if indices else ():
            if row.is_admission and (wanted := indices.get(row.key.rpartition(":")[0])):
                index = ADMITTED.decode(row.resolved_input).index
                self.forgotten |= {row.key: index} if index in wanted else {}
        if indices:
            self._find_those_around()

    def _find_those_around(self) -> None:
        inner = (
            frame for frame in self.forgotten if frame.rpartition(":")[0] not in self.outermost
        )
        starts = {f[:at] for f in inner for at, letter in enumerate(f) if letter == ":"}
        for row in self._rows() if starts else ():
            if not row.is_admission or enclosing(row.key, self.forgotten):
                continue
            if row.key in starts:
                self.around[row.key] = ADMITTED.decode(row.resolved_input).index
            elif enclosing(row.key, self.around):
                self._beside.add(row.key)

    def owner_of(self, key: str) -> Owner:
        if enclosing(key, self.forgotten):
            return Owner.FORGOTTEN
        if self.around and enclosing(key, self.around):
            return Owner.OTHER_ITEM if enclosing(key, self._beside) else Owner.OUTSIDE
        return Owner.OUTSIDE if enclosing(key, self.outermost) in ("", key) else Owner.OTHER_ITEM

    def _rows(self) -> Iterator[Row]:
        return (row for run in self._runs for row in run.trace())

    def _loop_of(self, row: Row, declared: dict[str, set[Parts | None]]) -> Loop:
        key, name = row.key.rpartition(":")[0], row.node_id
        is_inner = key not in self.outermost and bool(enclosing(row.frame_id, self.outermost))
        loops, known_as = (self._inner, name) if is_inner else (self.outermost, key)
        if known_as not in loops:
            loops[known_as] = Loop(key, name, declared.get(name, set()), is_outermost=not is_inner)
        return loops[known_as]
