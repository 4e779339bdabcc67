"""The records of a journal: all that a run has learnt from outside, and so all that a resume needs.

A keyed record has the key of one visit to one step, and a digest of what was asked there. Its
`item` is the index or key of each item around that step. Format 1 stored no `item`.
"""

from __future__ import annotations

from typing import Final

from msgspec import Raw, Struct

from wf_core.journal.progress import HandlerSpending, Job

# The id of the frame that runs the whole workflow.
ROOT: Final = "root"


# The `scope` and the `call` of the entry that a call or a question has made or used in the cache.
CacheName = tuple[str, str]


class _Record(Struct, array_like=True, gc=False):
    pass


class Called(_Record, tag="called", omit_defaults=True):
    """A call that returned a result.

    `carried` has a digest of each value that its callable carried, so that the log can name one
    that differs later. `code` is that of a cached handler, if its edit has caused this call.
    """

    key: str
    digest: str
    outcome: str
    output: Raw
    item: str | None = None
    carried: dict[str, str] | None = None
    code: str = ""
    cached: CacheName | None = None


class Failed(_Record, tag="failed"):
    """A call that raised or broke a rule, or a question that nobody answered in time."""

    key: str
    digest: str
    error_type: str
    message: str
    item: str | None = None


class Raised(Failed, tag="raised"):
    """A failure inside a body, which may have caught it. It stands until its own key is forgotten.

    `exception` is what the body is given. A question's deadline has none.
    """

    exception: Raw = Raw(b"null")


class Asked(_Record, tag="asked"):
    """A question that was asked.

    `refusal` says why the answer to an earlier asking could not be used. `shown` is what a body's
    question showed, for the message that says how a later one differs.
    """

    key: str
    digest: str
    id: str
    at: float
    refusal: str | None = None
    item: str | None = None
    shown: Raw = Raw(b"null")
    cached: CacheName | None = None


class Answered(_Record, tag="answered"):
    """The answer to a question.

    Without an `outcome`, the question's deadline passed. A default answer stands in for one then.
    """

    id: str
    outcome: str | None
    payload: Raw
    by: str | None
    at: str
    is_default: bool = False


class Timed(_Record, tag="timed"):
    """A wait that has begun, and when it ends.

    A body's wait also has its length, and a digest of the line of code that began it.
    """

    key: str
    digest: str
    due: float
    item: str | None = None
    seconds: float = 0.0
    code: str = ""


class Charged(_Record, tag="charged"):
    """Money and tokens that a handler has spent. The outermost `items` share that evenly.

    With `is_unpriced`, it is for a reply whose price is not known.
    """

    amount: float
    tokens: int = 0
    handler: str = ""
    items: list[str] = []
    is_unpriced: bool = False


class Postponed(_Record, tag="postponed"):
    """A call whose run was suspended between two attempts. The next one is due at `due`."""

    key: str
    digest: str
    due: float
    retries_used: int
    waited: float
    item: str | None = None


class Sent(_Record, tag="sent"):
    """A call's request is at this `position` of the job with this `tag`, if that has a record.

    `since` is when an earlier job first had it, and `submits` how many of its submits those used.
    """

    key: str
    digest: str
    tag: str
    position: int
    since: float | None
    submits: int
    item: str | None = None


class JobChanged(_Record, tag="job"):
    """A job as it is now. The first such record is the intent to submit it."""

    job: Job


class Checked(_Record, tag="checked"):
    """What a model made of an answer, or of a part of an input. A resume uses it."""

    key: str
    value: Raw


class Forgot(_Record, tag="forgot"):
    """Drops the failures recorded so far under these frames."""

    frames: list[str]


class Restarted(_Record, tag="restarted"):
    """Drops all that is recorded under these items. `salt` gives them new idempotency keys."""

    frames: list[str]
    salt: str


class Began(_Record, tag="began"):
    """A session began. `revision` is a digest of its steps, and `uses` counts them by handler."""

    revision: str
    uses: dict[str, int]


class Moved(_Record, tag="moved"):
    """An edit moved a step: what was recorded at `key` with this digest now belongs to `to`."""

    key: str
    digest: str
    to: str
    item: str


class Claimed(_Record, tag="claimed"):
    """Which of a body's tasks took this number among equal calls. `after` is what it did before."""

    key: str
    number: int
    after: str


class Listed(_Record, tag="listed"):
    """Items of a list that has no `key`: 8 bytes of a digest for each, numbered from `start`."""

    key: str
    start: int
    digests: bytes


class LostRace(_Record, tag="lost_race"):
    """A body has gone on without this await, when it had run for so many `seconds`.

    The tasks above the await's own had then made so many `moves`. With None, it was cancelled.
    """

    key: str
    moves: int | None
    seconds: float


class BodyFailed(_Record, tag="body_failed", omit_defaults=True):
    """A body failed. Its retry makes the calls at these keys again. With no keys, it has not.

    With a `refusal`, it cannot be retried, and that says why.
    """

    frame: str
    failed: list[str]
    undone: list[str]
    refusal: str = ""


class Succeeded(_Record, tag="succeeded"):
    """An item of this loop of a body has succeeded, so its first items have not all failed."""

    key: str


class Held(_Record, tag="held"):
    """An item of this loop has failed in a call of `handler`, and an outage may be the cause."""

    key: str
    frame: str
    handler: str
    may_repeat: bool


class Released(_Record, tag="released"):
    """These items are held no longer. Their failures stand, unless they are tried again."""

    key: str
    frames: list[str]
    are_retried: bool


class Paused(_Record, tag="paused"):
    """This loop is paused for an outage, and starts its next item at `due`. With None, it goes on.

    `since` is None after the outage has stopped the run, so that a resume waits anew.
    """

    key: str
    since: float | None
    due: float | None


OutageRecord = Held | Released | Paused


class CacheEntry(_Record):
    """A result or an answer that later runs may use.

    `scope` is the DAG, or the name under which DAGs share it. `origin` is the run that made it,
    and the restart if there was one. `cost` is what a hit saves. `call` is its key without the
    `code`, which format 2 did not have.
    """

    key: str
    scope: str
    handler: str
    version: str
    code: str
    origin: str
    created_at: float
    expires_at: float
    cost: float
    outcome: str
    value: Raw
    call: str = ""


class Cacheable(_Record, tag="cacheable"):
    """An entry that is to go into the cache. With `call`, its value is that call's result."""

    entry: CacheEntry
    call: str | None


class Uncached(_Record, tag="uncached"):
    """The entries that a `call` had `at` this time must leave the cache. `key` names this."""

    key: str
    scope: str
    call: str
    key_in_schema_1: str
    at: float


class Cached(_Record, tag="cached"):
    """The cache has taken the entries, or carried out the removals, with these keys."""

    keys: list[str]


class CacheHit(_Record, tag="cache_hit"):
    """A result or an answer came from the cache, and what that saved."""

    handler: str
    saved: float


class Refreshed(_Record, tag="refreshed"):
    """This run bypasses the cache, and replaces what it holds."""


class Spent(_Record, tag="spent"):
    """The sum of many `Charged` and `CacheHit` records. `cost` is a decimal number."""

    cost: str
    of_items: float
    handlers: dict[str, HandlerSpending]


class NamedBlob(_Record, tag="blob"):
    """The items or the results of one part. A store keeps it apart from the journal."""

    name: str
    data: bytes


class PartOpened(_Record, tag="part_opened"):
    """Some items of a part start, or go on.

    `retries` is how often the loop's failed items had been retried by then. `restarts` has the
    salt of each frame in the part that had been restarted.
    """

    part: str
    loop_key: str
    retries: int
    restarts: dict[str, str]


class PartSaved(_Record, tag="part_saved"):
    """The items of a part that have ended are in its blob of results, which has this `digest`.

    They stand for as long as the four fields from `items` to `restarts` are as they are now. They
    are replayed before their loop returns, unless it has the `version` that they were made under.
    `serial` counts the earlier saves, and `failures` includes those of inner loops.
    """

    part: str
    serial: int
    digest: str
    items: str
    revision: str
    retries: int
    restarts: dict[str, str]
    succeeded: int
    failed: int
    failures: int
    version: str = ""


class LoopFact(_Record, tag="fact"):
    """Something that a loop need not do or find out again. The latest value of a name counts."""

    name: str
    value: str


Keyed = Called | Failed | Raised | Asked | Timed | Postponed | Sent
Record = (
    Keyed
    | Answered
    | Checked
    | Charged
    | Forgot
    | Restarted
    | Began
    | Moved
    | Claimed
    | Listed
    | LostRace
    | BodyFailed
    | Succeeded
    | OutageRecord
    | JobChanged
    | Cacheable
    | Uncached
    | Cached
    | CacheHit
    | Refreshed
    | Spent
    | NamedBlob
    | PartOpened
    | PartSaved
    | LoopFact
)

# Has every failed call of a run made again.
RETRY_FAILED: Final = Forgot([ROOT])


# No step has a name that starts so.
RETRY_MARK: Final = ":#retry "


def retry_of(frames: list[str], action: str) -> list[Forgot | Restarted]:
    """The records that have only these failed items tried again.

    A part of a source learns only of the restarts of its items. So each item also gets the restart
    of a key under it that holds nothing, by which its part knows of the retry.
    """
    return [Forgot(frames), Restarted([f"{frame}{RETRY_MARK}{action}" for frame in frames], action)]
