"""Turns the results of a loop into the bytes of one file."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple

from wf_core.data.files import FileError, Format, import_parquet
from wf_core.data.table_schema import ColumnType, type_of
from wf_core.values import Json, encode, encode_lines
from wf_core.values.hints import Hint


class Result(NamedTuple):
    """What one item has returned: its JSON form, and a way to get its Python value."""

    item_index: int
    value: Any
    restore: Callable[[], Any]


class Table:
    """The format and the columns of a loop's files. `hint` is its body's return hint."""

    def __init__(self, kind: Format, hint: Hint | None) -> None:
        self.kind = kind
        self._hint = hint
        row = type_of(hint)
        self._is_object = row.kind == "object"
        has_open_fields = row.kind in ("json", "map")
        # Empty if only the rows themselves can tell.
        self.columns = row.fields if self._is_object else {} if has_open_fields else {VALUE: row}
        if kind == "parquet":
            import_parquet()
            if not self.columns:
                raise FileError(
                    "Parquet's columns come from the return hint of the loop's body. Hint a model "
                    "or a dataclass with fixed fields, or write .jsonl."
                )

    def encode(self, batches: Callable[[], Iterable[Sequence[Result]]]) -> Iterator[bytes]:
        """The file in pieces. `batches` gives the results a few at a time, as often as is asked."""
        if self.kind == "parquet":
            from wf_core.data.parquet import as_parquet

            return as_parquet(self.columns, map(self._exact_rows, batches()))
        if self.kind == "jsonl":
            return map(encode_lines, map(_rows_of, batches()))
        rows = (row for batch in batches() for row in _rows_of(batch))
        names = list(self.columns) or list(dict.fromkeys(name for row in rows for name in row))
        return self._as_csv(names, map(_rows_of, batches())) if names else iter(())

    def _exact_rows(self, results: Sequence[Result]) -> list[tuple[int, Json]]:
        assert self._hint is not None
        is_json_enough = all(map(_is_exact_in_json, self.columns.values()))
        rows = []
        for index, value, restore in results:
            if value is not None:
                exact = value if is_json_enough else self._hint.as_fields(restore())
                rows.append((index, exact if self._is_object else {VALUE: exact}))
        return rows

    def _as_csv(self, names: list[str], batches: Iterable[list[Json]]) -> Iterator[bytes]:
        """It opens with a byte-order mark, by which spreadsheets know UTF-8."""
        # A decimal is text in JSON, and a minus sign must not make it text in a spreadsheet.
        numbers = {name for name, column in self.columns.items() if column.kind == "decimal"}
        yield as_line(map(as_cell, names)).encode("utf-8-sig")
        for rows in batches:
            cells = ((r.get(n) if n in numbers else as_cell(r.get(n)) for n in names) for r in rows)
            yield "".join(map(as_line, cells)).encode()


def _rows_of(results: Sequence[Result]) -> list[Json]:
    """A result of None gives no row."""
    return [v if isinstance(v, dict) else {VALUE: v} for _, v, _ in results if v is not None]


def _is_exact_in_json(column: ColumnType) -> bool:
    if column.fields:
        return all(map(_is_exact_in_json, column.fields.values()))
    return column.kind in ("string", "integer", "number", "boolean", "json")


# The CSV that we write: a spreadsheet keeps its text as text, and we can read it back exactly.
#
# A spreadsheet would run text that starts like a formula, so such text gets a leading `'`. A null
# is an empty cell, and empty text is `""`. Python's own writer cannot tell those two apart before
# 3.12.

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
