"""The result that a handler returns in order to choose an outcome."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict


class NodeResult(BaseModel):
    """A handler's output, with the outcome that picks the next edge."""

    model_config = ConfigDict(extra="forbid")

    outcome: str = "ok"
    output: Any = {}
