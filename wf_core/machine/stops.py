"""How a step fails, and why a run then starts no more work."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Final, Self

from msgspec import Raw

from wf_core.errors import DatabaseError, Passing, RuleError, type_and_text
from wf_core.journal.keys import key_in
from wf_core.journal.progress import CacheEdit, FailedItem
from wf_core.machine.frames import Frame
from wf_core.values import encode, shorten
from wf_core.values.hidden import masked

MAX_MESSAGE = 4000


class StepError(Exception):
    """A call failed, now or when it was recorded. `hidden_texts` must stay out of its traceback."""

    def __init__(self, error_type: str, message: str, hidden_texts: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.error_type = error_type
        self.hidden_texts = hidden_texts
        self.passing: Passing | None = None


_WITHOUT_TRACEBACK: Final = (RuleError, StepError, DatabaseError)


def describe_error(
    error: BaseException, hidden: Sequence[str], mask: Callable[[str], str]
) -> tuple[str, str]:
    """An error's type and text, as records hold them."""
    kind, text = type_and_text(error)
    if isinstance(error, StepError):  # It was masked when it was recorded, and must not change now.
        return error.error_type, text
    return kind, shorten(mask(masked(text, hidden)[: 4 * MAX_MESSAGE]), MAX_MESSAGE)


def traceback_of(cause: BaseException | None, hidden: Sequence[str]) -> str | None:
    """Where the user's code raised. A recorded failure, or a broken rule, has none."""
    if cause is None or cause.__traceback__ is None or isinstance(cause, _WITHOUT_TRACEBACK):
        return None
    start = cause.__traceback__
    while start.tb_next and str(start.tb_frame.f_globals.get("__name__")).startswith("wf_core."):
        start = start.tb_next
    return masked("".join(traceback.format_exception(type(cause), cause, start)), hidden)


def describe_step(frame: Frame, node_id: str) -> str:
    """Name a step and the items around it, for a message."""
    where = [f'step "{node_id}"']
    for around in reversed(frame.ancestry()):
        if around.kind == "item" and around.item is not None:
            label = around.id.rpartition(":")[2].removeprefix("+")
            name = label if label.isdecimal() else f'"{key_in(label)}"'
            where.append(f'item {name} of "{around.item.loop_id}"')
    return ", ".join(where)


@dataclass(eq=False)
class Failure(Exception):
    """A step's failure, on its way out through the frames around it."""

    frame: Frame
    node_id: str
    error_type: str
    message: str
    cause: BaseException | None
    hidden_texts: Sequence[str]
    # Orders the failures of one frame's loop against those of its items.
    position: tuple[int, ...] = ()
    passing: Passing | None = None

    @classmethod
    def of(cls, frame: Frame, error: RuleError | StepError, mask: Callable[[str], str]) -> Failure:
        cause = error if error.__cause__ is None else error.__cause__
        hidden = frame.hiding.texts_in(error)
        described = describe_error(error, hidden, mask)
        return cls(frame, frame.node_id, *described, cause, hidden, passing=error.passing)

    def order(self) -> list[int]:
        """Sorts failures by item and branch, and not by when they happened."""
        return [*(frame.position for frame in self.frame.ancestry()), *self.position]

    def as_item(self, frame: Frame, *, handled: bool) -> FailedItem:
        """The failure, as that of `frame` or of the nearest item around it."""
        cause = self.node_id, self.error_type, self.message, handled
        for around in reversed(frame.ancestry()):
            if around.kind == "item" and around.item is not None:
                item = around.hiding.shown(around.item.value, around.item.hidden)
                return FailedItem(around.id, around.position, *cause, Raw(encode(item)))
        return FailedItem(frame.id, None, *cause)

    def __str__(self) -> str:
        kind = "" if self.error_type == RuleError.__name__ else f"{self.error_type}: "
        return f"{describe_step(self.frame, self.node_id)}: {kind}{self.message}"


class StopReason(StrEnum):
    # The run is not finished, and goes on when it is resumed.
    REQUESTED = "requested"
    IDLE = "idle"
    STORE_FAILED = "store_failed"
    # Items have failed in an outage that is over. A replay tries them again.
    REPLAY = "replay"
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
    # The same for a service that the calls need.
    OUTAGE = "outage"
    # The run fails, and trying again unchanged would not help. These are stored as `stopped_by`.
    STOP_RUN = "stop_run"
    MAX_COST = "max_cost"
    MAX_REPEATS = "max_repeats"


_OUTAGES: Final = (StopReason.DATABASE_FAILED, StopReason.OUTPUT_FAILED, StopReason.OUTAGE)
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
        return self.is_final or self.failure is not None or self.reason in _OUTAGES

    def replaces(self, earlier: Stop) -> bool:
        """Whether to report this stop instead. Calls in flight can still fail a stopped run."""
        if self.failure is not None and earlier.failure is not None:
            return self.failure.order() < earlier.failure.order()
        return self._rank() > earlier._rank()

    def _rank(self) -> tuple[bool, bool, bool, bool]:
        is_done = self.reason in (StopReason.SHARD_DONE, StopReason.SAMPLE)
        return self.is_final, self.fails_run, is_done, self.reason is not StopReason.REPLAY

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
