"""One call of a handler: it uses what is recorded, or else is made and then recorded.

How it works
------------
1. A body or a document's step makes a `Call`, with its key and the digest of its arguments.
2. `replay` is given what the journal has under that key and digest. If a result there still fits
   the handler, or a failure stands, the call ends at once.
3. Otherwise its frame runs `make`. That looks in the cache, and then waits in the scheduler's
   queue until a driver has made the attempts. A body's call with nothing to look up and nothing to
   wait for goes straight to the driver.
4. `record` logs a trace row and a journal record. Only then does the caller get the `value`.

A subclass says how its handler is invoked, and what a result or a failure means to its caller.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, cast

from msgspec import Raw

from wf_core.calls.contents import Contents
from wf_core.errors import Passing, RuleError, members_of
from wf_core.handlers.policies import RateLimit
from wf_core.journal.progress import CacheEdit
from wf_core.journal.records import (
    CacheEntry,
    Called,
    Charged,
    Failed,
    Keyed,
    Postponed,
    Raised,
    Sent,
)
from wf_core.journal.trace import MICROS, NOTHING, Row, shown
from wf_core.machine.cache import CachedCall, CacheKey
from wf_core.machine.context import StepContext
from wf_core.machine.frames import Effect, Frame, Step, Steps
from wf_core.machine.stops import describe_error
from wf_core.services.errors import is_passing, may_have_run, signals_of
from wf_core.values import MISSING, Json, decode, pack, unpack
from wf_core.values.files import ENCODED_MARK, at_places_of
from wf_core.values.hidden import Hidden, hidden_texts
from wf_core.values.hiding import Hiding


@dataclass(eq=False, repr=False, kw_only=True)
class CallStep(Step):
    """A step that calls a handler. `signature` is the handler's part of each call's digest."""

    handler_name: str
    signature: bytes
    is_threaded: bool
    retries: int
    timeout: float | None
    limit: RateLimit | None
    batch: int | None = None
    hidden_in_payload: Hidden
    hidden_in_output: Hidden


@dataclass(slots=True, eq=False, repr=False)
class Call(Effect):
    """It ends with a `value` or a `failure`, or with neither if its frame was abandoned."""

    is_new_work = takes_turn = is_call = True
    takes_from_jobs = False
    # False for one of the engine's own, which people are not told of as a call that was made.
    is_counted = True

    context: StepContext
    step: CallStep

    # What is asked for. `payload` has the arguments as JSON, and `hidden` their hidden paths.
    key: str = ""
    digest: str = ""
    payload: bytes = b""
    hidden: Hidden = ()
    # A digest of each value that its callable carries.
    carried_digests: dict[str, str] | None = None
    # The newest record that earlier sessions made for it.
    earlier: Keyed | None = None

    # For a cached handler: what it asks for, its key, and the entry that stands in for the call.
    asked: CachedCall | None = None
    cache_key: CacheKey | None = None
    hit: CacheEntry | None = None
    # If it has missed the cache: the edit that is the cause, and whether its result may go there.
    edit: CacheEdit | None = None
    is_cacheable: bool = True
    # Set if its arguments have files.
    contents: Contents | None = None

    # What the driver awaits in place of any attempt.
    errand: Callable[[Any], Awaitable[None]] | None = None
    # Whether it costs nothing more, so that no limit on spending holds it back.
    is_paid: bool = False
    # False if it has skipped the queue. Its frame then runs no `make`.
    was_queued: bool = True
    # The driver fills these in. `result` is the outcome, and the output in its JSON form.
    result: tuple[str, Any] | None = None
    error: BaseException | None = None
    # What its latest attempt raised, which need not be the end of it.
    last_error: BaseException | None = None
    earlier_errors: tuple[str, ...] = ()
    started: float | None = None
    attempts: int = 0
    retries_used: int = 0
    times_refused: int = 0
    # The numbers of its first and its latest attempt, among all those of its session.
    first_attempt: int = 0
    last_attempt: int = 0
    # The seconds that it has waited on `RetryAfter`, and when its next attempt is due.
    waited: float = 0.0
    due: float = 0.0
    # What its attempts have charged, and whether the cost of some reply is missing from that.
    cost: float = 0.0
    tokens: int = 0
    is_unpriced: bool = False
    # For its rate limit: what an attempt should use, and whether this one has said what it did.
    estimated_tokens: int = 0
    has_reported_tokens: bool = False
    # The hidden values of the other calls of its batch, which its error may hold too.
    hidden_in_batch: Sequence[str] = ()

    # What its caller goes on with.
    value: Any = MISSING
    failure: Any = None

    # Replaying it.

    def replay(self, records: Sequence[Keyed]) -> bool:
        """Take the newest result that fits, or the failure. False if the call must be made."""
        if self.asked is not None:
            # A run pays for a few calls before it stops at an edit. Undoing the edit drops those.
            codes = "", self.asked.fingerprint.code
            records = [each for each in records if type(each) is not Called or each.code in codes]
        if not records:
            return False
        context = self.context
        self.earlier = last = records[-1]
        # A failure that a body has been given stands, as the body may have acted on it.
        for record in () if type(last) is Raised else reversed(records):
            if type(record) is Called and self.reuse(record):
                context.stats.calls_reused += self.is_counted
                return True
        if context.recorded_failure(self.frame, last) is not None:
            context.stats.calls_reused += 1
            self.take_failure(cast("Failed", last), None, ())
            return True
        if type(last) is Called or (type(last) is Sent and not self.takes_from_jobs):
            self.count_repeat()
        return False

    # Making it.

    def make(self) -> Steps[None]:
        """The steps of a call that `replay` could not end."""
        if self.asked is not None and (yield from self.take_from_cache(self.asked)):
            return
        if self.earlier is None:
            if self.edit is None and self.context.journal.has_records:
                self.note_no_record()
        elif type(self.earlier) is Postponed:  # An earlier session left it between two attempts.
            self.retries_used, self.waited = self.earlier.retries_used, self.earlier.waited
            yield from self.context.sleep_until(self.frame, self.earlier.due)
        self.was_queued = True  # An agent's tool may be made again, after it has stepped aside.
        yield self
        self.record()

    def take_from_cache(self, asked: CachedCall) -> Steps[bool]:
        cache = self.context.cache
        assert cache is not None
        found = asked if self.contents is None else (yield from self.contents.find_asked())
        if found is None:
            return False
        self.cache_key = cache.key_of(self.key, found)
        lookup = yield from cache.look_up(self.frame, self.cache_key, self.context.now)
        self.edit = lookup.edit or self.edit
        if lookup.entry is not None:
            try:
                self.record_result(*self.use_entry(lookup.entry))
            except RuleError:  # The handler or its step has changed since, so the call is made.
                self.hit = self.result = None
        return self.hit is not None

    def use_entry(self, entry: CacheEntry) -> tuple[str, Json]:
        value: bytes | Raw = entry.value
        if ENCODED_MARK in self.payload:
            value = at_places_of(self.payload, bytes(value))
        self.hit, self.result = entry, (entry.outcome, unpack(value))
        return self.result

    # Recording it.

    def record(self) -> None:
        """Log what its attempts have given, and pass that on to its caller."""
        if self.result is not None:
            try:
                self.record_result(*self.result)
            except RuleError as error:
                # The rule that the result broke may be what is wrong, so the result is kept too.
                outcome, output = self.result
                self.record_failure(error, self._record_of(outcome, Raw(pack(output))))
        elif self.error is not None:
            self.record_failure(self.error, None)

    def record_result(self, outcome: str, output: Any) -> None:
        """Set `value`, and log the result. Raises `RuleError` if the caller cannot use it."""
        context, key = self.context, self.cache_key
        if key is not None and self.contents is not None and self.hit is None and context.cache:
            asked = self.contents.asked_after_call()
            self.cache_key = key = None if asked is None else context.cache.key_of(self.key, asked)
        stored = Raw(pack(output))
        row = self._row(outcome, stored)
        self.use(outcome, output, row)
        # The row goes first: a result that is stored is then always traced.
        self.trace(row)
        record = self._record_of(outcome, stored)
        if key is not None:
            record.cached = key.scope, key.call
            record.code = "" if self.edit is None else key.asked.fingerprint.code
        context.log.append(record)
        frame: Frame | None = self.frame if self.last_attempt else None
        while frame is not None:
            if frame.served is not None:
                frame.served[self.step.handler_name] = self.last_attempt
            frame = frame.parent
        if key is None or context.cache is None:
            return
        if self.hit is not None:
            context.cache.count_hit(key, self.hit)
        elif self.is_cacheable:
            context.cache.keep(key, outcome, stored, self.cost, context.now, self.key)

    def record_failure(self, error: BaseException, refused: Called | None) -> None:
        hidden = self.hidden_in(error)
        error_type, message = describe_error(error, hidden, self.context.mask)
        self._trace_error(f"{error_type}: {message}")
        failed = Failed(self.key, self.digest, error_type, message, self.frame.item_labels)
        record = self.record_of_failure(failed, error, hidden)
        self.context.log.extend([record] if refused is None else [refused, record])
        self.take_failure(record, error, hidden)

    def passing_cause(self, error: BaseException, *, is_replayed: bool) -> Passing | None:
        """None unless this failure may be a part of an outage."""
        if not is_passing(error):
            return None
        # A call that has shared the failure of an equal one has made no attempt.
        began = 0 if is_replayed else self.first_attempt or self.context.stats.attempts
        has_had_effect = self.cost or self.tokens or self.is_unpriced or may_have_run(error)
        may_repeat = bool(self.step.retries or not has_had_effect)
        return Passing(
            self.step.handler_name, began, may_repeat, self.step in self.context.stats.visits
        )

    def record_unfinished(self, *, is_postponed: bool) -> None:
        """Log a call that a stop has left without a result."""
        if self.last_error is not None:
            hidden = self.hidden_in(self.last_error)
            self._trace_error(": ".join(describe_error(self.last_error, hidden, self.context.mask)))
        if is_postponed and self.due:
            progress = self.due, self.retries_used, self.waited
            self.context.log.append(
                Postponed(self.key, self.digest, *progress, self.frame.item_labels)
            )

    def _record_of(self, outcome: str, stored: Raw) -> Called:
        return Called(
            self.key, self.digest, outcome, stored, self.frame.item_labels, self.carried_digests
        )

    def _row(self, outcome: str | None, output: Raw) -> Row:
        frame, step, now = self.frame, self.step, self.context.now
        started = self.started or now
        given = shown(decode(self.payload), self.hidden) if self.hidden else Raw(self.payload)
        row = Row(
            self.key, 0, frame.id, step.id, step.type, step.subgraph, outcome, None,
            int(started * MICROS), int((now - started) * MICROS) if now > started else 0,
            given, output, NOTHING, (), self.attempts, self.earlier_errors,
        )  # fmt: skip
        if self.cost or self.tokens or self.is_unpriced:
            row.cost, row.tokens, row.is_unpriced = self.cost, self.tokens, self.is_unpriced
        if self.hit is not None:
            row.saved = self.hit.cost
        return row

    def _trace_error(self, text: str) -> None:
        row = self._row(None, NOTHING)
        row.error = text
        self.trace(row)

    def trace(self, row: Row) -> None:
        self.context.trace(row, self.frame)

    def given_texts(self) -> list[str]:
        """The hidden values that its handler was given, or that only its own item knows."""
        texts = hidden_texts(decode(self.payload), self.hidden) if self.hidden else []
        for frame in self.frame.ancestry():
            if frame.kind == "item" and frame.item is not None:
                texts += hidden_texts(frame.item.value, frame.item.hidden)
        return [*texts, *self.frame.hiding.texts_of_items()]

    def hidden_in(self, error: BaseException) -> list[str]:
        """The hidden texts that its error would show."""
        hiding = Hiding(self.frame.hiding)
        hiding.add([*self.given_texts(), *self.hidden_in_batch])
        return hiding.texts_in(error)

    # What its handler may ask for.

    def members(self) -> list[Call]:
        """The calls that one attempt makes. Only a batch has several."""
        return [self]

    def unfinished(self) -> list[Call]:
        """The same, and the calls of a split batch that wait for a later attempt."""
        return [self]

    def idempotency_key(self) -> str:
        first_key = self.context.journal.first_key(self.key, self.digest)
        identity = f"{self.context.run_id} {first_key} {self.digest}".encode()
        return blake2b(identity + self.frame.salt, digest_size=16).hexdigest()

    def charge(self, amount: float, tokens: int, *, is_unpriced: bool) -> None:
        """The members of a batch share its charges evenly."""
        calls = self.members()
        for position, each in enumerate(calls):
            each.cost += amount / len(calls)
            each.tokens += (tokens + position) // len(calls)
            each.is_unpriced |= is_unpriced
        items = [item.id for each in calls if (item := each.frame.outermost_item())]
        self.context.record(Charged(amount, tokens, self.step.handler_name, items, is_unpriced))

    # What a subclass says.

    def signals_of(self, error: BaseException) -> list[BaseException]:
        """What the exceptions that an attempt has raised mean for the call."""
        return signals_of(error) if self.step.retries or self.step.limit else members_of(error)

    def is_final(self, error: BaseException) -> bool:
        """Whether its caller is to get this error at once, whatever it means."""
        return False

    def invoke(self, context: Any) -> Any:
        """Call the handler, with a fresh copy of its arguments. It may give an awaitable."""
        raise NotImplementedError

    def result_of(self, returned: Any) -> tuple[str, Any]:
        """The `result` that stands for what the handler returned."""
        raise NotImplementedError

    def estimate_tokens(self) -> object:
        """What the handler's `tokens` function gives for these arguments, or 0."""
        raise NotImplementedError

    def use(self, outcome: str, output: Any, row: Row) -> None:
        """Set `value` from a new result, and take what is hidden out of `row.output`."""
        raise NotImplementedError

    def reuse(self, record: Called) -> bool:
        """Set `value` from a recorded result. False if that no longer fits."""
        raise NotImplementedError

    def take_failure(
        self, record: Failed, cause: BaseException | None, hidden: Sequence[str]
    ) -> None:
        """Set `failure`. A replay has no `cause`."""
        raise NotImplementedError

    def record_of_failure(
        self, failed: Failed, error: BaseException, hidden: Sequence[str]
    ) -> Failed:
        return failed

    def is_wanted(self) -> bool:
        """Whether its caller still waits for it."""
        return True

    # How it counts against `max_repeats`.

    def count_repeat(self) -> None:
        """It has a recorded result, which no longer fits."""
        self.context.journal.changed += 1

    def note_no_record(self) -> None:
        """It has no record, in a run that has some, and is about to be queued."""

    def count_if_paid_before(self) -> None:
        """It is about to start, in a run that has records."""
        self.context.journal.count_if_paid_before(self.key, self.digest)
