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
    """The line that has called the function which calls this."""
    frame = sys._getframe(2)
    return frame.f_code.co_filename, frame.f_lineno


def at_line(line: Line, message: str) -> str:
    return f"{line[0]}:{line[1]}: {message}"
