"""Finds the line and the delimiter of a CSV file's header.

With a row model, the header is the first line that has its columns. Without one, nothing says
what a header looks like. So it is the first line, and a file that seems to differ is refused.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile
from typing import Final, NamedTuple

from wf_core.data.columns import Columns
from wf_core.data.files import FileError
from wf_core.data.lines import Lines
from wf_core.data.options import ReadOptions
from wf_core.values import encode

_DELIMITERS: Final = (",", ";", "\t", "|")
_LINES_TO_LOOK_AT: Final = 50
# Excel reads such a first line, and may add quotes or empty cells when it saves the file again.
_SEP_LINE: Final = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*[\r\n]*', re.IGNORECASE)
_OTHER_FORMATS: Final = re.compile(r'\s*(\{\s*"|\[\s*\{|<!|<\?|<html)')


class Header(NamedTuple):
    """`skipped` is the number of lines before it."""

    skipped: int
    delimiter: str
    cells: list[str]


def find_header(lines: Lines, columns: Columns | None, options: ReadOptions, usual: str) -> Header:
    """`usual` is the delimiter that the file's format has, unless the file shows another."""
    ahead = lines.ahead(options.skip_rows + _LINES_TO_LOOK_AT)
    start, given = options.skip_rows, options.delimiter
    if ahead and (sep := _SEP_LINE.fullmatch(ahead[0])):
        start, given = max(start, 1), given or sep[1]
    if _OTHER_FORMATS.match("".join(ahead[start : start + 2])):
        raise FileError("it holds JSON or markup, and not CSV. Give its format=.")
    delimiters = [given] if given else list(dict.fromkeys((usual, *_DELIMITERS)))
    header = None if columns is None else _by_model(ahead, start, delimiters, columns)
    if header is not None:
        return header
    _require_one_delimiter(ahead, start, delimiters)
    if columns is None and not options.skip_rows:
        _require_no_title(_rows(ahead, start, delimiters[0]))
    return Header(start, delimiters[0], [])


def _rows(ahead: list[str], start: int, delimiter: str) -> Iterator[Header]:
    """The row that each line would begin. A title may have a quote that is never closed."""
    for skipped in range(start, len(ahead)):
        with suppress(csv.Error):
            cells = next(csv.reader(ahead[skipped:], delimiter=delimiter, skipinitialspace=True))
            if _filled(cells):
                yield Header(skipped, delimiter, [cell.strip() for cell in cells])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _fit_of(row: Header, columns: Columns) -> int:
    """How many of the model's fields it names. That is 0 if it lacks a required one."""
    keys = columns.named_by(row.cells)
    return 0 if columns.missing(keys) else len(keys)


def _by_model(
    ahead: list[str], start: int, delimiters: list[str], columns: Columns
) -> Header | None:
    first = next(_rows(ahead, start, delimiters[0]), None)
    if first is not None and _fit_of(first, columns) == len(columns.keys):
        return first
    rows = (row for delimiter in delimiters for row in _rows(ahead, start, delimiter))
    fits = [(row.skipped, -fit, row) for row in rows if (fit := _fit_of(row, columns))]
    if not fits:
        return None
    skipped, rank, header = min(fits, key=lambda each: each[:2])
    for other in (row for *ranks, row in fits if ranks == [skipped, rank]):
        if other.cells != header.cells:
            raise FileError(
                f"its header fits both {_option(header.delimiter)} and {_option(other.delimiter)}. "
                "Give the right one."
            )
    # A title, or a row of data, may have one field's name by chance.
    if rank == -1 and _filled(header.cells) > 1:
        for *_, better in (each for each in fits if each[1] < rank):
            raise _seems_to_be_at(better)
        above = (row for row in _rows(ahead, start, header.delimiter) if row.skipped < skipped)
        if any(_filled(row.cells) >= _filled(header.cells) for row in above):
            raise _seems_to_be_at(header)
    return header


def _require_one_delimiter(ahead: list[str], start: int, delimiters: list[str]) -> None:
    """Refuse a file that another delimiter than the first would split into a wider table."""
    usual, *others = ([len(row.cells) for row in _rows(ahead, start, d)] for d in delimiters)
    for delimiter, widths in zip(delimiters[1:], others, strict=True):
        if not usual or not widths:
            continue
        is_wider = widths[0] > usual[0] and (usual[0] == 1 or len(set(widths[:2])) == 1)
        table = [*dropwhile(lambda width: width == 1, widths)]
        is_under_title = usual[0] == 1 and len(table) > 1 and len(set(table)) == 1
        if is_wider or is_under_title:
            raise FileError(
                f"it seems to have another delimiter. Give it {_option(delimiter)}, or "
                f"{_option(delimiters[0])} if that is right."
            )


def _require_no_title(rows: Iterator[Header]) -> None:
    """The first column may be an index with no name, so the second one shows a header."""
    first = next(rows, None)
    for row in rows if first is not None and not any(first.cells[1:]) else ():
        if any(row.cells[1:2]):
            raise _seems_to_be_at(row)


def _seems_to_be_at(header: Header) -> FileError:
    return FileError(
        f"its header seems to be at line {header.skipped + 1}. Give it skip_rows={header.skipped}."
    )


def _option(delimiter: str) -> str:
    return f"delimiter={encode(delimiter).decode()}"
