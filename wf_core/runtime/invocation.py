"""One call of the Python API: from its arguments to an execution, and on to a `RunState`."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

from wf_core.compiler.compiler import compile_plan
from wf_core.compiler.plan import Plan
from wf_core.errors import RuleError, StoreError, WorkflowExecutionError, suggest
from wf_core.handlers.marks import PreparedSubgraph, Reducers, Registry
from wf_core.journal.keys import ROOT
from wf_core.journal.records import Answered, Forgot, Record
from wf_core.journal.trace import Row
from wf_core.machine.limits import RunLimits
from wf_core.models.workflow import Workflow
from wf_core.questions.answers import already_answered, check_answer, record_of, says_the_same
from wf_core.questions.models import Answer, InterruptRequest
from wf_core.runtime.async_driver import AsyncDriver
from wf_core.runtime.event_loop import OwnLoop
from wf_core.runtime.execution import Execution, Past, checked_input, new_run, require_fits_model
from wf_core.runtime.resources import Resources
from wf_core.runtime.run_state import History, RunState
from wf_core.storage import patience
from wf_core.storage.format import VERSION
from wf_core.storage.patience import PatientStore
from wf_core.storage.reader import Place, StoredRun
from wf_core.storage.recorder import Saving
from wf_core.storage.stores import RunStore, open_store
from wf_core.storage.writer import RunWriter
from wf_core.values import Json, as_plain, unpack


class RunOptions(TypedDict, total=False):
    """The keywords that running and resuming share."""

    reducers: Reducers | None
    subgraphs: Mapping[str, PreparedSubgraph] | None
    limits: RunLimits | None
    platform: Any
    resources: Mapping[str, Any] | None
    open_resources: Mapping[str, Any] | None
    strict: bool


class ExecuteOptions(RunOptions, total=False):
    store: RunStore | str | os.PathLike[str] | None


class ResumeOptions(RunOptions, total=False):
    resume_payload: Json | None
    resume_outcome: str
    answers: Mapping[str, Answer] | None
    workflow_input: Json | None
    retry_failed: bool


@dataclass
class Invocation:
    plan: Plan
    workflow_input: Json
    options: RunOptions
    place: Place | None
    earlier: RunState | None = None
    answers: list[Answered] = field(default_factory=list)
    retry_failed: bool = False
    resources: Resources = field(init=False, default_factory=Resources)

    def __post_init__(self) -> None:
        given = self.options.get("resources")
        self._sources = self.options.get("open_resources") or {}
        if twice := min(self._sources.keys() & (given or ()), default=None):
            raise TypeError(f'"{twice}" is in both resources and open_resources. Keep one.')
        if self._sources:
            self.resources.update(given or {})
        self._shared = self.resources if self._sources or given is None else given

    @classmethod
    def to_execute(
        cls, workflow: Workflow | Json, given: Any, registry: Registry, options: ExecuteOptions
    ) -> Self:
        plan, store = _plan(workflow, registry, options, ExecuteOptions), options.get("store")
        place = None if store is None else place_in(open_store(store))
        return cls(plan, checked_input(plan, given), options, place)

    @classmethod
    def to_resume(
        cls, workflow: Workflow | Json, run: RunState, registry: Registry, options: ResumeOptions
    ) -> Self:
        plan, given = (
            _plan(workflow, registry, options, ResumeOptions),
            options.get("workflow_input"),
        )
        _require_same_workflow(run.workflow_name, plan)
        checked = checked_input(
            plan, unpack(run._history.workflow_input) if given is None else given
        )
        answers = _answers(run, options)
        retry_failed = options.get("retry_failed", False)
        return cls(plan, checked, options, run._history.place, run, answers, retry_failed)

    def run_sync(self) -> RunState:
        with OwnLoop() as loop, ExitStack() as stack:
            for step in self.plan.calls():
                if step.handler.is_async:
                    loop.require_usable(f'The handler "{step.handler_name}"')
            execution = self.begin()
            self.resources.open_sync(self._sources, stack, loop)
            execution.run_sync(loop)
        return self.conclude(execution, raising=True)

    async def run_async(self, *, raising: bool) -> RunState:
        execution = await asyncio.to_thread(self.begin) if self.place else self.begin()
        async with self.driving(execution) as driver:
            await driver.run()
        return self.conclude(execution, raising=raising)

    @asynccontextmanager
    async def driving(self, execution: Execution) -> AsyncIterator[AsyncDriver]:
        """The execution's driver, with the resources open."""
        async with AsyncExitStack() as stack:
            await self.resources.open(self._sources, stack)
            yield await stack.enter_async_context(execution.driving())

    def prepare(self) -> Execution:
        """An execution that has taken the run over, and has replayed nothing yet."""
        writer, past = None, Past()
        if self.place is not None:
            # A mistake must be found before it stops the process that has the run.
            if self._stored(self.place).head.sequence < 0:
                require_fits_model(self.plan, self.workflow_input)
            writer = RunWriter.as_owner(self.place, self._stored)
            past = Past.of_stored(writer.run)
        elif self.earlier is not None:
            past = Past.of_history(self.earlier._history)
        return Execution(
            self.plan,
            self.workflow_input,
            past,
            self.options.get("limits") or RunLimits(),
            platform=self.options.get("platform"),
            resources=self._shared,
            writer=writer,
            saving=Saving(self.options.get("strict", False), patience.DEFAULT_PATIENCE),
        )

    def begin(self) -> Execution:
        """An execution that has replayed the past, with the answers. It has made no call yet."""
        execution = self.prepare()
        machine = execution.machine
        if self.retry_failed:
            machine.amend(Forgot([ROOT]))
        for answer in self.answers:
            if (first := machine.journal.answers.get(answer.id)) and not says_the_same(
                first, answer
            ):
                raise _refusal(answer.id, already_answered(first), self.earlier)
            machine.answer(answer)
        execution.replay()
        for answer in self.answers:
            if answer.id in machine.refusals:
                raise _refusal(answer.id, machine.refusals[answer.id], self.earlier)
        return execution

    def _stored(self, place: Place) -> StoredRun:
        if self.earlier is None:
            stored = place.open() or new_run(place, self.plan.workflow.name)
        elif (stored := _reopen(place)).head.run_id != self.earlier._history.run_id:
            raise StoreError(f"{place} is no longer this run. Resume it with execute_workflow.")
        _require_same_workflow(stored.head.workflow_name, self.plan)
        return stored

    def conclude(self, execution: Execution, *, raising: bool) -> RunState:
        machine, error = execution.machine, execution.error()
        run = RunState(
            workflow_name=self.plan.workflow.name,
            status=execution.status,
            state=as_plain(machine.state.values),
            output=machine.result.output or {},
            outcome=machine.result.outcome,
            error=str(error) if error else None,
            cost=float(machine.journal.cost),
            interrupts=machine.questions(),
            _history=self._history(execution),
        )
        if error is not None and raising:
            error.run = run
            raise error
        return run

    def _history(self, execution: Execution) -> History:
        machine, place = execution.machine, self.place
        frames = [*(frame.snapshot() for frame in machine.open_frames()), *machine.ended]
        first_version = 1 if machine.journal.began_in_format_1 else VERSION
        if place is not None:
            return History(
                machine.run_id,
                first_version,
                execution.input,
                lambda: list(_reopen(place).journal({})),
                lambda: list(_reopen(place).trace()),
                frames,
                place,
            )
        log = machine.log
        records: list[Record] = self.earlier._history.records() if self.earlier else []
        rows = self.earlier._history.rows() if self.earlier else []
        return History(
            machine.run_id,
            first_version,
            execution.input,
            lambda: [*records, *(entry for entry in log if not isinstance(entry, Row))],
            lambda: [*rows, *(entry for entry in log if isinstance(entry, Row))],
            frames,
        )


def place_in(store: RunStore) -> Place:
    patient = PatientStore(store, patience.DEFAULT_PATIENCE)
    return Place(patient, patient)


def _reopen(place: Place) -> StoredRun:
    if (run := place.open()) is None:
        raise StoreError(f"{place} has been removed. Restore it, or start a new run.")
    return run


def _plan(workflow: Workflow | Json, registry: Registry, options: RunOptions, kind: Any) -> Plan:
    if name := min(options.keys() - kind.__optional_keys__, default=None):
        raise TypeError(
            f'There is no option "{name}". {suggest(name, sorted(kind.__optional_keys__))}'
        )
    return compile_plan(workflow, registry, options.get("reducers"), options.get("subgraphs"))


def _require_same_workflow(name: str, plan: Plan) -> None:
    if name != plan.workflow.name:
        raise WorkflowExecutionError(
            f'This is a run of "{name}", not of "{plan.workflow.name}". '
            "Resume it with its own workflow, or start a new run elsewhere."
        )


def _answers(run: RunState, options: ResumeOptions) -> list[Answered]:
    given = dict(options.get("answers") or {})
    payload, outcome = options.get("resume_payload"), options.get("resume_outcome", "submitted")
    if payload is not None or outcome != "submitted":
        if run.interrupt is None:
            cause = f"The run is {run.status}, with no open question. Resume it without an answer."
            raise WorkflowExecutionError(cause, run)
        given[run.interrupt.id] = Answer(outcome, {} if payload is None else payload)
    try:
        return checked_answers(given.items(), run.interrupts, run._history.records)
    except WorkflowExecutionError as error:
        error.run = run
        raise


def checked_answers(
    given: Iterable[tuple[str, Answer]],
    asked: list[InterruptRequest],
    records: Callable[[], Iterable[Record]],
) -> list[Answered]:
    """Each must fit an open question, or be to one that the journal has an answer for."""
    questions, answers = {question.id: question for question in asked}, []
    answered = functools.cache(lambda: {r.id for r in records() if isinstance(r, Answered)})
    for question_id, answer in given:
        try:
            answers.append(record := record_of(question_id, answer))
            if question_id in questions:
                check_answer(questions[question_id], record)
            elif question_id not in answered():
                raise RuleError("no such question is open. Take the id of one that is.")
        except RuleError as error:
            raise _refusal(question_id, str(error), None) from None
    return answers


def _refusal(question_id: str, cause: str, run: RunState | None) -> WorkflowExecutionError:
    return WorkflowExecutionError(f'The answer to "{question_id}" is refused: {cause}', run)
