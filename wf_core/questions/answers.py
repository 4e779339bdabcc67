"""Questions and answers as data. Checking an answer needs no workflow at hand."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from msgspec import Raw, Struct
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from wf_core.errors import RuleError, suggest
from wf_core.journal.records import Answered
from wf_core.values import (
    MISSING,
    Json,
    as_plain,
    identity,
    kind_of,
    look_up,
    pack,
    shorten,
    unpack,
)
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.hidden import hidden_by_schema
from wf_core.values.leniency import is_taken_by_pydantic
from wf_core.values.names import Outcome
from wf_core.values.paths import parse_path
from wf_core.values.schemas import Contract, Schema, refusal_of


class InterruptRequest(Struct, frozen=True):
    """An open question. `needs` lists the paths of an answer's payload that the workflow reads.

    The `draft` fills the form, and stands for the fields that an answer leaves out.
    `left_to_model` names the fields that only the answer's model can judge. It is None if no model
    judges the answer.
    """

    id: str
    frame_id: str
    node_id: str
    kind: str
    payload: Json
    outcomes: list[str]
    request_schema: Json
    resume_schema: Json
    assignees: list[str]
    needs: list[str]
    asked_at: float
    refusal: str | None = None
    draft: Json | None = None
    left_to_model: list[str] | None = None


@dataclass(frozen=True)
class Answer:
    """An answer to one question. Without `answered_at`, the time of its delivery is used."""

    outcome: str = "submitted"
    payload: dict[str, Any] = field(default_factory=dict)
    answered_by: str | None = None
    answered_at: datetime | str | None = None


def record_of(question_id: str, answer: Answer) -> Answered:
    """The answer as the journal holds it. Raises `RuleError` for what is not JSON."""
    if not isinstance(answer, Answer):
        raise RuleError(f"it is a {type(answer).__name__}. Give Answer(outcome, payload).")
    outcome = str(answer.outcome).lower() if isinstance(answer.outcome, bool) else answer.outcome
    payload = to_json({} if answer.payload is None else answer.payload, "payload", ANY_STORABLE)
    if not isinstance(payload, dict):
        raise RuleError(
            f'payload is {kind_of(payload)}. It must be an object, such as {{"value": …}}.'
        )
    by = None if answer.answered_by is None else shorten(str(answer.answered_by), 250)
    at = str(to_json(answer.answered_at or datetime.now(UTC), "answered_at"))
    return Answered(question_id, shorten(str(outcome), 1000), Raw(pack(payload)), by, at)


def check_answer(question: InterruptRequest, answer: Answered) -> None:
    """Raises `RuleError` if the answer does not fit."""
    outcome = answer.outcome or ""
    if outcome not in question.outcomes:
        remedy = suggest(outcome, question.outcomes)
        raise RuleError(f'the question has no outcome "{shorten(outcome, 80)}". {remedy}')
    payload = unpack(answer.payload)
    Contract("payload", None).check(payload)
    for error in errors_in(question, payload):
        raise refusal_of(error, "payload", hidden_by_schema(question.resume_schema))
    for path in question.needs:
        if look_up(payload, parse_path(path)) is MISSING:
            raise RuleError(f"payload.{path} is missing, and the workflow reads it. Add it.")


def errors_in(question: InterruptRequest, payload: Json) -> Iterator[Any]:
    """Where an answer does not fit its schema, unless the answer's model may take it so."""
    left = question.left_to_model
    schema = Schema(schema_of_answer(question), (), hidden_by_schema(question.resume_schema))
    for error in schema.errors(as_plain(payload)):
        if left is None or not (is_taken_by_pydantic(error) or _is_left_to_model(error, left)):
            yield error


def _is_left_to_model(error: Any, left: list[str]) -> bool:
    facts = error.kind.as_dict()
    keys = error.instance_path[:1] or facts.get("unexpected") or [facts.get("property")]
    return "*" in left or all(key in left for key in keys)


def schema_of_answer(question: InterruptRequest) -> Json:
    """With a draft, an answer needs only the fields that it changes.

    The draft that is at hand here may be masked, so only the run can check the whole answer.
    """
    schema = question.resume_schema
    if question.draft is None:
        return schema
    name = str(schema.get("$ref", "")).rpartition("/")[2]
    own = {key: value for key, value in schema.items() if key != "$ref"}
    whole: Json = schema.get("$defs", {}).get(name, {}) | own
    return whole | {"required": []}


def over_draft(draft: Json | None, payload: Json) -> Json:
    """An answer's fields, and the draft's where it has none."""
    if draft is None:
        return payload
    return {**draft, **payload} if payload else draft


def changed_fields(draft: Json | None, payload: Json) -> list[str] | None:
    if draft is None:
        return None
    return [name for name, value in draft.items() if payload.get(name, value) != value]


def says_the_same(one: Answered, other: Answered) -> bool:
    payloads = {identity(unpack(answer.payload)) for answer in (one, other)}
    return one.outcome == other.outcome and len(payloads) == 1


def already_answered(first: Answered) -> str:
    if first.outcome is None:
        return f"its deadline passed at {first.at}."
    return (
        f'it was answered "{first.outcome}" by {first.by or "someone"} at {first.at}, '
        "and the first answer counts."
    )


# Answers as they arrive from outside: in a request, or in a file.


class GivenAnswer(BaseModel):
    model_config = ConfigDict(extra="forbid")

    interrupt_id: str
    outcome: Outcome = "submitted"
    payload: Any = {}
    # Ignored: who answered, and when, is never the sender's to say.
    answered_by: Any = None
    answered_at: Any = None


class GivenAnswers(BaseModel):
    answers: list[GivenAnswer] = Field(min_length=1, max_length=10_000)

    def by_id(self) -> list[tuple[str, Answer]]:
        return [
            (given.interrupt_id, Answer(given.outcome, given.payload)) for given in self.answers
        ]


def fault_of(error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc'])) or 'its top level'}: {fault['msg']}."
