"""Asks a question, or finds its recorded answer. It asks again if an answer cannot be used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from wf_core.compiler.plan import InterruptStep
from wf_core.errors import RuleError, suggest
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Answered, Asked, Failed, Keyed
from wf_core.journal.trace import Row, shown
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Question, Steps, Turn, perform
from wf_core.machine.failures import StepError
from wf_core.machine.frames import Frame
from wf_core.questions.answers import over_draft
from wf_core.questions.models import InterruptRequest
from wf_core.values import Json, copy_json, encode_sorted, unpack
from wf_core.values.paths import format_path

_EXPIRED: Final = ("AnswerTimeout", "nobody answered the question before its deadline")


def digest_of_question(step: InterruptStep, frame: Frame, payload: Json) -> str:
    return digest_of(step.signature + frame.item_digest + encode_sorted(payload))


@dataclass(slots=True)
class Asking:
    """One visit to a question.

    `use_answer` gets the answer's payload and its trace row. It may refuse with a `RuleError`.
    The `draft` stands for the fields that an answer leaves out.
    """

    context: StepContext
    frame: Frame
    step: InterruptStep
    key: str
    payload: Json
    use_answer: Callable[[Json, Row], None]
    draft: Json | None = None

    def run(self) -> Steps[Answered]:
        """Gives the answer that was used. Raises `StepError` if the deadline passed."""
        context, frame, answers = self.context, self.frame, self.context.journal.answers
        digest = digest_of_question(self.step, frame, self.payload)
        records = self._recall(digest)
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
            yield from perform(Turn(frame))
            asked = self._ask(digest, None)
        elif last.id in context.refusals:
            asked = self._ask(digest, context.refusals[last.id])
        else:
            asked = last
        while True:
            while asked.id not in answers:
                hidden = self.step.inputs.hidden, self.step.outputs.hidden
                yield from perform(Question(frame, self._request(asked), *hidden))
            if self._try_answer(asked, answers[asked.id]):
                return answers[asked.id]
            asked = self._ask(digest, context.refusals[asked.id])

    def _recall(self, digest: str) -> Sequence[Keyed]:
        return self.context.recall(self.frame, self.key, digest)

    def _log(self, record: Asked | Failed) -> None:
        self.context.log.append(record)

    def _ask(self, digest: str, refusal: str | None) -> Asked:
        """Record the question under a new id, so that no earlier answer can satisfy it."""
        context, key, times_asked = self.context, self.key, self.context.journal.times_asked
        question_id = digest_of(f"{context.run_id} {key} {digest} {times_asked[key]}".encode())[:16]
        times_asked[key] += 1
        asked = Asked(key, digest, question_id, context.now, refusal, self.frame.item_labels)
        self._log(asked)
        return asked

    def _request(self, asked: Asked) -> InterruptRequest:
        model = self.step.model
        return InterruptRequest(
            id=asked.id,
            frame_id=self.frame.id,
            node_id=self.step.id,
            kind=model.kind,
            payload=copy_json(self.payload),
            outcomes=list(model.outcomes),
            request_schema=model.request_schema.model_dump(),
            resume_schema=model.resume_schema.model_dump(),
            assignees=list(model.assignees),
            needs=[format_path(source) for source, _ in self.step.outputs.bindings],
            asked_at=asked.at,
            refusal=asked.refusal,
            draft=copy_json(self.draft),
        )

    def _try_answer(self, asked: Asked, answer: Answered) -> bool:
        try:
            self._take_answer(asked, answer)
        except RuleError as error:
            self.context.refusals[asked.id] = str(error)
            return False
        return True

    def _take_answer(self, asked: Asked, answer: Answered) -> None:
        context, frame, step = self.context, self.frame, self.step
        link = step.links.get(answer.outcome or "")
        row = context.row(self.key, frame, step, link, asked.at)
        row.resolved_input = shown(self.payload, step.inputs.hidden)
        if answer.outcome is None:
            row.error = ": ".join(_EXPIRED)
            context.log.append(row)
            self._log(Failed(self.key, asked.digest, *_EXPIRED, frame.item_labels))
            raise StepError(*_EXPIRED)
        if link is None:
            remedy = suggest(answer.outcome, step.links)
            raise RuleError(f'it has no outcome "{answer.outcome}". {remedy}')
        given = over_draft(self.draft, unpack(answer.payload))
        step.result.check(given)
        payload = context.checker.answer(step.answer, asked.id, given)
        self.use_answer(payload, row)
        row.output = shown(payload, step.outputs.hidden)
        row.answered_by, row.answered_at = answer.by, answer.at
        # An answer that no session has traced is new, so its item goes first. See the scheduler.
        frame.just_answered = context.trace_once(row, frame)
