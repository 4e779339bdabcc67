"""What `wf.foreach` gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar

T = TypeVar("T")


class ItemFailure(TypedDict):
    """An item that a loop has skipped or collected. `node_id` is the step that failed."""

    index: int
    frame_id: str
    node_id: str
    error_type: str
    message: str
    item: Any


@dataclass(frozen=True)
class LoopResult(Generic[T]):
    """What a loop gives. `count` is the items that succeeded.

    The other two are in item order. They are lists, or for a source are read from the store.
    """

    results: Sequence[T]
    failures: Sequence[ItemFailure]
    count: int
