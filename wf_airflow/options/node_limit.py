"""The limit on one handler's calls, within one task."""

from __future__ import annotations

import math
from dataclasses import dataclass

from wf_core.platform import require_count


@dataclass(frozen=True, kw_only=True)
class NodeLimit:
    """At most `max_active` attempts of a handler run at once, and `per_second` start a second."""

    max_active: int | None = None
    per_second: float | None = None

    def __post_init__(self) -> None:
        if self.max_active is not None:
            require_count("max_active", self.max_active)
        rate = self.per_second
        if rate is not None and not (isinstance(rate, int | float) and 0 < rate < math.inf):
            raise ValueError(f"per_second is {rate!r}. Give a number above 0.")
