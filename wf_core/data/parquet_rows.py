"""Reads a Parquet file, a few rows at a time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any, Final
from uuid import UUID

import pyarrow
import pyarrow.parquet

from wf_core.data.columns import Columns
from wf_core.data.files import FileError
from wf_core.data.lines import FileRow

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
