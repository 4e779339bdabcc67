"""Turns the results of a loop into the bytes of one file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from wf_core.data.files import FileError, Format, import_parquet
from wf_core.data.spreadsheet import VALUE, as_cell, as_line
from wf_core.data.table_schema import ColumnType, type_of
from wf_core.values import Json, encode_lines
from wf_core.values.hints import Hint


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

    def encode(self, results: Sequence[tuple[int, Any]], restore: Callable[[int], Any]) -> bytes:
        """`results` has the index and the JSON form of each. A result of None gives no row.

        `restore` gives the Python value of the result at a position.
        """
        if self.kind == "parquet":
            return self._as_parquet(results, restore)
        rows = [v if isinstance(v, dict) else {VALUE: v} for _, v in results if v is not None]
        return encode_lines(rows) if self.kind == "jsonl" else self._as_csv(rows)

    def _as_parquet(
        self, results: Sequence[tuple[int, Any]], restore: Callable[[int], Any]
    ) -> bytes:
        from wf_core.data.parquet_table import as_parquet

        assert self._hint is not None
        is_json_enough = all(map(_is_exact_in_json, self.columns.values()))
        rows = []
        for position, (index, value) in enumerate(results):
            if value is not None:
                exact = value if is_json_enough else self._hint.as_fields(restore(position))
                rows.append((index, exact if self._is_object else {VALUE: exact}))
        return as_parquet(self.columns, rows)

    def _as_csv(self, rows: list[Json]) -> bytes:
        """It opens with a byte-order mark, by which spreadsheets know UTF-8."""
        names = list(self.columns or dict.fromkeys(name for row in rows for name in row))
        if not names:
            return b""
        # A decimal is text in JSON, and a minus sign must not make it text in a spreadsheet.
        numbers = {name for name, column in self.columns.items() if column.kind == "decimal"}
        lines = [as_line(map(as_cell, names))]
        for row in rows:
            lines.append(
                as_line(row.get(n) if n in numbers else as_cell(row.get(n)) for n in names)
            )
        return "".join(lines).encode("utf-8-sig")


def _is_exact_in_json(column: ColumnType) -> bool:
    if column.fields:
        return all(map(_is_exact_in_json, column.fields.values()))
    return column.kind in ("string", "integer", "number", "boolean", "json")
