"""The options of `wf.read`."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Final, Literal

from wf_core.data.files import Format
from wf_core.errors import RuleError

FormatName = Literal["csv", "tsv", "jsonl", "json", "parquet"]

# By `format=`, or by a file's suffix.
READ_AS: Final[dict[str, Format]] = {
    "csv": "csv",
    "tsv": "csv",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "parquet": "parquet",
}


@dataclass(frozen=True)
class ReadOptions:
    """Raises `RuleError` for a value that cannot be used. None leaves a choice to the file."""

    format: str | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    skip_rows: int = 0
    date_format: str | None = None
    decimal: str | None = None
    thousands: str | None = None

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in list(READ_AS):
            raise RuleError(f"format is {self.format!r}. Give one of {', '.join(READ_AS)}.")
        _require("delimiter", self.delimiter, r'[^"\r\n]', 'one character, such as ";"')
        _require("decimal", self.decimal, r"[.,]", '"." or ","')
        _require("thousands", self.thousands, r"[^\w+-]", 'one character, such as "."')
        if self.decimal is not None and self.decimal == self.thousands:
            raise RuleError("decimal and thousands are the same character. Change one.")
        if type(self.skip_rows) is not int or self.skip_rows < 0:
            raise RuleError(f"skip_rows is {self.skip_rows!r}. Give a number of lines.")
        try:
            codecs.lookup(self.encoding)
        except (LookupError, TypeError):
            raise RuleError(f'encoding is {self.encoding!r}. Give one such as "cp1252".') from None
        if self.date_format is not None and not _reads_year(self.date_format):
            raise RuleError(
                f"date_format is {self.date_format!r}. Give a strptime pattern that has the year, "
                'such as "%d/%m/%Y".'
            )


def _require(name: str, value: object, pattern: str, wanted: str) -> None:
    if value is not None and not (isinstance(value, str) and re.fullmatch(pattern, value)):
        raise RuleError(f"{name} is {value!r}. Give {wanted}.")


def _reads_year(pattern: str) -> bool:
    sample = datetime(2026, 3, 14, tzinfo=UTC)
    try:
        return datetime.strptime(sample.strftime(pattern), pattern).year == sample.year
    except (ValueError, TypeError, re.error):
        return False
