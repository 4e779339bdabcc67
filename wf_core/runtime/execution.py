"""One execution of a run: it replays the past, drives what is left, and stores what it learns."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

from wf_core.compiler.plan import Plan
from wf_core.errors import DamagedError, RuleError, WorkflowExecutionError
from wf_core.journal.lookup import Journal
from wf_core.machine.failures import traceback_of
from wf_core.machine.limits import RunLimits
from wf_core.machine.machine import Machine
from wf_core.runtime.async_driver import AsyncDriver, Gate
from wf_core.runtime.context import Environment
from wf_core.runtime.event_loop import OwnLoop
from wf_core.runtime.run_state import History
from wf_core.runtime.sync_driver import SyncDriver
from wf_core.storage.format import VERSION, Head, RunStatus
from wf_core.storage.reader import Place, StoredRun
from wf_core.storage.recorder import Attachments, Recorder, Saving
from wf_core.storage.summary import MAX_EXECUTIONS, Summary, outlines
from wf_core.storage.view import View
from wf_core.storage.writer import RunWriter
from wf_core.values import Json, encode, pack
from wf_core.values.conversion import to_json


@dataclass
class Past:
    """What earlier executions of a run have left."""

    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    journal: Journal = field(default_factory=Journal)
    traced: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of_history(cls, history: History) -> Self:
        journal = Journal(history.records(), began_in_format_1=history.first_version == 1)
        return cls(history.run_id, journal, {r.key: r.mark for r in history.rows() if r.mark})

    @classmethod
    def of_stored(cls, *runs: StoredRun, failures_stand: bool = False) -> Self:
        """The last is the run itself, and any before it are those that it carries on."""
        traced: dict[str, int] = {}
        records = chain.from_iterable(run.journal(traced) for run in runs)
        is_old = runs[0].head.first_version == 1
        journal = Journal(records, failures_stand=failures_stand, began_in_format_1=is_old)
        return cls(runs[-1].head.run_id, journal, traced)


def new_run(place: Place, workflow_name: str, run_id: str | None = None) -> StoredRun:
    """A run for a place that holds none. It is stored once a writer takes it."""
    head = Head(
        run_id=run_id or uuid.uuid4().hex,
        workflow_name=workflow_name,
        first_version=VERSION,
        started_at=time.time(),
        sealed=place.privacy.seals,
    )
    return StoredRun(place, head)


def replacing_run(place: Place, workflow_name: str, run_id: str | None) -> StoredRun:
    """A run that will replace whatever the place holds, damaged or not, once a writer takes it."""
    run = new_run(place, workflow_name, run_id)
    with suppress(DamagedError):
        if (earlier := place.open()) is not None:
            run.head.epoch, run.head.sequence = earlier.head.epoch, earlier.head.sequence
            run.head.garbage = earlier.names()
    return run


def checked_input(plan: Plan, given: object) -> Json:
    """A private copy of the input, in its JSON form. It fits the workflow's schemas."""
    hint = plan.workflow._origin.input
    with _refusing_input(plan):
        named = hint.classes if hint else frozenset()
        workflow_input: Json = to_json({} if given is None else given, "input", named)
        plan.check_input(workflow_input)
    return workflow_input


def require_fits_model(plan: Plan, workflow_input: Json) -> None:
    """An execution checks this too. A new run does so first, so that it stores no bad input."""
    if (hint := plan.workflow._origin.input) is not None and not hint.is_plain:
        with _refusing_input(plan):
            hint.check(workflow_input, "input")


@contextmanager
def _refusing_input(plan: Plan) -> Iterator[None]:
    try:
        yield
    except RuleError as error:
        raise WorkflowExecutionError(f'Workflow "{plan.workflow.name}": {error}') from None


class Execution:
    """Give it a `writer` to store the run. Otherwise what it learns stays in `machine.log`."""

    def __init__(
        self,
        plan: Plan,
        workflow_input: Json,
        past: Past,
        limits: RunLimits,
        *,
        platform: Any = None,
        resources: Mapping[str, Any] | None = None,
        interpret: Callable[[BaseException], BaseException] | None = None,
        writer: RunWriter | None = None,
        saving: Saving | None = None,
    ) -> None:
        self.input = pack(workflow_input)
        with _refusing_input(plan):
            self.machine = Machine(
                plan, workflow_input, past.run_id, limits, past.journal, past.traced
            )
        self.writer = writer
        self._environment = Environment(
            self.machine, platform, {} if resources is None else resources, interpret
        )
        self._saving = saving or Saving()
        self._recorder: Recorder | None = None

    def replay(self) -> None:
        """Use every recorded result and answer that still matches. It calls and stores nothing."""
        self.machine.now = time.time()
        self.machine.start()

    def run_sync(self, loop: OwnLoop) -> None:
        self._record(on_error=lambda: None)
        try:
            SyncDriver(self._environment, self._recorder, loop).run()
        finally:
            self._close()

    @asynccontextmanager
    async def driving(self, gate: Gate | None = None) -> AsyncIterator[AsyncDriver]:
        """A driver to run, once or more. On leaving, however that happens, the run is stored."""
        driver, loop = AsyncDriver(self._environment, gate), asyncio.get_running_loop()
        self._record(on_error=lambda: loop.call_soon_threadsafe(driver.stop))
        driver.recorder = self._recorder
        try:
            yield driver
        finally:
            if self._recorder is not None:
                await asyncio.to_thread(self._close)

    @property
    def is_unsaved(self) -> bool:
        """Whether the store is lost, so that any further result would be too."""
        return self._recorder is not None and self._recorder.error is not None

    @property
    def has_work_left(self) -> bool:
        """Whether it was stopped while it could still move."""
        return self.machine.scheduler.closed and self.machine.put_aside_until is None

    @property
    def wake_at(self) -> float | None:
        return self.machine.put_aside_until or self.machine.next_due()

    @property
    def status(self) -> RunStatus:
        """`running` also stands for a run that was put aside with work left."""
        machine = self.machine
        if machine.has_failed:
            return RunStatus.FAILED
        if machine.result.outcome is not None or machine.shard_done:
            return RunStatus.COMPLETED
        is_asking = machine.scheduler.questions and not self.has_work_left
        return RunStatus.INTERRUPTED if is_asking else RunStatus.RUNNING

    def error(self) -> WorkflowExecutionError | None:
        machine, name = self.machine, self.machine.plan.workflow.name
        if not machine.has_failed:
            return None
        if machine.stopped is not None:
            error = WorkflowExecutionError(f'Workflow "{name}" stopped: {machine.stopped.message}')
            error.__cause__ = machine.stopped.cause
        else:
            assert machine.failure is not None
            error = WorkflowExecutionError(f'Workflow "{name}" failed at {machine.failure}')
            error.__cause__ = machine.failure.cause
        return error

    def traceback(self) -> str | None:
        """That of the handler's exception which failed the run, without hidden values."""
        reason = self.machine.stopped or self.machine.failure
        return None if reason is None else traceback_of(reason.cause, reason.hidden_texts)

    def _record(self, on_error: Callable[[], object]) -> None:
        if (writer := self.writer) is None:
            return
        run, head = writer.run, writer.head
        summary = run.value("summary", Summary, Summary())
        summary.executions = [*summary.executions, (time.time(), self._saving.label)][
            -MAX_EXECUTIONS:
        ]
        summary.rows = sum(segment.rows for segment in run.segments())
        writer.place.privacy.note(self.input)
        self._view = View(self.machine, writer.place.privacy, summary)
        head.status, head.workflow_name = RunStatus.RUNNING, self.machine.plan.workflow.name
        head.outcome = head.error = head.stopped_by = head.wake_at = None
        attachments: Attachments = {"graph": encode(outlines(self.machine.plan)), "output": None}
        if run.attachment("input") != self.input:
            attachments["input"] = self.input
        self._recorder = Recorder(
            self.machine, writer, self._view, self._saving, attachments, on_error
        )

    def _close(self) -> None:
        if self._recorder is not None:
            self._recorder.close(self._finish)

    def _finish(self, head: Head) -> Attachments:
        machine, error = self.machine, self.error()
        head.status, head.outcome = self.status, machine.result.outcome
        head.error = self._view.masked(str(error)) if error else None
        head.stopped_by = machine.stopped.kind if error and machine.stopped else None
        head.wake_at, head.clogged = self.wake_at, machine.clogged_loops()
        return {"output": None if machine.result.output is None else encode(machine.result.output)}
