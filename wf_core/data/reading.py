"""Reads the rows of the files that a URL names, in order."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import IO, Any, Final

from wf_core.data.columns import Columns
from wf_core.data.csv_rows import csv_rows
from wf_core.data.files import SUCCESS, FileError, import_parquet, url_opener, without_password
from wf_core.data.finding import Finder, FoundFile
from wf_core.data.json_rows import json_rows
from wf_core.data.lines import EmptyFileError, FileRow, Lines
from wf_core.data.options import READ_AS, ReadOptions
from wf_core.values import Json

log = logging.getLogger(__name__)

# The module that opens each kind. Fsspec's choice for .zst may take a cut file for a whole one.
_COMPRESSIONS: Final = {
    "gz": "gzip",
    "bz2": "bz2",
    "zst": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
}
_PARQUET: Final = b"PAR1"
# What some files that people mistake for others begin with.
_SIGNATURES: Final = {
    _PARQUET: 'a Parquet file. Name it ….parquet, or give format="parquet"',
    b"\x1f\x8b\x08": "compressed with gzip. Add .gz to its name",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Add .zst to its name",
    b"BZh9": "compressed with bzip2. Add .bz2 to its name",
    b"PK\x03\x04": "a zip file or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
}

# While a source is read, this gathers the folders that its loop must not write into.
folders_read: Final[ContextVar[set[str] | None]] = ContextVar("wf_folders_read", default=None)


def read_rows(
    url: str, columns: Columns | None, options: ReadOptions
) -> Iterator[tuple[str, Json, str | None]]:
    """For each row: where it is, its values and its problem. Raises `FileError` for a bad file."""
    files, path = url_opener.get()(url)
    finder = Finder(files, path, url)
    found, empty = finder.find(), []
    if (folders := folders_read.get()) is not None:
        folders |= finder.folders
    for file in found:
        name = without_password(files.unstrip_protocol(file.path)).removeprefix("file://")
        name = name if columns is None else columns.shown_path(name)
        try:
            with _opened(files, file.path) as (stream, suffix):
                unit, rows = _rows_of(stream, suffix, file, columns, options)
                for number, values, problem in rows:
                    yield f"{name}, {unit} {number}", values, problem
        except EmptyFileError:
            empty += [] if file.is_ours else [name]
        except FileError as error:
            raise FileError(f"{name} cannot be read: {error}") from None
    # A writer that has finished may have had no row for a part, or for the whole table.
    if len(empty) == len(found) and not files.exists(f"{path.rstrip('/')}/{SUCCESS}"):
        raise FileError(f"{empty[0]} cannot be read: it is empty. Check the step that writes it.")
    if empty:
        log.warning("%d empty files are skipped, such as %s.", len(empty), empty[0])


@contextmanager
def _opened(files: Any, path: str) -> Iterator[tuple[IO[bytes], str]]:
    """A file's bytes, and the suffix that it has without that of its compression."""
    *suffixes, last = path.rpartition("/")[2].lower().split(".")[1:] or [""]
    with ExitStack() as stack:
        stream = stack.enter_context(files.open(path, "rb"))
        # Pandas users name a file .parquet.gz if it is compressed inside.
        if last not in _COMPRESSIONS or _start_of(stream) == _PARQUET:
            yield stream, last
            return
        module = import_module(_COMPRESSIONS[last])
        try:
            yield stack.enter_context(module.open(stream)), "".join(suffixes[-1:])
        except Exception as error:
            if not _is_damage(error):
                raise
            raise FileError(
                f"it is not a whole .{last} file ({error}). Copy it again, or take .{last} off "
                "its name."
            ) from None


def _is_damage(error: Exception) -> bool:
    """Whether a decompressor has raised this. An `OSError` from a store has a class or a number."""
    is_own = type(error).__module__.endswith(("zlib", "gzip", "zstd"))
    return is_own or (type(error) in (EOFError, OSError) and not getattr(error, "errno", None))


def _start_of(stream: IO[bytes]) -> bytes:
    start = stream.read(len(_PARQUET))
    stream.seek(0)
    if not start:
        raise EmptyFileError
    return start


def _rows_of(
    stream: IO[bytes], suffix: str, file: FoundFile, columns: Columns | None, options: ReadOptions
) -> tuple[str, Iterator[FileRow]]:
    """What the rows' numbers count, and the rows."""
    name = _format_of(_start_of(stream), options.format or suffix)
    columns = columns and columns.with_partitions(file.partitions, file.of_table)
    if name == "parquet":
        import_parquet()
        from wf_core.data.parquet import parquet_rows

        unit, rows = "row", parquet_rows(stream, columns)
    elif READ_AS[name] == "jsonl":
        unit, rows = json_rows(Lines(stream, options.encoding), columns)
    else:
        lines, usual = Lines(stream, options.encoding), "\t" if name == "tsv" else ","
        unit, rows = "line", csv_rows(lines, columns, options, usual, is_ours=file.is_ours)
    if columns is None and file.of_table:
        rows = ((n, row | file.of_table | row, problem) for n, row, problem in rows)
    return unit, rows


def _format_of(start: bytes, name: str) -> str:
    if start == _PARQUET and (name == "parquet" or name not in READ_AS):
        return "parquet"
    for signature, words in _SIGNATURES.items():
        if start.startswith(signature):
            raise FileError(f"it is {words}.")
    if name not in READ_AS:
        raise FileError(
            'its suffix names no format. Give one, such as format="csv", or use a glob that '
            "leaves this file out."
        )
    return name
