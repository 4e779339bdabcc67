"""What the code that is running now belongs to, and which of the user's lines it is at."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Final

# A body, or the `RuntimeContext` of a handler. Asyncio's tasks inherit it.
current: Final[ContextVar[object]] = ContextVar("wf_scope", default=None)

# A file, and a line in it.
Line = tuple[str, int]


def callers_line() -> Line:
    """The innermost line of the stack that is not the engine's own."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("wf_core."):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def at_line(line: Line, message: str) -> str:
    return f"{line[0]}:{line[1]}: {message}"
