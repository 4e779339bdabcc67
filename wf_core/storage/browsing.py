"""Paging through a stored run's trace, items and failures, a segment at a time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Final, Generic, TypeVar

from wf_core.journal.keys import enclosing, is_inside
from wf_core.journal.progress import FailedItem
from wf_core.journal.trace import Row, moment
from wf_core.storage.archive import catalog_of
from wf_core.storage.format import FULL_LEVEL, parse
from wf_core.storage.part_failures import ListedFailure, list_names
from wf_core.storage.reader import StoredRun
from wf_core.storage.summary import Summary
from wf_core.values import Json, decode, encode

T = TypeVar("T")

_ADMISSION: Final = re.compile(rb',"foreach",[^\n]*?,"loop",')


@dataclass(frozen=True)
class Filter:
    """Chooses entries. `text` matches in any letter case, and `frame` includes inner frames."""

    node_id: str = ""
    status: str = ""
    text: str = ""
    frame: str = ""
    cause: str = ""
    key: str = ""

    @cached_property
    def _needles(self) -> list[bytes]:
        parts = [encode(part)[1:-1] for part in (self.node_id, self.frame) if part]
        return [*parts, b"[%b," % encode(self.key)] if self.key else parts

    @cached_property
    def _text(self) -> str:
        return encode(self.text)[1:-1].decode().casefold()

    def may_match(self, encoded: bytes) -> bool:
        """Whether some encoded entries may match.

        A quick look at JSON, which saves decoding most of what does not match.
        """
        return all(needle in encoded for needle in self._needles) and (
            not self._text or self._text in encoded.decode().casefold()
        )

    def takes(self, row: Row) -> bool:
        statuses = {
            "",
            "failed" if row.error else "completed",
            "retried" if row.attempts > 1 else "",
        }
        return (
            self.status in statuses
            and self.node_id in ("", row.node_id)
            and self.key in ("", row.key)
            and self.takes_frame(row.key)
        )

    def takes_frame(self, key: str) -> bool:
        return not self.frame or is_inside(key, {self.frame})


@dataclass(frozen=True)
class Page(Generic[T]):
    """One page of a list. A cursor is a row's number, which stays as the run grows."""

    entries: list[T]
    next_cursor: int | None

    @classmethod
    def of(cls, numbered: Iterable[tuple[int, T]], limit: int) -> Page[T]:
        found = list(islice(numbered, limit + 1))
        return cls(
            [entry for _, entry in found[:limit]], found[limit][0] if found[limit:] else None
        )


class Trace:
    """The trace of a run, after those of the runs that it carries on."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self._segments = [(run, segment) for run in runs for segment in run.segments()]
        # A writer soon merges its small segments away, so they are read at once.
        self._small = {
            number: run.trace_lines(segment)
            for number, (run, segment) in enumerate(self._segments)
            if segment.level != FULL_LEVEL
        }
        self._rows_before_last = sum(s.rows for run, s in self._segments if run is not runs[-1])

    def rows(self, wanted: Filter, cursor: int = 0) -> Iterator[tuple[int, Row]]:
        for number, line in self._lines(wanted, cursor):
            if wanted.takes(row := parse(line, Row, "The trace")):
                yield number, row

    def items(
        self, wanted: Filter, summary: Summary, failed: set[str], cursor: int = 0
    ) -> Iterator[tuple[int, Json]]:
        """Each item that was admitted, with its status. `wanted.node_id` names its loop."""
        for number, line in self._lines(Filter(wanted.node_id, text=wanted.text), cursor):
            if not _ADMISSION.search(line):
                continue
            row = parse(line, Row, "The trace")
            is_admission = (row.step_type, row.outcome) == ("foreach", "loop")
            is_wanted = wanted.node_id in ("", row.node_id) and wanted.takes_frame(row.key)
            if not is_admission or not is_wanted:
                continue
            own_number = number - self._rows_before_last
            if own_number < summary.readmitted.get(row.key, own_number):
                continue
            is_newer = own_number >= summary.rows
            state = summary.open_items.get(row.key, "running" if is_newer else "completed")
            status = "failed" if row.key in failed else state
            if wanted.status in ("", status):
                given = decode(row.resolved_input)
                yield (
                    number,
                    {
                        "frame_id": row.key,
                        "index": given.get("index"),
                        "status": status,
                        "item": given.get("item"),
                    },
                )

    def cost_of(self, frames: set[str]) -> float:
        """What these items cost when they last ran, with what the cache saved them."""
        costs = dict.fromkeys(frames, 0.0)
        for _, row in self.rows(Filter(frame=min(frames)) if len(frames) == 1 else Filter()):
            frame = enclosing(row.key, frames)
            if frame == row.key:  # It is admitted again after a restart.
                costs[frame] = 0.0
            elif frame:
                costs[frame] += row.cost + (row.saved or 0)
        return sum(costs.values())

    def _lines(self, wanted: Filter, cursor: int) -> Iterator[tuple[int, bytes]]:
        end = 0
        for position, (run, segment) in enumerate(self._segments):
            first, end = end, end + segment.rows
            if end <= cursor or (wanted.status == "failed" and not segment.errors):
                continue
            lines = self._small[position] if position in self._small else run.trace_lines(segment)
            if wanted.may_match(lines):
                numbered = islice(
                    enumerate(lines.splitlines(), first), max(cursor - first, 0), None
                )
                yield from ((number, line) for number, line in numbered if wanted.may_match(line))


def failures_in(
    runs: Sequence[StoredRun], wanted: Filter, cursor: int = 0
) -> Iterator[tuple[int, FailedItem]]:
    """The failures of the last of these runs, which carries on the others, with their numbers."""
    for number, line in _failure_lines(runs, cursor):
        if wanted.may_match(line):
            listed = parse(line, ListedFailure, "The list of failures")
            failure = listed.failure
            is_wanted = wanted.cause in ("", listed.cause) and wanted.takes_frame(failure.frame_id)
            if is_wanted and wanted.node_id in ("", failure.node_id):
                yield number, failure


def _failure_lines(runs: Sequence[StoredRun], cursor: int) -> Iterator[tuple[int, bytes]]:
    lines = (runs[-1].attachment("failures") or b"").splitlines()
    yield from islice(enumerate(lines), cursor, None)
    end, loops = len(lines), runs[-1].summary().loops
    catalog = catalog_of(runs) if loops else {}
    for run, entry in filter(None, map(catalog.get, list_names(loops))):
        first, end = end, end + sum(cause.count for cause in entry.causes.values())
        if end > max(cursor, first):
            numbered = enumerate(run.named_blob(entry).splitlines(), first)
            yield from islice(numbered, max(cursor - first, 0), None)


def entry_of(row: Row) -> Json:
    """A row as the routes, the exports and `wf inspect` give it."""
    return {
        "frame_id": row.frame_id,
        "node_id": row.node_id,
        "step_type": row.step_type,
        "subgraph": row.subgraph,
        "status": "failed" if row.error else "completed",
        "outcome": row.outcome,
        "next_node_id": row.next_node_id,
        "started_at": moment(row.started).isoformat(),
        "duration": row.duration / 1e6,
        "attempts": row.attempts,
        "error": row.error,
        "earlier_errors": list(row.earlier_errors),
        "resolved_input": decode(row.resolved_input),
        "output": decode(row.output),
        "state_changes": decode(row.state_changes),
        "buffered": list(row.buffered),
        "answered_by": row.answered_by,
        "answered_at": row.answered_at,
        "cost": row.cost,
        "tokens": row.tokens,
        "from_cache": row.saved is not None,
        "role": row.role,
    }
