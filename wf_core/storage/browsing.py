"""Paging through a stored run's trace, items and failures, a segment at a time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Final, Generic, TypeVar
from urllib.parse import unquote

from msgspec import Raw

from wf_core.journal.keys import enclosing, is_inside
from wf_core.journal.progress import FailedItem, Job
from wf_core.journal.trace import RESULT, Row, moment
from wf_core.storage.archive import catalog_of
from wf_core.storage.display import ListedFailure, list_names
from wf_core.storage.format import FULL_LEVEL, parse
from wf_core.storage.reader import StoredRun
from wf_core.storage.search import has_text
from wf_core.storage.shared_values import has_reference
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
    step_type: str = ""

    @cached_property
    def _needles(self) -> list[bytes]:
        parts = [encode(part)[1:-1] for part in (self.node_id, self.frame, self.step_type) if part]
        return [*parts, b"[%b," % encode(self.key)] if self.key else parts

    @cached_property
    def _text(self) -> str:
        return encode(self.text)[1:-1].decode().casefold()

    def may_match(self, encoded: bytes) -> bool:
        """Whether some encoded entries may match.

        A quick look at JSON, which saves decoding most of what does not match.
        """
        return all(needle in encoded for needle in self._needles) and (
            not self._text or has_reference(encoded) or self._text in encoded.decode().casefold()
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
            and (not self.text or has_text(_shown_in(row), self.text))
        )

    def takes_frame(self, key: str) -> bool:
        return not self.frame or is_inside(key, {self.frame})


def _shown_in(row: Row) -> list[Any]:
    """What a search looks at. An admission shows only its item."""
    given, *values = map(decode, (row.resolved_input, row.output, row.state_changes))
    shown = [row.key, given.get("item")] if row.is_admission else [row.frame_id, given]
    return [
        *shown,
        *values,
        row.node_id,
        row.outcome,
        row.error,
        row.earlier_errors,
        row.answered_by,
    ]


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

    def rows(
        self, wanted: Filter, cursor: int = 0, *, with_results: bool = False
    ) -> Iterator[tuple[int, Row]]:
        """The rows of steps, and maybe those of what items have returned."""
        for number, line in self._lines(wanted, cursor):
            row = parse(line, Row, "The trace")
            if (with_results or row.step_type != RESULT) and wanted.takes(row):
                yield number, row

    def every_row(self) -> Iterator[Row]:
        """Their numbers count from 0."""
        for run, _, lines in self._segment_lines(Filter(), 0):
            yield from run.rows_in(lines)

    def rows_at(self, numbers: Iterable[int]) -> dict[int, Row]:
        """It reads each segment at most once."""
        found: dict[int, Row] = {}
        wanted = sorted(set(numbers), reverse=True)
        while wanted:
            run, first, lines = next(self._segment_lines(Filter(), wanted[-1]))
            every, chosen = lines.split(b"\n", wanted[0] - first + 1)[:-1], {}
            while wanted and wanted[-1] < first + len(every):
                chosen[wanted[-1]] = every[wanted[-1] - first]
                wanted.pop()
            found.update(zip(chosen, run.rows_in(b"\n".join(chosen.values())), strict=True))
        return found

    def row_at(self, number: int) -> Row | None:
        found = next(self._lines(Filter(), number), None)
        return None if found is None else parse(found[1], Row, "The trace")

    def answers(self) -> Iterator[Row]:
        """The rows of the questions that have closed."""
        for _, line in self._lines(Filter(step_type="interrupt"), 0):
            row = parse(line, Row, "The trace")
            if row.step_type == "interrupt":
                yield row

    def items(
        self,
        wanted: Filter,
        summary: Summary,
        failed: set[str],
        cursor: int = 0,
        running: str = "running",
    ) -> Iterator[tuple[int, Json]]:
        """Each item that was admitted, with its status. `wanted.node_id` names its loop.

        `running` is the status of those that were running when the run was last stored.
        """
        by_result = self._results_with(wanted.text, summary, cursor) if wanted.text else {}
        text = "" if by_result else wanted.text
        for number, line in self._lines(
            Filter(wanted.node_id, text=text, key=wanted.key, step_type="foreach"), cursor
        ):
            if not _ADMISSION.search(line):
                continue
            row = parse(line, Row, "The trace")
            is_wanted = wanted.node_id in ("", row.node_id) and wanted.takes_frame(row.key)
            if not row.is_admission or not is_wanted:
                continue
            own_number = number - self._rows_before_last
            if own_number < summary.readmitted.get(row.key, own_number):
                continue
            is_newer = own_number >= summary.rows
            state = summary.open_items.get(row.key, "running" if is_newer else "completed")
            status = "failed" if row.key in failed else running if state == "running" else state
            given = decode(row.resolved_input)
            has_result = status == "completed" and by_result.get(row.key, 0) > number
            if wanted.status in ("", status) and (
                has_result or has_text([row.key, given.get("item")], wanted.text)
            ):
                yield (
                    number,
                    {
                        "frame_id": row.key,
                        "loop": row.node_id,
                        "index": given.get("index"),
                        "status": status,
                        "item": given.get("item"),
                    },
                )

    def _results_with(self, text: str, summary: Summary, cursor: int) -> dict[str, int]:
        """The items whose result has this text, each with the number of that result's row."""
        found = {}
        # A result that has taken the place of an earlier one may not have the text.
        wanted = Filter(step_type=RESULT) if summary.results_revised_until else Filter(text=text)
        for number, line in self._lines(wanted, cursor):
            row = parse(line, Row, "The trace")
            if row.step_type == RESULT or row.next_node_id == loop_of(row.frame_id):
                found[row.frame_id] = number if has_text(result_in(row), text) else 0
        return {frame: number for frame, number in found.items() if number}

    def admissions(self, frame_id: str) -> list[int]:
        """The number of the row at which an item began, and of each at which it began anew."""
        return [number for number, row in self.rows(Filter(key=frame_id)) if row.outcome == "loop"]

    def results(
        self, loops: Mapping[str, str], summary: Summary, cursor: int
    ) -> dict[str, tuple[int, Any]]:
        """What some items have returned, with its row's number. `loops` has each one's loop.

        An item of a document returns nothing, so the output of its last step stands for that.
        """
        found: dict[str, tuple[int, Any]] = {}
        names = b"|".join(re.escape(encode(frame)) for frame in loops)
        of_items = re.compile(rb",\d+,(?:%b)," % names)
        last_to_read = self._rows_before_last + summary.results_revised_until
        for run, number, lines in self._segment_lines(Filter(), cursor) if loops else ():
            if len(found) == len(loops) and number >= last_to_read:
                break
            counted = 0
            for match in of_items.finditer(lines):
                start = lines.rfind(b"\n", 0, match.start()) + 1
                number, counted = number + lines.count(b"\n", counted, start), start
                row = parse(lines[start : lines.index(b"\n", start)], Row, "The trace")
                is_last = row.step_type == RESULT or row.next_node_id == loops.get(row.frame_id, "")
                if is_last and number >= cursor:
                    row.output = Raw(run.shared_values.expand(bytes(row.output)))
                    found[row.frame_id] = number, result_in(row)
        return found

    def cost_of(self, frames: set[str]) -> tuple[float, int]:
        """What these items cost when they last ran, with what the cache saved them.

        The second number counts the calls whose price is not known.
        """
        costs, unpriced = dict.fromkeys(frames, 0.0), dict.fromkeys(frames, 0)
        for _, row in self.rows(Filter(frame=min(frames)) if len(frames) == 1 else Filter()):
            frame = enclosing(row.key, frames)
            if frame == row.key:  # It is admitted again after a restart.
                costs[frame], unpriced[frame] = 0.0, 0
            elif frame:
                costs[frame] += row.cost + (row.saved or 0)
                unpriced[frame] += row.is_unpriced
        return sum(costs.values()), sum(unpriced.values())

    def _lines(self, wanted: Filter, cursor: int) -> Iterator[tuple[int, bytes]]:
        for run, first, lines in self._segment_lines(wanted, cursor):
            numbered = islice(enumerate(lines.splitlines(), first), max(cursor - first, 0), None)
            found = ((number, line) for number, line in numbered if wanted.may_match(line))
            if has_reference(lines):
                found = (each for each in _expanded(run, found) if wanted.may_match(each[1]))
            yield from found

    def _segment_lines(self, wanted: Filter, cursor: int) -> Iterator[tuple[StoredRun, int, bytes]]:
        """The lines of each segment that may match, after its run and its first row's number."""
        end = 0
        for position, (run, segment) in enumerate(self._segments):
            first, end = end, end + segment.rows
            if end <= cursor or (wanted.status == "failed" and not segment.errors):
                continue
            lines = self._small[position] if position in self._small else run.trace_lines(segment)
            if wanted.may_match(lines):
                yield run, first, lines


def _expanded(run: StoredRun, lines: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    """A page needs only the first few, and a search needs all. So ever more are taken at once."""
    count = 64
    while some := dict(islice(lines, count)):
        yield from zip(some, run.shared_values.expand_each(list(some.values())), strict=True)
        count *= 4


def loop_of(frame_id: str) -> str:
    """The name of the loop that a frame is an item of."""
    return unquote("".join(frame_id.split(":")[-2:-1]).partition("#")[0])


def result_in(row: Row) -> Any:
    output = decode(row.output)
    if row.step_type == RESULT:
        return output.get("value")
    values = list(output.values())
    is_kept = row.step_type == "assign" and len(values) == 1 and isinstance(values[0], list)
    return values[0][0] if is_kept and len(values[0]) == 1 else output


def failures_in(
    runs: Sequence[StoredRun], wanted: Filter, cursor: int = 0
) -> Iterator[tuple[int, FailedItem]]:
    """The failures of the last of these runs, which carries on the others, with their numbers."""
    for number, line in _failure_lines(runs, cursor):
        if wanted.may_match(line):
            listed = parse(line, ListedFailure, "The list of failures")
            failure = listed.failure
            is_wanted = wanted.cause in ("", listed.cause) and wanted.takes_frame(failure.frame_id)
            if (
                is_wanted
                and wanted.node_id in ("", failure.node_id, loop_of(failure.frame_id))
                and _says(failure, wanted.text)
            ):
                yield number, failure


def _says(failure: FailedItem, text: str) -> bool:
    shown = [failure.frame_id, failure.node_id, failure.error_type, failure.message]
    return not text or has_text([*shown, decode(failure.item)], text)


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
        "is_unpriced": row.is_unpriced,
    }


ENTRY_FIELDS: Final = tuple(entry_of(Row("", 0, "", "", "", None, None, None, 0)))


def entry_of_job(job: Job) -> Json:
    """A job, as the API and `wf inspect --json` give it."""
    return {
        "id": job.id or None,
        "tag": job.tag,
        "handler": job.handler,
        "requests": job.count,
        "state": job.status,
        "submitted_at": job.submitted_at,
        "ended_at": job.ended_at,
        "cost": job.cost,
        "saved": job.saved,
    }
