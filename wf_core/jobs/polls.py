"""What is asked of a job's service, and what its answers mean. Each question gives `News`."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from wf_core.bodies.exceptions import store_exception
from wf_core.errors import (
    STOPS_RUN,
    PermanentError,
    RetryAfter,
    RuleError,
    deciding,
    interrupts_process,
    type_and_text,
)
from wf_core.handlers.jobs import Priced, Service
from wf_core.jobs.filling import id_of_request, position_in
from wf_core.journal.progress import Job, JobState
from wf_core.journal.records import Charged, NamedBlob
from wf_core.services.errors import Busy, is_passing, may_have_run, signals_of
from wf_core.services.responses import response_in
from wf_core.values import decode, encode, pack

T = TypeVar("T")

_CHUNK_BYTES: Final = 1_000_000
# A submit that has got no answer may still be on its way. So a job must be missing for this long.
_LONGEST_DOUBT: Final = 60.0
# A user's job that still runs so many polls after it was cancelled is given up.
_POLLS_AFTER_CANCEL: Final = 15
# No single request to a service may take longer.
MAX_SECONDS: Final = 3600.0


class StoredResult(Struct, array_like=True, gc=False):
    """One line of a job's blob. `value` is a call's result, or with `is_error` its exception."""

    position: int
    value: Raw
    is_error: bool = False
    # Whether the same request may succeed in another job.
    is_passing: bool = False
    cost: float = 0.0
    tokens: int = 0
    is_unpriced: bool = False


RESULTS: Final = msgspec.json.Decoder(StoredResult)


def name_of_chunk(job: Job, number: int) -> str:
    return f"job {job.tag} {number}"


@dataclass
class News:
    """A job after a question to its service, and what is to be stored with it.

    `error` is what the service has raised. With `stops`, the run cannot go on until that is fixed.
    """

    job: Job
    charges: list[Charged] = field(default_factory=list)
    blobs: list[NamedBlob] = field(default_factory=list)
    error: BaseException | None = None
    stops: bool = False
    # Why the cost of some reply is not known.
    problem: str = ""


# Gives the context variables for one method of a job, in which its charges go into the news.
Scope = Callable[[News], contextvars.Context]


class Poll:
    """Asks about one job, once."""

    def __init__(self, job: Job, service: Service, scope: Scope, now: float) -> None:
        self._news = News(job)
        self._service = service
        self._scope = scope
        self._now = now

    async def submit(self, requests: Mapping[int, Any]) -> News:
        news, tag = self._news, self._news.job.tag
        by_id = {id_of_request(tag, position): each for position, each in requests.items()}
        job_id = await self._ask(lambda: self._service.job.submit(by_id, tag))
        if news.error is None and isinstance(job_id, str) and job_id:
            self._change(state=JobState.RUNNING, id=job_id)
        elif news.error is None:
            news.error = RuleError(
                f"submit gave {type(job_id).__name__}. Return the job's id, as text."
            )
        else:
            self._read_failed_submit(news.error)
        return news

    def _read_failed_submit(self, error: BaseException) -> None:
        """Unless the service has surely not taken the job, it stays `SUBMITTING`."""
        signal = deciding(signals_of(error))
        is_overload = isinstance(signal, Busy) and not signal.is_over_limit
        if isinstance(signal, STOPS_RUN):
            self._end(JobState.NOT_SENT)
            self._news.error, self._news.stops = signal, True
        elif isinstance(signal, RetryAfter) and not is_overload:
            self._end(JobState.NO_ROOM, retry_at=self._now + signal.seconds)
        elif isinstance(signal, PermanentError):
            self._end_with_one_error(JobState.REFUSED, error)
        elif is_passing(error) and not may_have_run(error) and not _has_status(error):
            self._end(JobState.NOT_SENT, retry_at=self._now)

    async def look(self, *, is_wanted: bool) -> News:
        """Find the job if need be, and ask for its results. Cancel it if it is late or unwanted."""
        news = self._news
        if news.job.state is JobState.SUBMITTING:
            await self._find()
        if news.job.state is not JobState.RUNNING:
            return news
        results = await self._ask(lambda: self._service.job.results(news.job.id))
        if news.error is not None:
            self._read_failed_poll(news.error)
        elif results is not None:
            await self._take(results)
        else:
            self._change(doubted_since=None)
            is_late = news.job.deadline_at is not None and self._now >= news.job.deadline_at
            if is_late or not is_wanted:
                await self._cancel(is_late=is_late)
        return news

    async def give_up(self) -> News:
        """The run has no more use for the job, and will not poll it again."""
        news = await self.look(is_wanted=False)
        if news.job.is_open and news.error is None:
            return given_up(news.job, self._now)
        return news

    async def clean_up(self) -> News:
        job = self._news.job
        await self._ask(lambda: self._service.job._clean_up(job.tag, job.id))
        self._change(is_cleaned_up=True)
        return self._news

    async def _find(self) -> None:
        job, service = self._news.job, self._service
        if not service.job._has("find"):
            self._lose("It is not known whether the service has got it, and it has no find method.")
            return
        found = await self._ask(lambda: service.job._find(job.tag, job.count, job.submitted_at))
        if self._news.error is not None:
            self._read_failed_poll(self._news.error)
        elif found:
            self._change(state=JobState.RUNNING, id=str(found), doubted_since=None)
        elif job.doubted_since is None:
            self._change(doubted_since=self._now)
        elif self._now >= job.doubted_since + min(service.options.poll_seconds[0], _LONGEST_DOUBT):
            self._end(JobState.NOT_SENT)

    async def _cancel(self, *, is_late: bool) -> None:
        job, service = self._news.job, self._service
        if job.cancelled_at is None and service.job._has("cancel"):
            await self._ask(lambda: service.job.cancel(job.id))
            if self._news.error is None:
                self._change(cancelled_at=self._now)
        elif is_late and not service.job._is_for_models:
            patience = _POLLS_AFTER_CANCEL * service.options.poll_seconds[0]
            if job.cancelled_at is None or self._now >= job.cancelled_at + patience:
                self._end(JobState.GIVEN_UP)

    def _read_failed_poll(self, error: BaseException) -> None:
        signal, job = deciding(signals_of(error)), self._news.job
        if isinstance(error, PermanentError) and job.state is JobState.RUNNING:
            self._end_with_one_error(JobState.ENDED, error)
        elif isinstance(signal, PermanentError):
            self._lose(f"Its service does not tell of it: it has raised {type_and_text(error)[0]}.")
        elif isinstance(signal, RetryAfter) and not isinstance(signal, Busy):
            self._news.error = None
        elif isinstance(signal, Busy) or is_passing(error):
            if job.state is JobState.RUNNING:
                self._change(doubted_since=job.doubted_since or self._now)
        else:
            self._news.error = signal if isinstance(signal, STOPS_RUN) else error
            self._news.stops = True

    async def _take(self, results: object) -> None:
        news, tag = self._news, self._news.job.tag
        if not isinstance(results, Mapping):
            news.error = RuleError(
                f"results gave a {type(results).__name__}. Return a dict by the ids, or None."
            )
            news.stops = True
            return
        positions = {position_in(tag, name): result for name, result in results.items()}
        if None in positions:
            self._lose("Its results have other ids than its requests, so it may be another job.")
            return
        self._end(JobState.ENDED)
        await asyncio.to_thread(self._store, {n or 0: each for n, each in positions.items()})

    def _store(self, results: dict[int, Any]) -> None:
        news, lines, size, firsts = self._news, list[bytes](), 0, list[int]()
        priced: list[Priced] = []
        charged = sum(each.amount for each in news.charges)
        for stored in self._stored(results, charged / max(len(results), 1), priced):
            if stored.position in news.job.forgotten:
                continue
            firsts += [] if lines else [stored.position]
            lines.append(encode(stored))
            if (size := size + len(lines[-1])) >= _CHUNK_BYTES:
                news.blobs.append(
                    NamedBlob(name_of_chunk(news.job, len(news.blobs)), b"\n".join(lines))
                )
                lines, size = [], 0
        if lines:
            news.blobs.append(
                NamedBlob(name_of_chunk(news.job, len(news.blobs)), b"\n".join(lines))
            )
        self._change(chunks=tuple(firsts), saved=sum(each.saved for each in priced))
        known, handler = [each for each in priced if not each.problem], news.job.handler
        if known:
            cost, tokens = sum(each.cost for each in known), sum(each.tokens for each in known)
            news.charges.append(Charged(cost, tokens, handler))
        for each in (each for each in priced if each.problem):
            news.charges.append(Charged(0.0, each.tokens, handler, [], True))
            news.problem = each.problem

    def _stored(
        self, results: dict[int, Any], share: float, priced: list[Priced]
    ) -> Iterator[StoredResult]:
        for position in sorted(results):
            result = results.pop(position)
            stored = StoredResult(position, Raw(b"null"), cost=share)
            if self._service.job._is_for_models and isinstance(result, bytes):
                try:
                    result = self._service.job._priced(decode(result))
                except Exception as error:  # One odd reply must not lose the others.
                    result = Priced(error, 0.0, 0.0, 0, "a reply cannot be read.")
                priced.append(dataclasses.replace(result, value=None))
                stored.cost, stored.tokens = result.cost, result.tokens
                stored.is_unpriced, result = bool(result.problem), result.value
            if not isinstance(result, BaseException):
                try:
                    stored.value = Raw(pack(self._service.store(result)))
                except Exception as error:
                    result = error
            if not isinstance(result, BaseException):
                yield stored
            elif not self._has_not_run(result):
                is_busy = isinstance(deciding(signals_of(result)), Busy)
                stored.value = Raw(encode(store_exception(result)))
                stored.is_error, stored.is_passing = True, is_busy or is_passing(result)
                yield stored

    def _has_not_run(self, error: BaseException) -> bool:
        """Whether a request's error is about the account or the queue, and not about it."""
        signal = deciding(signals_of(error))
        if isinstance(signal, STOPS_RUN):
            self._news.error, self._news.stops = signal, True
        elif isinstance(error, RetryAfter):
            if self._news.job.state is not JobState.NO_ROOM:
                self._change(state=JobState.NO_ROOM, retry_at=self._now + error.seconds)
        else:
            return False
        if not self._news.job.is_free:
            self._change(is_free=True)
        return True

    async def _ask(self, method: Callable[[], Awaitable[T]]) -> T | None:
        """Call a method of the service. What it raises goes into the news."""

        async def call() -> T | None:
            try:
                async with asyncio.timeout(MAX_SECONDS), self._service.job._opened():
                    return await method()
            except BaseException as error:
                if isinstance(error, asyncio.CancelledError) or interrupts_process(error):
                    raise
                self._news.error = error
                return None

        work: Coroutine[Any, Any, T | None] = call()
        return await asyncio.Task(work, context=self._scope(self._news))

    def _change(self, **fields: Any) -> None:
        self._news.job = replace(self._news.job, **fields)

    def _end(self, state: JobState, **fields: Any) -> None:
        is_free = state is not JobState.ENDED
        self._change(state=state, ended_at=self._now, is_free=is_free, doubted_since=None, **fields)

    def _end_with_one_error(self, state: JobState, error: BaseException) -> None:
        self._end(state, chunks=(0,), has_one_error=True)
        stored = StoredResult(0, Raw(encode(store_exception(error))), is_error=True)
        self._news.blobs.append(NamedBlob(name_of_chunk(self._news.job, 0), encode(stored)))

    def _lose(self, cause: str) -> None:
        self._change(state=JobState.LOST, cause=cause, times_lost=self._news.job.times_lost + 1)


def given_up(job: Job, now: float) -> News:
    """What its finished part has cost is not known."""
    charges = [Charged(0.0, 0, job.handler, [], True)] if job.id else []
    return News(replace(job, state=JobState.GIVEN_UP, ended_at=now, is_free=True), charges)


def _has_status(error: BaseException) -> bool:
    """After a 5xx, the service may have made the job all the same."""
    response = response_in(error)
    return response is not None and response.status is not None


def next_poll(job: Job, service: Service, now: float) -> float:
    """A tenth of the job's age from now, within its options, and no later than its deadline."""
    shortest, longest = service.options.poll_seconds
    due = now + min(max((now - job.submitted_at) / 10, shortest), longest)
    return job.deadline_at if job.deadline_at and now < job.deadline_at < due else due
