"""Reads a CSV file."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from wf_core.data.columns import Columns
from wf_core.data.csv_header import find_header
from wf_core.data.files import MAX_ROW_BYTES, FileError
from wf_core.data.lines import EmptyFileError, FileRow, Lines
from wf_core.data.numbers import DecimalMarks
from wf_core.data.options import ReadOptions
from wf_core.data.quotes import as_standard
from wf_core.data.spreadsheet import cells_as_written
from wf_core.values import Json

# The line that a row begins at, and its cells.
_Cells = tuple[int, list[str]]


def csv_rows(
    lines: Lines, columns: Columns | None, options: ReadOptions, usual: str, *, is_ours: bool
) -> Iterator[FileRow]:
    """`usual` is the delimiter of the file's format. `is_ours` says that a loop has written it."""
    # The module has one limit for the whole process, of 128 KB by default.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    try:
        if is_ours and options.delimiter in (None, usual):
            yield from _our_rows(lines, columns)
        else:
            yield from _rows(lines, columns, options, usual)
    except csv.Error as error:
        raise FileError(
            f"the row at line {lines.end_row():,} is not CSV ({error}). If the file was cut "
            "short, copy it again. Otherwise check that row's quotes."
        ) from None


def _rows(
    lines: Lines, columns: Columns | None, options: ReadOptions, usual: str
) -> Iterator[FileRow]:
    skipped, delimiter, _ = find_header(lines, columns, options, usual)
    rows = _cells(lines, delimiter, skipped)
    _, header = next(rows, (0, []))
    if not header:
        raise EmptyFileError
    # A line may end in delimiters. A column there is used only where it has a value.
    width = max(at + 1 for at, name in enumerate(header) if name.strip())
    keys = _keys_of([name.strip() for name in header], columns)
    named = {at: key for at, key in keys.items() if at < width}
    marks = None if columns is None else DecimalMarks.for_file(columns.fractions, options)
    for line, cells in rows:
        problem = None
        if len(cells) == width and cells != header:
            values: Json = {key: cells[at] or None for at, key in named.items()}
        else:
            there = ((at, key) for at, key in keys.items() if at < len(cells))
            values = {key: cells[at] or None for at, key in there if at < width or cells[at]}
            problem = _problem_of(cells, header, width)
            if len(cells) < width and lines.may_be_cut:
                raise FileError(
                    f"its last row, at line {line:,}, has fewer cells than the header. If the "
                    "file was cut short, copy it again. Otherwise complete or remove that row."
                )
        if marks is not None and problem is None:
            marks.note(values, line)
        yield line, values if columns is None else columns.from_text(values), problem
    if marks is not None and delimiter == ";":
        marks.require_shown()


def _cells(lines: Lines, delimiter: str, skipped: int) -> Iterator[_Cells]:
    """The rows that are not empty."""
    text = iter(lines)
    for _ in islice(text, skipped):
        lines.end_row()

    def mended(width: int) -> Iterator[str]:
        mark = '"' if delimiter == "\t" else '\\"'
        for line in text:
            is_suspect = mark in line and lines.is_at_row_start
            yield as_standard(line, delimiter, width, lines.peek) if is_suspect else line

    def rows(text: Iterator[str], *, has_spaces: bool) -> Iterator[_Cells]:
        reader = csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=has_spaces)
        for cells in reader:
            line = lines.end_row()
            if any(map(str.strip, cells)):
                yield line, cells

    for line, header in islice(rows(text, has_spaces=True), 1):
        yield line, header
        # If the header has a space after each delimiter, those are no part of any cell.
        has_spaces = 0 < len(header) - 1 <= lines.last.count(f"{delimiter} ")
        yield from rows(mended(len(header)), has_spaces=has_spaces)


def _problem_of(cells: list[str], header: list[str], width: int) -> str | None:
    if len(cells) < width:
        return f"it has only {len(cells)} of the header's {width} cells. Complete it."
    if any(cells[len(header) :]):
        return (
            f"it has {len(cells)} cells, and the header has {len(header)}. Put quotes around a "
            "cell that holds the delimiter."
        )
    return "it repeats the header. Remove that line." if cells == header and width > 1 else None


def _keys_of(header: list[str], columns: Columns | None) -> dict[int, str]:
    """The key of each column that is used, by its position. Pandas gives its index no name."""
    names = [name or f"column {at + 1}" for at, name in enumerate(header)]
    if columns is not None:
        matched = columns.match(names if columns.takes_others else header)
        columns.require(matched.values(), filter(None, header))
        return {at: matched[name] for at, name in enumerate(names) if name in matched}
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise FileError(f'it has {count} columns named "{name:.80}". Rename all but one.')
    return dict(enumerate(names))


def _our_rows(lines: Lines, columns: Columns | None) -> Iterator[FileRow]:
    """The rows as the loop's body has returned them. None is skipped, and no cell is trimmed."""
    rows = cells_as_written(lines)
    header = [name or "" for name in next(rows, [])]
    lines.end_row()
    if not header:
        raise EmptyFileError
    keys = _keys_of(header, columns)
    for cells in rows:
        line = lines.end_row()
        values: Json = {key: cells[at] for at, key in keys.items() if at < len(cells)}
        if len(cells) != len(header):
            problem = f"it has {len(cells)} cells, and the header has {len(header)}. Correct it."
            yield line, values, problem
        elif columns is None:
            yield line, values, None
        else:
            yield line, columns.from_our_text(values), None
