"""How many failed items a loop may skip or collect before it fails too."""

from __future__ import annotations

from wf_core.errors import RuleError
from wf_core.machine.failures import Failure
from wf_core.models.steps import ForeachItemErrorPolicy


class FailureLimit:
    """Counts the failed items of one loop against `max_failures` and `max_failure_ratio`."""

    def __init__(self, policy: ForeachItemErrorPolicy, item_count: int) -> None:
        self.frame_ids: list[str] = []
        self._item_count = item_count
        count, ratio = policy.max_failures, policy.max_failure_ratio
        # The margin keeps 0.29 of 100 items from coming out as 28.99….
        by_ratio = item_count if ratio is None else ratio * item_count + 1e-9
        self._allowed = min(item_count if count is None else count, by_ratio)
        self._option = "max_failures" if self._allowed == count else "max_failure_ratio"

    def add(self, frame_id: str, failure: Failure) -> RuleError | None:
        """Count a failed item. Gives the loop's error if there are now too many."""
        self.frame_ids.append(frame_id)
        if len(self.frame_ids) <= self._allowed:
            return None
        error = RuleError(
            f"{len(self.frame_ids):,} of {self._item_count:,} items have failed, which is more "
            f"than {self._option} allows. Fix the cause, or raise the limit. The last was {failure}"
        )
        error.__cause__, error.hidden_texts = failure.cause, failure.hidden_texts
        return error
