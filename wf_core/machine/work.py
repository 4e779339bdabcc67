"""What a frame waits for: its turn, a call's result, an answer or a time."""

from __future__ import annotations

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from wf_core.compiler.plan import CallStep
from wf_core.compiler.redaction import Hidden, without
from wf_core.machine.frames import Frame
from wf_core.questions.models import InterruptRequest
from wf_core.values.notes import Notes


class Work(Struct, eq=False):
    """In itself, a frame's wish to start something new, which it may do when its turn comes."""

    frame: Frame


class Call(Work):
    """A handler call. The driver fills in `result` or `error`, and how the attempts went."""

    step: CallStep
    key: str
    digest: str
    payload: bytes
    notes: Notes
    started: float | None = None
    attempts: int = 0
    earlier_errors: tuple[str, ...] = ()
    # The retries that it has used, the seconds that it has waited on `RetryAfter`, and when its
    # next attempt is due.
    retries_used: int = 0
    waited: float = 0.0
    due: float = 0.0
    result: tuple[str, Any] | None = None
    error: BaseException | None = None


class Question(Work):
    request: InterruptRequest
    hidden: Hidden

    def shown(self) -> InterruptRequest:
        """The question as people see it. Only programs get the fields that are not traced."""
        if not self.hidden:
            return self.request
        return replace(self.request, payload=without(self.request.payload, self.hidden) or {})


class Timer(Work):
    due: float

    def __lt__(self, other: Timer) -> bool:
        return (self.due, self.frame.id) < (other.due, other.frame.id)
