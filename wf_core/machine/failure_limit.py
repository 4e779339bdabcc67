"""How many failed items a loop may skip or collect before it fails too."""

from __future__ import annotations

from wf_core.errors import RuleError
from wf_core.machine.failures import Failure
from wf_core.models.steps import ForeachItemErrorPolicy


class FailureLimit:
    """Holds the failed items of one loop to `max_failures` and `max_failure_ratio`."""

    def __init__(self, policy: ForeachItemErrorPolicy, item_count: int) -> None:
        self._item_count = item_count
        count, ratio = policy.max_failures, policy.max_failure_ratio
        # The margin keeps 0.29 of 100 items from coming out as 28.99….
        by_ratio = item_count if ratio is None else ratio * item_count + 1e-9
        self._allowed = min(item_count if count is None else count, by_ratio)
        self._option = "max_failures" if self._allowed == count else "max_failure_ratio"

    def error_for(self, count: int, last: Failure | None) -> RuleError | None:
        """The loop's error, if so many failed items are too many."""
        cause = self._cause(count)
        if cause is None:
            return None
        if last is None:
            return RuleError(cause)
        error = RuleError(f"{cause} The last was {last}")
        error.__cause__, error.hidden_texts = last.cause, last.hidden_texts
        return error

    def _cause(self, count: int) -> str | None:
        if count <= self._allowed:
            return None
        return (
            f"{count:,} of {self._item_count:,} items have failed, which is more than "
            f"{self._option} allows. Fix the cause, or raise the limit."
        )
