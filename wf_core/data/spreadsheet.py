"""Keeps text as text in a CSV file that a spreadsheet may open."""

from __future__ import annotations

from typing import Any, Final

from wf_core.values import encode

_FORMULA_STARTS: Final = ("=", "+", "-", "@", "\t", "\r", "\n")


def as_cell(value: Any) -> Any:
    """A JSON value as a cell. A spreadsheet would run text that starts like a formula."""
    if isinstance(value, dict | list):
        return encode(value).decode()
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
