"""Reads a number as people write it. One with two readings, such as 25.000, is refused."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Final, Self

from wf_core.data.files import FileError
from wf_core.data.options import ReadOptions
from wf_core.errors import RuleError
from wf_core.values import Json

_OTHER_MARK: Final = {".": ",", ",": "."}
# These separate thousands in some countries, and are the decimal mark in none.
_SEPARATORS: Final = " \u00a0\u202f'\u2019"
# The minus sign, and the wide digits of East Asian text.
_AS_ASCII: Final = str.maketrans("\u2212" + "".join(map(chr, range(0xFF10, 0xFF1A))), "-0123456789")
# As accountants write it.
_NEGATIVE: Final = re.compile(r"^\((\d.*)\)$|^(\d.*)-$")
_DIGITS_OF_R: Final = 15
_REMEDY: Final = 'Give wf.read its marks, such as decimal="," and thousands=".".'
USUAL_NUMBER: Final = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?", re.ASCII)


def read_number(text: str, options: ReadOptions, *, is_integer: bool) -> str:
    """The text as Python writes it. The message of its `RuleError` follows the word "which"."""
    is_given = options.decimal is not None or options.thousands is not None
    if (text.isdigit() and text.isascii()) or (
        not is_integer and not is_given and USUAL_NUMBER.fullmatch(text)
    ):
        return text
    plain = _NEGATIVE.sub(r"-\1\2", text.strip().translate(_AS_ASCII))
    readings = _readings(plain)
    if is_given:
        number = _as_given(plain, readings, options)
    elif len(set(readings.values())) > 1 and (is_integer or "," in plain):
        raise RuleError(f"may be {' or '.join(map(_trimmed, readings.values()))}. {_REMEDY}")
    else:
        number = next(iter(readings.values()), text)
    if is_integer and readings and "e" in number:  # R writes 100000 as 1e+05, and drops no digit.
        exact = Decimal(number)
        return (
            str(int(exact)) if exact.adjusted() < _DIGITS_OF_R and exact == int(exact) else number
        )
    if is_integer and readings and "E" in number:
        raise RuleError(
            "is in scientific notation, where a spreadsheet drops digits. Save the column as text "
            "or as whole numbers."
        )
    return number


def _as_given(text: str, readings: dict[str, str], options: ReadOptions) -> str:
    mark = options.decimal or _OTHER_MARK.get(options.thousands or "", ".")
    number = _read_with(text, mark, options.thousands or "")
    if number is None and list(readings) == [mark]:
        number = readings[mark]
    if number is None:
        thousands = f'thousands="{options.thousands}"' if options.thousands else "no thousands="
        raise RuleError(f'is no number with decimal="{mark}" and {thousands}. Correct it or those.')
    return number


def _readings(text: str) -> dict[str, str]:
    """What the text means with each decimal mark that it can have."""
    found = ((mark, _read_with(text, mark, other)) for mark, other in _OTHER_MARK.items())
    return {mark: number for mark, number in found if number is not None}


def _read_with(text: str, mark: str, thousands: str) -> str | None:
    match = _pattern(mark, thousands).fullmatch(text)
    if match is None or not (match["whole"] or match["fraction"]):
        return None
    whole = "".join(filter(str.isdigit, match["whole"] or "0"))
    fraction = f".{match['fraction']}" if match["fraction"] else ""
    return f"{match['sign']}{whole}{fraction}{match['exponent'] or ''}"


@functools.cache
def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    gap = f"[{re.escape(thousands + _SEPARATORS)}]"
    # In India, only the last group has three digits.
    grouped = rf"[1-9]\d{{0,2}}(?:{gap}\d{{3}})+|[1-9]\d?(?:{gap}\d\d)+{gap}\d{{3}}"
    return re.compile(
        rf"(?P<sign>[+-]?)(?P<whole>\d+|{grouped})?(?:{re.escape(mark)}(?P<fraction>\d*))?"
        r"(?P<exponent>[eE][+-]?\d+)?"
    )


def _trimmed(number: str) -> str:
    return number.rstrip("0").rstrip(".") if "." in number else number


class DecimalMarks:
    """Sees whether a file's 1.234 may be a thousand. In a cell alone, a point is the decimal mark.

    That is in doubt if another cell has a decimal comma. It is in doubt too if the file has
    semicolons, as files with decimal commas do, and no other cell shows its mark.
    """

    def __init__(self, keys: Collection[str]) -> None:
        self._keys = keys
        # The first line with a point that has two readings, and the first that shows each mark.
        self._unclear = 0
        self._shown = {".": 0, ",": 0}

    @classmethod
    def for_file(cls, keys: Collection[str], options: ReadOptions) -> Self | None:
        """`keys` are those of the fields that take fractions."""
        is_needed = keys and options.decimal is None and options.thousands is None
        return cls(keys) if is_needed else None

    def note(self, cells: Json, line: int) -> None:
        for key in self._keys:
            cell = cells.get(key)
            if cell is None:
                continue
            if "," in cell or (
                "." in cell and (not self._shown["."] or (not self._unclear and cell[-4:-3] == "."))
            ):
                self._note_cell(cell, line)

    def _note_cell(self, cell: str, line: int) -> None:
        readings = _readings(cell.strip())
        if len(readings) == 1:
            (mark,) = readings
            self._shown[mark] = self._shown[mark] or line
        elif "." in cell and len(readings) > 1:
            self._unclear = self._unclear or line
        if self._unclear and self._shown[","]:
            raise self._refusal(f"line {self._shown[',']:,} has a decimal comma")

    def require_shown(self) -> None:
        if self._unclear and not self._shown["."]:
            raise self._refusal("no other number shows the file's decimal mark")

    def _refusal(self, cause: str) -> FileError:
        return FileError(
            f"the point in a number at line {self._unclear:,} may mark thousands, as {cause}. "
            'Give it decimal=".", or else decimal="," and thousands=".".'
        )
