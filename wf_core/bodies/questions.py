"""A body's questions and waits."""

from __future__ import annotations

import linecache
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Final, Generic, TypeVar

from msgspec import Raw
from msgspec.structs import astuple
from pydantic import BaseModel, ValidationError, create_model

from wf_core.bodies.awaits import Await
from wf_core.bodies.body import Body
from wf_core.bodies.calls import call_for_file, with_files_seen
from wf_core.bodies.looking import COPY
from wf_core.bodies.repeats import Repeats
from wf_core.bodies.results import VALUE
from wf_core.bodies.scope import Line, at_line
from wf_core.bodies.steps import StepTable
from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers.policies import CachePolicy, cache_seconds
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Answered, Asked, Failed, Keyed, Raised, Timed
from wf_core.journal.trace import Row
from wf_core.machine.frames import Link, PauseScope, Steps, Turn, perform
from wf_core.machine.limits import require_amount
from wf_core.machine.stops import Failure, StepError
from wf_core.questions.answers import fault_of
from wf_core.questions.asking import Asking, QuestionStep, digest_of_question
from wf_core.values import Json, copy_json, copy_with_notes, encode, encode_sorted, seconds_of
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.files import ENCODED_MARK, MARK, FileValue, by_content, found_in, shown_files
from wf_core.values.hidden import hidden_by_schema
from wf_core.values.hints import Hint
from wf_core.values.names import Name, Outcomes
from wf_core.values.schemas import Contract, Schema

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


class _Words(BaseModel):
    kind: Name
    outcomes: Outcomes
    assignees: list[Name]


@dataclass(frozen=True)
class Form:
    """What equal kinds of question share. An answer that is no object is in the field `value`."""

    step: QuestionStep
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
        if isinstance(error, RuleError) and error.refused_class is None:
            raise RuleError(at_line(line, message)) from None
        raise body.host.mistake(line, message) from None
    if any(not file._checksum for file in question.files):

        async def ask_after_looks() -> Reply[Any]:
            body.not_awaited.pop(question.frame, None)
            seen = await with_files_seen(body, line, (shown, draft))
            return await BodyQuestion(body, form, *seen, policy, line).run()

        return body.expect(question.frame, ask_after_looks())
    return body.expect(question.frame, question.run())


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
    words = _Words(kind=kind, outcomes=list(outcomes), assignees=list(assignees))
    hidden = hidden_by_schema(schema)
    step = QuestionStep(
        **steps.fields(kind, "interrupt"),
        **dict(words),
        links={outcome: Link(outcome) for outcome in words.outcomes},
        signature=encode_sorted([kind, sorted(words.outcomes), hint.schema]),
        request_schema={"type": "object"},
        resume_schema=schema,
        result=Contract("payload", Schema(schema, (), hidden), overrules),
        answer=hint,
        hidden_in_payload=(),
        hidden_in_output=hidden,
    )
    return Form(step, hint, is_wrapped)


class BodyQuestion:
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
        self.frame = body.new_await(form.step, line)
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
        hidden_in_draft = step.hidden_in_output
        if draft is not None:
            whole = {VALUE: draft} if form.is_wrapped else draft
            self._draft = to_json(whole, "its draft", form.hint.classes | ANY_STORABLE)
            Contract("its draft", None).check(self._draft)
            hidden_in_draft = hiding.learn(whole, self._draft, hidden_in_draft)
        self._asked_step = replace(
            step,
            hidden_in_payload=hiding.learn(shown, converted),
            hidden_in_output=hidden_in_draft,
            signature=step.signature + by_content(encode_sorted(self._draft)),
        )
        has_files = ENCODED_MARK in encode([self._shown, self._draft])
        self.files = found_in((shown, draft), FileValue) if has_files else []
        self._has_copied = not self.files

    async def run(self) -> Reply[Any]:
        body, frame, step = self._body, self.frame, self._asked_step
        await body.assign_key(
            frame, f"?{step.label}@{digest_of_question(step, frame, self._shown)}"
        )
        await body.hold_back(frame, has_ended=frame.key in body.context.traced)
        # The question holds up only the task that awaits it.
        frame.pause_scope = PauseScope(frame.pause_scope)
        answered = await body.perform(frame, self._steps(frame))
        if answered is None:
            await self._copy_files()
            answered = await body.perform(frame, self._steps(frame))
        assert answered is not None
        if isinstance(answered, StepError):
            failed = body.failed(frame)
            failed.failure = Failure.of(frame, answered, str)
            failed.failure.frame = body.frame
            body.context.stats.errors[frame.step] += 1
            raise body.raising(frame, failed, AnswerTimeout(str(answered)))
        outcome = answered.outcome or ""
        body.succeeded(frame)
        body.frame.just_answered = frame.just_answered
        frame.branch.ends = ((frame.step, outcome),)
        return Reply(self._answer, outcome, answered.by, answered.at)

    async def _copy_files(self) -> None:
        """The server reads only the run's own store. Data that looks like a file is not copied."""
        hiding, step = self._body.hiding, self._asked_step
        shown = hiding.shown(self._shown, step.hidden_in_payload)
        drafted = hiding.shown(self._draft, step.hidden_in_output)
        visible = {(each[MARK], each["url"]) for each in shown_files([shown, drafted])}
        for file in dict.fromkeys(self.files):
            if (file._checksum, file._url) in visible:
                await call_for_file(self._body, self.frame.line, COPY, file)[1]
        self._has_copied = True

    def _steps(self, frame: Await) -> Steps[Answered | StepError | None]:
        """Gives None if its files must be copied first."""
        asking = _BodyAsking(
            self._body.context,
            frame,
            self._asked_step,
            frame.key,
            self._shown,
            self._use_answer,
            self._draft,
            self._cache,
        )
        asking.repeats, asking.line = self._body.host.repeats, frame.line
        asking.check_limits = self._body.host.dispatcher.check_repeats
        asking.has_its_files = self._has_copied
        try:
            return (yield from asking.run())
        except _FilesMissingError:
            return None
        except StepError as expired:
            return expired

    def _use_answer(self, payload: Json, _row: Row) -> None:
        restored = self._form.hint.restore(copy_with_notes(payload), "payload")
        # Or a reviewer could have the task read, and then show, any file that it can reach.
        own = {(file._checksum, file._name) for file in self.files}
        if any((each._checksum, each._name) not in own for each in found_in(restored, FileValue)):
            raise RuleError("an answer can name only the files that its question has.")
        self._body.hiding.learn(restored, payload, self._form.step.hidden_in_output)
        self._answer = restored.value if self._form.is_wrapped else restored


class _FilesMissingError(Exception):
    pass


class _BodyAsking(Asking):
    """Finds a question by its key alone. A missed deadline stands, as a call's failure does."""

    repeats: Repeats
    line: Line
    check_limits: Callable[[], None]
    has_its_files: bool
    _is_new = False

    def _before_asking(self) -> None:
        if not self.has_its_files:
            raise _FilesMissingError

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
        shown = hiding.shown(self.payload, self.step.hidden_in_payload) or {}
        if self.draft is not None:
            shown = {**shown, "draft": hiding.shown(self.draft, self.step.hidden_in_output)}
        record.shown = Raw(encode(shown))
        self.context.log.append(record)
        is_new, self._is_new = self._is_new, False
        if is_new and self.context.journal.has_records:
            what = f'the question "{self.step.kind}"'
            self.repeats.count(self.key, self.line, what, lambda: copy_json(shown), {})
            self.check_limits()


# A body's wait. It is known by its length or its end.
#
# That may differ on each resume, as with random jitter or `now + delay`, and the wait would then
# never end. So a wait with no record goes on with an unused one that the same line of code began.

_SAME_LENGTH_SECONDS: Final = 0.25


def wait(body: Body, line: Line, duration: Any, until: Any) -> Coroutine[Any, Any, None]:
    try:
        if (duration is None) == (until is None):
            raise ValueError("give it either seconds or until=.")
        if until is None:
            require_amount("seconds", seconds_of(duration))
        elif not isinstance(until, datetime):
            raise ValueError(f"until is a {type(until).__name__}. Give a datetime.")
    except ValueError as error:
        raise body.host.mistake(line, f"wf.wait cannot wait so: {error}") from None
    awaited = body.new_await(body.steps.plain("wait", "wait"), line)
    due = None if until is None else until.replace(tzinfo=until.tzinfo or UTC).timestamp()
    return body.expect(awaited, _wait(body, awaited, float(seconds_of(duration or 0)), due))


async def _wait(body: Body, frame: Await, seconds: float, until: float | None) -> None:
    await body.assign_key(frame, f"+wait@{digest_of(encode([seconds, until]))}")
    await body.hold_back(frame, has_ended=frame.key in body.context.traced)
    await body.perform(frame, _steps_of_wait(body, frame, seconds, until))
    body.context.stats.visits[frame.step] += 1


def _steps_of_wait(body: Body, frame: Await, seconds: float, until: float | None) -> Steps[None]:
    context, key, digest = body.context, frame.key, digest_of(frame.item_digest)
    code = digest_of(linecache.getline(*frame.line).strip().encode())
    length = seconds if until is None else until - time.time()

    def is_same_wait(earlier: Timed) -> bool:
        # Another fixed time is another wait, and a time as far ahead as before is `now + delay`.
        is_as_long = until is None or abs(earlier.seconds - length) < _SAME_LENGTH_SECONDS
        return earlier.code == code and earlier.digest == digest and is_as_long

    records = context.journal.recall(key, digest)
    if not records and context.journal.has_records:
        key = body.host.repeats.similar_wait(key, is_same_wait) or key
        records = context.journal.recall(key, digest)
    timed = records[-1] if records else None
    if not isinstance(timed, Timed):
        yield from perform(Turn(frame))
        due = context.now + seconds if until is None else until
        timed = Timed(key, digest, due, frame.item_labels, length, code)
        context.log.append(timed)
    yield from context.sleep_until(frame, timed.due)
    started = min(timed.due - timed.seconds, context.now)
    context.trace_once(context.row(key, frame, frame.step, Link("done"), started), frame)
