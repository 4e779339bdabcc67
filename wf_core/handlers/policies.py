"""The two options that a handler shares with other runs: its cache and its rate limit."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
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


# A limit on requests and tokens, which all tasks and processes share by its name.

_MIN_SECONDS: Final = 0.01
MAX_PERIOD_SECONDS: Final = 366 * 86400


@dataclass(frozen=True)
class RateLimit:
    """No `per` seconds see more than so many requests or tokens, and starts are spread evenly.

    Give it to handlers as `@node(limit=…)`. It holds for everyone who uses the same name and the
    same database. It goes lower when the service refuses requests. With neither `requests` nor
    `tokens`, it finds the service's limit by itself.
    """

    name: str
    _: KW_ONLY
    requests: int | None = None
    tokens: int | None = None
    per: float | timedelta = 60

    def __post_init__(self) -> None:
        try:
            require_name("Its name", self.name)
            self._check()
        except RuleError as error:
            raise ValueError(f"RateLimit({self.name!r:.80}): {error}") from None

    @property
    def _seconds(self) -> float:
        return float(seconds_of(self.per))

    def _check(self) -> None:
        for option, count in (("requests", self.requests), ("tokens", self.tokens)):
            if count is not None and (type(count) is not int or count < 1):
                raise RuleError(f"{option} is {count!r}. Give a whole number of at least 1.")
        seconds = seconds_of(self.per)
        if (
            not isinstance(seconds, int | float)
            or not _MIN_SECONDS <= seconds <= MAX_PERIOD_SECONDS
        ):
            raise RuleError(f"per is {self.per!r}. Give a duration from 0.01 s to a year.")
