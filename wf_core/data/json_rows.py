"""Reads a JSON Lines file."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Final

from wf_core.data.columns import Columns
from wf_core.data.files import FileError
from wf_core.data.lines import EmptyFileError, FileRow, Lines
from wf_core.values import Json, decode, kind_of

_MAX_NAMES_KEPT: Final = 1000


def json_rows(lines: Lines, columns: Columns | None) -> Iterator[FileRow]:
    return _objects(lines) if columns is None else _matched(_objects(lines), columns)


def _objects(lines: Lines) -> Iterator[FileRow]:
    is_empty = True
    for line in lines:
        number = lines.end_row()
        if line.strip():
            is_empty = False
            yield FileRow(number, _object(line, number))
    if is_empty:
        raise EmptyFileError


def _object(line: str, number: int) -> Json:
    try:
        value = decode(line)
    except (ValueError, RecursionError) as error:
        raise FileError(
            f"line {number:,} is not JSON ({error}). If the file was cut short, copy it again. "
            "Otherwise write one whole object on each line."
        ) from None
    if not isinstance(value, dict):
        raise FileError(f"line {number:,} is {kind_of(value)}. Write one object on each line.")
    return value


def _matched(rows: Iterator[FileRow], columns: Columns) -> Iterator[FileRow]:
    """Each line has names of its own. The file lacks a field only if no line has it."""
    keys_seen: set[str] = set()
    names_seen: dict[str, None] = {}

    @functools.lru_cache(maxsize=_MAX_NAMES_KEPT)
    def match(names: tuple[str, ...]) -> dict[str, str]:
        matched = columns.match(names)
        keys_seen.update(key for key in matched.values() if key in columns.keys)
        if len(names_seen) < _MAX_NAMES_KEPT:
            names_seen.update(dict.fromkeys(names))
        return matched

    for number, given, _ in rows:
        try:
            values = {key: given[name] for name, key in match(tuple(given)).items()}
        except FileError as error:
            raise FileError(f"at line {number:,}, {error}") from None
        yield FileRow(number, columns.for_model(values))
    columns.require({*keys_seen, *columns.for_model({})}, names_seen)
