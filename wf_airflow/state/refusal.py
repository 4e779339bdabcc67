"""Why a try has refused its input. The worker stores it, and the Workflow tab shows it."""

from __future__ import annotations

from typing import Final

from msgspec import Struct

from wf_core import RunStore
from wf_core.platform import encode, parse

REFUSAL: Final = "refusal"


class Refusal(Struct):
    try_number: int
    message: str


def write_refusal(state: RunStore, refusal: Refusal) -> None:
    state.write(REFUSAL, encode(refusal))


def read_refusal(state: RunStore) -> Refusal | None:
    data = state.read(REFUSAL)
    return None if data is None else parse(data, Refusal, "The task's refusal of its input")
