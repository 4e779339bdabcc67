"""Turns the results of a loop into the bytes of one file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from wf_core.data.files import FileError, Format, import_parquet
from wf_core.data.spreadsheet import VALUE, as_cell, as_line
from wf_core.data.table_schema import ColumnType, type_of
from wf_core.values import Json, encode_lines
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
            from wf_core.data.parquet_table import as_parquet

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
