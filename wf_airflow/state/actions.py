"""Actions that people have asked for. The server stores them, and the next try carries them out."""

from __future__ import annotations

from typing import Final, Literal

from msgspec import Struct

from wf_core import RunStore
from wf_core.platform import encode, parse

_ACTIONS: Final = "intents"


class PendingAction(Struct):
    """What a person has asked for. It is stored before the task is cleared, for its next try."""

    id: str
    action: Literal[
        "retry_failed",
        "restart_items",
        "start_over",
        "resume",
        "run_all",
        "max_cost",
        "keep_results",
        "pay_again",
    ]
    frames: list[str] = []
    max_cost: float | None = None
    # For a start over.
    uses_cache: bool = False
    # The edited code of the cached handlers whose old results are to be kept.
    codes: list[str] = []
    # For a start over of a run that had been told to go on after its sample.
    runs_all: bool = False


def read_actions(state: RunStore) -> list[PendingAction]:
    return parse(state.read(_ACTIONS) or b"[]", list[PendingAction], "The task's list of actions")


def write_actions(state: RunStore, actions: list[PendingAction]) -> None:
    if actions:
        state.write(_ACTIONS, encode(actions))
    else:
        state.delete(_ACTIONS)
