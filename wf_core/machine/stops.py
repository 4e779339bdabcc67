"""Why a run starts no more work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Final, Self

from wf_core.journal.progress import CacheEdit
from wf_core.machine.failures import Failure


class StopReason(StrEnum):
    # The run is not finished, and goes on when it is resumed.
    REQUESTED = "requested"
    IDLE = "idle"
    STORE_FAILED = "store_failed"
    # This shard's part of the run is finished.
    SHARD_DONE = "shard_done"
    # The sample has been run. This is stored as `stopped_by`.
    SAMPLE = "sample"
    # A step has failed, and no loop handles that.
    FAILURE = "failure"
    # The run fails, and can go on once the database for the cache and the limits is back.
    DATABASE_FAILED = "database_failed"
    # The same for the folder that a loop writes into.
    OUTPUT_FAILED = "output_failed"
    # The run fails, and trying again unchanged would not help. These are stored as `stopped_by`.
    STOP_RUN = "stop_run"
    MAX_COST = "max_cost"
    MAX_REPEATS = "max_repeats"


_FINAL: Final = (StopReason.STOP_RUN, StopReason.MAX_COST, StopReason.MAX_REPEATS)


@dataclass(frozen=True)
class Stop:
    """A reason to stop, with its details. `until` is when an idle run can move again."""

    reason: StopReason
    message: str = ""
    cause: BaseException | None = None
    hidden_texts: Sequence[str] = ()
    failure: Failure | None = None
    until: float | None = None

    @property
    def is_final(self) -> bool:
        """Whether trying again unchanged would not help."""
        return self.reason in _FINAL

    @property
    def fails_run(self) -> bool:
        is_outage = self.reason in (StopReason.DATABASE_FAILED, StopReason.OUTPUT_FAILED)
        return self.is_final or self.failure is not None or is_outage

    def replaces(self, earlier: Stop) -> bool:
        """Whether to report this stop instead. Calls in flight can still fail a stopped run."""
        if self.failure is not None and earlier.failure is not None:
            return self.failure.order() < earlier.failure.order()
        return self._rank() > earlier._rank()

    def _rank(self) -> tuple[bool, bool, bool]:
        is_done = self.reason in (StopReason.SHARD_DONE, StopReason.SAMPLE)
        return self.is_final, self.fails_run, is_done

    @classmethod
    def at_failure(cls, failure: Failure) -> Self:
        return cls(StopReason.FAILURE, str(failure), failure.cause, failure.hidden_texts, failure)

    @classmethod
    def at_max_cost(cls, max_cost: float) -> Self:
        message = f"it has spent what it may: max_cost is {max_cost:g}. Raise max_cost to go on."
        return cls(StopReason.MAX_COST, message)

    @classmethod
    def at_max_repeats(
        cls, changed: int, max_repeats: int, example: str, edits: Counter[CacheEdit]
    ) -> Self:
        """`edits` has those of the changed calls that an edit of a cached handler has caused."""
        words = []
        if changed > edits.total():
            words.append(
                f"the workflow or its input has changed, so at least {changed:,} recorded calls "
                f"would be paid for again, and max_repeats is {max_repeats:,}. Undo the change. To "
                "pay for them, raise max_repeats, or in Airflow clear the task with this same "
                f"input. {example}".rstrip()
            )
        if edits:
            commonest = edits.most_common(1)[0][0]
            causes = " And ".join(dict.fromkeys(edit.cause() for edit, _ in edits.most_common(3)))
            words.append(
                f"{'And ' if words else ''}{causes} So at least {edits.total():,} results that the "
                f"cache has would be paid for again, and max_repeats is {max_repeats:,}. To pay "
                f"for them, raise max_repeats, or in Airflow clear the task. {commonest.remedy()}"
            )
        return cls(StopReason.MAX_REPEATS, " ".join(words))
