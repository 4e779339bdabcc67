"""A row of the table: our figure beside another, and the target for their ratio."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Row:
    """Lower figures are better. `faster` is theirs over ours, and `within` is ours over theirs."""

    work: str
    unit: str
    ours: float
    peer: str
    theirs: float
    goal: Literal["faster", "within"]
    target: float | None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours if self.goal == "faster" else self.ours / self.theirs

    def cells(self) -> tuple[str, ...]:
        if self.target is None:
            verdict = "none"
        elif self.goal == "faster":
            verdict = f"≥ {self.target:g}, {'met' if self.ratio >= self.target else '**missed**'}"
        else:
            verdict = f"≤ {self.target:g}, {'met' if self.ratio <= self.target else '**missed**'}"
        ratio = f"{self.ratio:.2f}× better" if self.goal == "faster" else f"{self.ratio:.2f}×"
        theirs = f"{self.peer}: {self._figure(self.theirs)}"
        return self.work, self._figure(self.ours), theirs, ratio, verdict

    def _figure(self, amount: float) -> str:
        return f"{amount:,.0f} {self.unit}" if amount >= 100 else f"{amount:.3g} {self.unit}"
