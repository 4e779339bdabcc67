"""Dotted paths, with TOML's quoting for odd keys."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable
from typing import Final

Parts = tuple[str, ...]

MAX_PARTS: Final = 64

_BARE = re.compile(r"[\w-]+")
_PART = re.compile(r"""[ \t]*(?:([\w-]+)|("(?:[^"\\]|\\.)*")|'([^']*)')[ \t]*(\.|\Z)""")


@functools.lru_cache(maxsize=4096)
def parse_path(text: str) -> Parts:
    """The keys of a path. `.` has none: it is the whole value."""
    if text == ".":
        return ()
    parts: list[str] = []
    position = 0
    while match := _PART.match(text, position):
        bare, quoted, literal, dot = match.groups()
        parts.append(json.loads(quoted) if quoted else bare or literal)
        if len(parts) > MAX_PARTS:
            raise ValueError(f"a path may have at most {MAX_PARTS} keys. Flatten the value.")
        if not dot:
            return tuple(parts)
        position = match.end()
    raise ValueError(
        f"{text[:200]!r} is not a path. Join keys with dots, and quote odd ones: "
        'input.user."first.name".'
    )


def format_path(parts: Iterable[str]) -> str:
    keys = (p if _BARE.fullmatch(p) else json.dumps(p, ensure_ascii=False) for p in parts)
    return ".".join(keys) or "."


def overlap(one: Parts, other: Parts) -> bool:
    """Whether the paths are equal, or one is inside the other."""
    return one[: len(other)] == other[: len(one)]
