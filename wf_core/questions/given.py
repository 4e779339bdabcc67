"""Answers as they arrive from outside: in a request, or in a file."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from wf_core.models.base import Outcome
from wf_core.questions.models import Answer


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
