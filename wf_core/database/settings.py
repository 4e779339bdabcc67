"""Which database a run uses, and how its errors name that choice."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Final, Self

from wf_core import retrying
from wf_core.errors import DatabaseError

if TYPE_CHECKING:
    from sqlalchemy import URL

RUNS_FOLDER: Final = Path(".wf-runs")
DEFAULT_FILE: Final = RUNS_FOLDER / "database.sqlite"
_COMMAND_RETRY_SECONDS: Final = 10.0


@dataclass(frozen=True)
class DatabaseSettings:
    """Nothing is opened, and `locate` is not called, until a run needs the database.

    :param setting: Where the user sets it, such as `--database`.
    :param locate: Gives an SQLAlchemy URL, or an SQLite file. It may raise `DatabaseError`.
    """

    setting: str
    locate: Callable[[], str | Path | URL]
    retry_seconds: float = field(default_factory=lambda: retrying.DEFAULT_RETRY_SECONDS)

    @classmethod
    def of(cls, setting: str, given: str | os.PathLike[str] | None) -> Self:
        """Outside Airflow: a URL, a file, or None for the default file."""
        if not isinstance(given, str | os.PathLike | None):
            raise TypeError(f"{setting} is a {type(given).__name__}. Give a URL, or a file's path.")
        is_url = isinstance(given, str) and "://" in given
        location = str(given) if is_url else Path(given or DEFAULT_FILE).absolute()
        return cls(setting, lambda: location)

    def for_command(self) -> Self:
        """The same, for a person at a terminal, who should hear of a failure soon."""
        return replace(self, retry_seconds=min(self.retry_seconds, _COMMAND_RETRY_SECONDS))

    def unavailable(self, name: str, cause: str) -> DatabaseError:
        return DatabaseError(
            f"The database {name}, for the cache and the rate limits, is not available ({cause}). "
            f"No result is lost: fix it, or name another with {self.setting}, and then try again."
        )
