"""The status and counts of a run, as plain data that can be stored and shown."""

from __future__ import annotations

from enum import StrEnum

from msgspec import Raw, Struct


class RunStatus(StrEnum):
    """The status of a run. It is `interrupted` while it can only go on with an answer."""

    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class LoopCount(Struct):
    items: int = 0
    done: int = 0


class Progress(Struct):
    """A run's counts. Items are those of the outermost loops, and calls the latest session's."""

    items: int = 0
    items_done: int = 0
    items_failed: int = 0
    calls_made: int = 0
    calls_reused: int = 0
    calls_changed: int = 0
    failures: int = 0
    questions: int = 0
    cost: float = 0.0
    tokens: int = 0
    cache_hits: int = 0
    saved: float = 0.0
    # What it will have cost once all its items have ended.
    projected_cost: float | None = None
    # The items of each outermost loop, by its step's id.
    loops: dict[str, LoopCount] = {}


class Forecast(Struct):
    """What a sample says about the run, up to the end of the `loops` that were sampled.

    The costs and tokens include what has been spent. `seconds` is for the items that are left.
    """

    loops: list[str]
    items: int
    sampled: int
    failed: int
    cost: float
    # A 95% confidence interval. There is none for a sample of one item.
    cost_range: tuple[float, float] | None
    cost_without_cache: float
    tokens: int
    seconds: float
    limited_by: str


class HandlerSpending(Struct):
    """What the calls of one handler have spent in a run, and what the cache has saved them."""

    cost: float = 0.0
    tokens: int = 0
    cache_hits: int = 0
    saved: float = 0.0


class FailedItem(Struct, gc=False):
    """A failure as people are shown it. `handled` says that a loop skipped or collected it."""

    frame_id: str
    index: int | None
    node_id: str
    error_type: str
    message: str
    handled: bool
    item: Raw = Raw(b"null")


class StepCount(Struct, array_like=True):
    """How often one step has finished, and how often it has failed. A loop counts its items too."""

    subgraph: str | None
    node_id: str
    visits: int
    errors: int
    items_ok: int = 0
    items_failed: int = 0


class Traceback(Struct, frozen=True):
    """Where a user's code raised. `cause` is the failure's `cause_key`."""

    cause: str
    node_id: str
    text: str
    is_handled: bool
