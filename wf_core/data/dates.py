"""Reads a date as people write it. One with two readings, such as 04/03/2026, is refused."""

from __future__ import annotations

import functools
import re
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta, timezone, tzinfo
from typing import Final

from wf_core.errors import RuleError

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

_REMEDY: Final = 'Give wf.read a date_format=, such as "%d/%m/%Y", or write it as 2026-01-31.'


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
        raise RuleError(f"is no date. {_REMEDY}")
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
        raise RuleError(f"is a number, and not clearly a date. {_REMEDY}")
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
        raise RuleError(f"is no date that we know. {_REMEDY}") from None
    if one != other or str(one.year) not in text or not one.isoformat().startswith(day):
        raise RuleError(f"does not clearly give a day, a month and a year. {_REMEDY}")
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
