"""The steps that block a frame: the interrupt, for an answer, and the wait, for a time."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Final

from wf_core.compiler.plan import InterruptStep, Link, WaitStep
from wf_core.errors import RuleError, suggest
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Answered, Asked, Failed, Timed
from wf_core.journal.trace import shown
from wf_core.machine.failures import AbandonedError, StepError
from wf_core.machine.frames import Frame
from wf_core.machine.work import Question, Timer, Work
from wf_core.questions.models import InterruptRequest
from wf_core.values import Json, copy_json, encode_sorted, shorten, unpack
from wf_core.values.paths import format_path

if TYPE_CHECKING:
    from wf_core.machine.machine import Machine

_EXPIRED: Final = ("AnswerTimeout", "nobody answered the question before its deadline")


def run_interrupt(
    machine: Machine, frame: Frame, step: InterruptStep, key: str
) -> Generator[None, None, Link]:
    payload = copy_json(step.inputs.payload(frame))
    digest = digest_of(step.signature + frame.item_digest + encode_sorted(payload))
    records, refusal = machine.recall(frame, key, digest), None
    # An edit may have refused an answer and asked again. Once that is undone, the answer stands.
    for asked in reversed([record for record in records if type(record) is Asked]):
        answer = machine.journal.answers.get(asked.id)
        if answer is not None and answer.outcome is not None:
            try:
                return _take(machine, frame, step, key, asked, answer, payload)
            except RuleError as error:
                machine.refusals[asked.id] = str(error)
    last = records[-1] if records else None
    if failure := machine.standing_failure(frame, last):
        raise failure
    if type(last) is Asked and (refusal := machine.refusals.get(last.id)) is None:
        asked = last
    else:
        if refusal is None:
            yield from _turn(machine, frame)
        asked = _ask(machine, frame, key, digest, refusal)
    while True:
        while (answer := machine.journal.answers.get(asked.id)) is None:
            request = _request(frame, step, asked, payload)
            machine.scheduler.block(Question(frame, request, step.inputs.hidden))
            yield from _pause(frame)
        try:
            return _take(machine, frame, step, key, asked, answer, payload)
        except RuleError as error:
            machine.refusals[asked.id] = str(error)
            asked = _ask(machine, frame, key, digest, str(error))


def _ask(machine: Machine, frame: Frame, key: str, digest: str, refusal: str | None) -> Asked:
    """Each asking has an id of its own, so that no earlier answer can satisfy it."""
    askings = machine.journal.askings
    question_id = digest_of(f"{machine.run_id} {key} {digest} {askings[key]}".encode())[:16]
    askings[key] += 1
    asked = Asked(key, digest, question_id, machine.now, refusal, frame.item_labels)
    machine.log.append(asked)
    return asked


def _request(frame: Frame, step: InterruptStep, asked: Asked, payload: Json) -> InterruptRequest:
    return InterruptRequest(
        id=asked.id,
        frame_id=frame.id,
        node_id=step.id,
        kind=step.model.kind,
        payload=copy_json(payload),
        outcomes=list(step.model.outcomes),
        request_schema=step.model.request_schema.model_dump(),
        resume_schema=step.model.resume_schema.model_dump(),
        assignees=list(step.model.assignees),
        needs=[format_path(source) for source, _ in step.outputs.bindings],
        asked_at=asked.at,
        refusal=asked.refusal,
    )


def _take(
    machine: Machine,
    frame: Frame,
    step: InterruptStep,
    key: str,
    asked: Asked,
    answer: Answered,
    sent: Json,
) -> Link:
    link = step.links.get(answer.outcome or "")
    row = machine.row(key, frame, step, link, asked.at)
    row.resolved_input = shown(sent, step.inputs.hidden)
    if answer.outcome is None:
        row.error = ": ".join(_EXPIRED)
        machine.log.extend((row, Failed(key, asked.digest, *_EXPIRED, frame.item_labels)))
        raise StepError(*_EXPIRED)
    if link is None:
        raise RuleError(
            f'it has no outcome "{answer.outcome}". {suggest(answer.outcome, step.links)}'
        )
    step.result.check(given := unpack(answer.payload))
    payload = machine.checker.answer(step.answer, asked.id, given)
    machine.show_writes(row, frame, step, machine.write(frame, step, payload))
    row.output = shown(payload, step.outputs.hidden)
    frame.answered_by = row.answered_by = answer.by
    frame.answered_at = row.answered_at = answer.at
    frame.just_answered = machine.trace_once(row, frame)
    return link


def run_wait(
    machine: Machine, frame: Frame, step: WaitStep, key: str
) -> Generator[None, None, Link]:
    until = _timestamp(step, step.until(frame)) if step.until else None
    digest = digest_of(frame.item_digest + encode_sorted([step.seconds, until]))
    if (records := machine.recall(frame, key, digest)) and type(records[-1]) is Timed:
        due = records[-1].due
    else:
        yield from _turn(machine, frame)
        due = machine.now + step.seconds if until is None else until
        machine.log.append(Timed(key, digest, due, frame.item_labels))
    started = due - step.seconds if until is None else machine.now
    yield from wait_until(machine, frame, due)
    machine.trace_once(machine.row(key, frame, step, step.links["done"], started), frame)
    return step.links["done"]


def wait_until(machine: Machine, frame: Frame, due: float) -> Iterator[None]:
    if due > machine.now:
        machine.scheduler.block(Timer(frame, due=due))
        yield from _pause(frame)


def _timestamp(step: WaitStep, value: Any) -> float:
    """A time without a zone is in UTC."""
    try:
        moment = datetime.fromisoformat(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (TypeError, ValueError, OverflowError):
        found = "a hidden value" if step.is_hidden else shorten(repr(value), 80)
        raise RuleError(
            f'"until" leads to {found}, which is not an ISO time. '
            "Give it text such as 2030-01-31T09:00:00Z."
        ) from None


def _turn(machine: Machine, frame: Frame) -> Iterator[None]:
    machine.scheduler.offer(Work(frame))
    yield from _pause(frame)


def _pause(frame: Frame) -> Iterator[None]:
    yield
    if frame.abandoned:
        raise AbandonedError
