"""The `[wf_airflow]` section of Airflow's configuration."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

SECTION: Final = "wf_airflow"


@dataclass(frozen=True)
class Option:
    """One option of the `[wf_airflow]` section."""

    name: str
    type: str
    default: str
    description: str
    is_sensitive: bool = False

    def text(self) -> str:
        # Airflow reads this module while it is still setting its configuration up.
        from airflow.sdk import conf

        return str(conf.get(SECTION, self.name, fallback=self.default))

    def number(self) -> float:
        try:
            return float(self.text())
        except ValueError:
            raise ValueError(f'[{SECTION}] {self.name} is "{self.text()}". Set a number.') from None


STORE: Final = Option(
    "store", "string", "task_state", "Where runs are kept, for tasks that name no store."
)
DATABASE: Final = Option(
    "database",
    "string",
    "",
    "Where the cache and the rate limits are kept: an SQLAlchemy URL, or the id of a Connection. "
    "The default is an SQLite file under AIRFLOW_HOME, which only LocalExecutor can use.",
    is_sensitive=True,
)
TRUSTED_STORES: Final = Option(
    "trusted_stores",
    "string",
    "",
    "Object-storage prefixes, separated by commas, under which the API server may read traces. "
    "The default store is always trusted.",
)
RETENTION_DAYS: Final = Option(
    "retention_days", "float", "30", "How long a run is kept once it has ended. 0 means for ever."
)
MAX_REPEATS: Final = Option(
    "max_repeats",
    "integer",
    "100",
    "How many recorded calls a changed workflow or input may pay for again before the run stops.",
)
STORE_PATIENCE_SECONDS: Final = Option(
    "store_patience_seconds",
    "float",
    "120",
    "How long a failing store is tried before the task fails.",
)
MAX_SLEEP_SECONDS: Final = Option(
    "max_sleep_seconds",
    "float",
    "30",
    "A task sleeps through a shorter wait, and defers for a longer.",
)
MIN_DEFERRAL_SECONDS: Final = Option(
    "min_deferral_seconds",
    "float",
    "10",
    "How long a task stays deferred at least. Airflow's scheduler may fail one that wakes sooner.",
)

OPTIONS: Final = tuple(value for value in list(vars().values()) if isinstance(value, Option))
