"""A trace as JSON Lines and as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final

from wf_core.platform import Json, as_cell, encode_lines

_CHUNK_ROWS: Final = 2000


def as_json_lines(entries: Iterable[Json]) -> Iterator[bytes]:
    return map(encode_lines, _chunks(entries))


def as_csv(entries: Iterable[Json]) -> Iterator[bytes]:
    """Write entries as CSV.

    It opens with a byte-order mark, by which spreadsheets know UTF-8.
    """
    for number, chunk in enumerate(_chunks(entries)):
        writer = csv.writer(text := io.StringIO())
        if number == 0:
            writer.writerow(chunk[0])
        writer.writerows(map(as_cell, entry.values()) for entry in chunk)
        yield text.getvalue().encode("utf-8-sig" if number == 0 else "utf-8")


def _chunks(entries: Iterable[Json]) -> Iterator[list[Json]]:
    remaining = iter(entries)
    while chunk := list(islice(remaining, _CHUNK_ROWS)):
        yield chunk
