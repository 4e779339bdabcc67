"""What a page needs in order to draw a run, gathered as the run goes so that it reads no trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Final

from msgspec import Struct, field

from wf_core.journal.progress import (
    FailedItem,
    HandlerSpending,
    Outage,
    Outline,
    RunningCall,
    StepCount,
    cause_key,
)
from wf_core.journal.trace import Row
from wf_core.values import shorten

MAX_BUCKETS: Final = 240
MAX_CAUSES: Final = 50
MAX_SESSIONS: Final = 200


class Bucket(Struct, array_like=True, gc=False):
    """One interval of time. `busy` is the microseconds that calls spent in it, summed."""

    busy: int = 0
    calls: int = 0
    retries: int = 0
    failures: int = 0
    waits: int = 0

    def add(self, other: Bucket) -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Timeline(Struct):
    """Calls over time. Bucket n starts n × `width` microseconds after 1970, if it was busy."""

    width: int = 1024
    buckets: dict[int, Bucket] = {}

    def add_rows(self, rows: Sequence[Row]) -> None:
        calls = [row for row in rows if row.attempts]
        self._coarsen_to(max([row.duration for row in calls], default=0) // MAX_BUCKETS)
        self._add_calls(calls)
        for row in rows:
            if not row.attempts and row.step_type in ("wait", "interrupt"):
                self._at(row.started + row.duration).waits += 1
        self._coarsen_to(self.width)

    def add(self, other: Timeline) -> None:
        self._coarsen_to(other.width)
        for number, bucket in other.buckets.items():
            self._at(number * other.width).add(bucket)
        self._coarsen_to(self.width)

    def _add_calls(self, calls: Iterable[Row]) -> None:
        """A call costs the same however many buckets it fills: only its two ends are noted."""
        width = self.width
        # By how many the calls that fill a whole bucket change, at the start of each bucket.
        changes = Counter[int]()
        for row in calls:
            start, end = row.started, row.started + row.duration
            last = self.buckets.get(end // width) or self._at(end)
            last.calls += 1
            last.retries += row.attempts - 1
            last.failures += row.error is not None
            if end % width >= row.duration:
                last.busy += row.duration
                continue
            last.busy += end % width
            self._at(start).busy += width - start % width
            changes[start - start % width + width] += 1
            changes[end - end % width] -= 1
        filling = 0
        for start, end in pairwise(sorted(changes)):
            filling += changes[start]
            for moment in range(start, end, width) if filling else ():
                self._at(moment).busy += filling * width

    def _at(self, moment: int) -> Bucket:
        bucket = self.buckets.get(moment // self.width)
        if bucket is None:
            bucket = self.buckets[moment // self.width] = Bucket()
        return bucket

    def _coarsen_to(self, width: int) -> None:
        while self.width < width or len(self.buckets) > MAX_BUCKETS:
            finer, self.buckets, self.width = self.buckets, {}, self.width * 2
            for number, bucket in finer.items():
                self.buckets.setdefault(number // 2, Bucket()).add(bucket)


class Cause(Struct):
    """Failures of one step whose messages differ only in details, such as ids."""

    node_id: str
    error_type: str
    example: str
    count: int = 0
    traceback: str | None = None


class Summary(Struct):
    """All that the Workflow tab draws above its lists."""

    steps: list[StepCount] = []
    spending: dict[str, HandlerSpending] = {}
    causes: dict[str, Cause] = {}
    timeline: Timeline = field(default_factory=Timeline)
    # When each session began, and what the platform calls it.
    sessions: list[tuple[float, str]] = field(default_factory=list, name="executions")
    # The status of each item that had not ended when the trace had `rows` rows.
    open_items: dict[str, str] = {}
    rows: int = 0
    # For each item that was restarted, the number of its latest admission's row.
    readmitted: dict[str, int] = {}
    # The number of parts of each loop over a source, by the loop's id.
    loops: dict[str, int] = {}
    # A replay leaves out the ended items of those loops, so their steps are counted in the trace.
    traced_steps: list[StepCount] = []
    # For each kind of question: how many drafts people have answered, and how many they changed.
    drafts: dict[str, tuple[int, int]] = {}
    # Up to this row, an item's result may take the place of an earlier one.
    results_revised_until: int = 0
    # The name of each loop, with the path of its `key` if it has one.
    loop_keys: list[tuple[str, tuple[str, ...] | None]] = []
    # The `version` of each handler that was called, as the cache lists it.
    versions: dict[str, str] = {}
    longest_calls: list[RunningCall] = []
    outages: list[Outage] = []
    # For each rate limit: at Unix times, the requests a second that it allowed.
    rates: dict[str, list[tuple[float, float]]] = {}

    def add_rates(self, now: float, rates: Mapping[str, float]) -> None:
        """When there are too many points, one goes from where they are closest together."""
        for name, rate in rates.items():
            points = self.rates.setdefault(name, [])
            points.append((round(now, 1), float(f"{rate:.3g}")))
            if len(points) > MAX_BUCKETS:
                gaps = (
                    after[0] - before[0] for before, after in zip(points, points[2:], strict=False)
                )
                del points[1 + min(enumerate(gaps), key=itemgetter(1))[0]]

    def count_drafts(self, rows: Iterable[Row]) -> None:
        for question in (row.question for row in rows if row.question is not None):
            if question.changed is not None:
                answered, changed = self.drafts.get(question.kind, (0, 0))
                self.drafts[question.kind] = answered + 1, changed + bool(question.changed)

    def add_failure(self, failure: FailedItem) -> str:
        """Count a failure, and give the key of its cause."""
        key = cause_key(failure.node_id, failure.error_type, failure.message)
        example = shorten(failure.message, 300)
        return self.add_cause(key, Cause(failure.node_id, failure.error_type, example, 1))

    def add_cause(self, key: str, cause: Cause) -> str:
        if key not in self.causes and len(self.causes) >= MAX_CAUSES:
            key, cause = "other", Cause("", "Other causes", "", cause.count)
        if self.causes.setdefault(key, cause) is not cause:
            self.causes[key].count += cause.count
        return key


def with_earlier(outline: Outline, earlier: Iterable[Outline]) -> Outline:
    """Add the steps that other sessions have taken, in items that this one does not replay."""
    alike = [outline, *(each for each in earlier if each.subgraph == outline.subgraph)]
    steps: dict[str, tuple[str, str, str]] = {}
    for step in (step for each in alike for step in each.steps):
        steps.setdefault(step[0], step)
    edges = dict.fromkeys(edge for each in alike for edge in each.edges)
    return Outline(outline.subgraph, outline.start, list(steps.values()), list(edges))
