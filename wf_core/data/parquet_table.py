"""Turns rows into the bytes of a Parquet file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from tempfile import SpooledTemporaryFile
from typing import Any, Final

import pyarrow
import pyarrow.parquet
from pydantic_core import to_jsonable_python

from wf_core.data.files import FileError
from wf_core.data.table_schema import ColumnType
from wf_core.values import Json, encode
from wf_core.values.conversion import ANY_STORABLE, to_json

_ARROW_TYPES: Final = {
    "boolean": pyarrow.bool_(),
    "integer": pyarrow.int64(),
    "number": pyarrow.float64(),
    "string": pyarrow.string(),
    "json": pyarrow.string(),
    "binary": pyarrow.binary(),
    "date-time": pyarrow.timestamp("us", "UTC"),
    "naive": pyarrow.timestamp("us"),
    "date": pyarrow.date32(),
    "time": pyarrow.time64("us"),
    "duration": pyarrow.duration("us"),
}
_PIECE_BYTES: Final = 4_000_000
_REFUSALS: Final = (pyarrow.ArrowException, OverflowError, TypeError)


def as_parquet(
    columns: dict[str, ColumnType], batches: Iterable[Sequence[tuple[int, Json]]]
) -> Iterator[bytes]:
    """The file in pieces, with a row group for each batch. A row comes after its item's index."""
    schema = pyarrow.schema({name: _arrow_type(kind) for name, kind in columns.items()})
    with SpooledTemporaryFile(_PIECE_BYTES) as file:
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for rows in filter(None, batches):
                arrays = [_array(name, kind, rows) for name, kind in columns.items()]
                writer.write_table(pyarrow.table(arrays, schema=schema))
        file.seek(0)
        while piece := file.read(_PIECE_BYTES):
            yield piece


def _array(name: str, column: ColumnType, rows: Sequence[tuple[int, Json]]) -> Any:
    kind = _arrow_type(column)
    values = [_prepared(row.get(name), column) for _, row in rows]
    try:
        return pyarrow.array(values, kind)
    except _REFUSALS:
        for (index, _), value in zip(rows, values, strict=True):
            try:
                pyarrow.array([value], kind)
            except _REFUSALS as error:
                raise FileError(
                    f'the "{name}" of item {index} does not fit Parquet\'s {kind} ({error}). '
                    "Round the value in the body, or change its hint."
                ) from None
        raise


def _arrow_type(column: ColumnType) -> Any:
    fields = {name: _arrow_type(inner) for name, inner in column.fields.items()}
    match column.kind:
        case "object":
            return pyarrow.struct(fields)
        case "array":
            return pyarrow.list_(fields["item"])
        case "map":
            return pyarrow.map_(pyarrow.string(), fields["item"])
        case "decimal":
            return pyarrow.decimal128(38, column.places)
    return _ARROW_TYPES[column.kind]


def _prepared(value: Any, column: ColumnType) -> Any:
    """The value as pyarrow takes it."""
    if value is None:
        return None
    match column.kind:
        case "string" | "integer" | "number" | "boolean":
            return value if type(value) in (str, int, float, bool) else _as_json(value)
        case "object":
            return {name: _prepared(value.get(name), each) for name, each in column.fields.items()}
        case "array":
            return [_prepared(member, column.fields["item"]) for member in _as_list(value)]
        case "map":
            item = column.fields["item"]
            return [(str(_as_json(key)), _prepared(each, item)) for key, each in value.items()]
        case "json":
            return encode(_as_json(value)).decode()
    return value


def _as_list(value: Any) -> Any:
    """A set's own order differs from one process to the next."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=lambda member: encode(_as_json(member)))
    return value


def _as_json(value: Any) -> Any:
    return to_jsonable_python(value, fallback=lambda other: to_json(other, "it", ANY_STORABLE))
