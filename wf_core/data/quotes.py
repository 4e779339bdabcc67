"""Mends the lines of writers that treat quotes in their own way.

Spark writes a quote inside a cell as `\\"`. Hive, and many programs that write tabs, quote nothing.
Read as standard CSV, such a line is an error, or swallows the rows after it.
"""

from __future__ import annotations

import csv
import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def as_standard(line: str, delimiter: str, width: int, next_line: Callable[[], str]) -> str:
    """A line that begins a row. It changes only if that gives a whole row of `width` cells."""
    if len(_cells_of(line, delimiter)) == width:
        return line
    cells: list[str] = []
    if '\\"' in line:
        cells = _cells_of(line, delimiter, escapechar="\\")
    elif delimiter == "\t" and line.endswith("\n") and width > 1:
        # It may be standard CSV after all, with a cell that goes on in the next line.
        after = next_line() if _cells_of(f'{line}"', delimiter) else ""
        if not after or after.count("\t") == width - 1:
            cells = line.rstrip("\r\n").split("\t")
    if len(cells) != width:
        return line
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(cells)
    return text.getvalue()


def _cells_of(line: str, delimiter: str, **dialect: Any) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, strict=True, **dialect))
    return []
