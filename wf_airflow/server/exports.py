"""Lists of entries, as JSON Lines and as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Final

from wf_core.platform import Json, as_cell, encode_lines

_CHUNK_ROWS: Final = 2000


def as_json_lines(entries: Iterable[Json]) -> Iterator[bytes]:
    return map(encode_lines, _chunks(entries))


def as_csv(entries: Iterable[Json], columns: Sequence[str]) -> Iterator[bytes]:
    """Write entries as CSV.

    It opens with a byte-order mark, by which spreadsheets know UTF-8.
    """
    yield _lines([columns]).encode("utf-8-sig")
    for chunk in _chunks(entries):
        yield _lines(map(as_cell, entry.values()) for entry in chunk).encode()


def _lines(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def _chunks(entries: Iterable[Json]) -> Iterator[list[Json]]:
    remaining = iter(entries)
    while chunk := list(islice(remaining, _CHUNK_ROWS)):
        yield chunk
