"""Unit-test a workflow without Airflow, paid calls, people or real time."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Final

from wf_core.bodies.functions import signature_of
from wf_core.bodies.loops.sources import SOURCE_BLOB
from wf_core.calls.call import Call
from wf_core.errors import WorkflowExecutionError
from wf_core.handlers.marks import handler_of
from wf_core.journal.records import NamedBlob
from wf_core.machine.limits import RunLimits
from wf_core.machine.plan import Plan
from wf_core.questions.answers import Answer, InterruptRequest
from wf_core.runtime.api import checked_answers, result_of
from wf_core.runtime.async_driver import AsyncDriver
from wf_core.runtime.event_loop import require_no_running_loop, run_on_own_loop
from wf_core.runtime.plans import checked_input, compile_plan
from wf_core.runtime.run_state import RunState
from wf_core.runtime.session import Session, SessionOptions
from wf_core.values import Json
from wf_core.values.annotations import name_of

__all__ = ["run", "run_async"]

_NOT_REPEATABLE: Final = (
    "Get each value that changes, such as the time or a random number, from a call: "
    "`await wf.call(datetime.now)`."
)

Function = Callable[..., Any]
Script = Answer | Iterable[Answer] | Callable[[InterruptRequest], Answer]


def run(
    workflow: object,
    workflow_input: Any = None,
    *,
    fakes: Mapping[Function, Function] | None = None,
    answers: Mapping[str, Script] | None = None,
    resources: Mapping[str, Any] | None = None,
    check_resume: bool = False,
) -> RunState:
    """Run a workflow to its end. Waits and back-off take no real time.

    It raises `WorkflowExecutionError` if the run fails. A question that `answers` does not cover
    is left open in the run that is returned.

    :param fakes: What to call instead of each handler, or each function given to `wf.call`.
    :param answers: By a question's kind: one answer for all, answers in turn, or a function.
    :param check_resume: Also run it again, resuming after every call. That must give the same
        output with no call repeated, or `AssertionError` is raised. No handler is called for it.
    """
    require_no_running_loop("wf_core.testing.run", remedy="`await testing.run_async(…)`")
    return run_on_own_loop(
        run_async(
            workflow,
            workflow_input,
            fakes=fakes,
            answers=answers,
            resources=resources,
            check_resume=check_resume,
        )
    )


async def run_async(
    workflow: object,
    workflow_input: Any = None,
    *,
    fakes: Mapping[Function, Function] | None = None,
    answers: Mapping[str, Script] | None = None,
    resources: Mapping[str, Any] | None = None,
    check_resume: bool = False,
) -> RunState:
    """As `run`, for an async test."""
    checked = {real: _checked_fake(real, fake) for real, fake in (fakes or {}).items()}
    # A document finds its handlers by name.
    by_name = {
        own.name: fake for real, fake in checked.items() if (own := handler_of(real).definition)
    }
    # What `@task.workflow` gives has its workflow as an attribute.
    given: Any = getattr(workflow, "workflow", workflow)
    plan = compile_plan(given, by_name)
    options = SessionOptions(resources=resources, fakes=checked)
    trial = _Trial(plan, checked_input(plan, workflow_input), options, _Answerer(answers or {}))
    result = await trial.run_whole()
    if check_resume:
        await trial.require_same_when_resumed(result)
    return result


def _checked_fake(real: Function, fake: Function) -> Function:
    """The fake, made to take the arguments of the real function by the same names."""
    if not callable(real):
        raise TypeError(f"fakes has the key {real!r}. Give the handler itself, and not its name.")
    callee = handler_of(real).callee
    wanted = callee.signature if callee else signature_of(real)
    offered = signature_of(fake)
    if wanted is None or offered is None:
        return functools.wraps(real)(lambda *args, **kwargs: fake(*args, **kwargs))
    contexts = callee.contexts if callee else ()
    named = [
        p for p in wanted.parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    ]
    positional = [p for p in wanted.parameters.values() if p.kind is p.POSITIONAL_ONLY]
    try:
        offered.bind(
            *positional,
            **{p.name: p for p in named},
            **{n: n for n in contexts if n in offered.parameters},
        )
    except TypeError as error:
        raise TypeError(
            f"The fake of {name_of(real)} does not fit it: {error}. "
            f"Give it the parameters ({', '.join(wanted.parameters)})."
        ) from None

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = {name: kwargs.pop(name) for name in contexts if name in kwargs}
        bound = wanted.bind(*args, **kwargs)
        bound.apply_defaults()
        taken = {name: value for name, value in given.items() if name in offered.parameters}
        if len(named) == len(wanted.parameters):
            return fake(**bound.arguments, **taken)
        return fake(*bound.args, **bound.kwargs, **taken)

    return call


class _Answerer:
    """Gives the scripted answers."""

    def __init__(self, scripts: Mapping[str, Script]) -> None:
        self._scripts = {
            kind: script if isinstance(script, Answer) or callable(script) else iter(script)
            for kind, script in scripts.items()
        }

    def answer(self, question: InterruptRequest) -> Answer | None:
        script = self._scripts.get(question.kind)
        if script is not None and question.refusal:
            raise WorkflowExecutionError(
                f'The answer to "{question.kind}" is refused: {question.refusal}'
            )
        if isinstance(script, Iterator):
            return next(script, None)
        return script(question) if callable(script) else script


class _Driver(AsyncDriver):
    """Skips back-off, and keeps each call. When resuming, it gives one kept result and stops."""

    def __init__(self, trial: _Trial, *arguments: Any) -> None:
        self._trial = trial
        super().__init__(*arguments)

    async def _back_off(self, call: Call, delay: float) -> None:
        await super()._back_off(call, 0)

    async def _execute(self, call: Call) -> None:
        calls = call.members()
        if self._trial.is_resuming:
            for each in calls:
                self._repeat_result(each)
            self.stop()
        else:
            self._trial.calls.update(((each.key, each.digest), each) for each in calls)
            await super()._execute(call)

    def _repeat_result(self, call: Call) -> None:
        first = self._trial.calls.pop((call.key, call.digest), None)
        if first is None:
            raise AssertionError(
                f"A resume makes a call of {call.step.handler_name}() that the first run did not "
                f"make, in {call.frame.id}, with {call.payload.decode():.300}. {_NOT_REPEATABLE}"
            )
        call.result, call.error, call.attempts = first.result, first.error, first.attempts


@dataclass
class _Trial:
    """One test of a workflow. `calls` and `answers` keep what its first run was given."""

    plan: Plan
    workflow_input: Json
    options: SessionOptions
    answerer: _Answerer
    calls: dict[tuple[str, str], Call] = field(default_factory=dict)
    answers: dict[str, Answer] = field(default_factory=dict)
    skipped_seconds: float = 0.0
    is_resuming: bool = False

    def __post_init__(self) -> None:
        self.options = replace(self.options, clock=lambda: time.time() + self.skipped_seconds)

    async def run_whole(self) -> RunState:
        session = Session(self.plan, self.workflow_input, self.options)
        return result_of(await self._drive(session), raising=True)

    async def require_same_when_resumed(self, whole: RunState) -> None:
        self.is_resuming = True
        options = replace(
            self.options, limits=RunLimits(max_active_calls=1), max_repeats=0, uses_jobs=False
        )
        # With the same id, the run's questions get the same ids, and so the same answers.
        blobs = (record for record in whole._history.records() if isinstance(record, NamedBlob))
        sources = [blob for blob in blobs if blob.name.startswith(SOURCE_BLOB)]
        history = replace(whole._history, entries=[*sources], frames=[])
        resumes_left = 1
        while resumes_left >= 0:
            session = Session(self.plan, self.workflow_input, options, history)
            try:
                session = await self._drive(session)
                resumed = result_of(session, raising=True)
            except WorkflowExecutionError as error:
                raise AssertionError(f"The run fails when it is resumed. {error}") from error
            history = resumed._history
            resumes_left -= not session.monitor.has_work_left
        if (resumed.status, resumed.output) != (whole.status, whole.output):
            raise AssertionError(
                f"The run is {whole.status} with {whole.output!r:.1000}, but when resumed it is "
                f"{resumed.status} with {resumed.output!r:.1000}. {_NOT_REPEATABLE}"
            )

    async def _drive(self, session: Session) -> Session:
        async def drive(session: Session, driver: AsyncDriver) -> None:
            while True:
                await driver.run(max_sleep=0)
                if session.monitor.stop is not None or session.monitor.result is not None:
                    break
                if not self._answer(session, driver) and not self._skip_wait(session):
                    break

        return await session.run(drive, functools.partial(_Driver, self))

    def _answer(self, session: Session, driver: AsyncDriver) -> bool:
        questions = session.monitor.questions()
        for question in () if self.is_resuming else questions:
            answer = self.answerer.answer(question)
            if answer is not None:
                self.answers[question.id] = replace(
                    answer, answered_at=answer.answered_at or datetime.now(UTC)
                )
        given = [(q.id, self.answers[q.id]) for q in questions if q.id in self.answers]
        driver.answer(checked_answers(given, questions, list))
        return bool(given)

    def _skip_wait(self, session: Session) -> bool:
        due = session.wake_at
        if due is not None:
            self.skipped_seconds = max(self.skipped_seconds, due - time.time())
        return due is not None
