"""Reports from the ledger, for the Costs page, its routes and `airflow wf costs`."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Final, Self

from msgspec.structs import asdict
from sqlalchemy.orm import Session

from wf_airflow.server import ledger
from wf_airflow.server.database import RefusedError
from wf_core.platform import Json, Use, day_of

GROUPS: Final = ("day", "dag", "task", "handler")
FIGURES: Final = Use.__struct_fields__
_DEFAULT_DAYS: Final = 30


@dataclass(frozen=True)
class Costs:
    """What was spent from the `first` day to the `last`, both included."""

    first: date
    last: date
    lines: list[tuple[Json, Use]]

    @classmethod
    def read(
        cls, session: Session, first: date | None, last: date | None, takes: Callable[[str], bool]
    ) -> Self:
        """`takes` says for a DAG's id whether that counts."""
        last = last or date.fromisoformat(day_of(time.time()))
        first = first or last - min(timedelta(_DEFAULT_DAYS - 1), last - date.min)
        if first > last:
            raise RefusedError(422, f"The period starts on {first}, after {last}. Swap the days.")
        ledger.bring_up_to_date(session)
        lines = ledger.totals(session, first, last)
        return cls(first, last, [line for line in lines if takes(line[0]["dag"])])

    @property
    def total(self) -> Json:
        return _figures(sum((use for _, use in self.lines), Use()))

    def by(self, groups: Sequence[str]) -> list[Json]:
        """In the order of days, and then the dearest first."""
        sums = defaultdict[tuple[str, ...], Use](Use)
        for where, use in self.lines:
            sums[tuple(where[name] for name in groups)] += use
        rows = [dict(zip(groups, key, strict=True)) | _figures(sums[key]) for key in sorted(sums)]
        return sorted(rows, key=lambda row: (row.get("day", ""), -row["cost"]))

    def as_json(self, groups: Sequence[str]) -> Json:
        period = {"from": self.first.isoformat(), "to": self.last.isoformat()}
        return period | {"total": self.total, "rows": self.by(groups)}


def groups_in(text: str) -> list[str]:
    """A task's id means little without its DAG's, so that comes with it."""
    given = {name.strip().lower() for name in text.split(",")}
    if unknown := given.difference(GROUPS):
        raise RefusedError(
            422, f'Costs have no group "{min(unknown)[:40]}". Give some of {",".join(GROUPS)}.'
        )
    return [name for name in GROUPS if name in given or (name == "dag" and "task" in given)]


def _figures(use: Use) -> Json:
    """Rounding takes off what adding floats has left."""
    return {name: round(value, 10) for name, value in asdict(use).items()}
