"""A task's part in a run, and the ways that one go at it can end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from wf_airflow.stores.location import Location
from wf_core.machine.sharding import Shard
from wf_core.questions.models import Answer, InterruptRequest
from wf_core.values import Json


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """A task either begins a run, from `workflow_input`, or carries on the runs in `bases`."""

    workflow_input: Any = None
    bases: list[Location] = field(default_factory=list)
    shard: Shard | None = None
    # For a plan task, how many shards a new run gets.
    shards: int = 0
    # For a merge task, what kept a shard from completing. It then makes no call.
    unfinished: str | None = None
    is_sensor: bool = False
    ask: Callable[[InterruptRequest], Answer | None] | None = None

    @property
    def shard_count(self) -> int:
        """How many tasks divide the spend cap and the rates between them."""
        return (self.shard and self.shard.count) or 1


@dataclass(frozen=True)
class Finished:
    """The task succeeds. `wf_run` is its XCom of that name."""

    value: Json
    wf_run: Json


@dataclass(frozen=True)
class Waiting:
    """The task goes on when there are more than `answers_seen` answers, or at `wake_at`."""

    answers_seen: int | None
    wake_at: float | None
