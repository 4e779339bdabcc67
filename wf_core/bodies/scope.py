"""What the code that is running now belongs to, and which of the user's lines it is at."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from types import FrameType
from typing import Final

from wf_core.identity.libraries import OUR_PACKAGES, is_installed

# A body, or the `RuntimeContext` of a handler. Asyncio's tasks inherit it.
current: Final[ContextVar[object]] = ContextVar("wf_scope", default=None)

# A file, and a line in it.
Line = tuple[str, int]


def callers_line() -> Line:
    """The line that has called the function which calls this."""
    frame = sys._getframe(2)
    return frame.f_code.co_filename, frame.f_lineno


def users_line(frame: FrameType | None) -> Line | None:
    """The line of the nearest of these frames that is the user's, within the task that runs."""
    while frame is not None and frame.f_code.co_name != "_run_once":
        if is_users(frame):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def is_users(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "").partition(".")[0]
    return module not in OUR_PACKAGES and not is_installed(frame.f_code.co_filename)


def at_line(line: Line, message: str) -> str:
    return f"{line[0]}:{line[1]}: {message}"
