"""How a step fails, and how that is reported."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from msgspec import Raw

from wf_core.compiler.redaction import masked
from wf_core.errors import DatabaseError, RuleError, type_and_text
from wf_core.journal.keys import key_in
from wf_core.journal.progress import FailedItem
from wf_core.machine.frames import Frame
from wf_core.values import encode, shorten

MAX_MESSAGE = 4000


class StepError(Exception):
    """A call failed, now or when it was recorded. `hidden_texts` must stay out of its traceback."""

    def __init__(self, error_type: str, message: str, hidden_texts: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.error_type = error_type
        self.hidden_texts = hidden_texts


_WITHOUT_TRACEBACK: Final = (RuleError, StepError, DatabaseError)


class AbandonedError(Exception):
    """Unwinds a frame whose result no longer matters, because an earlier sibling has failed."""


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

    @classmethod
    def of(cls, frame: Frame, error: RuleError | StepError, mask: Callable[[str], str]) -> Failure:
        cause = error if error.__cause__ is None else error.__cause__
        hidden = frame.hiding.texts_in(error)
        return cls(frame, frame.node_id, *describe_error(error, hidden, mask), cause, hidden)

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
