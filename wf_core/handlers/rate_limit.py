"""A limit on requests and tokens, which all tasks and processes share by its name."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Final

from wf_core.errors import RuleError
from wf_core.handlers.cache_policy import require_name
from wf_core.values import seconds_of

_MIN_SECONDS: Final = 0.01
_MAX_SECONDS: Final = 366 * 86400


@dataclass(frozen=True)
class RateLimit:
    """No `per` seconds see more than so many requests or tokens, and starts are spread evenly.

    Give it to handlers as `@node(limit=…)`. It holds for everyone who uses the same name and the
    same database.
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
        if self.requests is None and self.tokens is None:
            raise RuleError("it limits nothing. Give it requests, tokens or both.")
        for option, count in (("requests", self.requests), ("tokens", self.tokens)):
            if count is not None and (type(count) is not int or count < 1):
                raise RuleError(f"{option} is {count!r}. Give a whole number of at least 1.")
        seconds = seconds_of(self.per)
        if not isinstance(seconds, int | float) or not _MIN_SECONDS <= seconds <= _MAX_SECONDS:
            raise RuleError(f"per is {self.per!r}. Give a duration from 0.01 s to a year.")
