"""What people are told of a run, as plain data that can be stored: its status, counts and graph."""

from __future__ import annotations

import re
from enum import StrEnum
from http import HTTPStatus
from typing import Final

from msgspec import Raw, Struct

from wf_core.identity.findings import CONSTANT


class RunStatus(StrEnum):
    """The status of a run. It is `interrupted` while it can only go on with an answer."""

    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class LoopCount(Struct):
    items: int = 0
    done: int = 0


class Progress(Struct):
    """A run's counts. Items are those of the outermost loops, and calls the latest session's."""

    items: int = 0
    items_done: int = 0
    items_failed: int = 0
    calls_made: int = 0
    calls_reused: int = 0
    calls_changed: int = 0
    failures: int = 0
    questions: int = 0
    cost: float = 0.0
    tokens: int = 0
    cache_hits: int = 0
    saved: float = 0.0
    # How many replies the cost leaves out, as their price is not known.
    unpriced: int = 0
    # What it will have cost once all its items have ended.
    projected_cost: float | None = None
    # The items of each outermost loop, by its step's id.
    loops: dict[str, LoopCount] = {}


class Forecast(Struct):
    """What a sample says about the run, up to the end of the `loops` that were sampled.

    The costs and tokens include what has been spent. `seconds` is for the items that are left.
    """

    loops: list[str]
    items: int
    sampled: int
    failed: int
    cost: float
    # A 95% confidence interval. There is none for a sample of one item.
    cost_range: tuple[float, float] | None
    cost_without_cache: float
    tokens: int
    seconds: float
    limited_by: str
    unpriced: int = 0
    # If the full run sends some of these requests in jobs: what it costs then.
    cost_with_jobs: float | None = None


class HandlerSpending(Struct):
    """What the calls of one handler have spent in a run, and what the cache has saved them."""

    cost: float = 0.0
    tokens: int = 0
    cache_hits: int = 0
    saved: float = 0.0
    unpriced: int = 0


class FailedItem(Struct, gc=False):
    """A failure as people are shown it. `handled` says that a loop skipped or collected it."""

    frame_id: str
    index: int | None
    node_id: str
    error_type: str
    message: str
    handled: bool
    item: Raw = Raw(b"null")


class Outage(Struct, frozen=True):
    """A loop is paused since this Unix time, as so many items have failed in this handler."""

    loop: str
    handler: str
    since: float
    failed: int
    error: str


class RunningCall(Struct, frozen=True):
    """An attempt that has been in flight since this Unix time."""

    handler: str
    frame_id: str
    since: float


class JobState(StrEnum):
    # Its intent is stored, and it is not known yet whether the service has it.
    SUBMITTING = "submitting"
    RUNNING = "running"
    # Only a person can say whether the service has it.
    LOST = "lost"
    ENDED = "ended"
    # The service has run none of it: it has never got it, had no room, or has refused it as wrong.
    NOT_SENT = "not sent"
    NO_ROOM = "no room"
    REFUSED = "refused"
    # The run has cancelled it, and has not waited for its results.
    GIVEN_UP = "given up"


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One job of a `BatchJob`. It holds no value of a request or a result. Times are Unix times."""

    tag: str
    handler: str
    # A digest of what its requests have in common, and `Service.about`.
    group: str
    about: str | None = None
    count: int
    submitted_at: float
    # When the session that submitted it began.
    session: float = 0.0
    state: JobState
    id: str = ""
    # What it counts for against `max_cost`, until it has ended.
    estimate: float = 0.0
    deadline_at: float | None = None
    cancelled_at: float | None = None
    ended_at: float | None = None
    # Its group submits nothing before this.
    retry_at: float = 0.0
    # Since when it has not been found, or its polls have failed.
    doubted_since: float | None = None
    # If it is lost: why, how often it has been, and the call whose item asks about it.
    cause: str = ""
    times_lost: int = 0
    asker: str = ""
    # The position of the first result in each of its blobs.
    chunks: tuple[int, ...] = ()
    # Whether a request that has no result uses up none of its submits.
    is_free: bool = False
    # Whether one error, at position 0, stands for all its requests.
    has_one_error: bool = False
    # Whether it is a job of the run that this one has replaced.
    is_inherited: bool = False
    is_cleaned_up: bool = False
    # The positions of the requests whose items were forgotten. Their results are not stored.
    forgotten: tuple[int, ...] = ()
    cost: float = 0.0
    saved: float = 0.0
    unpriced: int = 0

    @property
    def is_open(self) -> bool:
        return self.state in (JobState.SUBMITTING, JobState.RUNNING, JobState.LOST)

    @property
    def is_left_over(self) -> bool:
        """Whether its service still has something of it to cancel or to delete."""
        return self.is_open or not self.is_cleaned_up

    @property
    def status(self) -> str:
        """Its state, as people are told it."""
        if self.cancelled_at is None or self.state not in (JobState.RUNNING, JobState.ENDED):
            return str(self.state)
        return "cancelling" if self.state is JobState.RUNNING else "cancelled"


class StepCount(Struct, array_like=True):
    """How often one step has finished, and how often it has failed. A loop counts its items too."""

    subgraph: str | None
    node_id: str
    visits: int
    errors: int
    items_ok: int = 0
    items_failed: int = 0


class Traceback(Struct, frozen=True):
    """Where a user's code raised. `cause` is the failure's `cause_key`."""

    cause: str
    node_id: str
    text: str
    is_handled: bool


# Groups failures by their cause, which is their message without its details.

_MAX_READ: Final = 200
_PHRASES: Final = "|".join(re.escape(status.phrase) for status in HTTPStatus if status >= 300)
# A number that says what went wrong, such as an HTTP status or an errno.
_CODE: Final = re.compile(
    r"(?<![a-z])(?:HTTP(?:/[\d.]+)?|status|code|errno)\W{0,3}(\d{1,3})\b"
    r"|(?:error|returned|response)\W{0,3}([3-5]\d\d)\b"
    rf"|\b([3-5]\d\d)\W{{1,2}}(?:Client Error|Server Error|message=|{_PHRASES})",
    re.IGNORECASE,
)
_QUOTED: Final = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")""")
# A word with a digit, and a host, a path, a URL or an address.
_DETAIL: Final = re.compile(r"\d|\w[.@]\w|[/\\]\w")
# The engine names a field of a value so. Another field is another cause.
_FIELD: Final = re.compile(r"(?:row|payload|result|input|output|state)\.")


def cause_key(node_id: str, error_type: str, message: str) -> str:
    message = message[:_MAX_READ]
    codes = [found[1] or found[2] or found[3] for found in _CODE.finditer(message)]
    words = map(_without_detail, _QUOTED.sub("…", message).split())
    return " ".join([node_id, error_type, *words, *codes])


def _without_detail(word: str) -> str:
    if _FIELD.match(word):
        return re.sub(r"\d+", "…", word)
    return "…" if _DETAIL.search(word) else word


_MAX_NAMED: Final = 5


class CacheEdit(Struct, frozen=True):
    """A call has missed the cache, but `earlier` code of its handler has an entry for it.

    :param code: Today's code, as the database names it.
    :param changed: What differs between the two, such as "the constant PROMPT".
    :param can_keep: False if the earlier entries cannot be matched to today's calls.
    """

    scope: str
    handler: str
    code: str
    earlier: str
    changed: tuple[str, ...]
    can_keep: bool = True

    def cause(self) -> str:
        more = len(self.changed) - _MAX_NAMED
        named = ", ".join(self.changed[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
        return f'the cached handler "{self.handler}" has changed: {named or "its code"}.'

    def remedy(self) -> str:
        if not self.can_keep:
            return "The old results cannot be matched to its calls, so they cannot be kept."
        constants = [name.removeprefix(CONSTANT) for name in self.changed if CONSTANT in name]
        remedy = (
            "To keep the old results, run `wf cache --keep` or `airflow wf cache --keep`, and go "
            "on. Either choice holds for all later runs of this code, and undoing the edit finds "
            "the old results again."
        )
        if constants:
            remedy += (
                f" If {constants[0]} differs in each run, as today's date does, pass it to the "
                "handler as an argument."
            )
        return remedy


class Outline(Struct):
    """A workflow's graph. A step is its id, type and detail; an edge is from, outcome and to."""

    subgraph: str | None
    start: str
    steps: list[tuple[str, str, str]]
    edges: list[tuple[str, str, str]]
