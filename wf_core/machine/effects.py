"""Effects: what a step can ask the machine to do.

A step yields an effect, and is resumed once that has happened. The outcome is then in the effect.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from msgspec.structs import replace

from wf_core.compiler.plan import CallStep, ForeachStep
from wf_core.compiler.redaction import Hidden, hidden_texts
from wf_core.errors import RuleError
from wf_core.journal.progress import CacheEdit
from wf_core.journal.records import CacheEntry
from wf_core.machine.cache_key import CacheKey
from wf_core.machine.failure_limit import FailureLimit
from wf_core.machine.failures import AbandonedError, Failure
from wf_core.machine.frames import Effect, Frame
from wf_core.machine.hiding import Hiding
from wf_core.questions.answers import InterruptRequest
from wf_core.values import Json, decode, unpack
from wf_core.values.notes import Notes

T = TypeVar("T")
# The code of a step, or of a whole frame.
Steps = Generator[Effect, None, T]


class DirectCall(Protocol):
    """A body's call. Its function takes Python values, and not a payload."""

    def invoke(self, context: Any) -> Any:
        """Call the function, with a fresh copy of its arguments."""

    def estimate_tokens(self) -> object:
        """What the handler's `tokens` function gives for these arguments, or 0."""

    def store(self, returned: Any) -> Json:
        """The output that stands for what the function returned."""

    def is_wanted(self) -> bool:
        """Whether the body still awaits it."""

    def count_if_repeat(self) -> bool:
        """Count it if it takes the place of a recorded call. Says whether it does."""


class BatchElement(DirectCall, Protocol):
    """A body's call of a batch handler."""

    def batch_key(self) -> Hashable:
        """The same for calls that may go together: they differ only in their first argument."""

    def invoke_batch(self, elements: Sequence[Any], context: Any) -> Any:
        """Call the function once, for all these elements."""

    def estimate_batch(self, elements: Sequence[Any]) -> object: ...


class Call(Effect):
    """Call a handler. The driver fills in `result` or `error`, and how the attempts went."""

    step: CallStep
    key: str
    digest: str
    payload: bytes
    notes: Notes
    direct: DirectCall | None = None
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
    # What its latest attempt raised, which need not be the end of it.
    last_error: BaseException | None = None
    # What its attempts have charged.
    cost: float = 0.0
    tokens: int = 0
    # For its rate limit: what an attempt should use, and whether this one has said what it did.
    estimated_tokens: int = 0
    has_reported_tokens: bool = False
    # For a cached handler: its key, and the entry that stands in for the call.
    cache_key: CacheKey | None = None
    hit: CacheEntry | None = None
    # If it has missed the cache: the edit that is the cause, and whether its result may go there.
    edit: CacheEdit | None = None
    is_cacheable: bool = True

    # The hidden values of the other calls of its batch, which its error may hold too.
    hidden_in_batch: Sequence[str] = ()

    def element(self) -> BatchElement:
        return cast("BatchElement", self.direct)

    def use_entry(self, entry: CacheEntry) -> None:
        self.hit, self.result = entry, (entry.outcome, unpack(entry.value))

    def given_texts(self) -> list[str]:
        """The hidden values that its handler was given, or that only its own item knows."""
        hidden = self.step.inputs.hidden
        texts = hidden_texts(decode(self.payload), hidden) if hidden else []
        for frame in self.frame.ancestry():
            if frame.kind == "item" and frame.item is not None:
                texts += hidden_texts(frame.item.value, frame.item.hidden)
        return [*texts, *self.frame.hiding.texts_of_items()]

    def hidden_in(self, error: BaseException) -> list[str]:
        """The hidden texts that its error would show."""
        hiding = Hiding(self.frame.hiding)
        hiding.add([*self.given_texts(), *self.hidden_in_batch])
        return hiding.texts_in(error)


class Batch(Call):
    """Calls that a driver makes as one. Its own fields are those of the first.

    `elements` has those that have no result or error yet.
    """

    elements: list[Call] = []


class Lookup(Effect):
    """Read the cache. Like a replay, this needs no turn and no room in the budget."""

    key: CacheKey
    entry: CacheEntry | None = None
    edit: CacheEdit | None = None


class Turn(Effect):
    """Wait until this frame may start something new, such as a question or a wait."""


class Question(Effect):
    """Wait for the answer to a question."""

    request: InterruptRequest
    hidden: Hidden
    hidden_in_draft: Hidden
    # The payload of the last answer, if that could not be used.
    refused: Json

    def shown_refused(self) -> Json:
        return self.frame.hiding.shown(self.refused, self.hidden_in_draft) or {}

    def shown(self) -> InterruptRequest:
        """The question as people see it. Only programs get the fields that are not traced."""
        request, hiding = self.request, self.frame.hiding
        if not self.hidden and not self.hidden_in_draft and not hiding.has_texts:
            return request
        payload = hiding.shown(request.payload, self.hidden) or {}
        draft = hiding.shown(request.draft, self.hidden_in_draft)
        return replace(request, payload=payload, draft=draft)


class Timer(Effect):
    """Wait until a time."""

    due: float

    def __lt__(self, other: Timer) -> bool:
        return (self.due, self.frame.id) < (other.due, other.frame.id)


class External(Effect):
    """Wait until code outside the machine, such as a body's asyncio task, wakes this frame."""


class Children(Effect, kw_only=True):
    """Run child frames, and wait for them. `failure` is then the first of theirs, in order."""

    failure: Failure | None = None


class Spawn(Children):
    """Run these frames.

    `on_completed` gets each child that completes, and the last position that may still run. It
    may return one more child to run, or raise a `Failure`.
    """

    children: list[Frame]
    on_completed: Callable[[Any, int], Frame | None] | None = None


class LoopBody(Protocol):
    """What a loop's items do, and what becomes of their results. A `RuleError` fails the loop."""

    def start(self, frame: Any) -> None:
        """Give an item's frame its `steps`."""

    def result_of(self, frame: Any) -> Any:
        """What to keep of an item that has just completed."""

    def add_result(self, index: int, result: Any) -> None:
        """Take what `result_of` gave. Results and failures come in item order."""

    def add_failure(self, index: int, frame_id: str, failure: Failure) -> None:
        """Take a failure that the loop skips or collects."""


class Items(Children):
    """Run a frame for each item of a loop."""

    step: ForeachStep
    key: str


class ForEach(Items):
    """The items are these values. `labels` are the last parts of their ids.

    With its own `failure_limit`, the loop counts each failure as it happens.
    """

    values: list[Any]
    labels: Sequence[int | str]
    body: LoopBody
    failure_limit: FailureLimit | None = None


class Conflict(Effect):
    """Fail the parent's step, because this frame's writes conflict with a sibling's."""

    error: RuleError


def perform(effect: Effect) -> Steps[None]:
    """Wait for an effect. Raises if the frame was abandoned meanwhile, or a child has failed."""
    yield effect
    if effect.frame.is_abandoned:
        raise AbandonedError
    if isinstance(effect, Children) and effect.failure is not None:
        raise effect.failure


@dataclass(frozen=True)
class WorkflowResult:
    """What the frame of a workflow returns."""

    outcome: str
    output: Json
