"""The store protocol, and the stores that need no platform."""

from __future__ import annotations

import functools
import logging
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Protocol, TypeVar, runtime_checkable

from wf_core.data.files import FileError, open_url, protocols_of, sync_folder, write_synced
from wf_core.errors import StoreError
from wf_core.retrying import is_permanent, with_retries
from wf_core.storage.format import HEAD_SLOTS

# Google Cloud Storage allows one write a second to an object.
REWRITE_SECONDS: Final = 1.1


@runtime_checkable
class RunStore(Protocol):
    """Named blobs. A name is made of letters, digits and `-_.%=/`.

    The methods are called from a background thread. One that fails raises, and is tried again.
    """

    def read(self, name: str) -> bytes | None:
        """What was last written under this name, or None."""

    def write(self, name: str, data: bytes) -> None:
        """Replace what the name holds. It need not be atomic."""

    def delete(self, name: str) -> None:
        """Remove the name, if it is there."""


@dataclass(frozen=True)
class FolderStore:
    """A local folder. A write is on disk when it returns."""

    folder: Path
    # A head is written again and again, and its name needs to be stored only once.
    _synced_heads: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def __str__(self) -> str:
        return str(self.folder)

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return None

    def write(self, name: str, data: bytes) -> None:
        path = self.folder / name
        write_synced(path, [data])
        if name not in self._synced_heads:
            sync_folder(path.parent)
        if name in HEAD_SLOTS:
            self._synced_heads.add(name)

    def delete(self, name: str) -> None:
        self._synced_heads.discard(name)
        (self.folder / name).unlink(missing_ok=True)


class FileSystemStore:
    """A prefix in any file system that fsspec knows. `is_writer` lets it write in order to read."""

    def __init__(self, files: Any, prefix: str, *, is_writer: bool) -> None:
        self._files = files
        self._prefix = prefix
        self._is_writer = is_writer
        self._is_gcs = not {"gs", "gcs"}.isdisjoint(protocols_of(files))
        self._written_at: dict[str, float] = {}

    def __str__(self) -> str:
        return str(self._files.unstrip_protocol(self._prefix))

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._files.cat_file(f"{self._prefix}/{name}"))
        except FileNotFoundError:
            return None
        except PermissionError as error:
            if self._is_writer and self._refuses_missing_names:
                return None
            raise StoreError(
                f'The store {self} refuses to give "{name}" ({error}). Grant the right to read '
                "and to list it: on S3, s3:GetObject and s3:ListBucket."
            ) from error

    def write(self, name: str, data: bytes) -> None:
        # Only a head is written again soon.
        is_paced = self._is_gcs and name in HEAD_SLOTS
        if is_paced and name in self._written_at:
            time.sleep(max(self._written_at[name] + REWRITE_SECONDS - time.monotonic(), 0))
        self._files.pipe_file(f"{self._prefix}/{name}", data)
        if is_paced:
            self._written_at[name] = time.monotonic()

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(f"{self._prefix}/{name}")

    @functools.cached_property
    def _refuses_missing_names(self) -> bool:
        """Whether the store says "forbidden" for a name that is only missing.

        Without the right to list, S3 says "forbidden" where it would say "not found".

        That is the cause only if a new name is refused until it is written, and then can be read.
        """
        path = f"{self._prefix}/probe-{secrets.token_hex(4)}"
        if not self._is_refused(path):
            return False
        self._files.pipe_file(path, b"probe")
        try:
            return not self._is_refused(path)
        finally:
            self._files.rm_file(path)

    def _is_refused(self, path: str) -> bool:
        try:
            self._files.cat_file(path)
        except (FileNotFoundError, PermissionError) as error:
            return isinstance(error, PermissionError)
        return False


class UserStore:
    """A user's own store. Messages name only its class, as its `repr` may hold a password."""

    def __init__(self, store: RunStore) -> None:
        self._store = store

    def __str__(self) -> str:
        return type(self._store).__name__

    def read(self, name: str) -> bytes | None:
        return self._store.read(name)

    def write(self, name: str, data: bytes) -> None:
        self._store.write(name, data)

    def delete(self, name: str) -> None:
        self._store.delete(name)


def open_store(where: RunStore | str | os.PathLike[str], *, is_writer: bool = True) -> RunStore:
    """A store, a folder or an fsspec URL, as a store."""
    if not isinstance(where, str | os.PathLike):
        if not isinstance(where, RunStore):
            kind = type(where).__name__
            raise TypeError(f"A {kind} is not a store. Give a folder, a URL or a RunStore.")
        return UserStore(where)
    text = os.fspath(where).removeprefix("file://")
    if "://" not in text:
        return FolderStore(Path(text).absolute())
    try:
        files, prefix = open_url(text)
    except FileError as error:
        raise StoreError(str(error)) from None
    return FileSystemStore(files, prefix.rstrip("/"), is_writer=is_writer)


# Retries the operations of a store that is slow or down.

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetryingStore:
    """Tries each operation again for `retry_seconds` seconds. A `StoreError` is taken as final."""

    store: RunStore
    retry_seconds: float

    def __str__(self) -> str:
        return str(self.store)

    def read(self, name: str) -> bytes | None:
        return self._retry(lambda: self.store.read(name))

    def write(self, name: str, data: bytes) -> None:
        self._retry(lambda: self.store.write(name, data))

    def delete(self, name: str) -> None:
        self._retry(lambda: self.store.delete(name))

    def _retry(self, operation: Callable[[], T]) -> T:
        try:
            return with_retries(operation, self.retry_seconds, is_permanent, self._warn)
        except StoreError:
            raise
        except Exception as error:
            raise unavailable(self.store, _cause_of(error)) from error

    def _warn(self, error: Exception) -> None:
        log.warning("The store %s failed, and is tried again. %s", self.store, _cause_of(error))


def seconds_to_wait_for_answer(retry_seconds: float) -> float:
    """After this long, an operation that has neither ended nor failed is given up."""
    return retry_seconds * 1.5 + 1


def _cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def unavailable(store: object, cause: str) -> StoreError:
    return StoreError(
        f"The store {store} is not available ({cause}). What it holds is kept: fix it, and "
        "resume the run."
    )
