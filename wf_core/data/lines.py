"""What the readers of text files share: lines of a limited length, and the rows that they give."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import IO, NamedTuple

from wf_core.data.files import MAX_ROW_BYTES, FileError
from wf_core.values import Json


class FileRow(NamedTuple):
    """One row. `number` is its line, or its row in Parquet. `problem` fails it as an item."""

    number: int
    values: Json
    problem: str | None = None


class EmptyFileError(FileError):
    def __init__(self) -> None:
        super().__init__("it is empty. Check the step that writes it.")


class Lines:
    """The lines of a file. A reader calls `end_row`, so that no row grows past the limit."""

    def __init__(self, file: IO[bytes], encoding: str) -> None:
        self.number = 0
        self.last = ""
        self._encoding = encoding
        self._text = io.TextIOWrapper(file, encoding, newline="")
        self._room = MAX_ROW_BYTES
        self._row_starts_at = 1

    def __iter__(self) -> Iterator[str]:
        while line := self._read():
            self.number += 1
            self._room -= len(line)
            if self._room < 0:
                raise FileError(
                    f"the row at line {self._row_starts_at:,} is over {MAX_ROW_BYTES // 10**6} MB. "
                    "Look there for a quote that is not closed, or put so large a value in a file "
                    "of its own."
                )
            if self.number == 1:
                line = line.removeprefix("\ufeff")
                if "\0" in line:
                    raise self._wrong_encoding()
            self.last = line
            yield line

    def end_row(self) -> int:
        """Gives the line that the row began at."""
        first, self._row_starts_at, self._room = self._row_starts_at, self.number + 1, MAX_ROW_BYTES
        return first

    def _read(self) -> str:
        try:
            return self._text.readline(self._room + 1)
        except UnicodeError:
            raise self._wrong_encoding() from None

    def _wrong_encoding(self) -> FileError:
        after = f" after line {self.number:,}" if self.number > 1 else ""
        return FileError(
            f"it is not {self._encoding} text{after}. Give its encoding=, such as "
            'encoding="cp1252" or encoding="utf-16".'
        )
