"""A task's role in a run, and what it does when it has driven the run as far as it goes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from wf_airflow.state.location import Location
from wf_core import Answer, InterruptRequest
from wf_core.platform import Json, Shard


@dataclass(frozen=True, kw_only=True)
class RunRole:
    """Whether a task begins a run, from `workflow_input`, or carries on `upstream_runs`."""

    workflow_input: Any = None
    upstream_runs: list[Location] = field(default_factory=list)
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
