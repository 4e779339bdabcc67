"""Finds the files that a URL names, and reads their rows in order."""

from __future__ import annotations

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, Final

from wf_core.data.columns import Columns
from wf_core.data.csv_rows import csv_rows
from wf_core.data.files import (
    OWNER,
    SUCCESS,
    FileError,
    Format,
    format_of,
    import_parquet,
    url_opener,
    without_password,
)
from wf_core.data.json_rows import json_rows
from wf_core.data.lines import EmptyFileError, FileRow, Lines
from wf_core.errors import RuleError
from wf_core.values import Json
from wf_core.values.hints import Hint

# What some files that people mistake for others begin with.
_SIGNATURES: Final = {
    b"PAR1": "a Parquet file. Name it ….parquet",
    b"\x1f\x8b\x08": "compressed with gzip. Add .gz to its name",
    b"PK\x03\x04": "a zip file or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
}
_OUR_PART: Final = re.compile(r"part-\d+\.\w+")


@dataclass(frozen=True)
class TextOptions:
    """How a CSV file is written. `encoding` holds for JSON Lines too."""

    delimiter: str = ","
    encoding: str = "utf-8"
    skip_rows: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.delimiter, str) or not re.fullmatch(r'[^"\r\n]', self.delimiter):
            raise RuleError(f'delimiter is {self.delimiter!r}. Give one character, such as ";".')
        if type(self.skip_rows) is not int or self.skip_rows < 0:
            raise RuleError(f"skip_rows is {self.skip_rows!r}. Give a number of lines.")
        try:
            codecs.lookup(self.encoding)
        except (LookupError, TypeError):
            raise RuleError(f'encoding is {self.encoding!r}. Give one such as "cp1252".') from None


def read_rows(
    url: str, columns: Columns | None, options: TextOptions
) -> Iterator[tuple[str, Json, str | None]]:
    """For each row: where it is, its values and its problem. Raises `FileError` for a bad file."""
    files, pattern = url_opener.get()(url)
    files.invalidate_cache()
    for path in _paths(files, pattern, without_password(url)):
        name = without_password(files.unstrip_protocol(path)).removeprefix("file://")
        kind = format_of(path.lower().removesuffix(".gz"))
        unit = "row" if kind == "parquet" else "line"
        try:
            with ExitStack() as stack:
                for row in _rows_of(_open(files, path, kind, stack), kind, columns, options):
                    yield f"{name}, {unit} {row.number}", row.values, row.problem
        except (FileError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            # A loop writes an empty part if none of that part's items gave a row.
            if not isinstance(error, EmptyFileError) or _our_folder(files, path) is None:
                raise FileError(f"{name} cannot be read: {_cause_of(error)}") from None


def restore_row(
    row: Json, hint: Hint | None, origin: str, problem: str | None, note: str = ""
) -> Any:
    """What the model makes of a row. Raises `ValueError`, which says where the row is."""
    if problem is None:
        try:
            return row if hint is None else hint.restore(row, "row")
        except RuleError as error:
            problem = f"{error} Correct the row, or change the model."
        except Exception as error:
            raise ValueError(f"{origin}: its model raised {type(error).__name__}.") from error
    raise ValueError(f"{origin}: {problem}{note}")


def _cause_of(error: Exception) -> str:
    if isinstance(error, FileError):
        return str(error)
    return f"it is not a whole gzip file ({error}). Copy it again, or take .gz off its name."


def _paths(files: Any, pattern: str, shown: str) -> list[str]:
    """The file itself, or in name order those of a folder or a glob that are not hidden."""
    if files.isfile(pattern):
        return [pattern]
    if files.isdir(pattern):
        found = {entry["name"]: entry for entry in files.ls(pattern, detail=True)}
    else:
        found = files.glob(pattern, detail=True)
    paths = sorted(
        path
        for path, entry in found.items()
        if not path.rpartition("/")[2].startswith(("_", ".")) and entry["type"] != "directory"
    )
    if not paths:
        raise FileError(f"There is no file at {shown}. Check the path, and that it is written.")
    for path in {path.rpartition("/")[0]: path for path in paths}.values():
        folder = _our_folder(files, path)
        if folder is not None and not files.exists(f"{folder}/{SUCCESS}"):
            raise FileError(f"{shown} has no {SUCCESS} yet. Let the run that writes it finish.")
    return paths


def _our_folder(files: Any, path: str) -> str | None:
    """The folder of a file, if a loop has written that."""
    folder, _, name = path.rpartition("/")
    return folder if _OUR_PART.fullmatch(name) and files.exists(f"{folder}/{OWNER}") else None


def _open(files: Any, path: str, kind: Format | None, stack: ExitStack) -> IO[bytes]:
    if kind is None:
        raise FileError(
            "its suffix is not .csv, .jsonl or .parquet. Rename it, or narrow the glob."
        )
    file: Any = stack.enter_context(files.open(path, "rb"))
    if path.lower().endswith(".gz"):
        file = stack.enter_context(gzip.GzipFile(fileobj=file))
    start = file.read(4)
    file.seek(0)
    if not start:
        raise EmptyFileError
    for signature, words in _SIGNATURES.items():
        if start.startswith(signature) and (kind, signature) != ("parquet", b"PAR1"):
            raise FileError(f"it is {words}.")
    opened: IO[bytes] = file
    return opened


def _rows_of(
    file: IO[bytes], kind: Format | None, columns: Columns | None, options: TextOptions
) -> Iterator[FileRow]:
    if kind == "parquet":
        import_parquet()
        from wf_core.data.parquet_rows import parquet_rows

        return parquet_rows(file, columns)
    lines = Lines(file, options.encoding)
    if kind == "jsonl":
        return json_rows(lines, columns)
    return csv_rows(lines, columns, options.delimiter, options.skip_rows)
