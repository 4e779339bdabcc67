"""A body's question."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from msgspec import Raw
from msgspec.structs import astuple
from pydantic import ValidationError, create_model

from wf_core.bodies.awaits import Await
from wf_core.bodies.body import Body
from wf_core.bodies.repeats import Repeats
from wf_core.bodies.results import VALUE
from wf_core.bodies.scope import Line, at_line
from wf_core.bodies.steps import StepTable, unbound
from wf_core.compiler.plan import Contract, InterruptStep, Link
from wf_core.compiler.redaction import hidden_by_schema
from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers.policies import CachePolicy, cache_seconds
from wf_core.journal.records import Answered, Asked, Failed, Keyed, Raised
from wf_core.journal.trace import Row
from wf_core.machine.effects import Steps
from wf_core.machine.failures import Failure, StepError
from wf_core.machine.frames import Frame, PauseScope
from wf_core.machine.questions import Asking, digest_of_question
from wf_core.models.steps import InterruptNode
from wf_core.questions.answers import fault_of
from wf_core.values import Json, copy_json, copy_with_notes, encode, encode_sorted
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.hints import Hint
from wf_core.values.schemas import Schema

T = TypeVar("T")


@dataclass(frozen=True)
class Reply(Generic[T]):
    """The answer to a question. `answered_at` is an ISO time."""

    payload: T
    outcome: str
    answered_by: str | None
    answered_at: str


class AnswerTimeout(TimeoutError):
    """Nobody answered a question before its deadline."""


@dataclass(frozen=True)
class Form:
    """What equal kinds of question share. An answer that is no object is in the field `value`."""

    step: InterruptStep
    hint: Hint
    is_wrapped: bool


def ask(
    body: Body,
    line: Line,
    kind: str,
    shown: object,
    answer: Any,
    draft: object,
    outcomes: Sequence[str],
    assignees: Sequence[str],
    cache: object,
) -> Coroutine[Any, Any, Reply[Any]]:
    if isinstance(outcomes, str) or isinstance(assignees, str):
        raise body.host.mistake(line, 'outcomes and assignees are lists. Write ["…"].')
    try:
        policy = None if cache is None else CachePolicy(cache_seconds(cache))
    except RuleError as error:
        raise body.host.mistake(line, f"wf.ask cannot ask this: {error}") from None
    if answer is None:
        answer = dict if draft is None else type(draft)
    try:
        settings = kind, answer, tuple(outcomes), tuple(assignees)
        form = body.steps.cached(settings, lambda: form_of(body.steps, *settings))
        question = BodyQuestion(body, form, shown, draft, policy, line)
    except ValidationError as error:
        raise body.host.mistake(line, f"wf.ask cannot take this {fault_of(error)}") from None
    except (InvalidWorkflowError, RuleError, TypeError) as error:
        message = f"wf.ask cannot ask this: {error}"
        # A bad value, such as NaN, fails only its item.
        if isinstance(error, RuleError) and "has no JSON form" not in message:
            raise RuleError(at_line(line, message)) from None
        raise body.host.mistake(line, message) from None
    return body.expect(question, question.run())


def form_of(
    steps: StepTable,
    kind: str,
    answer: Any,
    outcomes: Sequence[str],
    assignees: Sequence[str],
    schema: Json | None = None,
) -> Form:
    """`schema` takes the place of the answer's own, and is no part of a question's identity."""
    owner = f'the answer to "{kind}"'
    hint = Hint(answer, owner)
    is_wrapped = not hint.is_object
    if is_wrapped:
        hint = Hint(create_model("Answer", value=(answer, ...)), owner)
    overrules = hint.overrules_schema if schema is None else None
    schema = schema or hint.schema
    model = InterruptNode.model_validate(
        {
            "kind": kind,
            "id": kind,
            "outcomes": outcomes,
            "assignees": assignees,
            "resume_schema": schema,
        }
    )
    hidden = hidden_by_schema(schema)
    result = Contract("payload", Schema(schema, (), hidden), overrules)
    step = InterruptStep(
        **steps.fields(kind, "interrupt"),
        **unbound((), hidden, result),
        links={outcome: Link(outcome, None) for outcome in model.outcomes},
        model=model,
        answer=hint,
        signature=encode_sorted([kind, sorted(model.outcomes), hint.schema]),
    )
    return Form(step, hint, is_wrapped)


class BodyQuestion(Await):
    """One question. A change to what it shows, or to its draft, makes it another."""

    def __init__(
        self,
        body: Body,
        form: Form,
        shown: object,
        draft: object,
        cache: CachePolicy | None,
        line: Line,
    ) -> None:
        super().__init__(form.step, line)
        self._body = body
        self._form = form
        self._cache = cache
        self._answer: Any = None
        converted = to_json({} if shown is None else shown, "what it shows", ANY_STORABLE)
        if not isinstance(converted, dict):
            shown, converted = {VALUE: shown}, {VALUE: converted}
        self._shown: Json = copy_json(converted)
        self._draft: Json | None = None
        hiding, step = body.hiding, form.step
        hidden_in_draft = step.outputs.hidden
        if draft is not None:
            whole = {VALUE: draft} if form.is_wrapped else draft
            self._draft = to_json(whole, "its draft", form.hint.classes | ANY_STORABLE)
            Contract("its draft", None).check(self._draft)
            hidden_in_draft = hiding.learn(whole, self._draft, hidden_in_draft)
        self._asked_step = replace(
            step,
            **unbound(hiding.learn(shown, converted), hidden_in_draft, step.result),
            signature=step.signature + encode_sorted(self._draft),
        )

    async def run(self) -> Reply[Any]:
        body, step = self._body, self._asked_step
        digest = digest_of_question(step, body.frame, self._shown)
        await body.begin(self, f"?{step.label}@{digest}")
        if body.may_hold_back:
            await body.hold_back(self, has_ended=self.key in body.host.context.traced)
        frame = body.frame_for(self)
        # The question holds up only the task that awaits it.
        frame.pause_scope = PauseScope(frame.pause_scope)
        answered = await body.perform(self, frame, self._steps(frame), is_long=True)
        if isinstance(answered, StepError):
            failed = body.failed(self)
            failed.failure = Failure.of(frame, answered, str)
            failed.failure.frame = body.frame
            body.host.context.stats.errors[self.step] += 1
            raise body.raising(self, failed, AnswerTimeout(str(answered)))
        outcome = answered.outcome or ""
        body.succeeded(self)
        body.frame.just_answered = frame.just_answered
        self.branch.ends = ((self.step, outcome),)
        return Reply(self._answer, outcome, answered.by, answered.at)

    def _steps(self, frame: Frame) -> Steps[Answered | StepError]:
        asking = _BodyAsking(
            self._body.host.context,
            frame,
            self._asked_step,
            self.key,
            self._shown,
            self._use_answer,
            self._draft,
            self._cache,
        )
        asking.repeats, asking.line = self._body.host.repeats, self.line
        asking.check_limits = self._body.host.bridge.check_repeats
        try:
            return (yield from asking.run())
        except StepError as expired:
            return expired

    def _use_answer(self, payload: Json, _row: Row) -> None:
        restored = self._form.hint.restore(copy_with_notes(payload), "payload")
        self._body.hiding.learn(restored, payload, self._form.step.outputs.hidden)
        self._answer = restored.value if self._form.is_wrapped else restored


class _BodyAsking(Asking):
    """Finds a question by its key alone. A missed deadline stands, as a call's failure does."""

    repeats: Repeats
    line: Line
    check_limits: Callable[[], None]
    _is_new = False

    def _recall(self, digest: str) -> Sequence[Keyed]:
        records = self.context.journal.recall(self.key, digest)
        self.repeats.uncount(self.key)
        self._is_new = not records
        return records

    def _log(self, record: Asked | Failed) -> None:
        if isinstance(record, Failed):
            self.context.log.append(Raised(*astuple(record)))
            return
        hiding = self.frame.hiding
        shown = hiding.shown(self.payload, self.step.inputs.hidden) or {}
        if self.draft is not None:
            shown = {**shown, "draft": hiding.shown(self.draft, self.step.outputs.hidden)}
        record.shown = Raw(encode(shown))
        self.context.log.append(record)
        is_new, self._is_new = self._is_new, False
        if is_new and self.context.journal.has_records:
            what = f'the question "{self.step.model.kind}"'
            self.repeats.count(self.key, self.line, what, lambda: copy_json(shown), {})
            self.check_limits()
