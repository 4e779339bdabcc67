"""Finds the files that a URL names, and the columns that their folders' names hold."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from glob import has_magic
from pathlib import Path
from typing import Any, ClassVar, Final
from urllib.parse import unquote

from wf_core.data.files import OWNER, SUCCESS, FileError, is_local, place_of, without_password
from wf_core.values import Json

_OUR_PART: Final = re.compile(r"part-\d+\.\w+")
_PARTITION: Final = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION: Final = "__HIVE_DEFAULT_PARTITION__"
# What file managers, archivers and stores leave in a folder.
_NO_DOCUMENT: Final = re.compile(r"thumbs\.db|desktop\.ini|__macosx|_success|.*_\$folder\$", re.I)
# The folder of such a table also holds the rows that were deleted or replaced.
_TABLE_LOGS: Final = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


@dataclass(frozen=True, slots=True)
class FoundFile:
    """`is_ours` says that a loop has written it.

    :param partitions: The cells that all the folders in its path give, for a model's own fields.
    :param of_table: Those that the subfolders of a table's folder give, which are for any row.
    """

    path: str
    partitions: Json
    of_table: Json
    is_ours: bool


class Finder:
    """Looks for the files of one URL. `path` is that URL's path in the file system `files`.

    Afterwards, `folders` has the folders that a loop must not write into: the one that the URL
    names, and those of other loops whose files it has found.
    """

    _CASE: ClassVar = re.NOFLAG

    def __init__(self, files: Any, path: str, url: str) -> None:
        self.folders: set[str] = set()
        self._files = files
        self._path = path.rstrip("/") or path
        self._shown = without_password(url)
        self._typed = set(url.split("/"))
        # The files that were found in a folder, and not only by their own names.
        self._in_folders: set[str] = set()
        self._is_output = functools.cache(self._is_finished_output)
        self._sizes: dict[str, int | None] = {}

    def find(self) -> list[FoundFile]:
        """The files in name order. One that links lead to more than once is found once."""
        self._files.invalidate_cache()
        base, pattern = self._split()
        by_place: dict[str, str] = {}
        for path in sorted(self._matching(base, pattern) if pattern else self._all_in(base)):
            by_place.setdefault(place_of(self._files, path), path)
        if not by_place:
            raise FileError(
                f"There is no file at {self._shown}. Check the path, and that it is written."
            )
        if not pattern and base not in by_place.values():
            self.folders.add(place_of(self._files, base))
        return [self._described(path, place, base) for place, path in by_place.items()]

    def _split(self) -> tuple[str, list[str]]:
        """The start of the path that is no pattern, and the names after it."""
        names = self._path.split("/")
        for count in range(len(names), 0, -1):
            base = "/".join(names[:count])
            if not has_magic(base) or self._files.exists(base):
                return base or "/", names[count:]
        return "", names

    def _all_in(self, path: str) -> Iterator[str]:
        if self._files.isfile(path):
            yield path
            return
        for below, is_folder in self._listing(path, None):
            name = below.rpartition("/")[2]
            if is_folder and name in _TABLE_LOGS and not self._is_hidden(below[: -len(name)]):
                raise FileError(
                    f"{self._shown} holds a {_TABLE_LOGS[name]} table, whose files also have the "
                    "rows that were deleted. Read it with its own library, in a generator."
                )
            if self._is_hidden(below):
                continue
            if is_folder:
                self._require_readable(_joined(path, below))
            else:
                self._in_folders.add(_joined(path, below))
                yield _joined(path, below)

    def _matching(self, base: str, pattern: list[str]) -> Iterator[str]:
        from fsspec.utils import glob_translate

        starts = ("/".join(pattern[: count + 1]) for count in range(len(pattern)))
        *on_the_way, whole = (re.compile(glob_translate(start), self._CASE) for start in starts)
        for below, is_folder in self._listing(base, None if "**" in pattern else len(pattern)):
            path = _joined(base, below)
            if self._is_hidden(below):
                continue
            if whole.match(below):
                yield from self._all_in(path) if is_folder else [path]
            elif is_folder and any(start.match(below) for start in on_the_way):
                self._require_readable(path)

    def _listing(
        self, folder: str, depth: int | None, around: tuple[str, ...] = ()
    ) -> Iterator[tuple[str, bool]]:
        """Each path below a folder, from that folder on, and whether it is a folder itself."""
        files, start = self._files, _joined(folder, "")
        around += (place_of(files, folder),)
        self._require_readable(folder)
        for path, entry in files.find(folder, maxdepth=depth, withdirs=True, detail=True).items():
            below = path.removeprefix(start).rstrip("/")
            if not path.startswith(start) or not below:
                continue
            self._sizes[path] = entry.get("size")
            is_link = bool(entry.get("islink")) and files.isdir(path)
            target = f"{place_of(files, path)}/" if is_link else ""
            if is_link and any(f"{outer}/".startswith(target) for outer in around):
                continue  # It leads in a circle.
            yield below, is_link or entry["type"] == "directory" or path.endswith("/")
            left = depth and depth - below.count("/") - 1
            if is_link and left != 0 and not self._is_hidden(below):
                inside = self._listing(path, left, around)
                yield from ((f"{below}/{name}", is_folder) for name, is_folder in inside)

    def _require_readable(self, folder: str) -> None:
        """Fsspec takes a local folder that it may not list for an empty one."""
        if is_local(self._files) and self._files.isdir(folder) and not os.access(folder, os.R_OK):
            raise FileError(f"The folder {folder} may not be listed. Grant the right to read it.")

    def _is_hidden(self, below: str) -> bool:
        return any(is_hidden(name) and name not in self._typed for name in below.split("/"))

    def _described(self, path: str, place: str, base: str) -> FoundFile:
        """The working directory gives no column, as the user has not named it."""
        named = [name for name in base.split("/") if name in self._typed]
        below = [name for name in path.removeprefix(base).split("/") if name]
        of_table = _cells_of(below[:-1] if path in self._in_folders else [])
        return FoundFile(path, _cells_of([*named, *below][:-1]), of_table, self._is_ours(place))

    def _is_ours(self, place: str) -> bool:
        folder, _, name = place.rpartition("/")
        return bool(_OUR_PART.fullmatch(name)) and self._is_output(folder)

    def _is_finished_output(self, folder: str) -> bool:
        if not self._files.exists(f"{folder}/{OWNER}"):
            return False
        if not self._files.exists(f"{folder}/{SUCCESS}"):
            name = folder.rpartition("/")[2]
            raise FileError(
                f"{self._shown} cannot be read: the folder {name} has no {SUCCESS} yet. Let the "
                "run that writes it finish."
            )
        self.folders.add(folder)
        return True


class FileLister(Finder):
    """Lists files that people have saved. A camera writes `_DSC1.JPG`, which `*.jpg` must find."""

    _CASE = re.IGNORECASE

    def __init__(self, files: Any, path: str, url: str) -> None:
        super().__init__(files, path, url)
        self._url = url.rstrip("/")

    def list(self) -> Iterator[tuple[str, str, int | None]]:
        """Each file's URL, its path below the folder, and its size."""
        self._files.invalidate_cache()
        base, pattern = self._split()
        if not self._files.exists(base):
            raise FileError(f"There is no folder for {self._shown}. Check the path.")
        found = sorted(set(self._matching(base, pattern) if pattern else self._all_in(base)))
        self._files.invalidate_cache()
        outputs = [path.rpartition("/")[0] for path in found if path.endswith(f"/{OWNER}")]
        for folder in outputs if pattern else [base, *outputs]:
            self.folders.add(place_of(self._files, folder))
        # The URL may have what the path has not, such as the name of a Connection.
        start = self._url.removesuffix("/".join(pattern)).rstrip("/")
        start = base.rstrip("/") if is_local(self._files) else start
        for path in found:
            below = path.removeprefix(base).lstrip("/")
            size = self._sizes[path] if below else self._files.size(path)
            yield f"{start}/{below}".rstrip("/"), below or path.rpartition("/")[2], size

    def _is_hidden(self, below: str) -> bool:
        names = (name for name in below.split("/") if name not in self._typed)
        return any(name.startswith(".") or _NO_DOCUMENT.fullmatch(name) for name in names)


def is_hidden(name: str) -> bool:
    """Whether readers of a folder skip this name. Hadoop marks a folder on S3 with `_$folder$`."""
    is_marked = name.startswith(".") or (name.startswith("_") and "=" not in name)
    return is_marked or name.endswith("_$folder$")


def _cells_of(folders: list[str]) -> Json:
    return {
        unquote(match[1]): None if match[2] in ("", _NULL_PARTITION) else unquote(match[2])
        for match in filter(None, map(_PARTITION.fullmatch, folders))
    }


def _joined(folder: str, below: str) -> str:
    return f"{folder.rstrip('/')}/{below}" if folder else below


def is_read_with(files: Any, path: str, folders: Iterable[str]) -> bool:
    """Whether a reading of one of these folders takes the files in the folder at `path`."""
    place = place_of(files, path)
    for folder in folders:
        outer, _, below = f"{place}/".partition(f"{folder.rstrip('/')}/")
        if not outer and not any(map(is_hidden, below.split("/"))):
            return True
        # A second mount, or a name in other letter case, is the same folder under another path.
        with suppress(OSError):
            if is_local(files) and Path(place).samefile(folder):
                return True
    return False
