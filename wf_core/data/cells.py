"""Reads numbers and dates as people write them. One with two readings is refused."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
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


# Reads a date as people write it. One with two readings, such as 04/03/2026, is refused.

_ISO: Final = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
USUAL_DATE: Final = re.compile(rf"\d{{4}}-\d\d-\d\d|{_ISO}(?:Z|[+-]\d\d:?\d\d)?")
# As BigQuery, DuckDB and PostgreSQL write it. The general parser is too slow for a large export.
_OF_DATABASES: Final = re.compile(rf"({_ISO})(?: UTC|([+-]\d\d))")
_NUMBER: Final = re.compile(r"[+-]?(\d+)(\.\d*)?")
_YEAR_FIRST: Final = re.compile(r"(?<![\d:])(\d{4})([-./ ]+)(\d\d?)\2(\d\d?)(?![\d:])")
_YEAR_LAST: Final = re.compile(r"(?<![\d:])(\d\d?)([-./ ]+)(\d\d?)\2(\d{4})(?!\d)")
# In "GMT+2", people mean two hours ahead. The parser follows POSIX, where it means behind.
_NAME_BEFORE_OFFSET: Final = re.compile(r"(?:UTC|GMT)(?=[+-]\d)")
_UTC_NAMES: Final = ("UTC", "GMT", "Z")
# A part that the text lacks comes from these, so it shows as a difference.
_DEFAULTS: Final = (datetime(2000, 1, 1), datetime(2004, 3, 3))
_MAX_LENGTH: Final = 100
_DIGITS_OF_UNIX_TIME: Final = 9
# Pydantic takes the first for seconds after 2100, where pandas means milliseconds near 1970. It
# takes the second for milliseconds in 1978, where a database means the last day of 9999.
_UNIT_IN_DOUBT: Final = (
    range(4_102_531_200, 20_000_000_001),
    range(253_402_214_400, 253_402_300_800),
)

_DATE_REMEDY: Final = 'Give wf.read a date_format=, such as "%d/%m/%Y", or write it as 2026-01-31.'


def read_date(value: str | float, pattern: str | None) -> str | float:
    """The value as pydantic takes it. The message of its `RuleError` follows the word "which"."""
    text = str(value).strip()
    if pattern is not None:
        with suppress(ValueError):
            return _by_pattern(text, pattern)
    if USUAL_DATE.fullmatch(text):
        return text
    if match := _OF_DATABASES.fullmatch(text):
        return f"{match[1]}{match[2] or '+00'}:00"
    if match := _NUMBER.fullmatch(text):
        return value if _is_unix_time(match[1]) else _of_digits(text.removesuffix(".0"))
    if len(text) > _MAX_LENGTH:
        raise RuleError(f"is no date. {_DATE_REMEDY}")
    return _parsed(text, pattern)


def _as_text(moment: datetime) -> str:
    is_day = moment.tzinfo is None and moment.time() == time()
    return (moment.date() if is_day else moment).isoformat()


def _by_pattern(text: str, pattern: str) -> str:
    moment = datetime.strptime(text, pattern)
    if "%Z" in pattern and moment.tzinfo is None:  # Python reads the zone's name, and drops it.
        if not any(name in text for name in _UTC_NAMES):
            raise ValueError(text)
        moment = moment.replace(tzinfo=UTC)
    return _as_text(moment)


def _is_unix_time(digits: str) -> bool:
    """Pydantic takes any number for one, even 20260131 or a spreadsheet's 46053."""
    number = int(digits[:_MAX_LENGTH])
    is_long = len(digits) >= _DIGITS_OF_UNIX_TIME and not any(number in r for r in _UNIT_IN_DOUBT)
    return is_long and (len(digits) not in (12, 14) or _as_year_first(digits) is None)


def _as_year_first(digits: str) -> datetime | None:
    if not re.fullmatch(r"(19|20)\d{6}(\d{4}|\d{6})?", digits):
        return None
    try:
        return datetime.fromisoformat(f"{digits[:8]}T{digits[8:] or '00'}")
    except ValueError:
        return None


def _of_digits(text: str) -> str:
    moment = _as_year_first(text)
    # 19052012 may be 19 May, and twelve digits may be the milliseconds of a day in 1976.
    if moment is None or len(text) == 12 or _is_year_last(text):
        raise RuleError(f"is a number, and not clearly a date. {_DATE_REMEDY}")
    return _as_text(moment)


def _is_year_last(digits: str) -> bool:
    return len(digits) == 8 and _as_year_first(digits[4:] + digits[2:4] + digits[:2]) is not None


@functools.lru_cache(maxsize=4096)
def _parsed(text: str, pattern: str | None) -> str:
    from dateutil.parser import parse

    day = ""
    if match := _YEAR_FIRST.search(text):
        day = f"{match[1]}-{match[3]:0>2}-{match[4]:0>2}"
    elif match := _YEAR_LAST.search(text):
        day = "{}-{:02}-{:02}".format(match[4], *_month_and_day(match[1], match[3], pattern))
    text = _NAME_BEFORE_OFFSET.sub("", text.replace(match[0], day) if match else text)
    try:
        one, other = (parse(text, default=each, tzinfos=_zone) for each in _DEFAULTS)
    except (ValueError, OverflowError):
        raise RuleError(f"is no date that we know. {_DATE_REMEDY}") from None
    if one != other or str(one.year) not in text or not one.isoformat().startswith(day):
        raise RuleError(f"does not clearly give a day, a month and a year. {_DATE_REMEDY}")
    return _as_text(one)


def _month_and_day(first: str, second: str, pattern: str | None) -> tuple[int, int]:
    """A pattern that does not fit the whole text, as it lacks the time, still gives the order."""
    one, other = int(first), int(second)
    if pattern is not None and "%d" in pattern and "%m" in pattern:
        return (other, one) if pattern.index("%d") < pattern.index("%m") else (one, other)
    if one != other and max(one, other) <= 12:
        raise RuleError(
            'may have the day or the month first. Give wf.read date_format="%d/%m/%Y" or '
            '"%m/%d/%Y", as the file has it.'
        )
    return min(one, other), max(one, other)


def _zone(name: str | None, offset: int | None) -> tzinfo | None:
    if offset is not None:
        return timezone(timedelta(seconds=offset))
    if name is not None:
        raise RuleError(
            "has a zone's name, and those are not unique. Write UTC, or an offset such as +01:00."
        )
    return None
