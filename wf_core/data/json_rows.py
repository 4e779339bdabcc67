"""Reads a JSON file that has an object on each line, or one array of objects."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any, Final

from wf_core.data.columns import Columns
from wf_core.data.files import MAX_ROW_BYTES, FileError
from wf_core.data.json_text import JsonText
from wf_core.data.lines import EmptyFileError, FileRow, Lines, too_long
from wf_core.values import kind_of

_MAX_NAMES_KEPT: Final = 1000
_LINES_TO_LOOK_AT: Final = 20
_STARTS_ARRAY: Final = re.compile(r"\s*\[\s*[{\]]")
_NEXT_TOKEN: Final = re.compile(r"\S")


def json_rows(lines: Lines, columns: Columns | None) -> tuple[str, Iterator[FileRow]]:
    """What the rows' numbers count, and the rows."""
    text = JsonText(keeps_digits=columns is not None and bool(columns.with_decimals))
    is_array = _STARTS_ARRAY.match("".join(lines.ahead(_LINES_TO_LOOK_AT)))
    unit = "row" if is_array else "line"
    rows = _Array(lines.blocks(), text).rows() if is_array else _rows_of_lines(lines, text)
    return unit, rows if columns is None else _matched(rows, columns, text, unit)


def _rows_of_lines(lines: Lines, text: JsonText) -> Iterator[FileRow]:
    """A broken line fails its item. If the first two are broken, the file is something else."""
    first_broken: FileRow | None = None
    has_begun = False
    for line in lines:
        number = lines.end_row()
        try:
            row = _row(number, text.decode(line))
        except (ValueError, RecursionError) as error:
            if not line.strip():
                continue
            if has_begun and lines.may_be_cut:
                raise FileError(
                    f"its last line, {number:,}, is not JSON ({error}). If the file was cut "
                    "short, copy it again. Otherwise correct that line."
                ) from None
            row = number, {}, f"it is not JSON ({error}). Correct that line."
        if has_begun:
            yield row
        elif row[2] is None:
            has_begun = True
            yield from filter(None, (first_broken, row))
        elif first_broken is None:
            first_broken = row
        else:
            break
    if first_broken is not None and not has_begun:
        raise FileError(
            f"line {first_broken[0]:,} is not a JSON object. Write one whole object on each "
            "line, or one array of objects."
        )
    if not has_begun:
        raise EmptyFileError


def _row(number: int, value: Any) -> FileRow:
    if type(value) is dict:
        return number, value, None
    return number, {}, f"it is {kind_of(value)}, and not an object. Correct it."


class _Array:
    """Reads an array one element at a time, so that a file of any size fits in memory."""

    def __init__(self, blocks: Iterator[str], text: JsonText) -> None:
        self._blocks = blocks
        self._text = text
        self._held = ""
        self._at = self._count = 0

    def rows(self) -> Iterator[FileRow]:
        self._take("[")
        is_over = self._take("]")
        while not is_over:
            value = self._element()
            self._count += 1
            yield _row(self._count, value)
            is_over = self._take("]")
            if not is_over and not self._take(","):
                raise self._broken("a comma or the closing bracket is missing")
        if self._next_character():
            raise self._broken("more text follows the closing bracket")

    def _take(self, character: str) -> bool:
        is_next = self._next_character() == character
        self._at += is_next
        return is_next

    def _next_character(self) -> str:
        """The next that is no space. It is empty at the end of the file."""
        while (token := _NEXT_TOKEN.search(self._held, self._at)) is None:
            self._at = len(self._held)
            if not self._read_more():
                return ""
        self._at = token.start()
        return token[0]

    def _element(self) -> Any:
        self._next_character()
        while True:
            try:
                value, self._at = self._text.decode_from(self._held, self._at)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", str(error))
                # An error far before the end of what is held cannot be due to that end.
                if "Unterminated" not in cause and getattr(error, "pos", 0) < len(self._held) - 20:
                    raise self._broken(cause) from None
                if len(self._held) - self._at > MAX_ROW_BYTES:
                    raise too_long(f"row {self._count + 1:,}") from None
                if not self._read_more():
                    raise self._broken(cause) from None
            else:
                return value

    def _read_more(self) -> bool:
        block = next(self._blocks, "")
        self._held, self._at = self._held[self._at :] + block, 0
        return bool(block)

    def _broken(self, cause: str) -> FileError:
        return FileError(
            f"its array is not JSON after {self._count:,} rows ({cause}). If the file was cut "
            "short, copy it again. Otherwise correct it there."
        )


def _matched(
    rows: Iterator[FileRow], columns: Columns, text: JsonText, unit: str
) -> Iterator[FileRow]:
    """Each row has names of its own. The file lacks a field only if no row has it."""
    keys_seen: set[str] = set()
    names_seen: dict[str, None] = {}

    @functools.lru_cache(maxsize=_MAX_NAMES_KEPT)
    def match(names: tuple[str, ...]) -> dict[str, str]:
        matched = columns.match(names)
        keys_seen.update(key for key in matched.values() if key in columns.keys)
        if len(names_seen) < _MAX_NAMES_KEPT:
            names_seen.update(dict.fromkeys(names))
        return matched

    for number, given, problem in rows:
        try:
            values = {key: given[name] for name, key in match(tuple(given)).items()}
        except FileError as error:
            raise FileError(f"at {unit} {number:,}, {error}") from None
        if text.has_long_number:
            values = text.with_floats(values, but_for=columns.with_decimals)
        yield number, columns.for_model(values), problem
    if names_seen:
        columns.require({*keys_seen, *columns.for_model({})} if keys_seen else (), names_seen)
