"""A read-only view of a run, for the writer, the command line and Airflow."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection
from copy import copy
from itertools import islice
from typing import Final, cast

import msgspec

from wf_core.calls.call import Call, CallStep
from wf_core.handlers.policies import version_label
from wf_core.journal.ledger import Use
from wf_core.journal.progress import (
    FailedItem,
    HandlerSpending,
    JobState,
    Outage,
    Progress,
    RunningCall,
    RunStatus,
    StepCount,
    Traceback,
)
from wf_core.loops.loop import Loop
from wf_core.machine.context import Stats, StepContext
from wf_core.machine.frames import AWAIT, ExecutionFrame, Frame, FrameStatus
from wf_core.machine.plan import WorkflowResult
from wf_core.machine.stops import Stop, StopReason, traceback_of
from wf_core.questions.answers import InterruptRequest
from wf_core.questions.asking import OpenQuestion
from wf_core.values import encode_sorted

_CALLS_NAMED: Final = 3
# A call that is younger than this is not worth naming.
_MIN_SECONDS_NAMED: Final = 2.0


def longest_calls(stats: Stats) -> list[RunningCall]:
    """The attempts that have been in flight longest. A batch goes by its first element's item."""
    oldest = islice(stats.running.copy().items(), _CALLS_NAMED)
    return [
        RunningCall(cast("Call", call).step.handler_name, call.frame.id, since)
        for call, since in oldest
        if time.time() > since + _MIN_SECONDS_NAMED
    ]


class Monitor:
    """Reports on a run, as plain data.

    Another thread may use it while the run moves. So each method copies a container in one step
    before it goes through it, and hands out nothing that will change.
    """

    def __init__(self, context: StepContext, root: Frame) -> None:
        self._context = context
        self._stats = context.stats
        self._scheduler = context.scheduler
        self._root = root

    @property
    def result(self) -> WorkflowResult | None:
        result, stop = self._root.result, self._scheduler.stopped
        # A run is not complete until the cache has its results. A resume writes them.
        if stop is not None and stop.reason is StopReason.DATABASE_FAILED:
            return None
        return result if isinstance(result, WorkflowResult) else None

    @property
    def stop(self) -> Stop | None:
        """Why nothing new starts, unless the run has a result."""
        return self._scheduler.stopped if self.result is None else None

    @property
    def has_failed(self) -> bool:
        stop = self.stop
        return stop is not None and stop.fails_run

    @property
    def has_work_left(self) -> bool:
        """Whether the run was stopped while it could still move."""
        stop = self.stop
        reasons = StopReason.REQUESTED, StopReason.STORE_FAILED, StopReason.REPLAY
        return stop is not None and stop.reason in reasons

    @property
    def status(self) -> RunStatus:
        """The run's status. It is `pending` after a sample, and `running` after other stops."""
        stop = self.stop
        if self.has_failed:
            return RunStatus.FAILED
        if self.result is not None or (stop and stop.reason is StopReason.SHARD_DONE):
            return RunStatus.COMPLETED
        if stop and stop.reason is StopReason.SAMPLE:
            return RunStatus.PENDING
        is_asking = self._scheduler.questions and not self.has_work_left
        return RunStatus.INTERRUPTED if is_asking else RunStatus.RUNNING

    def progress(self) -> Progress:
        stats, journal = self._stats, self._context.journal
        spent = self.spending().values()
        return Progress(
            items=stats.items,
            items_done=stats.items_done,
            items_failed=stats.items_failed,
            loops={name: copy(count) for name, count in stats.loops.copy().items()},
            calls_made=stats.calls_made,
            calls_reused=stats.calls_reused,
            calls_changed=journal.changed,
            failures=len(stats.failures) + stats.failures_in_parts,
            questions=0 if self.has_failed else len(self._scheduler.questions),
            cost=float(journal.spending.cost),
            tokens=sum(handler.tokens for handler in spent),
            cache_hits=sum(handler.cache_hits for handler in spent),
            saved=sum(handler.saved for handler in spent),
            unpriced=sum(handler.unpriced for handler in spent),
            projected_cost=journal.spending.projected_cost(stats.items, stats.items_done),
        )

    def spending(self) -> dict[str, HandlerSpending]:
        return self._context.journal.spending.by_handler()

    def uses(self) -> dict[str, Use]:
        """Each handler's totals. Only their growth within a session has a meaning."""
        uses = defaultdict[str, Use](Use)
        for name, each in self.spending().items():
            uses[name] = Use.of(each)
        for step, count in self._stats.attempts_of.copy().items():
            uses[step.handler_name] += Use(calls=count)
        for job in self._context.journal.jobs.copy().values():
            if job.state is JobState.ENDED and not job.is_inherited:
                uses[job.handler] += Use(calls=job.count, saved=job.saved)
        return uses

    def loop_keys(self) -> list[tuple[str, tuple[str, ...] | None]]:
        return list(self._stats.loop_keys.copy())

    def versions(self) -> dict[str, str]:
        steps = {**self._stats.visits.copy(), **self._stats.errors.copy()}
        return {
            each.handler_name: _version_of(each) for each in steps if isinstance(each, CallStep)
        }

    def longest_calls(self) -> list[RunningCall]:
        return longest_calls(self._stats)

    def outages(self) -> list[Outage]:
        return list(self._stats.outages.copy().values())[:_CALLS_NAMED]

    def rates(self) -> dict[str, float]:
        return self._stats.rates.copy()

    def questions(self) -> list[InterruptRequest]:
        """The open questions. Those of a run that has failed are withdrawn."""
        return [question.request for question in self.open_questions().values()]

    def shown_questions(self) -> list[InterruptRequest]:
        """The same, without their hidden fields."""
        return [question.shown() for question in self.open_questions().values()]

    def open_questions(self) -> dict[str, OpenQuestion]:
        questions = {} if self.has_failed else self._scheduler.questions.copy()
        return cast("dict[str, OpenQuestion]", questions)

    def failures(self, start: int = 0) -> list[FailedItem]:
        """All but those that the parts of a loop over a source list."""
        return self._stats.failures[start:]

    def sampled_items(self) -> list[str]:
        return [frame for loop in self._stats.sampled_loops for frame in loop.frame_ids]

    def stored_loops(self) -> dict[str, int]:
        return self._stats.stored_loops.copy()

    def readmitted(self) -> Collection[str]:
        """This is not copied. It only grows, and is only asked whether it holds an item."""
        return self._stats.readmitted

    def has_revised_result(self) -> bool:
        return self._stats.has_revised_result

    def tracebacks(self, start: int) -> list[Traceback]:
        """One for each cause of failure and each line that raised it, in the order they came."""
        return [
            Traceback(
                cause,
                failure.node_id,
                traceback_of(failure.cause, failure.hidden_texts) or "",
                failure.frame.failure_is_handled,
            )
            for (cause, _), failure in list(self._stats.examples.copy().items())[start:]
        ]

    def step_counts(self) -> list[StepCount]:
        visits, errors = self._stats.visits.copy(), self._stats.errors.copy()
        outcomes = self._stats.outcomes.copy()
        counts = (
            ((step.subgraph, step.id), visits.get(step, 0), errors.get(step, 0))
            for step in {**visits, **errors}
        )
        return [StepCount(*name, *each, *outcomes.get(name, ())) for name, *each in counts]

    def open_items(self, limit: int) -> dict[str, str]:
        """The status of each item that has not ended, by its frame's id."""
        frames = list(self._stats.open_frames)[:limit]
        return {frame.id: _item_status(frame) for frame in frames if frame.kind == "item"}

    def frames(self) -> list[ExecutionFrame]:
        still_open = [
            frame.snapshot() for frame in list(self._stats.open_frames) if frame.kind != AWAIT
        ]
        return still_open + self._stats.ended_frames

    def loops_at_max_outstanding(self) -> list[str]:
        """The loops that admit no item only because of `max_outstanding`."""
        names = set()
        for frame in list(self._stats.open_frames):
            loop = frame.waiting_for
            if isinstance(loop, Loop) and loop.window and loop.window.is_at_max_outstanding():
                names.add(frame.node_id)
        return sorted(names)


def _version_of(step: CallStep) -> str:
    """A step that no user has declared may have other things in its signature than JSON."""
    try:
        return version_label(step.signature.removeprefix(encode_sorted(step.handler_name)))
    except msgspec.DecodeError:
        return ""


def _item_status(item: Frame) -> str:
    if item.status is FrameStatus.FAILED:
        return "failed"
    if item.status is FrameStatus.INTERRUPTED:
        return "waiting"
    is_active = item.entry is None or item.entry.is_active
    return "running" if is_active or item.status is FrameStatus.PENDING else "waiting"
