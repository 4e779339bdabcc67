"""Where a task's run is kept, as data that other tasks and the server can follow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from airflow.sdk import ObjectStoragePath
from msgspec import Struct

from wf_airflow.state.address import Address
from wf_airflow.state.text import TextStore, Values
from wf_airflow.versions import PREFIX
from wf_core import RunStore
from wf_core.platform import FileSystemStore, FolderStore


class Location(Struct, frozen=True, omit_defaults=True):
    """Where one task of a DAG run keeps its run.

    It names no DAG, DAG run or iteration, so it cannot lead out of those that it is read in.
    """

    kind: Literal["task_state", "xcom", "url", "custom"]
    task_id: str
    map_index: int
    url: str = ""
    holder: str | None = None

    def __str__(self) -> str:
        return self.url or self.kind

    @property
    def is_in_database(self) -> bool:
        return self.kind in ("task_state", "xcom")

    @property
    def may_be_remote(self) -> bool:
        return self.kind == "custom" or (self.kind == "url" and not self.url.startswith("file://"))

    def owner(self, near: Address) -> Address:
        return near.beside(self.task_id, self.map_index)

    def keeper(self, near: Address) -> Address:
        """The task whose XComs hold a run of the kind `xcom`, under `prefix`."""
        return self.owner(near) if self.holder is None else near.beside(self.holder, -1)

    @property
    def prefix(self) -> str:
        return PREFIX if self.holder is None else f"{PREFIX}{self.task_id}.{self.map_index}."

    def shared_store(
        self,
        near: Address,
        xcoms: Callable[[Address], Values],
        custom: RunStore | None,
        *,
        is_writer: bool,
    ) -> RunStore:
        """The store of any kind but `task_state`, which each side reaches in its own way."""
        owner = self.owner(near)
        if self.kind == "url":
            return url_store(f"{self.url.rstrip('/')}/{owner.folder}", is_writer=is_writer)
        if self.kind == "custom":
            assert custom is not None
            return Folder(custom, owner.folder)
        return TextStore(xcoms(self.keeper(near)), self.prefix)


def url_store(url: str, *, is_writer: bool = True) -> RunStore:
    if url.startswith("file://"):
        return FolderStore(Path(url.removeprefix("file://")))
    path = ObjectStoragePath(url)
    return FileSystemStore(path.fs, path.path, is_writer=is_writer)


@dataclass(frozen=True)
class Folder:
    """One run's part of a user's store."""

    store: RunStore
    folder: str

    def __str__(self) -> str:
        return f"{type(self.store).__name__}, under {self.folder}"

    def read(self, name: str) -> bytes | None:
        return self.store.read(f"{self.folder}/{name}")

    def write(self, name: str, data: bytes) -> None:
        self.store.write(f"{self.folder}/{name}", data)

    def delete(self, name: str) -> None:
        self.store.delete(f"{self.folder}/{name}")
