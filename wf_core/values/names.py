"""Names and outcomes, as pydantic checks them."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field


def _outcome(value: Any) -> Any:
    """YAML reads a condition's `true` and `false` as booleans."""
    return str(value).lower() if isinstance(value, bool) else value


Name = Annotated[str, Field(min_length=1, max_length=250)]
Outcome = Annotated[Name, BeforeValidator(_outcome, json_schema_input_type=str | bool)]
Outcomes = Annotated[list[Outcome], Field(min_length=1)]
