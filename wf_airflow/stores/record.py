"""What Airflow's side keeps with a run: in its head, and beside it in the task state store."""

from __future__ import annotations

from typing import Final, Literal, Self

import msgspec
from msgspec import Struct

from wf_airflow.stores.location import Location
from wf_core.questions.models import InterruptRequest
from wf_core.storage.format import Head, parse
from wf_core.storage.stores import RunStore
from wf_core.values import Json, encode

# The XCom that says how a task's run stands.
RUN_XCOM: Final = "wf_run"
# In a sensor's state store, in place of a run: the source that had completed the run itself.
SEE_SOURCE: Final = "see"
_INTENTS: Final = "intents"


class TaskRecord(Struct, kw_only=True):
    """The `platform` part of a head."""

    location: Location
    # The runs that this one carries on, the first of which began it.
    bases: list[Location] = []
    heir: str | None = None
    # Whether the task stops at a question, and leaves the answers to its heir.
    hands_over: bool = False
    ti_id: str = ""
    try_number: int = 0
    max_tries: int = 0
    pool: str = ""
    pool_slots: int = 1
    budget: int | None = None
    in_flight: int = 0
    peak: int = 0
    items_per_second: float = 0.0
    # Until when a `RetryAfter` has paused each handler.
    pauses: dict[str, float] = {}
    shards: int = 0
    # Whether the task has returned the output. Until then, a Clear keeps a completed run.
    delivered: bool = False
    # A digest of the workflow and input at which `max_repeats` last stopped the run.
    repeats_shown: str | None = None
    intents_done: list[str] = []
    answer_timeout: float | None = None
    # Questions that the task is answering itself, which the server no longer takes answers to.
    closing: list[str] = []
    notified_until: float = 0.0
    # A run that is waiting has no expiry. Once its DAG run has ended, `retention` gives it one.
    expires_at: float | None = None
    retention: float | None = None

    @classmethod
    def of(cls, head: Head) -> Self:
        return parse(encode(head.platform), cls, "The run's head")

    def as_json(self) -> Json:
        data: Json = msgspec.to_builtins(self)
        return data

    @property
    def answers_go_to_heir(self) -> bool:
        """Then only the heir knows what has been answered, so only it keeps deadlines."""
        return self.hands_over and self.heir is not None

    def deadline_of(self, question: InterruptRequest) -> float | None:
        return None if self.answer_timeout is None else question.asked_at + self.answer_timeout


class Intent(Struct):
    """What a person has asked for. It is stored before the task is cleared, for its next try."""

    id: str
    action: Literal["retry_failed", "restart_items", "start_over", "resume"]
    frames: list[str] = []


def read_intents(state: RunStore) -> list[Intent]:
    return parse(state.read(_INTENTS) or b"[]", list[Intent], "The task's list of actions")


def write_intents(state: RunStore, intents: list[Intent]) -> None:
    if intents:
        state.write(_INTENTS, encode(intents))
    else:
        state.delete(_INTENTS)
