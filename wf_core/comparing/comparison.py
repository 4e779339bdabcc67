"""Matches the items of two runs, sorts them into groups, and lists a group."""

from __future__ import annotations

import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from typing import Any, Final

from msgspec import Struct

from wf_core.comparing.drafts import draft_scores, open_drafts
from wf_core.comparing.items import NO_ROW, Codes, Items, State, fields_in
from wf_core.comparing.numbering import Numbering
from wf_core.comparing.report import (
    GROUPS,
    Change,
    FieldTable,
    Report,
    RunFacts,
    VersionChange,
    range_of_share,
)
from wf_core.journal.keys import key_in, label_of
from wf_core.storage.browsing import Trace, result_in
from wf_core.storage.loops import declared_keys
from wf_core.storage.reader import StoredRun
from wf_core.values import MISSING, Json, decode, encode_sorted, look_up

ITEM_FIELDS: Final = ("group", "loop", "key", "frame_id", "item", "earlier", "later", "fields")

_NO_ITEM: Final = -1
# For each item: the rows of its admission and its result in the earlier run, and in the later one.
_ROWS_PER_ITEM: Final = 4
_ITEMS_AT_ONCE: Final = 20_000
_BY_STATES: Final = {
    (State.DONE, State.FAILED): "failed",
    (State.FAILED, State.DONE): "fixed",
    (State.FAILED, State.FAILED): "still_failed",
}

Runs = Sequence[StoredRun]


class Comparison(Struct):
    """It holds no item's value, so it is small enough to keep. `entries` reads those again.

    `keyed` has the keys of the loops, in either run, whose items were matched by their keys.
    `has_strays` says that a run lists items which it no longer has.
    """

    report: Report
    rows: dict[str, bytes]
    keyed: set[str]
    has_strays: bool

    def entries(
        self, earlier: Runs, later: Runs, group: str, start: int = 0, count: int | None = None
    ) -> Iterator[Json]:
        """Some items of a group, each with the `ITEM_FIELDS`."""
        numbers = memoryview(self.rows[group]).cast("i")[start * _ROWS_PER_ITEM :]
        numbers = numbers if count is None else numbers[: count * _ROWS_PER_ITEM]
        traces, keys = (Trace(earlier), Trace(later)), declared_keys([*earlier, *later])
        for at in range(0, len(numbers), step := _ITEMS_AT_ONCE * _ROWS_PER_ITEM):
            columns = [numbers[at + n : at + step : _ROWS_PER_ITEM] for n in range(_ROWS_PER_ITEM)]
            first, second = (
                trace.rows_at({*columns[2 * side], *columns[2 * side + 1]} - {NO_ROW})
                for side, trace in enumerate(traces)
            )
            for item, result, later_item, later_result in zip(*columns, strict=True):
                admission = second.get(later_item) or first[item]
                loop, _, label = admission.key.rpartition(":")
                value = decode(admission.resolved_input).get("item")
                paths = keys.get(admission.node_id, ())
                key = _key_of(value, label, paths) if loop in self.keyed else value
                results = first.get(result), second.get(later_result)
                values = [None if row is None else result_in(row) for row in results]
                fields = _changed_fields(*values) if group == "changed" else []
                yield dict(
                    zip(
                        ITEM_FIELDS,
                        (group, admission.node_id, key, admission.key, value, *values, fields),
                        strict=True,
                    )
                )


def _key_of(item: Any, label: str, paths: Any) -> Any:
    """The key as the item has it. If that is not shown, it is as far as the label has it."""
    for path in paths:
        key = MISSING if path is None else look_up(item, path)
        if key is not MISSING and label_of(key, secret=False) == label:
            return key
    return key_in(label)


def _changed_fields(earlier: Any, later: Any) -> list[str]:
    before, after = (
        {name: encode_sorted(each) for name, each in fields_in(value)} for value in (earlier, later)
    )
    return [name for name in {**after, **before} if before.get(name) != after.get(name)]


def compare(earlier_runs: Runs, later_runs: Runs) -> Comparison:
    """Each side is the runs that one carries on, and then that run."""
    codes = Codes()
    earlier = Items(earlier_runs, codes, keeps_questions=True)
    earlier.let_go()
    later = Items(later_runs, codes, keeps_questions=bool(earlier.questions))
    still_open = open_drafts(later) if earlier.questions else {}
    later.let_go()
    matching = _Matching(earlier, later)
    counts = {name: len(rows) // _ROWS_PER_ITEM for name, rows in matching.rows.items()}
    total, facts = counts["same"] + counts["changed"], [_facts_of(earlier), _facts_of(later)]
    has_strays = any(
        each.is_whole and 0 < each.runs[-1].head.progress.items < found.items
        for each, found in zip((earlier, later), facts, strict=True)
    )
    report = Report(
        **counts,
        changed_share=counts["changed"] / total if total else None,
        changed_range=range_of_share(counts["changed"], total) if total else None,
        earlier=facts[0],
        later=facts[1],
        fields=list(_field_tables(matching, codes)),
        drafts=draft_scores(earlier, later, still_open, matching.partners),
        versions=_version_changes(earlier_runs, later_runs),
        notes=list(_notes(matching, has_strays=has_strays)),
    )
    rows = {name: matching.rows.pop(name).tobytes() for name in GROUPS}
    return Comparison(report, rows, matching.keyed, has_strays)


class _Matching:
    def __init__(self, earlier: Items, later: Items) -> None:
        self.earlier, self.later = earlier, later
        self.rows = {name: array("i") for name in GROUPS}
        self.keyed: set[str] = set()
        self.by_value: set[str] = set()
        # The later position of each earlier item.
        self.partners = array("i", [_NO_ITEM]) * len(earlier.states)
        for first, second in self._pairs_of_loops():
            self._match(first, second)

    def _pairs_of_loops(self) -> list[tuple[list[str], list[str]]]:
        """The visits to a loop count as one. If each run has one more loop, that was renamed."""
        earlier, later = _visits_of(self.earlier), _visits_of(self.later)
        gone, new = ([k for k in a if k not in b] for a, b in ((earlier, later), (later, earlier)))
        if len(gone) == len(new) == 1:
            earlier[new[0]] = earlier.pop(gone[0])
        return [(earlier.get(name, []), later.get(name, [])) for name in later | earlier]

    def _match(self, first: list[str], second: list[str]) -> None:
        earlier, later = self.earlier, self.later
        loops = [*map(earlier.loops.__getitem__, first), *map(later.loops.__getitem__, second)]
        positions, others = earlier.positions_in(first), later.positions_in(second)
        partners = array("i", [_NO_ITEM]) * len(later.states)
        if not all(loop.is_keyed for loop in loops):
            self.by_value.update(loop.name for loop in loops)
            self._pair(positions, others, partners, lambda items, at: items.values[at])
        else:
            self.keyed.update(loop.key for loop in loops)
            if max(len(first), len(second)) > 1:  # Each visit may have the same keys.
                self._pair(positions, others, partners, lambda i, at: i.labels[at] ^ i.values[at])
            self._pair(positions, others, partners, lambda items, at: items.labels[at])
        for other in others:
            if (position := partners[other]) != _NO_ITEM:
                self._add(self._group_of(position, other), position, other)
            elif earlier.is_whole:
                self._add("new", _NO_ITEM, other)
        for position in positions if later.is_whole else ():
            if self.partners[position] == _NO_ITEM:
                self._add("gone", position, _NO_ITEM)

    def _pair(
        self,
        positions: Sequence[int],
        others: Sequence[int],
        partners: MutableSequence[int],
        name_of: Callable[[Items, int], int],
    ) -> None:
        """Items with one name are paired in their order: each leads to the next such one."""
        names, firsts = Numbering(), array("i", [_NO_ITEM]) * len(positions)
        following: dict[int, int] = {}
        for position in (at for at in reversed(positions) if self.partners[at] == _NO_ITEM):
            name = names.add(name_of(self.earlier, position))
            if firsts[name] != _NO_ITEM:
                following[position] = firsts[name]
            firsts[name] = position
        for other in (at for at in others if partners[at] == _NO_ITEM):
            known = names.get(name_of(self.later, other))
            if known is not None and (position := firsts[known]) != _NO_ITEM:
                firsts[known] = following.pop(position, _NO_ITEM)
                self.partners[position], partners[other] = other, position

    def _group_of(self, position: int, other: int) -> str:
        states: Any = self.earlier.states[position], self.later.states[other]
        if states != (State.DONE, State.DONE):
            return _BY_STATES.get(states, "unknown")
        return "same" if self.earlier.results[position] == self.later.results[other] else "changed"

    def _add(self, group: str, position: int, other: int) -> None:
        rows = self.rows[group]
        for items, at in ((self.earlier, position), (self.later, other)):
            if at == _NO_ITEM:
                rows.extend((NO_ROW, NO_ROW))
            else:
                has_failed = items.states[at] == State.FAILED
                rows.extend((items.item_rows[at], NO_ROW if has_failed else items.result_rows[at]))


def _visits_of(items: Items) -> dict[str, list[str]]:
    visits: dict[str, list[str]] = {}
    for key in items.loops:
        visits.setdefault(re.sub(r"#\d+", "", key), []).append(key)
    return visits


def _facts_of(items: Items) -> RunFacts:
    head = items.runs[-1].head
    count = len(items.positions_in(items.loops))
    status = "sampled" if head.forecast else str(head.status)
    return RunFacts(head.run_id, status, count, head.progress.cost, head.progress.unpriced)


def _field_tables(matching: _Matching, codes: Codes) -> Iterator[FieldTable]:
    """Of the fields with few values in which some item has changed."""
    earlier, later = matching.earlier, matching.later
    positions = array("i")
    for position, other in enumerate(matching.partners):
        if other != _NO_ITEM and earlier.states[position] == later.states[other] == State.DONE:
            positions.append(position)
    others = array("i", map(matching.partners.__getitem__, positions))
    for name, known in codes.values.items():
        if known is None:
            continue
        before, after = (
            each.fields[name].ljust(len(each.states), b"\0") for each in (earlier, later)
        )
        counts = Counter(
            zip(map(before.__getitem__, positions), map(after.__getitem__, others), strict=True)
        )
        values = [None, *(value for _, value in known)]
        if any(one != other for one, other in counts):
            ordered = sorted(counts, key=lambda pair: (pair[0] == pair[1], -counts[pair]))
            yield FieldTable(
                name,
                [
                    Change(values[a], values[b], counts[a, b], bool(a), bool(b))
                    for a, b in ordered
                    if a or b
                ],
            )


def _version_changes(earlier: Runs, later: Runs) -> list[VersionChange]:
    before, after = (
        {name: version for run in runs for name, version in run.summary().versions.items()}
        for runs in (earlier, later)
    )
    names = sorted({*before, *after}) if before and after else ()
    changes = (VersionChange(name, before.get(name), after.get(name)) for name in names)
    return [each for each in changes if (each.earlier or "") != (each.later or "")]


def _notes(matching: _Matching, *, has_strays: bool) -> Iterator[str]:
    for name, items, group in (
        ("earlier", matching.earlier, "new"),
        ("later", matching.later, "gone"),
    ):
        if not items.is_whole:
            yield f"The {name} run has not run all its items, so none counts as {group}."
    for name in sorted(matching.by_value):
        yield f'The items of "{name}" are matched by their values, as that loop has no key.'
    if has_strays:
        yield "A run's source has changed between its tries. Items that it has lost still count."
