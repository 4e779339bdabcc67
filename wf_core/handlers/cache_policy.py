"""How long a handler's results are kept across runs, and under which name."""

from __future__ import annotations

import math
from dataclasses import dataclass
from hashlib import blake2b
from typing import Final

from wf_core.errors import RuleError
from wf_core.values import decode, seconds_of

MAX_NAME: Final = 200
_MAX_VERSION_SHOWN: Final = 40


@dataclass(frozen=True)
class CachePolicy:
    """The `cache=` of a handler or of a question.

    :param name: Shares the entries between DAGs. Without it, each DAG has its own.
    :param version: The handler's version, as `wf cache` shows it.
    :param bound_in_schema_1: What the handler added to the keys of that schema's entries.
    """

    seconds: float
    name: str | None = None
    version: str = ""
    bound_in_schema_1: bytes = b""


def cache_seconds(given: object) -> float:
    """Raises `RuleError` unless this is a duration."""
    seconds = seconds_of(given)
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not is_number or not 0 < seconds < math.inf:
        raise RuleError(f"cache is {given!r}. Say for how long, such as timedelta(days=30).")
    return float(seconds)


def require_name(option: str, name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise RuleError(f"{option} is {name!r:.80}. Give a text of 1 to {MAX_NAME} characters.")


def version_label(version: bytes) -> str:
    """A short version as it is, and a long one, such as a prompt, as a digest."""
    value = decode(version) if version else ""
    text = value if isinstance(value, str) else version.decode()
    is_short = len(text) <= _MAX_VERSION_SHOWN and text.isprintable()
    return text if is_short else blake2b(version, digest_size=6).hexdigest()
