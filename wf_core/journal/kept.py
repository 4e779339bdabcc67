"""The files in a run's store: those that were made from bytes, and copies for reviewers."""

from __future__ import annotations

import base64
import threading
from collections.abc import Callable, Sequence
from typing import Final

import msgspec
from msgspec import Raw, Struct

from wf_core.errors import DamagedError
from wf_core.journal.parts import PartArchive
from wf_core.journal.records import NamedBlob
from wf_core.values import encode
from wf_core.values.files import kept_in, unseen_urls_in

# What starts the names of their blobs. Unlike all other blobs, these are not JSON.
FILE_BLOB: Final = "file "
# The part of a file that says how many of its pages have pictures, and how many it has.
PAGES: Final = "pages"


def name_of_file(checksum: str, part: str = "") -> str:
    """`part` is `PAGES`, or a page's number from 0."""
    return f"{FILE_BLOB}{checksum} {part}".rstrip()


class _WithFiles(Struct):
    """A value in the cache, with the files that it names.

    `files` has the bytes of the kept ones, in base 64. `held` has what each other one held, by its
    URL. The value stands only while they hold that.
    """

    files: dict[str, str] = msgspec.field(name="$files")
    value: Raw
    held: dict[str, str] = {}


class KeptFiles:
    """Any thread may use it. The methods that read block."""

    def __init__(self, archive: PartArchive) -> None:
        self.archive = archive
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def has(self, checksum: str, part: str = "") -> bool:
        name = name_of_file(checksum, part)
        return name in self._logged or self.archive.has_blob(name)

    def keep(self, checksum: str, data: bytes, part: str = "") -> None:
        with self._lock:
            if not self.has(checksum, part):
                self.archive.log(NamedBlob(name_of_file(checksum, part), data))
                self._logged.add(name_of_file(checksum, part))

    def keep_pages(self, checksum: str, pictures: Sequence[bytes], count: int) -> None:
        for number, picture in enumerate(pictures):
            self.keep(checksum, picture, str(number))
        self.keep(checksum, encode({"shown": len(pictures), "all": count}), PAGES)

    def read(self, checksum: str) -> bytes | None:
        name = name_of_file(checksum)
        if name in self._logged and not self.archive.has_blob(name):
            self.archive.wait_until_stored()
        return self.archive.blob(name)

    def for_cache(self, value: Raw, checksum_at: Callable[[str], str]) -> Raw:
        """Another run cannot read this one's store."""
        files = {}
        for checksum in kept_in(bytes(value)):
            if (data := self.read(checksum)) is None:
                raise DamagedError(f'The run has lost its file "{checksum}". Start it over.')
            files[checksum] = base64.b64encode(data).decode()
        held = {url: checksum_at(url) for url in unseen_urls_in(bytes(value))}
        return Raw(encode(_WithFiles(files, value, held))) if files or held else value

    def from_cache(self, value: Raw, checksum_at: Callable[[str], str]) -> Raw | None:
        if bytes(memoryview(value)[:10]) != b'{"$files":':
            return value
        stored = msgspec.json.decode(value, type=_WithFiles)
        if any(checksum_at(url) != checksum for url, checksum in stored.held.items()):
            return None
        for checksum, text in stored.files.items():
            self.keep(checksum, base64.b64decode(text))
        return stored.value.copy()
