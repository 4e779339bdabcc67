"""What the readers of text files share: lines of a limited length, and the rows that they give."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Final

from wf_core.data.files import MAX_ROW_BYTES, FileError
from wf_core.values import Json

_BYTE_ORDER_MARK: Final = "\ufeff"
_CHARACTERS_AHEAD: Final = 256_000


# A row's line or its place among the rows, its values, and a problem that fails it as an item.
FileRow = tuple[int, Json, str | None]


class EmptyFileError(FileError):
    pass


class Lines:
    """The lines of a file. A reader calls `end_row`, so that no row grows past the limit."""

    def __init__(self, file: IO[bytes], encoding: str) -> None:
        self.number = 0
        self.last = self._peeked = ""
        self._encoding = encoding
        self._text = io.TextIOWrapper(file, encoding, newline="")
        self._room = MAX_ROW_BYTES
        self._row_starts_at = 1

    def ahead(self, count: int) -> list[str]:
        """The first lines, of which the last may be cut. Call this before any is read."""
        lines: list[str] = []
        room = _CHARACTERS_AHEAD
        with suppress(UnicodeError):  # It is reported when its line is read.
            while len(lines) < count and (line := self._text.readline(room)):
                lines.append(line if lines else self._as_first(line))
                room -= len(line)
        self._text.seek(0)
        return lines

    def __iter__(self) -> Iterator[str]:
        try:
            while line := self._peeked or self._text.readline(self._room + 1):
                self._peeked = ""
                self.number += 1
                self._room -= len(line)
                if self._room < 0:
                    raise too_long(f"the row at line {self._row_starts_at:,}")
                self.last = line if self.number > 1 else self._as_first(line)
                yield self.last
        except UnicodeError:
            raise self._wrong_encoding() from None

    def peek(self) -> str:
        """The line that comes next."""
        try:
            self._peeked = self._peeked or self._text.readline(MAX_ROW_BYTES + 1)
        except UnicodeError:
            raise self._wrong_encoding() from None
        return self._peeked

    @property
    def is_at_row_start(self) -> bool:
        """Whether the line that was read last begins a row."""
        return self.number == self._row_starts_at

    def blocks(self) -> Iterator[str]:
        """The text in pieces, for a file whose rows are not its lines."""
        try:
            yield self._text.read(_CHARACTERS_AHEAD).removeprefix(_BYTE_ORDER_MARK)
            while block := self._text.read(_CHARACTERS_AHEAD):
                yield block
        except UnicodeError:
            raise self._wrong_encoding() from None

    @property
    def may_be_cut(self) -> bool:
        """Whether the line that was read last ends the file, with no newline."""
        return not self.last.endswith(("\n", "\r"))

    def end_row(self) -> int:
        """Gives the line that the row began at."""
        first, self._row_starts_at, self._room = self._row_starts_at, self.number + 1, MAX_ROW_BYTES
        return first

    def _as_first(self, line: str) -> str:
        if "\0" in line:
            raise self._wrong_encoding()
        return line.removeprefix(_BYTE_ORDER_MARK)

    def _wrong_encoding(self) -> FileError:
        after = f" after line {self.number:,}" if self.number > 1 else ""
        return FileError(
            f"it is not {self._encoding} text{after}. Give its encoding=, such as "
            'encoding="cp1252" or encoding="utf-16".'
        )


def too_long(row: str) -> FileError:
    return FileError(
        f"{row} is over {MAX_ROW_BYTES // 10**6} MB. Look there for a quote that is not closed, "
        "or put so large a value in a file of its own."
    )
