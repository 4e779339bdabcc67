"""What a comparison gives, as data and in words."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Final

from msgspec import Struct

from wf_core.storage.wording import amount, as_table
from wf_core.values import encode, shorten

# Each group of items, with its name for people.
GROUPS: Final = {
    "changed": "changed",
    "new": "new",
    "gone": "gone",
    "failed": "newly failed",
    "fixed": "fixed",
    "same": "same",
    "still_failed": "still failing",
    "unknown": "not compared",
}
_Z: Final = 1.959964


class RunFacts(Struct):
    id: str
    status: str
    items: int
    cost: float
    unpriced: int


class Change(Struct):
    """So many items have gone from one value to the other. With `has_…` false, they had none."""

    earlier: Any
    later: Any
    count: int
    has_earlier: bool
    has_later: bool

    def texts(self) -> tuple[str, str]:
        return _text(self.earlier, self.has_earlier), _text(self.later, self.has_later)


class FieldTable(Struct):
    field: str
    changes: list[Change]


class DraftScore(Struct):
    """Of so many `answers` in the earlier run, how often each run's draft is equal to it."""

    kind: str
    field: str
    answers: int = 0
    earlier: int = 0
    later: int = 0


class VersionChange(Struct):
    """None says that the run has not called the handler."""

    handler: str
    earlier: str | None
    later: str | None


class Report(Struct, kw_only=True):
    """`changed_share` is of the items that have a result in both runs."""

    same: int
    changed: int
    new: int
    gone: int
    failed: int
    fixed: int
    still_failed: int
    unknown: int
    changed_share: float | None
    changed_range: tuple[float, float] | None
    earlier: RunFacts
    later: RunFacts
    fields: list[FieldTable]
    drafts: list[DraftScore]
    versions: list[VersionChange]
    notes: list[str]

    def share(self) -> str:
        if self.changed_share is None or self.changed_range is None:
            return "No item has a result in both runs."
        low, high = map(percent, self.changed_range)
        return (
            f"{percent(self.changed_share)} of the {self.same + self.changed:,} items with a "
            f"result in both runs have changed. The 95% range of that share is {low} to {high}."
        )

    def lines(self) -> Iterator[str]:
        for name, run in (("Earlier", self.earlier), ("Later", self.later)):
            cost = amount(run.cost, run.unpriced)
            yield f"{name}: {run.status}, {run.items:,} items, cost {cost}"
        yield ", ".join(f"{getattr(self, name):,} {words}" for name, words in GROUPS.items())
        yield self.share()
        yield from self.notes
        for each in self.versions:
            earlier, later = map(version_in_words, (each.earlier, each.later))
            yield f'The version of "{each.handler}": {earlier} → {later}'
        for table in self.fields:
            rows = [[*change.texts(), f"{change.count:,}"] for change in table.changes]
            yield f"\n{table.field or 'The result'}:"
            yield from (f"  {line}" for line in as_table([["earlier", "later", "items"], *rows], 2))
        if self.drafts:
            yield "\nDrafts that equal the reviewers' answers in the earlier run:"
            rows = [
                [
                    d.kind,
                    d.field,
                    f"{d.answers:,}",
                    percent(d.earlier / d.answers),
                    percent(d.later / d.answers),
                ]
                for d in self.drafts
            ]
            names = ["question", "field", "answers", "earlier", "later"]
            yield from (f"  {line}" for line in as_table([names, *rows], 2))


def range_of_share(count: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval, which also holds for a small sample and for a share near 0."""
    middle = count + _Z**2 / 2
    reach = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    low, high = ((middle + sign * reach) / (total + _Z**2) for sign in (-1, 1))
    return low if count else 0.0, high if count < total else 1.0


def percent(share: float) -> str:
    """One that is neither none nor all never reads as either."""
    digits = 1
    while 0 < share < 1 and round(100 * share, digits) in (0, 100):
        digits += 1
    return f"{100 * share:.{digits}f}".removesuffix(".0") + "%"


def version_in_words(version: str | None) -> str:
    return "not called" if version is None else version or "none"


def _text(value: Any, is_given: bool) -> str:
    return shorten(encode(value).decode(), 70) if is_given else "(not there)"
