"""Forecasts the cost and the time of a whole run from the trace of a sample."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final

from wf_core.calls.call import CallStep
from wf_core.journal.keys import enclosing
from wf_core.journal.progress import Forecast, Progress
from wf_core.journal.trace import MICROS, Row
from wf_core.machine.context import Stats
from wf_core.machine.limits import Sample, SampledLoop
from wf_core.services.replies import JOB_DISCOUNT

_STANDARD_ERRORS: Final = 1.96


def forecast_of(
    sample: Sample, stats: Stats, progress: Progress, trace: Iterable[Row], budget: int | None
) -> Forecast:
    """Each item that is left is taken to be like the average of those that were run."""
    loops = [loop for loop in stats.sampled_loops if loop.has_ended]
    rows = _rows_by_item(trace, {frame_id for loop in loops for frame_id in loop.frame_ids})
    bounds = _TimeBounds(sample, stats, budget)
    cost = saved = discount = tokens = variance = 0.0
    for loop in loops:
        items = _without_shared_calls([rows[frame_id] for frame_id in loop.frame_ids])
        scale = (loop.length - sample.size) / sample.size
        costs = [sum(row.cost for row in item) for item in items]
        cost += scale * sum(costs)
        in_jobs = (
            row
            for item in items
            for row in item
            if (row.subgraph, row.node_id) in stats.steps_with_jobs
        )
        discount += scale * sum(row.cost for row in in_jobs) * JOB_DISCOUNT
        saved += scale * sum(row.saved or 0 for item in items for row in item)
        tokens += scale * sum(row.tokens for item in items for row in item)
        if sample.size > 1:
            variance += statistics.variance(costs) * scale * loop.length
        for item in items:
            bounds.add_item(loop, item, scale)
    total, margin = progress.cost + cost, _STANDARD_ERRORS * math.sqrt(variance)
    limited_by, seconds = bounds.longest()
    return Forecast(
        loops=[loop.key for loop in loops],
        items=sum(loop.length for loop in loops),
        sampled=sample.size * len(loops),
        failed=len({failure.frame_id for failure in stats.failures} & rows.keys()),
        cost=total,
        cost_range=(total - min(margin, cost), total + margin) if sample.size > 1 else None,
        cost_without_cache=total + saved,
        tokens=progress.tokens + round(tokens),
        seconds=seconds,
        limited_by=limited_by,
        unpriced=progress.unpriced,
        cost_with_jobs=total - discount if stats.steps_with_jobs else None,
    )


def _rows_by_item(trace: Iterable[Row], items: set[str]) -> defaultdict[str, list[Row]]:
    rows = defaultdict[str, list[Row]](list)
    for row in trace:
        item = enclosing(row.key, items)
        if item == row.key:  # It is admitted again after a restart.
            rows[item] = []
        elif item:
            rows[item].append(row)
    return rows


def _without_shared_calls(items: list[list[Row]]) -> list[list[Row]]:
    """Leave out a cached call that all the items make alike, as it is paid for only once."""

    def identity(row: Row) -> tuple[str, bytes]:
        return row.node_id, bytes(row.resolved_input)

    shared = {identity(row) for item in items for row in item if row.saved is not None}
    for item in items:
        shared &= set(map(identity, item))
    if len(items) == 1:
        return items
    return [[row for row in item if identity(row) not in shared] for item in items]


class _TimeBounds:
    """For each limit, how long the items would take if nothing else held them back."""

    def __init__(self, sample: Sample, stats: Stats, budget: int | None) -> None:
        self._sample = sample
        self._budget = budget
        self._rates = stats.rates
        steps = (step for step in (*stats.visits, *stats.errors) if isinstance(step, CallStep))
        self._steps = {(step.subgraph, step.id): step for step in steps}
        self._seconds = defaultdict[str, float](float)
        self._slowest_item = 0.0

    def longest(self) -> tuple[str, float]:
        bounds = {"the slowest item": self._slowest_item, **self._seconds}
        return max(bounds.items(), key=lambda bound: bound[1])

    def add_item(self, loop: SampledLoop, rows: list[Row], scale: float) -> None:
        """Add an item that stands for `scale` others."""
        calls = [
            (row, self._steps.get((row.subgraph, row.node_id))) for row in rows if row.attempts
        ]
        # A whole batch counts as one active item.
        active = _covered(row for row, step in calls if not (step and step.batch))
        for row, step in calls:
            if step is not None:
                active += row.duration / MICROS / step.batch if step.batch else 0
                for name, seconds in self._bounds_of(row, step):
                    self._seconds[name] += scale * seconds
        places = loop.max_active * self._sample.shards
        self._seconds[f"max_active of {loop.key}"] += scale * active / places
        slow = (row for row in rows if row.attempts or row.step_type == "wait")
        self._slowest_item = max(self._slowest_item, _covered(slow))

    def _bounds_of(self, row: Row, step: CallStep) -> Iterator[tuple[str, float]]:
        batch, shards, limit = step.batch or 1, self._sample.shards, step.limit
        seconds, requests = row.duration / MICROS / batch, row.attempts / batch
        if self._budget:
            yield "the call budget", seconds / (self._budget * shards)
        if limit and limit.requests:
            yield f'the requests of "{limit.name}"', requests * limit._seconds / limit.requests
        elif limit and limit.name in self._rates:
            yield f'what "{limit.name}" has found so far', requests / self._rates[limit.name]
        if limit and limit.tokens:
            yield f'the tokens of "{limit.name}"', row.tokens * limit._seconds / limit.tokens
        own = self._sample.handler_limits.get(step.handler_name)
        if own and own.max_active:
            yield f'max_active of "{step.handler_name}"', seconds / (own.max_active * shards)
        if own and own.per_second:
            yield f'per_second of "{step.handler_name}"', requests / own.per_second


def _covered(rows: Iterable[Row]) -> float:
    """For how many seconds at least one of these steps was under way."""
    total = end = 0
    for row in sorted(rows, key=lambda row: row.started):
        total += max(row.started + row.duration - max(row.started, end), 0)
        end = max(end, row.started + row.duration)
    return total / MICROS
