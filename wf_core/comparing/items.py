"""Reads a run's trace once, and keeps a few numbers for each item of its outermost loops.

Values are kept only as hashes and as row numbers, so that a million items fit in memory.
"""

from __future__ import annotations

from array import array
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, Final

from wf_core.comparing.numbering import Numbering
from wf_core.journal.keys import enclosing
from wf_core.journal.progress import RunStatus
from wf_core.journal.trace import LIST_CHANGED, NO_DIGEST, REMOVED, RESULT, Row, digest_of_value
from wf_core.storage.browsing import Filter, Trace, failures_in, result_in
from wf_core.storage.loops import ADMITTED, TracedLoop, declared_keys
from wf_core.storage.reader import StoredRun
from wf_core.values import decode

NO_ROW: Final = -1
# A field has few values if it has at most so many, none of which is longer text than this.
FEW_VALUES: Final = 12
_MAX_TEXT: Final = 60
_MAX_FIELDS: Final = 40


# A question's kind, and a digest of what it shows.
Asked = tuple[str, str]


class State(IntEnum):
    """`OPEN` is also that of an item whose result cannot be compared."""

    OPEN = 0
    DONE = 1
    FAILED = 2
    REMOVED = 3


class Codes:
    """Gives each value of a field a number from 1, for both runs, while the field has few."""

    def __init__(self) -> None:
        self.values: dict[str, dict[tuple[type, Any], int] | None] = {}

    def of(self, name: str, value: Any) -> int:
        """0 if the field has many values."""
        if name not in self.values and len(self.values) < _MAX_FIELDS:
            self.values[name] = {}
        known = self.values.get(name)
        if known is None:
            return 0
        kind = type(value)
        if kind is not list and kind is not dict and (kind is not str or len(value) <= _MAX_TEXT):
            code = known.setdefault((kind, value), len(known) + 1)
            if code <= FEW_VALUES:
                return code
        self.values[name] = None
        return 0


def fields_in(value: Any) -> Iterator[tuple[str, Any]]:
    """Its fields, and those of its objects. A value that is no object has one, with no name."""
    if type(value) is not dict:
        yield "", value
        return
    for name, member in value.items():
        if type(member) is dict and member:
            yield from ((f"{name}.{inner}", each) for inner, each in member.items())
        else:
            yield name, member


class Items:
    """The arrays have one element for each item, in the order in which the items first began.

    `runs` are the runs that this one carries on, and then itself.
    """

    def __init__(self, runs: Sequence[StoredRun], codes: Codes, *, keeps_questions: bool) -> None:
        self.runs = runs
        self.loops: dict[str, TracedLoop] = {}
        self.of_loop = defaultdict[str, "array[int]"](lambda: array("i"))
        self.labels, self.values, self.results = array("q"), array("q"), array("q")
        self.item_rows, self.result_rows = array("i"), array("i")
        self.states = bytearray()
        # The code of each item's value of a field. An array may end before the last item.
        self.fields = defaultdict[str, bytearray](bytearray)
        # By an item's position: the row of each of its questions that has a draft.
        self.questions: dict[int, dict[Asked, int]] = {}
        self._keeps_questions = keeps_questions
        self._codes = codes
        self._declared = declared_keys(runs)
        # By the hash of an item's frame.
        self._positions = Numbering()
        # For the open items of a document: a hash of what each of their steps has written.
        self._written = defaultdict[int, dict[str, int]](dict)
        self.trace = Trace(runs)
        self._read()

    @property
    def is_whole(self) -> bool:
        return self.runs[-1].head.status == RunStatus.COMPLETED

    def positions_in(self, loops: Iterable[str]) -> Sequence[int]:
        every = (position for key in loops for position in self.of_loop[key])
        return array("i", (at for at in every if self.states[at] != State.REMOVED))

    def position_around(self, key: str) -> tuple[int | None, str]:
        """The position of the item that a key is inside, and the rest of the key."""
        loop = enclosing(key, self.loops)
        label, _, rest = key[len(loop) + 1 :].partition(":")
        return self._positions.get(hash(f"{loop}:{label}")), rest

    def let_go(self) -> None:
        """Free what only finding an item by its key needs."""
        self._positions = Numbering()

    def _read(self) -> None:
        positions = self._positions
        for number, row in enumerate(self.trace.every_row()):
            if row.step_type == RESULT:
                if (position := positions.get(hash(row.frame_id))) is not None:
                    self._end(position, number, row, None)
                continue
            if row.is_admission:
                self._admit(number, row)
            elif row.next_node_id is not None:
                self._take_step_of_document(number, row)
            elif row.outcome == REMOVED and (position := positions.get(hash(row.key))) is not None:
                self.states[position] = State.REMOVED
            elif row.outcome == LIST_CHANGED and row.key.rpartition(":")[0] in self.loops:
                self.loops[row.key.rpartition(":")[0]].has_changed_list = True
            if row.question is not None and self._keeps_questions:
                self._note_question(number, row)
        for _, failure in failures_in(self.runs, Filter()):
            position, rest = self.position_around(failure.frame_id)
            if position is not None and not (rest and failure.handled):
                self.states[position] = State.FAILED
        if self.is_whole and (names := self.runs[-1].head.progress.loops):
            # An edit may have taken a loop away.
            self.loops = {key: loop for key, loop in self.loops.items() if loop.name in names}

    def _admit(self, number: int, row: Row) -> None:
        key, _, label = row.key.rpartition(":")
        loop = self.loops.get(key)
        if loop is None:
            if enclosing(row.frame_id, self.loops):
                return
            declared = self._declared.get(row.node_id, set())
            loop = self.loops[key] = TracedLoop(key, row.node_id, declared)
        admitted = ADMITTED.decode(row.resolved_input)
        if not loop.has_text_label:
            loop.note(row, admitted.index)
        value = hash(self._whole_of(row) or digest_of_value(decode(admitted.item)))
        position = self._positions.add(hash(row.key))
        if position < len(self.states):
            self.states[position], self.values[position] = State.OPEN, value
            self.item_rows[position], self.result_rows[position] = number, NO_ROW
            self._written.pop(position, None)
            self.questions.pop(position, None)
            return
        self.of_loop[key].append(position)
        self.states.append(State.OPEN)
        # A row with too many cells has its number after what may be its key.
        self.labels.append(hash(label.partition("+")[0] or label))
        self.values.append(value)
        self.results.append(0)
        self.item_rows.append(number)
        self.result_rows.append(NO_ROW)

    def _take_step_of_document(self, number: int, row: Row) -> None:
        """Its item returns nothing. What its steps write stands for that, or else its last one."""
        position = self._positions.get(hash(row.frame_id))
        if position is None:
            return
        written = self._written[position]
        if row.buffered:
            written[row.key] = hash(digest_of_value(result_in(row)))
        if row.buffered or (not written and len(row.output) > len(b"{}")):
            self._end(position, number, row, sum(written.values()) if written else None)
            self.states[position] = State.OPEN
        if row.next_node_id == self.loops[row.frame_id.rpartition(":")[0]].name:
            self.states[position] = State.DONE
            del self._written[position]

    def _end(self, position: int, number: int, row: Row, written: int | None) -> None:
        value, whole = result_in(row), self._whole_of(row)
        self.states[position] = State.OPEN if whole == NO_DIGEST else State.DONE
        self.results[position] = hash(
            whole or digest_of_value(value) if written is None else written
        )
        if self.result_rows[position] != NO_ROW:
            for codes in self.fields.values():
                codes[position : position + 1] = bytes(position < len(codes))
        self.result_rows[position] = number
        for name, member in fields_in(value):
            if code := self._codes.of(name, member):
                codes = self.fields[name]
                if position >= len(codes):
                    codes.extend(bytes(len(self.states) + 1024 - len(codes)))
                codes[position] = code

    def _whole_of(self, row: Row) -> str:
        run = self.runs[-1]
        if row.whole in ("", NO_DIGEST) or not run.head.is_encrypted:
            return row.whole
        return run.decrypt(b64decode(row.whole)).decode()

    def _note_question(self, number: int, row: Row) -> None:
        assert row.question is not None
        position, _ = self.position_around(row.key)
        if position is not None and bytes(row.question.draft) != b"null" and row.error is None:
            shown = digest_of_value(decode(row.resolved_input))
            self.questions.setdefault(position, {})[row.question.kind, shown] = number
