"""`wf.File`, and the listing of `wf.files`."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from typing import IO, Final

from wf_core.bodies.body import Body
from wf_core.bodies.scope import current, users_line
from wf_core.calls.contents import watched
from wf_core.data.contents import opened, read_whole, size_at
from wf_core.data.files import url_opener
from wf_core.data.finding import FileLister
from wf_core.data.reading import folders_read
from wf_core.values import Json
from wf_core.values.files import FileValue

MAX_READ_BYTES: Final = 500_000_000


class File(FileValue):
    """A document, an image or a recording. A call knows it by its name and its content.

    `File(url)` names one. `File(data, name)` makes one from bytes, which the run then keeps. Both
    take a `media_type`, whose default comes from the name's suffix.
    """

    __slots__ = ()

    @property
    def url(self) -> str:
        _note_url_is_read()
        return self._url

    @property
    def name(self) -> str:
        return self._name

    @property
    def media_type(self) -> str:
        return self._media_type

    @property
    def size(self) -> int:
        """In bytes."""
        if self._size is not None:
            return self._size
        _refuse_in_body(f"the size of {self._name} is not known yet", "Ask for it in a handler")
        return size_at(self._url)

    async def read(self) -> bytes:
        """All its bytes. Raises `OSError` if it is missing, or has changed."""
        self._require_readable_here()
        purpose = "that read() gives. Use open()."
        return await asyncio.to_thread(read_whole, self, MAX_READ_BYTES, purpose)

    def open(self) -> IO[bytes]:
        """The same as a binary file, of any size. It blocks while it makes a local copy."""
        self._require_readable_here()
        return opened(self)

    def _as_json(self) -> Json:
        _note_url_is_read()
        return super()._as_json()

    def _require_readable_here(self) -> None:
        _refuse_in_body(f"each resume would read {self._name} again", "Read it in a handler")


def _note_url_is_read() -> None:
    for contents in watched.get():
        contents.has_read_url = True


def _refuse_in_body(cause: str, remedy: str) -> None:
    body = current.get()
    if isinstance(body, Body):
        raise body.host.mistake(users_line(sys._getframe()) or body.line, f"{cause}. {remedy}.")


def files_at(url: str) -> Iterator[File]:
    """In the order of their paths. None of them is read."""
    lister = FileLister(*url_opener.get()(url), url)
    for own_url, path, size in lister.list():
        yield File(_as_text(own_url))._with("", size, _as_text(path))
    if (folders := folders_read.get()) is not None:
        folders |= lister.folders


def _as_text(path: str) -> str:
    """A name that is not UTF-8 could not be stored. So it fails only its own item."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")
