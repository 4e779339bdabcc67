"""Keeps the large values of a part in a temporary file, once too many would be in memory.

A part has 2,000 items however large their results turn out to be. The file has no name, so it goes
with the process. It is encrypted if the run is.
"""

from __future__ import annotations

import os
import struct
import tempfile
import threading
from typing import IO, Final

from msgspec import Raw

from wf_core.bodies.stored_items import LARGE_BYTES, PART_BYTES
from wf_core.journal.parts import PartArchive

# What stands in for a value: a byte that no JSON starts with, a position and a length.
_PLACE: Final = struct.Struct("<xQQ")


def is_stand_in(held: Raw) -> bool:
    return len(held) == _PLACE.size and not bytes(held)[0]


class Overflow:
    """Each value that is put in is taken out once. Any thread may do either."""

    def __init__(self, archive: PartArchive) -> None:
        self._archive = archive
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._bytes_in_memory = self._values_in_file = 0

    def put(self, value: Raw) -> Raw:
        """The value itself, or what stands in for it. It no longer holds on to a larger buffer."""
        if len(value) <= LARGE_BYTES:
            return value.copy()
        with self._lock:
            if self._bytes_in_memory < PART_BYTES:
                self._bytes_in_memory += len(value)
                return value.copy()
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - `take` closes it
            self._values_in_file += 1
            start = self._file.seek(0, os.SEEK_END)
            return Raw(_PLACE.pack(start, self._file.write(self._archive.encrypt(bytes(value)))))

    def take(self, held: Raw) -> Raw:
        with self._lock:
            if not is_stand_in(held):
                self._bytes_in_memory -= len(held) if len(held) > LARGE_BYTES else 0
                return held
            assert self._file is not None
            start, length = _PLACE.unpack(held)
            self._file.seek(start)
            data = self._file.read(length)
            self._values_in_file -= 1
            if not self._values_in_file:
                self._file.close()
                self._file = None
        return Raw(self._archive.decrypt(data))
