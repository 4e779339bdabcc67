"""The foreach step: it runs its items, and then commits their writes in item order."""

from __future__ import annotations

from typing import Any

from wf_core.compiler.plan import ForeachStep, Link
from wf_core.compiler.writes import ANY_ITEM, Write
from wf_core.errors import RuleError
from wf_core.graph.barrier import SiblingWrites
from wf_core.graph.frames import GraphFrame, Walk
from wf_core.graph.state import Overlay
from wf_core.machine.context import StepContext
from wf_core.machine.effects import ForEach, Steps, perform
from wf_core.machine.failures import Failure
from wf_core.machine.numbering import item_labels
from wf_core.values import Json, kind_of


def run_foreach(
    walk: Walk, context: StepContext, frame: GraphFrame, step: ForeachStep, key: str
) -> Steps[Link]:
    started, values = context.now, step.over(frame)
    if not isinstance(values, list):
        raise RuleError(
            f"{step.model.over} is {kind_of(values)}, and a foreach needs a list. "
            'Point "over" at a list.'
        )
    values = values.copy()
    labels = item_labels(context, frame, step, key, values)
    items = _Items(walk, context, frame, step, values)
    yield from perform(ForEach(frame, step, key, values, labels, items))
    link = step.links["completed_with_errors" if items.failures else "done"]
    writes = items.merged.writes
    if step.collect_to is not None:
        writes.append(step.collect_to.write(items.failures))
    row = context.row(key, frame, step, link, started)
    frame.commit_barrier(writes, row)
    context.trace_once(row, frame)
    return link


class _Items:
    """Starts the items of one foreach, and merges their writes.

    Concurrent items may conflict. That is checked as early as it can be without making the result
    depend on timing:

    - as an item writes, if any failure fails the run;
    - as it completes, if only this loop handles failures, because a failed item's writes are lost;
    - in item order, if an outer loop handles failures and so must always see the same one.
    """

    def __init__(
        self,
        walk: Walk,
        context: StepContext,
        frame: GraphFrame,
        step: ForeachStep,
        values: list[Any],
    ) -> None:
        self.merged = Overlay(frame.state)
        self.failures: list[Json] = []
        self._walk = walk
        self._context = context
        self._frame = frame
        self._values = values
        self._first_link = step.links["loop"]
        self._is_concurrent = step.model.concurrent is not None
        self._dropped_scopes = (ANY_ITEM, step.id)
        self._sibling_writes = SiblingWrites(
            lambda one, other: f"items {one} and {other}", self._dropped_scopes
        )

    def start(self, frame: GraphFrame) -> None:
        # A serial item sees the writes of the items before it, and a concurrent one does not.
        seen = self._frame.state if self._is_concurrent else self.merged
        frame.branch_off(self._frame, seen)
        if self._is_concurrent and not frame.failure_is_handled:
            frame.sibling_writes = self._sibling_writes
        frame.steps = self._walk(self._context, frame, self._first_link)

    def result_of(self, frame: GraphFrame) -> list[Write]:
        writes = []
        for write in frame.pending_writes:  # Before Python 3.12, a comprehension costs a call.
            if write[0].scope not in self._dropped_scopes:
                writes.append(write)
        if self._is_concurrent and frame.failure_is_handled and not self._frame.failure_is_handled:
            self._sibling_writes.add(frame.position, writes)
        return writes

    def add_result(self, index: int, result: list[Write]) -> None:
        if self._is_concurrent and self._frame.failure_is_handled:
            self._sibling_writes.add(index, result)
        self.merged.writes += result

    def add_failure(self, index: int, frame_id: str, failure: Failure) -> None:
        self.failures.append(
            {
                "index": index,
                "frame_id": frame_id,
                "node_id": failure.node_id,
                "error_type": failure.error_type,
                "message": failure.message,
                "item": self._values[index],
            }
        )
