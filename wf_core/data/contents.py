"""Finds out what a file holds, and reads just that. All of this blocks."""

from __future__ import annotations

import base64
import functools
import hashlib
import io
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Final

from wf_core.data.files import FileError, is_local, protocols_of, url_opener
from wf_core.values import Json
from wf_core.values.files import KEPT, FileValue, keeper

_BLOCK_BYTES: Final = 1 << 20
# A larger file is opened from a copy on disk.
_IN_MEMORY_BYTES: Final = 8_000_000
# A file's times are too coarse to show a second change within this many seconds.
_SETTLED_SECONDS: Final = 3


class UnusableFileError(FileError, OSError):
    """A file is missing, cannot be read, is too large, or is not what it was."""


def look_at(url: str) -> tuple[str, int]:
    """A file's checksum and size. It is read only if its store has no checksum."""
    with _naming(url):
        files, path = url_opener.get()(url)
        about = _about(files, path)
        if checksum := _checksum_in(files, about):
            return checksum, about["size"]
        if is_local(files) and (stamp := stamp_of(path)) is not None:
            is_settled = time.time() > stamp[-1] / 1e9 + _SETTLED_SECONDS
            return (_remembered if is_settled else _hash)(files, path, stamp)
        return _hash(files, path, None)


def checksum_at(url: str) -> str:
    """Empty if there is no such file to read."""
    with suppress(Exception):
        return look_at(url)[0]
    return ""


def size_at(url: str) -> int:
    with _naming(url):
        size: int = _about(*url_opener.get()(url))["size"]
        return size


def stamp_of(path: str | Path) -> tuple[int, ...] | None:
    """What any change of a local file changes. The last is the time of that. None for no file."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            found = Path(path).stat()
            return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return None


def opened(file: FileValue) -> IO[bytes]:
    """A copy of its content, which has been checked against its checksum if it has one."""
    if file._data is not None:
        return io.BytesIO(file._data)
    if file._url.startswith(KEPT):
        return io.BytesIO(_kept(file))
    copy = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 - the caller closes it
    try:
        with _naming(file._url):
            files, path = url_opener.get()(file._url)
            files.invalidate_cache(path)
            checksum = _hash(files, path, None, copy)[0]
            if not file._checksum.startswith("sha256-") and file._checksum:
                checksum = _checksum_in(files, _about(files, path))
        if file._checksum not in ("", checksum):
            raise UnusableFileError(
                f"{file._url} has changed since its item first used it. Retry the item, which "
                "takes it as it is now. If a body around it has used the file first, restart that."
            )
    except BaseException:
        copy.close()
        raise
    copy.seek(0)
    return copy


def read_whole(file: FileValue, most: int, purpose: str) -> bytes:
    """`purpose` says what the limit is for, and what to do."""
    if (file._size or 0) <= most:
        with opened(file) as content:
            if len(data := content.read(most + 1)) <= most:
                return data
    raise UnusableFileError(f"{file._url} has over {most // 10**6} MB, the most {purpose}")


def _kept(file: FileValue) -> bytes:
    store = keeper.get()
    data = None if store is None else store.read(file._checksum)
    if data is None:
        raise UnusableFileError(
            f"{file._name} is kept in the run that made it, and only that run can read it. To pass "
            "it on, write it to your own store in a handler."
        )
    return data


@contextmanager
def _naming(url: str) -> Iterator[None]:
    """Any other error may pass, and is left as it is."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        remedy = "If its name is not UTF-8, rename it" if "\\x" in url else "Check the path"
        raise UnusableFileError(f"There is no file at {url}. {remedy}.") from None
    except PermissionError:
        raise UnusableFileError(f"{url} may not be read. Grant the right to read it.") from None
    except IsADirectoryError:
        raise UnusableFileError(f"{url} is no file. For a folder, use wf.files.") from None


def _about(files: Any, path: str) -> Json:
    files.invalidate_cache(path)
    about: Json = files.info(path)
    if about["type"] != "file" and not (is_local(files) and Path(path).is_file()):
        raise IsADirectoryError
    return about


def _checksum_in(files: Any, about: Json) -> str:
    """Only these stores give one that the content decides. A web server's ETag need not be."""
    protocols, found = protocols_of(files), None
    if "s3" in protocols:
        found = about.get("ETag")
    elif "gs" in protocols and (in_base64 := about.get("md5Hash")):
        found = base64.b64decode(in_base64).hex()
    elif "abfs" in protocols and (md5 := (about.get("content_settings") or {}).get("content_md5")):
        found = bytes(md5).hex()
    return "etag-" + re.sub(r"[^\w-]", "", found) if found else ""


def _hash(files: Any, path: str, _stamp: object, copy: IO[bytes] | None = None) -> tuple[str, int]:
    digest, size = hashlib.sha256(), 0
    with files.open(path, "rb") as source:
        while block := source.read(_BLOCK_BYTES):
            digest.update(block)
            size += len(block)
            if copy is not None:
                copy.write(block)
    return f"sha256-{digest.hexdigest()}", size


# For a file that many items use.
_remembered: Final = functools.lru_cache(256)(_hash)
