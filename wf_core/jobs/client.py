"""Submits and polls the jobs of a session. It does one thing at a time, in a task of its own."""

from __future__ import annotations

import asyncio
import functools
import logging
import math
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterable
from typing import Final

from msgspec.structs import replace

from wf_core.bodies.host import Host
from wf_core.errors import STOPS_RUN, DamagedError
from wf_core.handlers.jobs import Service, declared_as
from wf_core.jobs.filling import Filling, Jobs
from wf_core.jobs.polls import (
    RESULTS,
    News,
    Poll,
    Scope,
    StoredResult,
    given_up,
    name_of_chunk,
    next_poll,
)
from wf_core.journal.progress import Job, JobState
from wf_core.machine.stops import Stop, StopReason, describe_error
from wf_core.values.hiding import Hiding

log = logging.getLogger(__name__)

# A job that has not grown for this long is submitted, even if calls in flight may add to it.
PATIENCE_SECONDS: Final = 60.0
# The run stops after so many submits in a row that have never reached the service.
MAX_FAILED_SUBMITS: Final = 5
_CHUNKS_IN_MEMORY: Final = 8


class JobClient:
    """The driver calls `serve` whenever the run has moved."""

    def __init__(self, host: Host, jobs: Jobs, scope: Scope, polls: dict[str, float]) -> None:
        self.jobs = jobs
        # When each job is to be polled next. One that is not here is due.
        self.polls = polls
        self._host = host
        self._context = host.context
        self._scope = scope
        self._task: asyncio.Task[None] | None = None
        self._is_quiet = False
        self._due = math.inf
        # The jobs that this session has looked for a service of, or has tried to cancel.
        self._sought: set[str] = set()
        self._unwanted: set[str] = set()
        self._has_room = asyncio.Event()
        self._chunks: dict[str, asyncio.Task[dict[int, StoredResult]]] = {}
        self._to_clean = {
            t: None for t, j in jobs.known.items() if not j.is_open and not j.is_cleaned_up
        }
        self._inherited = [j for j in jobs.open.values() if j.is_inherited and not j.cancelled_at]
        host.context.next_poll = self.next_due

    @property
    def is_busy(self) -> bool:
        return self._task is not None and not self._task.done()

    @property
    def is_used(self) -> bool:
        jobs = self.jobs
        return self._host.has_jobs or bool(jobs.open or self._to_clean)

    @property
    def is_waiting(self) -> bool:
        return bool(self.jobs.open) or self.jobs.retry_at < math.inf

    def next_due(self) -> float | None:
        jobs, context = self.jobs, self._context
        if not self.is_used or context.scheduler.stopped or not context.stats.open_frames:
            return None
        if jobs.has_changed:
            jobs.has_changed = False
            self._due = min(
                (self.polls.get(job.tag, 1.0) for job in self._to_poll()), default=math.inf
            )
        due = min(math.inf if self.is_busy else self._due, jobs.retry_at)
        due = min(due, jobs.grew_at + PATIENCE_SECONDS) if jobs.filling else due
        return None if due == math.inf else due

    def serve(self, *, is_quiet: bool) -> None:
        """`is_quiet` says that no call is in flight and that no body can move."""
        jobs, now = self.jobs, self._context.now
        if self._context.scheduler.stopped is not None:
            self._has_room.set()
            return
        if jobs.filling and (is_quiet or now >= jobs.grew_at + PATIENCE_SECONDS):
            jobs.close_all()
        if now >= jobs.retry_at:
            jobs.retry_at, self._context.wants_replay = math.inf, True
        self._is_quiet = is_quiet
        if self.is_busy:
            return
        if self._next_task() is not None:
            self._task = self._host.start_task(self._work())
        elif is_quiet:
            jobs.stop_if_short_of_money()

    async def _work(self) -> None:
        while self._context.scheduler.stopped is None and (task := self._next_task()) is not None:
            await task()
            self._is_quiet = False
            self._has_room.set()

    def _next_task(self) -> Callable[[], Awaitable[None]] | None:
        jobs, now = self.jobs, self._host.options.clock()
        if self._inherited:
            return self._cancel_inherited
        if jobs.full:
            return self._submit_next
        if (self.next_due() is not None or self.is_busy) and (jobs.has_changed or self._due <= now):
            for job in self._to_poll():
                if self.polls.get(job.tag, 0) <= now:
                    return functools.partial(self._look, job)
        if not self._is_quiet or self._context.wants_replay:
            return None
        for tag in self._to_clean:
            return functools.partial(self._clean_up, jobs.known[tag])
        if all(feed.has_replayed_all() for feed in self._host.feeds):
            for job in jobs.open.values():
                is_unasked = job.state is JobState.LOST and job.asker and job.tag not in jobs.asked
                if is_unasked and jobs.awaited[job.tag]:
                    return functools.partial(self._have_another_ask, job)
                is_done = job.tag in self._unwanted and self._context.stats.open_frames
                if not jobs.awaited[job.tag] and not is_done and job.tag not in self._sought:
                    return functools.partial(self._cancel, job)
        return None

    def _to_poll(self) -> Iterable[Job]:
        services = self.jobs.services
        return (
            j for j in self.jobs.open.values() if j.tag in services and j.state is not JobState.LOST
        )

    # What it does.

    async def _submit_next(self) -> None:
        filling, now = self.jobs.full[0], self._host.options.clock()
        try:
            job = self.jobs.intent_of(filling, now)
            if job is not None:
                await self._submit(job, filling)
        finally:
            self.jobs.full.popleft()

    async def _submit(self, job: Job, filling: Filling) -> None:
        service = self.jobs.services[job.tag] = filling.first.service
        self.jobs.change(job)
        await self._host.on_thread(self._host.options.archive.wait_until_stored)
        self.apply(await self._poll(job, service).submit(filling.requests), service)
        filling.requests.clear()
        if self.jobs.known[job.tag].state is JobState.SUBMITTING:
            self.polls.pop(job.tag, None)
        # A kill must not lose the id, as not every service can find a job again.
        await self._host.on_thread(self._host.options.archive.wait_until_stored)

    async def _look(self, job: Job) -> None:
        service = self.jobs.services[job.tag]
        is_wanted = job.tag not in self._unwanted or self.jobs.awaited[job.tag] > 0
        news = await self._poll(job, service).look(is_wanted=is_wanted)
        self.apply(news, service)
        if news.blobs:  # So that the results of only one job are in memory at a time.
            await self._host.on_thread(self._host.options.archive.wait_until_stored)

    async def _cancel(self, job: Job) -> None:
        """No call waits for the job. It is still polled, as its finished part is billed."""
        service = await self._service_of(job)
        self._unwanted.add(job.tag)
        if service is not None and self._context.stats.open_frames:
            self.jobs.services[job.tag], self.jobs.has_changed = service, True
            self.polls.pop(job.tag, None)
            return
        self._sought.add(job.tag)
        if service is None and self._context.stats.open_frames:
            self._sought.remove(job.tag)
            return
        news = None if service is None else await self._poll(job, service).give_up()
        if news is None or news.error is not None:
            message = 'The job %s of "%s" is of no more use, and cannot be cancelled from here.'
            log.warning(message, job.id or job.tag, job.handler)
            news = given_up(job, self._host.options.clock())
        self.apply(news, service, may_stop=False)

    async def _cancel_inherited(self) -> None:
        """It goes first, as it takes room in the queue, and all that it runs is billed."""
        job = self._inherited.pop()
        if (service := await self._service_of(job)) is not None:
            self._unwanted.add(job.tag)
            self.jobs.services[job.tag] = service
            await self._look(job)

    async def _clean_up(self, job: Job) -> None:
        del self._to_clean[job.tag]
        service = await self._service_of(job)
        if service is not None:
            news = await self._poll(job, service).clean_up()
            if news.error is None:
                self.jobs.change(news.job)
            else:
                log.warning(
                    "The upload of the job %s was not deleted. %s",
                    job.id or job.tag,
                    self._text_of(news.error)[0],
                )

    async def _have_another_ask(self, job: Job) -> None:
        self.jobs.change(replace(job, asker=""))
        self._context.wants_replay = True

    async def _service_of(self, job: Job) -> Service | None:
        jobs, declared = self.jobs, declared_as(job.handler)
        service = jobs.services.get(job.tag)
        if service is None and declared is not None and job.about is not None:
            service = await self._host.clients.enter_async_context(declared.open(job.about))
        # Another account would not know the job.
        model = (job.about or "").partition(" ")[0]
        alike = [
            s for s in jobs.of_handler[job.handler] if (s.about or "").partition(" ")[0] == model
        ]
        return service or (alike[0] if len(alike) == 1 else None)

    def _poll(self, job: Job, service: Service) -> Poll:
        return Poll(job, service, self._scope, self._host.options.clock())

    # What comes of it.

    def apply(self, news: News, service: Service | None, *, may_stop: bool = True) -> None:
        """Record the news. Without a `service`, it has come before this session."""
        context, jobs, job = self._context, self.jobs, news.job
        before, now = jobs.known[job.tag], self._host.options.clock()
        if news.charges:
            cost, unpriced = (
                sum(c.amount for c in news.charges),
                sum(c.is_unpriced for c in news.charges),
            )
            job = replace(job, cost=job.cost + cost, unpriced=job.unpriced + unpriced)
        if service is not None:
            job = jobs.turned_away(job, service) if job.retry_at else job
            self.polls[job.tag], jobs.has_changed = next_poll(job, service, now), True
        if job != before or news.charges:
            for charge in news.charges:
                context.journal.add(charge)
            jobs.change(job, *news.blobs, *news.charges)
        if job.state != before.state:
            log.info(
                'The job %s of "%s", with %d requests: %s.',
                job.id or job.tag,
                job.handler,
                job.count,
                job.status,
            )
            if not job.is_open:
                self._to_clean[job.tag] = None
            if not job.is_open or job.state is JobState.LOST:
                is_awaited = (
                    jobs.awaited[job.tag] or jobs.is_short_of_money or jobs.retry_at < math.inf
                )
                context.wants_replay |= bool(is_awaited and context.stats.open_frames)
        if may_stop:
            self._stop_if_needed(news, job, now)

    def _stop_if_needed(self, news: News, job: Job, now: float) -> None:
        context, where = self._context, f'the job {job.id or job.tag} of "{job.handler}"'
        if news.problem and self._host.dispatcher.max_cost is not None:
            context.scheduler.stop(
                Stop(StopReason.STOP_RUN, f"{news.problem} Or run it without max_cost.")
            )
        elif news.problem:
            log.warning("The run's cost leaves some replies out: %s", news.problem)
        text, hidden = ("", []) if news.error is None else self._text_of(news.error)
        failed = self.jobs.failed_submits(job.group) if job.state is JobState.NOT_SENT else 0
        is_overdue = (
            job.state is JobState.RUNNING
            and now > (job.doubted_since or now) + context.max_retry_wait
        )
        if isinstance(news.error, STOPS_RUN):
            stop = StopReason.STOP_RUN, f"{where} stopped it: {text.partition(': ')[2]}"
        elif news.stops or (is_overdue and text):
            stop = (
                StopReason.OUTAGE,
                f"{where} cannot be polled. It is kept, so fix that and resume the run. {text}",
            )
        elif failed and not failed % MAX_FAILED_SUBMITS:
            stop = (
                StopReason.OUTAGE,
                f'{failed} jobs of "{job.handler}" in a row have not reached the service. The log '
                "has the errors. Fix the cause, and resume the run.",
            )
        else:
            if text:
                log.warning("A request about %s has failed. %s", where, text)
            return
        if is_overdue:
            self.jobs.change(replace(job, doubted_since=None))
        context.scheduler.stop(Stop(*stop, news.error, hidden))

    def _text_of(self, error: BaseException) -> tuple[str, list[str]]:
        hidden = Hiding(self.jobs.hiding).texts_in(error)
        return ": ".join(describe_error(error, hidden, self._context.mask)), hidden

    # What calls use.

    async def wait_for_room(self) -> None:
        """Requests are held in memory until they are submitted, so only one full job may wait."""
        while self.jobs.full and self._context.scheduler.stopped is None:
            self._has_room.clear()
            self.serve(is_quiet=False)
            await self._has_room.wait()

    async def result_at(self, job: Job, position: int) -> StoredResult | None:
        position = 0 if job.has_one_error else position
        number = bisect_right(job.chunks, position) - 1
        if number < 0:
            return None
        name = name_of_chunk(job, number)
        reading = self._chunks.pop(name, None) or self._host.start_task(self._read(name))
        self._chunks[name] = reading
        if len(self._chunks) > _CHUNKS_IN_MEMORY:
            del self._chunks[next(iter(self._chunks))]
        return (reading.result() if reading.done() else await asyncio.shield(reading)).get(position)

    async def _read(self, name: str) -> dict[int, StoredResult]:
        archive = self._host.options.archive

        def read() -> dict[int, StoredResult]:
            data = archive.blob(name)
            if data is None:  # It has come just before this session.
                archive.wait_until_stored()
                data = archive.blob(name)
            if data is None:
                raise DamagedError(
                    f'The run has lost its part "{name}". Restore a backup, or start it over.'
                )
            return {each.position: each for each in RESULTS.decode_lines(data)}

        return await self._host.on_thread(read)
