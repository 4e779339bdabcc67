"""Reads a Parquet file a few rows at a time, and turns rows into the bytes of one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Final
from uuid import UUID

import pyarrow
import pyarrow.parquet
from pydantic_core import to_jsonable_python

from wf_core.data.columns import Columns
from wf_core.data.files import FileError
from wf_core.data.lines import FileRow
from wf_core.data.table_schema import ColumnType
from wf_core.values import Json, encode
from wf_core.values.conversion import ANY_STORABLE, to_json

_BATCH_ROWS: Final = 1000
_BATCH_BYTES: Final = 16_000_000
# Without a buffer, pyarrow reads a whole row group at once.
_BUFFER_BYTES: Final = 1_000_000


def parquet_rows(file: IO[bytes], columns: Columns | None) -> Iterator[FileRow]:
    try:
        yield from _rows(file, columns)
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        # Pyarrow raises a plain OSError for damaged data. One from a store has a class or a number.
        if isinstance(error, OSError) and (type(error) is not OSError or error.errno):
            raise
        raise FileError(
            f"it cannot be read as Parquet ({error}). If it was cut short, copy it again."
        ) from None


def _rows(file: IO[bytes], columns: Columns | None) -> Iterator[FileRow]:
    # Spark's INT96 times reach the year 9999, and nanoseconds would wrap around in 2262.
    table = pyarrow.parquet.ParquetFile(
        file, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us"
    )
    schema = table.schema_arrow
    indexes = _range_indexes(schema, table.metadata.num_rows)
    keys = _keys_of([*indexes, *schema.names], columns)
    ranges = {keys.pop(name): index for name, index in indexes.items() if name in keys}
    with_floats = [key for name, key in keys.items() if _has_floats(schema.field(name).type)]
    # DuckDB has a type for ids, where a model may have text.
    ids = [key for name, key in keys.items() if "arrow.uuid" in str(schema.field(name).type)]
    as_text = [] if columns is None else [key for key in ids if key in columns.texts]
    number = 0
    for batch in table.iter_batches(_batch_size(table), columns=list(keys), use_threads=False):
        arrays = [_in_microseconds(batch.column(name)) for name in keys]
        renamed = pyarrow.RecordBatch.from_arrays(arrays, names=list(keys.values()))
        rows = renamed.to_pylist(maps_as_pydicts="strict") or [{} for _ in range(batch.num_rows)]
        for row in rows:
            for key, index in ranges.items():
                row[key] = index[number]
            for key in with_floats:
                row[key] = _without_nan(row[key])
            for key in as_text:
                row[key] = str(row[key]) if isinstance(row[key], UUID) else row[key]
            number += 1
            yield number, row if columns is None else columns.for_model(row), None


def _range_indexes(schema: Any, count: int) -> dict[str, range]:
    """Pandas keeps an index of evenly spaced numbers, such as ids, only in the file's metadata."""
    described = (schema.pandas_metadata or {}).get("index_columns", ())
    named = (each for each in described if isinstance(each, dict) and each["name"] is not None)
    indexes = {str(i["name"]): range(i["start"], i["stop"], i["step"]) for i in named}
    # A part of a table may have the metadata of the whole, which says nothing of its own rows.
    return {
        n: index for n, index in indexes.items() if len(index) == count and n not in schema.names
    }


def _keys_of(names: list[str], columns: Columns | None) -> dict[str, str]:
    if columns is not None:
        keys = columns.match(names)
        columns.require(keys.values(), names)
        return keys
    for name, count in Counter(names).items():
        if count > 1:
            raise FileError(f'it has {count} columns named "{name:.80}". Rename all but one.')
    return {name: name for name in names}


def _batch_size(table: Any) -> int:
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    row_bytes = max((g.total_byte_size // g.num_rows for g in groups if g.num_rows), default=0)
    return int(min(max(_BATCH_BYTES // (row_bytes + 1), 1), _BATCH_ROWS))


def _has_floats(kind: Any) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return pyarrow.types.is_floating(kind) or any(map(_has_floats, inner))


def _without_nan(value: Any) -> Any:
    """NaN is how pandas and numpy mark a missing number."""
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, list):
        return list(map(_without_nan, value))
    if isinstance(value, dict):
        return {name: _without_nan(member) for name, member in value.items()}
    return value


def _in_microseconds(array: Any) -> Any:
    """Python's times have no nanoseconds."""
    kind = _type_in_microseconds(array.type)
    return array if kind == array.type else array.cast(kind, safe=False)


def _type_in_microseconds(kind: Any) -> Any:
    types = pyarrow.types
    if getattr(kind, "unit", None) == "ns":
        if types.is_timestamp(kind):
            return pyarrow.timestamp("us", kind.tz)
        return pyarrow.duration("us") if types.is_duration(kind) else pyarrow.time64("us")
    if types.is_struct(kind):
        return pyarrow.struct([f.with_type(_type_in_microseconds(f.type)) for f in kind])
    if types.is_list(kind) or types.is_large_list(kind):
        inner = _type_in_microseconds(kind.value_type)
        return kind if inner == kind.value_type else pyarrow.large_list(inner)
    return kind


# Turns rows into the bytes of a Parquet file.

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
