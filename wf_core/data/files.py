"""Opens URLs, writes files whole, and names the formats."""

from __future__ import annotations

import errno
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Final, Literal

from wf_core.errors import PermanentError, RuleError

Format = Literal["csv", "jsonl", "parquet"]
# Gives the fsspec file system of a URL, and the path in that.
OpenUrl = Callable[[str], tuple[Any, str]]

# The most that one row of a file, or one item of a source, may hold.
MAX_ROW_BYTES: Final = 10_000_000
# A folder that a loop writes has these files beside its parts.
OWNER: Final = "_wf_owner"
FAILURES: Final = "_failures.jsonl"
SUCCESS: Final = "_SUCCESS"

_FORMATS: Final[dict[str, Format]] = {
    "csv": "csv",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "parquet": "parquet",
}
# In these, a file appears only once all of it has been sent.
_OBJECT_STORES: Final = frozenset({"s3", "gs", "gcs", "abfs", "az", "memory"})


class FileError(PermanentError):
    """A file cannot be read or written as it is, so trying again would not help."""


def format_of(name: str) -> Format | None:
    return _FORMATS.get(name.rstrip("/").rpartition(".")[2].lower())


def without_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", url)


def same_for_one_place(url: str) -> str:
    """What the usual spellings of a URL have in common."""
    scheme, _, rest = url.removeprefix("file://").rpartition("://")
    if not scheme:
        return os.path.realpath(Path(rest).expanduser())
    host, _, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}/{path}".rstrip("/")


def place_of(files: Any, path: str) -> str:
    """The path of a file or a folder without links, and without `.` and `..`."""
    return os.path.realpath(path) if is_local(files) else posixpath.normpath(path)


def open_url(url: str) -> tuple[Any, str]:
    from fsspec import url_to_fs

    if "://" not in url:  # A local name may have "::", which fsspec would take for a chain of URLs.
        return url_to_fs("file://")[0], Path(url).expanduser().absolute().as_posix()
    try:
        files, path = url_to_fs(url)
    except (ValueError, ImportError) as error:
        raise FileError(
            f"{without_password(url)} cannot be opened: {error}. Check the URL's scheme."
        ) from None
    return files, path


# A platform may open the URLs of `wf.read` and `into=` with its own credentials.
url_opener: Final[ContextVar[OpenUrl]] = ContextVar("wf_url_opener", default=open_url)


def url_of(given: object) -> str:
    """Raises `RuleError` unless this is a path or a URL. An `ObjectStoragePath` is both."""
    if not isinstance(given, str | os.PathLike) and not hasattr(given, "protocol"):
        raise RuleError(f"it was given a {type(given).__name__}. Give a path or a URL.")
    return str(given)


def import_parquet() -> Any:
    try:
        return import_module("pyarrow.parquet")
    except ImportError:
        raise FileError("Parquet needs pyarrow. Install wf-airflow[parquet].") from None


def protocols_of(files: Any) -> set[str]:
    return {files.protocol} if isinstance(files.protocol, str) else set(files.protocol)


def is_local(files: Any) -> bool:
    return "file" in protocols_of(files)


def draft_name(name: str) -> str:
    """The name that a file has while it is written. Readers skip a name that starts with a dot."""
    return f".{name}.tmp"


def write_whole(files: Any, folder: str, name: str, chunks: Iterable[bytes]) -> None:
    """Write a file so that a reader sees all of it, or what was there before."""
    protocols = protocols_of(files)
    path, draft = f"{folder}/{name}", f"{folder}/{draft_name(name)}"
    if "file" in protocols:
        write_synced(Path(draft), chunks)
        Path(draft).replace(path)
        sync_folder(Path(folder))
        return
    # If the chunks raise, the store must not be left with the first of them.
    with NamedTemporaryFile() as local:
        local.writelines(chunks)
        local.flush()
        if protocols & _OBJECT_STORES:
            files.put_file(local.name, path)
        else:
            files.makedirs(folder, exist_ok=True)
            files.put_file(local.name, draft)
            move(files, draft, path)


def move(files: Any, source: str, target: str) -> None:
    """Rename a file, and replace any that has the new name."""
    if protocols_of(files) & _OBJECT_STORES:  # Their `mv` would take a "[" in a path for a glob.
        files.cp_file(source, target)
        files.rm_file(source)
    else:
        files.mv(source, target)


def write_synced(path: Path, chunks: Iterable[bytes]) -> None:
    """Write a local file to disk, and make its folder if that is missing."""
    try:
        file = path.open("wb")
    except FileNotFoundError:
        _make_folder(path.parent)
        file = path.open("wb")
    with file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def _make_folder(folder: Path) -> None:
    missing = [outer for outer in (folder, *folder.parents) if not outer.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for made in missing:
        sync_folder(made.parent)


def sync_folder(folder: Path) -> None:
    """Write a folder's list of files to disk.

    A file's name survives a power failure only once its folder has been synced.
    """
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, and store names at once.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
