"""The trace: one row for each step that a frame has taken."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Final

from msgspec import Meta, Raw, Struct

from wf_core.journal.keys import digest_of
from wf_core.values import encode, encode_sorted
from wf_core.values.files import by_content
from wf_core.values.hidden import Hidden, without

NOTHING: Final = Raw(b"{}")
MICROS: Final = 1e6
# The type of the row that holds what an item of a body has returned. That is no step.
RESULT: Final = "result"
# The `whole` of a result that has no JSON form, and so cannot be compared.
NO_DIGEST: Final = "?"
# Outcomes of a loop's rows. An item is no longer in its list, or some no longer have their index.
REMOVED: Final = "removed"
LIST_CHANGED: Final = "list changed"

Micros = Annotated[int, Meta(ge=0, le=10**17)]


class AnsweredQuestion(Struct, array_like=True, gc=False):
    """`changed` names the fields in which the answer differs from the draft."""

    id: str
    kind: str
    draft: Raw
    # None if it had no draft, or if no person has answered it in this run.
    changed: list[str] | None


class Row(Struct, array_like=True, gc=False, omit_defaults=True):
    """A trace entry in its stored form. Values stay encoded, and times are in microseconds.

    `key` and `mark` tell a replay that it has traced this step, with this result, before.
    """

    key: str
    mark: int
    frame_id: str
    node_id: str
    step_type: str
    subgraph: str | None
    outcome: str | None
    next_node_id: str | None
    started: Micros
    duration: Micros = 0
    resolved_input: Raw = NOTHING
    output: Raw = NOTHING
    state_changes: Raw = NOTHING
    buffered: tuple[str, ...] = ()
    attempts: int = 0
    earlier_errors: tuple[str, ...] = ()
    error: str | None = None
    answered_by: str | None = None
    answered_at: str | None = None
    cost: float = 0.0
    tokens: int = 0
    # What the cache saved, if the result or the answer came from there.
    saved: float | None = None
    # For an agent's call: "model" or "tool".
    role: str | None = None
    question: AnsweredQuestion | None = None
    # Whether `cost` leaves out a reply whose price is not known.
    is_unpriced: bool = False
    # If people see only a part of an item or of its result: `digest_of_value` of all of it. It is
    # stored encrypted, as a digest gives away a value that is easy to guess.
    whole: str = ""

    @property
    def is_admission(self) -> bool:
        """Whether an item begins with it. Its `key` is then the item's frame."""
        return self.outcome == "loop" and self.step_type == "foreach"


def digest_of_value(value: Any) -> str:
    """By this, runs are compared. It leaves out the order of fields, and where a file is."""
    return digest_of(by_content(encode_sorted(value)))


def shown(value: Any, hidden: Hidden) -> Raw:
    """An object as the trace holds it."""
    return Raw(encode((without(value, hidden) or {}) if hidden else value))


def moment(microseconds: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)
