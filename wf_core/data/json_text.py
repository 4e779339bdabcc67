"""JSON as other programs write it: with NaN, and with numbers that are too long for a float."""

from __future__ import annotations

import json
from collections.abc import Container
from decimal import Decimal
from typing import Any, Final

import msgspec

from wf_core.values import Json

_DIGITS_OF_FLOAT: Final = 15


class JsonText:
    """NaN is a null. With `keeps_digits`, a number that a float would change is a `Decimal`."""

    def __init__(self, *, keeps_digits: bool) -> None:
        self.has_long_number = False
        number = self._number if keeps_digits else None
        self._fast = msgspec.json.Decoder(float_hook=number).decode
        self._lenient = json.JSONDecoder(parse_float=number, parse_constant=_constant)

    def decode(self, text: str) -> Any:
        """Raises `ValueError` or `RecursionError` if it is not JSON."""
        try:
            return self._fast(text)
        except msgspec.DecodeError:
            if "NaN" not in text and "Infinity" not in text:
                raise
        return self._lenient.decode(text)

    def decode_from(self, text: str, start: int) -> tuple[Any, int]:
        """The value that starts at this position, and the position after it."""
        return self._lenient.raw_decode(text, start)

    def with_floats(self, row: Json, but_for: Container[str]) -> Json:
        """The row with its long numbers as floats after all, except under some keys."""
        self.has_long_number = False
        return {key: value if key in but_for else _as_floats(value) for key, value in row.items()}

    def _number(self, text: str) -> float | Decimal:
        number = float(text)
        is_short = len(text) <= _DIGITS_OF_FLOAT and "e" not in text.lower()
        if is_short or Decimal(repr(number)) == Decimal(text):
            return number
        self.has_long_number = True
        return Decimal(text)


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)


def _as_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_floats(member) for name, member in value.items()}
    if isinstance(value, list):
        return list(map(_as_floats, value))
    return float(value) if isinstance(value, Decimal) else value
