"""The calls that the engine makes for a body's files: to look at one, and to copy one.

A look is recorded, so an item stays with the content that it has first seen. Neither is paid for,
so neither counts as a call that was made, or against a limit.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

from wf_core.data.contents import UnusableFileError, look_at, read_whole
from wf_core.data.pictures import PAGED_TYPES, pictures_of
from wf_core.handlers.callees import Callee
from wf_core.journal.kept import PAGES, KeptFiles
from wf_core.values.files import FileValue, found_in, keeper

log = logging.getLogger(__name__)

MAX_SHOWN_BYTES: Final = 25_000_000
# A store may fail now and then.
_RETRIES: Final = 3


def _look(url: str) -> list[str | int]:
    return list(look_at(url))


def _look_again(url: str, retry: str) -> list[str | int] | None:
    """If the file is gone, an earlier call may have moved it. Its item then needs it no more."""
    with suppress(UnusableFileError):
        return _look(url)
    return None


def _copy_for_reviewers(file: FileValue) -> None:
    store = keeper.get()
    assert isinstance(store, KeptFiles)
    needs_pages = file._media_type in PAGED_TYPES and not store.has(file._checksum, PAGES)
    if store.has(file._checksum) and not needs_pages:
        return
    data = read_whole(file, MAX_SHOWN_BYTES, "that a question shows. Show a part of it.")
    store.keep(file._checksum, data)
    if needs_pages:
        pictures, count = pictures_of(data, file._media_type)
        if not pictures:
            log.warning("The pages of a file cannot be drawn, so reviewers must download it.")
        store.keep_pages(file._checksum, pictures, count)
    store.archive.wait_until_stored()


def _callee_of(name: str, function: Callable[..., Any]) -> Callee:
    signature = inspect.signature(function)
    return Callee(name=name, signature=signature, result=None, function=function, retries=_RETRIES)


LOOK: Final = _callee_of("look at file", _look)
LOOK_AGAIN: Final = _callee_of("look at file again", _look_again)
COPY: Final = _callee_of("copy file", _copy_for_reviewers)


@dataclass(eq=False)
class Look:
    """One body's look at one object. Another object with its URL may be for a later content."""

    unseen: FileValue
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    seen: FileValue | None = None
    # A retry restarts this key, which holds nothing. That has the body look again.
    retry_key: str = ""


def unseen_in(value: object) -> list[FileValue]:
    return [file for file in found_in(value, FileValue) if not file._checksum]
