"""Reads a CSV file. It guesses nothing, but says which option a file seems to need."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Final

from wf_core.data.columns import Columns
from wf_core.data.files import MAX_ROW_BYTES, FileError
from wf_core.data.lines import EmptyFileError, FileRow, Lines
from wf_core.errors import RuleError
from wf_core.values import Json, encode

_DELIMITERS: Final = (",", ";", "\t", "|")
# How many rows are looked at to find the header of a file that does not begin with it.
_ROWS_TO_LOOK_AT: Final = 20

# The line that a row begins at, and its cells.
_Cells = tuple[int, list[str]]


def csv_rows(
    lines: Lines, columns: Columns | None, delimiter: str, skip_rows: int
) -> Iterator[FileRow]:
    rows = _cells(lines, delimiter, skip_rows)
    first = list(islice(rows, _ROWS_TO_LOOK_AT))
    if not first:
        raise EmptyFileError
    header = first[0][1]
    keys = _keys_of_header(first, columns, delimiter)
    short_row = None
    for line, cells in chain(first[1:], rows):
        short_row = line if len(cells) < len(header) else None
        values: Json = {key: cells[at] or None for at, key in keys.items() if at < len(cells)}
        try:
            _require_fits_header(cells, header)
            yield FileRow(line, values if columns is None else columns.from_text(values))
        except RuleError as error:
            yield FileRow(line, values, str(error))
    if short_row is not None:
        raise FileError(
            f"its last row, at line {short_row:,}, has fewer cells than the header. If the file "
            "was cut short, copy it again. Otherwise complete or remove that row."
        )


def _cells(lines: Lines, delimiter: str, skip_rows: int) -> Iterator[_Cells]:
    """The rows that are not empty."""
    # The module has one limit for the whole process, of 128 KB by default.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    text, has_header = iter(lines), False
    for _ in islice(text, skip_rows):
        lines.end_row()

    def rows(*, has_spaces: bool) -> Iterator[_Cells]:
        reader = csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=has_spaces)
        for cells in reader:
            line = lines.end_row()
            if any(map(str.strip, cells)):
                yield line, cells

    try:
        for line, header in islice(rows(has_spaces=False), 1):
            has_header = True
            yield line, header
            # If the header has a space after each delimiter, those are no part of any cell.
            has_spaces = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
            yield from rows(has_spaces=has_spaces)
    except csv.Error as error:
        line = lines.end_row()
        if not has_header:
            _require_not_other_format(lines.last, delimiter)
        raise FileError(
            f"the row at line {line:,} is not CSV ({error}). If the file was cut short, copy it "
            f"again. Otherwise check that row's quotes."
        ) from None


def _require_fits_header(cells: list[str], header: list[str]) -> None:
    if len(cells) < len(header) or any(cells[len(header) :]):
        raise RuleError(
            f"it has {len(cells)} cells, and the header has {len(header)}. Put quotes around a "
            "cell that holds the delimiter."
        )
    if cells == header and len(header) > 1:
        raise RuleError("it repeats the header. Remove that line.")


def _keys_of_header(rows: list[_Cells], columns: Columns | None, delimiter: str) -> dict[int, str]:
    """The key of each column that is used, by its position."""
    names = [name.strip() for name in rows[0][1]]
    matched = {} if columns is None else columns.match(names)
    if columns is None or not matched or columns.missing(matched.values()):
        _require_is_header(rows, columns, delimiter)
    if columns is not None:
        columns.require(matched.values(), names)
        return {at: matched[name] for at, name in enumerate(names) if name in matched}
    name, count = Counter(filter(None, names)).most_common(1)[0]
    if count > 1:
        raise FileError(f'it has {count} columns named "{name:.80}". Rename all but one.')
    # Pandas gives its index no name, and a line may end in a delimiter.
    used = {at for _, cells in rows for at, cell in enumerate(cells) if cell}
    return {at: name or f"column {at + 1}" for at, name in enumerate(names) if name or at in used}


def _require_is_header(rows: list[_Cells], columns: Columns | None, delimiter: str) -> None:
    header = rows[0][1]
    _require_not_other_format(delimiter.join(header), delimiter)
    for line, cells in rows[1:]:
        if _is_better_header(cells, header, columns):
            raise FileError(f"its header seems to be at line {line}. Give it skip_rows={line - 1}.")


def _require_not_other_format(header: str, delimiter: str) -> None:
    if header.lstrip().startswith(('{"', "[{", "<!", "<?", "<html")) or header in ("[", "{"):
        raise FileError("it holds JSON or markup, and not CSV. Give it the right suffix.")
    other = max(_DELIMITERS, key=header.count)
    if header.count(other) > header.count(delimiter):
        raise FileError(
            f"it seems to have another delimiter. Give it delimiter={encode(other).decode()}."
        )


def _is_better_header(cells: list[str], header: list[str], columns: Columns | None) -> bool:
    if columns is None:
        # The first column may be an index with no name.
        return not any(header[1:]) and any(cells[1:]) and all(cells[1:2])
    with suppress(FileError):
        keys = columns.match([cell.strip() for cell in cells]).values()
        return bool(set(keys) & set(columns.keys)) and not columns.missing(keys)
    return False
