"""Asks a question, or finds its recorded answer. It asks again if an answer cannot be used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final

from msgspec import Raw, json
from msgspec.structs import replace

from wf_core.errors import RuleError, suggest
from wf_core.handlers.policies import CachePolicy
from wf_core.identity.findings import NO_FINGERPRINT
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Answered, Asked, CacheEntry, Failed, Keyed
from wf_core.journal.trace import AnsweredQuestion, Row, shown
from wf_core.machine.cache import CachedCall, CacheKey, RunCache
from wf_core.machine.context import StepContext
from wf_core.machine.frames import Frame, Question, Step, Steps, Turn, perform
from wf_core.machine.stops import StepError
from wf_core.questions.answers import InterruptRequest, changed_fields, over_draft
from wf_core.values import Json, copy_json, encode, encode_sorted, unpack
from wf_core.values.annotations import class_of
from wf_core.values.files import by_content
from wf_core.values.hidden import Hidden, masked, without
from wf_core.values.hiding import Hiding
from wf_core.values.hints import Hint
from wf_core.values.leniency import lenient_keys
from wf_core.values.schemas import Contract

_EXPIRED: Final = ("AnswerTimeout", "nobody answered the question before its deadline")


_KEPT_ANSWER: Final = json.Decoder(Answered)


@dataclass(eq=False, repr=False, kw_only=True)
class QuestionStep(Step):
    """A step that asks a question. Its `links` are the outcomes.

    :param needs: The paths that an answer must have, as the workflow reads them.
    :param answer: The model of a body's question. A document has only a schema.
    """

    kind: str
    signature: bytes
    outcomes: list[str]
    assignees: list[str]
    request_schema: Json
    resume_schema: Json
    result: Contract
    needs: Sequence[str] = ()
    answer: Hint | None = None
    hidden_in_payload: Hidden
    hidden_in_output: Hidden

    def __post_init__(self) -> None:
        self.detail = self.kind


@dataclass(slots=True, eq=False, repr=False)
class OpenQuestion(Question):
    """`refused` is the payload of the last answer, if that could not be used."""

    request: InterruptRequest
    step: QuestionStep
    refused: Json

    def shown_refused(self) -> Json:
        return self.frame.hiding.shown(self.refused, self.step.hidden_in_output) or {}

    def shown(self) -> InterruptRequest:
        """The question as people see it. Only programs get the fields that are not traced."""
        request, step, hiding = self.request, self.step, self.frame.hiding
        if not step.hidden_in_payload and not step.hidden_in_output and not hiding.has_texts:
            return request
        payload = hiding.shown(request.payload, step.hidden_in_payload) or {}
        draft = hiding.shown(request.draft, step.hidden_in_output)
        return replace(request, payload=payload, draft=draft)


def digest_of_question(step: QuestionStep, frame: Frame, payload: Json) -> str:
    return digest_of(step.signature + frame.item_digest + by_content(encode_sorted(payload)))


@dataclass(slots=True)
class Asking:
    """One visit to a question.

    `use_answer` gets the answer's payload and its trace row. It may refuse with a `RuleError`.
    The `draft` stands for the fields that an answer leaves out.
    """

    context: StepContext
    frame: Frame
    step: QuestionStep
    key: str
    payload: Json
    use_answer: Callable[[Json, Row], None]
    draft: Json | None = None
    cache: CachePolicy | None = None
    _cache_key: CacheKey | None = field(default=None, init=False)
    _hit: CacheEntry | None = field(default=None, init=False)

    def run(self) -> Steps[Answered]:
        """Gives the answer that was used. Raises `StepError` if the deadline passed."""
        context, frame, answers = self.context, self.frame, self.context.journal.answers
        digest = digest_of_question(self.step, frame, self.payload)
        records = self._recall(digest)
        if self.cache is not None and context.cache is not None:
            self._cache_key = self._key_in(context.cache, self.cache)
        # An edit may have refused an answer and asked again. Once that is undone, it is used.
        for record in reversed(records):
            if type(record) is Asked and record.id in answers:
                answer = answers[record.id]
                if answer.outcome is not None and self._try_answer(record, answer):
                    return answer
        last = records[-1] if records else None
        failure = context.recorded_failure(frame, last)
        if failure is not None:
            raise failure
        if type(last) is not Asked:
            cached = yield from self._from_cache(digest)
            if cached is None:
                self._before_asking()
                yield from perform(Turn(frame))
                if self._cache_key and self._cache_key.new_entry:  # It was answered meanwhile.
                    cached = yield from self._from_cache(digest)
            if cached is not None:
                return cached
            asked = self._ask(digest, None)
        elif last.id in context.refusals:
            asked = self._ask(digest, context.refusals[last.id])
        else:
            asked = last
        earlier = [answers[r.id] for r in records if type(r) is Asked and r.id in answers]
        refused = unpack(earlier[-1].payload) if earlier and asked.refusal else {}
        while True:
            while asked.id not in answers:
                if self._cache_key is not None:
                    self._cache_key.question_id = asked.id
                request = self._request(asked)
                yield from perform(OpenQuestion(frame, asked.id, request, self.step, refused))
            if self._try_answer(asked, answers[asked.id]):
                return answers[asked.id]
            refused = unpack(answers[asked.id].payload)
            asked = self._ask(digest, context.refusals[asked.id])

    def _key_in(self, cache: RunCache, policy: CachePolicy) -> CacheKey:
        """An answer counts only for a question that the same people may answer."""
        shown = by_content(encode_sorted([sorted(self.step.assignees), self.payload]))
        identity = b"question " + self.step.signature + shown
        # The key of an item's second equal question ends in `#2`.
        number = int(self.key.rpartition("@")[2].partition("#")[2] or 1)
        asked = CachedCall(
            f"?{self.step.kind}", policy, identity, NO_FINGERPRINT, lambda: (identity, b""), number
        )
        return cache.key_of(self.key, asked)

    def _from_cache(self, digest: str) -> Steps[Answered | None]:
        """Answer the question as an equal one was, if that answer still fits."""
        context, key = self.context, self._cache_key
        if key is None or context.cache is None:
            return None
        self._hit = entry = (yield from context.cache.look_up(self.frame, key, context.now)).entry
        if entry is None:
            return None
        asked = self._ask(digest, None)
        answer = replace(_KEPT_ANSWER.decode(entry.value), id=asked.id)
        context.record(answer)
        is_used = self._try_answer(asked, answer)
        self._hit = None
        if is_used:
            context.cache.count_hit(key, entry)
        return answer if is_used else None

    def _before_asking(self) -> None:
        """It has no record and no cached answer, so people are about to see it."""

    def _recall(self, digest: str) -> Sequence[Keyed]:
        return self.context.recall(self.frame, self.key, digest)

    def _log(self, record: Asked | Failed) -> None:
        self.context.log.append(record)

    def _ask(self, digest: str, refusal: str | None) -> Asked:
        """Record the question under a new id, so that no earlier answer can satisfy it.

        A cached question takes the id of an equal one that is open, so people are asked once.
        """
        context, key, times_asked = self.context, self.key, self.context.journal.times_asked
        question_id = digest_of(f"{context.run_id} {key} {digest} {times_asked[key]}".encode())[:16]
        times_asked[key] += 1
        equal = self._cache_key.question_id if self._cache_key and not self._hit else None
        if equal is not None and equal not in context.journal.answers:
            question_id = equal
        asked = Asked(key, digest, question_id, context.now, refusal, self.frame.item_labels)
        if self._cache_key is not None:
            asked.cached = self._cache_key.scope, self._cache_key.call
        self._log(asked)
        return asked

    def _request(self, asked: Asked) -> InterruptRequest:
        judge = self.step.answer if self.step.result.is_left_to_hint else None
        return InterruptRequest(
            id=asked.id,
            frame_id=self.frame.id,
            node_id=self.step.id,
            kind=self.step.kind,
            payload=copy_json(self.payload),
            outcomes=list(self.step.outcomes),
            request_schema=copy_json(self.step.request_schema),
            resume_schema=copy_json(self.step.resume_schema),
            assignees=list(self.step.assignees),
            needs=list(self.step.needs),
            asked_at=asked.at,
            refusal=asked.refusal,
            draft=copy_json(self.draft),
            left_to_model=None if judge is None else lenient_keys(class_of(judge.hint)),
        )

    def _try_answer(self, asked: Asked, answer: Answered) -> bool:
        try:
            self._take_answer(asked, answer)
        except RuleError as error:
            hiding = Hiding(self.frame.hiding)
            given = over_draft(self.draft, unpack(answer.payload))
            hiding.learn(given, given, self.step.hidden_in_output)
            self.context.refusals[asked.id] = masked(str(error), hiding.texts_in(error))
            return False
        return True

    def _take_answer(self, asked: Asked, answer: Answered) -> None:
        context, frame, step = self.context, self.frame, self.step
        link = step.links.get(answer.outcome or "")
        row = context.row(self.key, frame, step, link, asked.at)
        row.resolved_input = shown(self.payload, step.hidden_in_payload)
        draft = Raw(encode(without(self.draft, step.hidden_in_output)))
        row.question = AnsweredQuestion(asked.id, step.kind, draft, None)
        if answer.outcome is None:
            row.error = ": ".join(_EXPIRED)
            context.trace(row, frame)
            self._log(Failed(self.key, asked.digest, *_EXPIRED, frame.item_labels))
            raise StepError(*_EXPIRED)
        if link is None:
            remedy = suggest(answer.outcome, step.links)
            raise RuleError(f'it has no outcome "{answer.outcome}". {remedy}')
        given = over_draft(self.draft, unpack(answer.payload))
        step.result.check(given)
        payload = context.checker.answer(step.answer, asked.id, given)
        self.use_answer(payload, row)
        row.output = shown(payload, step.hidden_in_output)
        row.answered_by, row.answered_at = answer.by, answer.at
        if not answer.is_default and self._hit is None:
            row.question.changed = changed_fields(self.draft, given)
        row.saved = None if self._hit is None else self._hit.cost
        # An answer that no session has traced is new, so its item goes first. See the scheduler.
        frame.just_answered = context.trace_once(row, frame)
        key, cache = self._cache_key, context.cache
        is_new = frame.just_answered and self._hit is None and not answer.is_default
        if is_new and key is not None and cache is not None and key.new_entry is None:
            cache.keep(key, answer.outcome, Raw(encode(answer)), 0.0, context.now, None)
