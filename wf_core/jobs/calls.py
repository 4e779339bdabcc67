"""A call whose request goes into a job. It joins one, waits for it, or takes its result from it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Final

import msgspec
from msgspec.structs import replace
from pydantic import BaseModel, Field

from wf_core.bodies.calls import BodyCall
from wf_core.bodies.exceptions import StoredException, restore_exception
from wf_core.bodies.questions import ask
from wf_core.errors import STOPS_RUN, Passing, RuleError, text_of
from wf_core.handlers.jobs import Service
from wf_core.jobs.client import JobClient
from wf_core.jobs.filling import Filling, Request
from wf_core.jobs.polls import StoredResult
from wf_core.journal.keys import digest_of
from wf_core.journal.progress import Job, JobState
from wf_core.journal.records import Sent
from wf_core.journal.trace import moment
from wf_core.machine.frames import AbandonedError, InJob, Steps, perform
from wf_core.machine.stops import Stop, StopReason
from wf_core.values import unpack
from wf_core.values.files import found_in

# Tells the dispatcher that an errand is over. It is never recorded.
_DONE: Final = "done", None
_LOST_JOB: Final = "lost_job"
_FOUND, _SUBMIT_AGAIN = "found", "submit_again"


class FoundJob(BaseModel):
    job: str = Field("", description="If you have found the job: its id at the service")


class JobCall(BodyCall):
    """A subclass may say what its request is, and what a stored result means."""

    service: Service
    _request: Request | None = None
    _found: StoredResult | None = None
    _taken: tuple[str, Any] | None = None
    _is_ordinary = False
    takes_from_jobs = True
    # False if it only takes the result of a request that is in a job already.
    may_join = True

    async def request(self, context: Any) -> Any:
        return next(iter(self._by_name().values()))

    async def result_from(self, stored: StoredResult, context: Any) -> tuple[str, Any]:
        return "ok", unpack(stored.value)

    def invoke(self, context: Any) -> Any:
        if self._replacement()[0] is not self.function:
            return super().invoke(context)
        return self.service.job._ordinary(next(iter(self._by_name().values())))

    def _contents(self) -> None:
        """A job's result comes in another session, which cannot know what a file held."""
        if found_in(self._snapshot, Path):
            cause = f"a cached job cannot tell whether the Path that {self.callee.name}() is given"
            raise self.body.host.mistake(self.frame.line, f"{cause} has changed. Give a wf.File.")

    def passing_cause(self, error: BaseException, *, is_replayed: bool) -> Passing | None:
        """The items of a job end together, so their failures are no sign of an outage."""
        return super().passing_cause(error, is_replayed=is_replayed) if self._is_ordinary else None

    @property
    def _client(self) -> JobClient:
        client: JobClient = self.body.host.jobs
        return client

    @property
    def _job(self) -> Job | None:
        return self._client.jobs.known.get(self.earlier.tag) if type(self.earlier) is Sent else None

    async def wait_until_made(self) -> None:
        body, frame, job = self.body, self.frame, self._job
        if job is not None and job.state is JobState.LOST and job.asker in ("", self.key):
            await self._ask_about(job)
        if any(each.kind == "item" and each.entry is None for each in frame.ancestry()):
            body.host.warn_once(
                frame.line,
                "each item of a serial loop waits for a job of its own. Give max_active.",
            )
        # Its request is paid for from now on, so a fallback before it must stand.
        frame.branch.last_success_at = max(frame.branch.last_success_at, frame.time)
        await body.perform(frame, self.make())

    def make(self) -> Steps[None]:
        jobs, job = self._client.jobs, self._job
        jobs.of_handler[self.step.handler_name].add(self.service)
        if job is not None:
            assert type(self.earlier) is Sent
            key, place = self._key_in_cache() or "", (job.tag, self.earlier.position)
            jobs.by_cache_key |= {key: place} if key else {}
            if job.is_open:
                yield from self._wait_in(job.tag, None, 0)
            jobs.services[job.tag] = self.service
            has_ended = yield from self._take_from(job)
            if jobs.by_cache_key.get(key) == place:
                del jobs.by_cache_key[key]
            if has_ended:
                return
        if self._is_late() or not self._goes_in_job():
            self._is_ordinary = True
            yield from super().make()
        elif self.asked is None or not (yield from self.take_from_cache(self.asked)):
            yield from self._join()

    def _goes_in_job(self) -> bool:
        if self.may_join and self.context.sample is not None and self.service.job._is_for_models:
            self.context.stats.steps_with_jobs.add((self.step.subgraph, self.step.id))
            return False
        is_own = self._replacement()[0] is self.function
        return self.may_join and self._client.jobs.are_used and is_own

    def _errand(self, work: Callable[[Any], Awaitable[None]], *, is_paid: bool) -> Steps[None]:
        """Have the driver await some work when this call's turn has come. It may set `error`."""

        async def errand(context: Any) -> None:
            await work(context)
            self.result = None if self.error else _DONE

        # With its key, the dispatcher would have equal calls wait for the errand's result.
        key, self.cache_key = self.cache_key, None
        self.errand, self.is_paid, self.was_queued = errand, is_paid, True
        try:
            yield from perform(self)
        finally:
            self.errand, self.is_paid, self.result, self.cache_key = None, False, None, key

    def _take_from_equal_call(self) -> None:
        if self.cache_key is not None and self.cache_key.new_entry is not None:
            self.cost, self.tokens, self.is_unpriced = 0.0, 0, False
            self.use_entry(self.cache_key.new_entry)

    # Its result.

    def _take_from(self, job: Job) -> Steps[bool]:
        """Says whether the call has ended. Otherwise its request is to be sent again."""
        sent, service = self.earlier, self.service
        assert type(sent) is Sent

        async def read(context: Any) -> None:
            self._found = found = await self._client.result_at(job, sent.position)
            if found is not None and not found.is_error:
                try:
                    self._taken = await self.result_from(found, context)
                except Exception as error:
                    self.error = error

        if job.chunks and (
            job.state is not JobState.REFUSED or self._client.jobs.is_refusal_final(job)
        ):
            yield from self._errand(read, is_paid=True)
        found, submits = self._found, self._submits()
        is_last, is_late = submits >= service.options.max_submits, self._is_late()
        may_pass = found and found.is_passing and (service.job._is_for_models or self.step.retries)
        if (found is None or may_pass) and (service.job._is_for_models if is_late else not is_last):
            return False
        self.started, self.attempts = self._since(), max(submits, 1)
        if found is None:
            self.error = self._no_result(submits, is_late=is_late)
        elif found.is_error:
            self.error = restore_exception(msgspec.json.decode(found.value, type=StoredException))
        if found is not None:
            self.cost, self.tokens, self.is_unpriced = found.cost, found.tokens, found.is_unpriced
        self.result = self._taken
        if self.asked is not None and self.context.cache is not None:
            self.cache_key = self.context.cache.key_of(self.key, self.asked)
        self._take_from_equal_call()
        self.record()
        return True

    def _no_result(self, submits: int, *, is_late: bool) -> Exception:
        name = self.step.handler_name
        if is_late:
            return TimeoutError(
                f'the job of "{name}" had not answered this request within its deadline of '
                f"{self.service.options.deadline:g} s. Raise the deadline, and retry the item."
            )
        return RuntimeError(
            f'{submits} jobs of "{name}" have ended with no result for this request. Ask its '
            "service why, and retry the item."
        )

    def _since(self) -> float | None:
        """When its request was first submitted."""
        sent, job = self.earlier, self._job
        if type(sent) is not Sent:
            return None
        return sent.since or (None if job is None else job.submitted_at)

    def _submits(self) -> int:
        """A job that was cancelled for another request's deadline uses up none."""
        sent, job = self.earlier, self._job
        is_counted = job is not None and not job.is_free and job.cancelled_at is None
        return sent.submits + is_counted if type(sent) is Sent else 0

    def _is_late(self) -> bool:
        since, deadline = self._since(), self.service.options.deadline
        return since is not None and deadline is not None and self.context.now >= since + deadline

    # Its request.

    def _join(self) -> Steps[None]:
        jobs, key = self._client.jobs, self._key_in_cache()
        filling, place = None, jobs.by_cache_key.get(key or "")
        if place is None:
            yield from self._errand(self._prepare_request, is_paid=False)
            self._take_from_equal_call()
            if self.error is not None or self.hit is not None:
                self.record()
                return
            place = jobs.by_cache_key.get(key or "")
        if place is None and self._request is not None and (joined := jobs.join(self._request)):
            filling, place = joined[0], (joined[0].tag, joined[1])
        self._request = None
        if place is not None:
            sent = Sent(
                self.key,
                self.digest,
                *place,
                self._since(),
                self._submits(),
                self.frame.item_labels,
            )
            self.context.log.append(sent)
            if key is not None:
                jobs.by_cache_key[key] = place
            if sent.tag in jobs.known and not jobs.known[sent.tag].is_open:
                self.earlier = sent  # An equal call is just taking its result from that job.
                yield from self.make()
                return
        tag, position = place or ("", 0)
        self.body.wake(None)  # It may have been looked at while it waited for its turn.
        # Other calls may come to share the request of a cached one, so that is never taken back.
        yield from self._wait_in(tag, None if key else filling, position)

    async def _prepare_request(self, context: Any) -> None:
        job, dispatcher = self.service.job, self.body.host.dispatcher
        await self._client.wait_for_room()
        try:
            value = await self.request(context)
            measure = job._measure(value)
            if measure.size > job._max_bytes or measure.count > job._max_requests:
                raise RuleError(
                    "its request alone is larger than a job may be. Send less in one request."
                )
            estimate = 0.0 if dispatcher.max_cost is None else job._estimate(value)
        except STOPS_RUN as error:
            self.context.scheduler.stop(Stop(StopReason.STOP_RUN, text_of(error), error))
            raise asyncio.CancelledError from None
        except Exception as error:
            self.error = error
            return
        alike = self.step.signature + self.carried.identity + measure.group.encode()
        self._request = Request(
            value=value,
            service=self.service,
            handler=self.step.handler_name,
            group=digest_of(alike),
            measure=measure,
            estimate=estimate,
            since=self._since(),
            after=self._job,
        )

    def _key_in_cache(self) -> str | None:
        cache = self.context.cache
        if self.asked is None or cache is None:
            return None
        key = cache.key_of(self.key, self.asked)
        return f"{key.digest} {key.origin}"

    def _wait_in(self, tag: str, filling: Filling | None, position: int) -> Steps[None]:
        """It waits until the session ends, or until its body gives it up."""
        jobs = self._client.jobs
        self.body.host.has_jobs = True
        jobs.note_waiting(tag, self.service)
        jobs.hiding.add(self.given_texts())
        try:
            yield from perform(InJob(self.frame))
        except AbandonedError:
            if not self.frame.is_in_item_set_aside():
                jobs.awaited[tag] -= 1
                if filling is not None and tag not in jobs.known:
                    del filling.requests[position]
            raise

    # A job that is lost.

    async def _ask_about(self, job: Job) -> None:
        """One call of the job asks a person. It is the same one in each session."""
        body, jobs = self.body, self._client.jobs
        jobs.asked.add(job.tag)
        jobs.note_waiting(job.tag, self.service)
        if not job.asker:
            jobs.change(job := replace(job, asker=self.key))
        shown = {
            "problem": f'A job of "{job.handler}" is lost. {job.cause}',
            "remedy": "Look for it at the service, and give its id. Or submit its requests again, "
            "which pays twice if the service has the job.",
            "tag": job.tag,
            "id": job.id or None,
            "requests": job.count,
            "submitted_at": moment(round(job.submitted_at) * 10**6).isoformat(),
            "times_lost": job.times_lost,
        }
        try:
            reply = await ask(
                body,
                self.frame.line,
                _LOST_JOB,
                shown,
                FoundJob,
                None,
                (_FOUND, _SUBMIT_AGAIN),
                (),
                None,
            )
        finally:
            jobs.asked.discard(job.tag)
            jobs.awaited[job.tag] -= 1
        if reply.outcome == _SUBMIT_AGAIN:
            ended_at = self.context.now
            jobs.change(
                replace(job, state=JobState.GIVEN_UP, is_free=True, ended_at=ended_at, asker="")
            )
            self.context.wants_replay = True
        elif found := reply.payload.job.strip():
            jobs.change(replace(job, state=JobState.RUNNING, id=found, asker=""))
            self._client.polls.pop(job.tag, None)
        else:
            jobs.change(job := replace(job, times_lost=job.times_lost + 1))
            await self._ask_about(job)
