"""What comes back to a run from outside: a handler's result, and a person's answer."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict


class NodeResult(BaseModel):
    """A handler's output, with the outcome that picks the next edge."""

    model_config = ConfigDict(extra="forbid")

    outcome: str = "ok"
    output: Any = {}


@dataclass(frozen=True)
class Answer:
    """An answer to one question. Without `answered_at`, the time of its delivery is used."""

    outcome: str = "submitted"
    payload: dict[str, Any] = field(default_factory=dict)
    answered_by: str | None = None
    answered_at: datetime | str | None = None
