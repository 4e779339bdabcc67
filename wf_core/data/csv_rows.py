"""Reads a CSV file."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from typing import Any, Final, NamedTuple

from wf_core.data.cells import DecimalMarks
from wf_core.data.columns import Columns
from wf_core.data.files import MAX_ROW_BYTES, FileError
from wf_core.data.lines import EmptyFileError, FileRow, Lines
from wf_core.data.options import ReadOptions
from wf_core.data.writing import cells_as_written
from wf_core.values import Json, encode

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


# Finds the line and the delimiter of a CSV file's header.
#
# With a row model, the header is the first line that has its columns. Without one, nothing says
# what a header looks like. So it is the first line, and a file that seems to differ is refused.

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
        _require_no_title(_rows_ahead(ahead, start, delimiters[0]))
    return Header(start, delimiters[0], [])


def _rows_ahead(ahead: list[str], start: int, delimiter: str) -> Iterator[Header]:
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
    first = next(_rows_ahead(ahead, start, delimiters[0]), None)
    if first is not None and _fit_of(first, columns) == len(columns.keys):
        return first
    rows = (row for delimiter in delimiters for row in _rows_ahead(ahead, start, delimiter))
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
        above = (
            row for row in _rows_ahead(ahead, start, header.delimiter) if row.skipped < skipped
        )
        if any(_filled(row.cells) >= _filled(header.cells) for row in above):
            raise _seems_to_be_at(header)
    return header


def _require_one_delimiter(ahead: list[str], start: int, delimiters: list[str]) -> None:
    """Refuse a file that another delimiter than the first would split into a wider table."""
    usual, *others = ([len(row.cells) for row in _rows_ahead(ahead, start, d)] for d in delimiters)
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


# Mends the lines of writers that treat quotes in their own way.
#
# Spark writes a quote inside a cell as `\\"`. Hive, and many programs that write tabs, quote
# nothing. Read as standard CSV, such a line is an error, or swallows the rows after it.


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
