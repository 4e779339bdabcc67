"""What the provider keeps in a run's head, and the keys under which it finds a run."""

from __future__ import annotations

from typing import Final, Self

import msgspec
from msgspec import Struct, field

from wf_airflow.state.inbox import Position
from wf_airflow.state.location import Location
from wf_core import InterruptRequest
from wf_core.platform import Head, Json, encode, parse

# The XCom that has the status and counts of a task's run.
RUN_XCOM: Final = "wf_run"
# In a sensor's state store, instead of a run: the source that had completed the run itself.
SEE_SOURCE: Final = "see"


class TaskSettings(Struct, frozen=True, kw_only=True):
    """The task that last ran the run, and its options. Each try replaces these."""

    location: Location
    # The runs that this one carries on, the first of which began it.
    upstream_runs: list[Location] = field(default_factory=list, name="bases")
    # The sensor or the merge task that carries this run on.
    successor: str | None = field(default=None, name="heir")
    # Whether the task stops at a question, and leaves the answers to its successor.
    hands_over: bool = False
    ti_id: str = ""
    try_number: int = 0
    max_tries: int = 0
    pool: str = ""
    pool_slots: int = 1
    budget: int | None = None
    # The cap of the whole run, which shards divide.
    max_cost: float | None = None
    answer_timeout: float | None = None
    retention: float | None = None

    @property
    def successor_takes_answers(self) -> bool:
        """If so, only the successor knows what has been answered, so only it keeps deadlines."""
        return self.hands_over and self.successor is not None

    def deadline_of(self, question: InterruptRequest) -> float | None:
        return None if self.answer_timeout is None else question.asked_at + self.answer_timeout


class Gauges(Struct):
    """How busy the task is. These are only shown."""

    in_flight: int = 0
    peak: int = 0
    items_per_second: float = 0.0
    # What keeps calls from starting: "store", "limit", "budget" or "max_active".
    held_back_by: list[str] = []


class OnlyPolls(Struct):
    """The run has only jobs to poll, till there are more answers than these, or till `until`."""

    answers_seen: int | None
    until: float | None


class SharedState(Struct):
    """What a try tells later tries, and the server."""

    shards: int = 0
    # Until when a `RetryAfter` has paused each handler.
    pauses: dict[str, float] = {}
    # Whether the task has returned the output. Until then, a Clear keeps a completed run.
    delivered: bool = False
    # A digest of the workflow and input at which `max_repeats` last stopped the run. A Clear
    # with the same ones agrees to pay.
    job_stopped_for_repeats: str | None = field(default=None, name="repeats_shown")
    actions_done: list[str] = field(default_factory=list, name="intents_done")
    # Questions that the task is answering itself, which the server no longer takes answers to.
    closing: list[str] = []
    # The stored questions take account of the inbox's answers up to here.
    answers_taken: Position = Position()
    notified_until: float = 0.0
    # What people have decided for this run: to go on after its sample, and a higher `max_cost`.
    runs_all: bool = False
    raised_max_cost: float | None = None
    # Whether it was started over without the cache, and so bypasses it.
    is_started_over: bool = False
    # How much of its own cost has been sent to the counter `wf.cost_micros`.
    cost_counted: float = 0.0
    only_polls: OnlyPolls | None = None
    # A run that is waiting has no expiry. Once its DAG run has ended, `retention` gives it one.
    expires_at: float | None = None


class TaskRecord(Struct):
    """The `platform` part of a head. Its three parts are stored as one flat object."""

    settings: TaskSettings
    gauges: Gauges = field(default_factory=Gauges)
    shared: SharedState = field(default_factory=SharedState)

    @classmethod
    def of(cls, head: Head) -> Self:
        data, where = encode(head.platform), "The run's head"
        settings = parse(data, TaskSettings, where)
        return cls(settings, parse(data, Gauges, where), parse(data, SharedState, where))

    def as_json(self) -> Json:
        parts = msgspec.to_builtins([self.settings, self.gauges, self.shared])
        return {name: value for part in parts for name, value in part.items()}
