"""Notices a body that may pair a loop's results with another list, by their positions.

If the loop leaves out a forgotten item, each later result would go to the wrong partner.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CodeType, FrameType

from wf_core.bodies.scope import is_users


def may_pair_by_position(frame: FrameType | None) -> bool:
    """Whether the code that awaits the loop uses the usual ways to do that, after the loop."""
    while frame is not None and frame.f_code.co_name != "_run_once":
        names = set(_names_in(frame.f_code, frame.f_lineno + 1)) if is_users(frame) else set()
        if names & {"zip", "enumerate", "zip_longest"} or names >= {"range", "len"}:
            return True
        frame = frame.f_back
    return False


def _names_in(code: CodeType, first_line: int) -> Iterator[str]:
    for each in dis.get_instructions(code):
        if each.positions and (each.positions.lineno or 0) >= first_line:
            if isinstance(each.argval, CodeType):
                yield from _names_in(each.argval, first_line)
            elif each.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
                yield each.argval
