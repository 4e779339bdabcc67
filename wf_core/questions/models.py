"""A question, and an answer to it."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from msgspec import Struct

from wf_core.values import Json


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
