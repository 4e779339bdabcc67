"""The CSV that we write: a spreadsheet keeps its text as text, and we can read it back exactly.

A spreadsheet would run text that starts like a formula, so such text gets a leading `'`. A null is
an empty cell, and empty text is `""`. Python's own writer cannot tell those two apart before 3.12.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any, Final

from wf_core.values import encode

# The column of a result that is no object. It is never null, as a result of None gives no row.
VALUE: Final = "value"

# Text that has such a mark already gets one more, so that reading can take one off.
_FORMULA: Final = re.compile(r"'* *[=+\-@\t\r\n]")
_NEEDS_QUOTES: Final = re.compile(r'[",\r\n]|\A\Z')


def as_cell(value: Any) -> Any:
    """A JSON value as a cell."""
    if isinstance(value, dict | list):
        return encode(value).decode()
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def as_line(cells: Iterable[Any]) -> str:
    """Other programs skip an empty line, so a null that is alone in its row is `""` too."""
    texts = ("" if cell is None else _quoted(str(cell)) for cell in cells)
    return (",".join(texts) or '""') + "\r\n"


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def cells_as_written(lines: Iterable[str]) -> Iterator[list[str | None]]:
    """The rows of a file that `as_line` and `as_cell` have made, starting with its header."""
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    header = None
    for cells in filter(None, csv.reader(noted(), strict=True)):
        header = header or cells
        text = "".join(taken)
        taken.clear()
        is_null = cells == [""] and header != [VALUE]
        yield [None] if is_null else list(_as_values(cells, text))


def _as_values(cells: list[str], text: str) -> Iterator[str | None]:
    at = 0
    for cell in cells:
        is_quoted = text.startswith('"', at)
        at += len(cell) + 1 + (cell.count('"') + 2 if is_quoted else 0)
        if cell.startswith("'") and _FORMULA.match(cell):
            yield cell[1:]
        else:
            yield cell if cell or is_quoted else None
