"""What a cached call needs for the files that it is given. `data/cached_files.py` has the rules."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Final, Protocol

from wf_core.machine.cache import CachedCall
from wf_core.machine.frames import Steps


class Contents(Protocol):
    has_read_url: bool

    def find_asked(self) -> Steps[CachedCall | None]:
        """What to look up. None if the call cannot be cached."""

    def asked_after_call(self) -> CachedCall | None:
        """What the new result is to be kept under."""

    def all_asked(self) -> list[CachedCall]:
        """What to remove, so that no later call finds the result."""

    def note_use(self, path: str | None, effect: str, *, may_change: bool) -> None:
        """The call uses this file. None stands for any, as when it runs another program."""


# Those of the attempt that this code belongs to. A batch has several.
watched: Final[ContextVar[tuple[Contents, ...]]] = ContextVar("wf_watched", default=())
