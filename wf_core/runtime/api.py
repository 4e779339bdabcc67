"""Running and resuming a workflow from Python."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypedDict, Unpack

from wf_core import retrying
from wf_core.database.settings import DatabaseSettings
from wf_core.errors import RuleError, StoreError, WorkflowExecutionError, suggest
from wf_core.handlers.marks import PreparedSubgraph, Reducers, Registry
from wf_core.journal.records import RETRY_FAILED, Answered, Record
from wf_core.machine.limits import MAX_REPEATS_OF_BODY, RunLimits, Sample
from wf_core.machine.plan import Plan
from wf_core.models.workflow import Workflow
from wf_core.questions.answers import Answer, InterruptRequest, check_answer, record_of
from wf_core.runtime.event_loop import require_no_running_loop, run_on_own_loop
from wf_core.runtime.plans import checked_input, compile_plan, require_fits_model
from wf_core.runtime.run_state import History, RunState
from wf_core.runtime.session import Session, SessionOptions
from wf_core.storage.background import SaveOptions
from wf_core.storage.reader import RunStores, StoredRun
from wf_core.storage.stores import RetryingStore, RunStore, open_store
from wf_core.values import Json, unpack


def execute_workflow(
    workflow: Workflow | Json,
    workflow_input: Any,
    registry: Registry = (),
    **options: Unpack[ExecuteOptions],
) -> RunState:
    """Run until the workflow ends or asks a question, making one handler call at a time.

    With a `store` the run is saved as it goes, and a run that the store already holds is resumed.
    """
    return Invocation.to_execute(workflow, workflow_input, registry, options).run_sync()


def resume_workflow(
    workflow: Workflow | Json,
    run: RunState,
    registry: Registry = (),
    **options: Unpack[ResumeOptions],
) -> RunState:
    """Go on with an interrupted or failed run, repeating no recorded call. `run` is not changed."""
    return Invocation.to_resume(workflow, run, registry, options).run_sync()


async def execute_workflow_async(
    workflow: Workflow | Json,
    workflow_input: Any,
    registry: Registry = (),
    **options: Unpack[ExecuteOptions],
) -> RunState:
    """As `execute_workflow`, with calls overlapping up to the node-call budget."""
    invocation = Invocation.to_execute(workflow, workflow_input, registry, options)
    return await invocation.run_async(raising=True)


async def resume_workflow_async(
    workflow: Workflow | Json,
    run: RunState,
    registry: Registry = (),
    **options: Unpack[ResumeOptions],
) -> RunState:
    """As `resume_workflow`, with calls overlapping up to the node-call budget."""
    invocation = Invocation.to_resume(workflow, run, registry, options)
    return await invocation.run_async(raising=True)


async def execute_workflow_result_async(
    workflow: Workflow | Json,
    workflow_input: Any,
    registry: Registry = (),
    **options: Unpack[ExecuteOptions],
) -> RunState:
    """As `execute_workflow_async`, but a run that fails is returned."""
    invocation = Invocation.to_execute(workflow, workflow_input, registry, options)
    return await invocation.run_async(raising=False)


async def resume_workflow_result_async(
    workflow: Workflow | Json,
    run: RunState,
    registry: Registry = (),
    **options: Unpack[ResumeOptions],
) -> RunState:
    """As `resume_workflow_async`, but a run that fails is returned."""
    invocation = Invocation.to_resume(workflow, run, registry, options)
    return await invocation.run_async(raising=False)


# One call of the Python API: it checks the arguments, and opens a session for them.


class RunOptions(TypedDict, total=False):
    """The keywords that running and resuming share."""

    reducers: Reducers | None
    subgraphs: Mapping[str, PreparedSubgraph] | None
    limits: RunLimits | None
    platform: Any
    resources: Mapping[str, Any] | None
    open_resources: Mapping[str, Any] | None
    strict: bool
    database: str | os.PathLike[str] | None
    refresh_cache: bool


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
    """What a caller of the Python API or of `wf` has asked for. `earlier` is the run to resume."""

    plan: Plan
    workflow_input: Json
    options: RunOptions
    stores: RunStores | None
    earlier: RunState | None = None
    answers: list[Answered] = field(default_factory=list)
    retry_failed: bool = False
    # How the caller names the database, for messages.
    database_setting: str = "database="
    sample: Sample | None = None

    @classmethod
    def to_execute(
        cls, workflow: Workflow | Json, given: Any, registry: Registry, options: ExecuteOptions
    ) -> Self:
        plan, store = _plan(workflow, registry, options, ExecuteOptions), options.get("store")
        stores = None if store is None else stores_in(open_store(store))
        return cls(plan, checked_input(plan, given), options, stores)

    @classmethod
    def to_resume(
        cls, workflow: Workflow | Json, run: RunState, registry: Registry, options: ResumeOptions
    ) -> Self:
        plan = _plan(workflow, registry, options, ResumeOptions)
        given = options.get("workflow_input")
        _require_same_workflow(run.workflow_name, plan)
        checked = checked_input(
            plan, unpack(run._history.workflow_input) if given is None else given
        )
        answers = _answers(run, options)
        retry_failed = options.get("retry_failed", False)
        entries = run._history.entries
        stores = entries if isinstance(entries, RunStores) else None
        return cls(plan, checked, options, stores, run, answers, retry_failed)

    def run_sync(self) -> RunState:
        if self.plan.has_bodies():
            require_no_running_loop(f'The workflow "{self.plan.name}"')
            limits = replace(self.options.get("limits") or RunLimits(), max_active_calls=1)
            self.options = {**self.options, "limits": limits}
            return run_on_own_loop(self.run_async(raising=True))
        for name in (name for plan in self.plan.with_subgraphs() for name in plan.async_handlers()):
            require_no_running_loop(f'The handler "{name}"')
        return result_of(self.open().run_sync(), raising=True)

    async def run_async(self, *, raising: bool) -> RunState:
        session = await asyncio.to_thread(self.open) if self.stores else self.open()
        return result_of(await session.run(), raising=raising)

    def open(self) -> Session:
        """Take the run over. Its replay raises if an answer cannot be used."""
        return Session(
            self.plan,
            self.workflow_input,
            self._session_options(),
            self._run_to_open(),
            resets=[RETRY_FAILED] if self.retry_failed else [],
            answers=self.answers,
        )

    def _session_options(self) -> SessionOptions:
        given, to_open = self.options.get("resources"), self.options.get("open_resources") or {}
        in_both = to_open.keys() & (given or ())
        if in_both:
            raise TypeError(f'"{min(in_both)}" is in both resources and open_resources. Keep one.')
        limits = self.options.get("limits") or RunLimits()
        default_repeats = MAX_REPEATS_OF_BODY if self.plan.has_bodies() else None
        return SessionOptions(
            limits=limits,
            sample=self.sample,
            max_repeats=default_repeats if limits.max_repeats is None else limits.max_repeats,
            refuse=lambda answer, cause: _refusal(answer.id, cause, self.earlier),
            saving=SaveOptions(self.options.get("strict", False), retrying.DEFAULT_RETRY_SECONDS),
            platform=self.options.get("platform"),
            resources=given,
            open_resources=to_open,
            database=DatabaseSettings.of(self.database_setting, self.options.get("database")),
            refresh_cache=self.options.get("refresh_cache", False),
        )

    def _run_to_open(self) -> StoredRun | History | None:
        if self.stores is None:
            return None if self.earlier is None else self.earlier._history
        # A mistake must be found before the claim stops the process that has the run.
        self.stores.require_no_other_files()
        if self._stored_run(self.stores).head.sequence < 0:
            require_fits_model(self.plan, self.workflow_input)
        return self._stored_run(self.stores.claim())

    def _stored_run(self, stores: RunStores) -> StoredRun:
        if self.earlier is None:
            run = stores.open() or stores.new_run(self.plan.name)
        else:
            run = stores.reopen()
            if run.head.run_id != self.earlier._history.run_id:
                raise StoreError(
                    f"{stores} is no longer this run. Resume it with execute_workflow."
                )
        _require_same_workflow(run.head.workflow_name, self.plan)
        return run


def result_of(session: Session, *, raising: bool) -> RunState:
    """The run of a session that has ended. With `raising`, a failed run is raised."""
    run, error = session.run_state(), session.error()
    if error is not None and raising:
        error.run = run
        raise error
    return run


def stores_in(store: RunStore) -> RunStores:
    """Keep a whole run in one store, whose failed operations are retried."""
    store = RetryingStore(store, retrying.DEFAULT_RETRY_SECONDS)
    return RunStores(store, store)


def _plan(workflow: Workflow | Json, registry: Registry, options: RunOptions, kind: Any) -> Plan:
    name = min(options.keys() - kind.__optional_keys__, default=None)
    if name:
        raise TypeError(
            f'There is no option "{name}". {suggest(name, sorted(kind.__optional_keys__))}'
        )
    return compile_plan(workflow, registry, options.get("reducers"), options.get("subgraphs"))


def _require_same_workflow(name: str, plan: Plan) -> None:
    if name != plan.name:
        raise WorkflowExecutionError(
            f'This is a run of "{name}", not of "{plan.name}". '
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
    """Check that each answer fits an open question, or is to one that was answered before."""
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
