"""The jobs of one session: which request joins which job, and which calls wait. There is no I/O.

A request that cannot join a job now is **held back**. It joins one after a later replay. That is so
while the service's queue is full, and while open jobs may use up `max_cost`.
"""

from __future__ import annotations

import math
import secrets
import time
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from msgspec.structs import replace

from wf_core.calls.dispatcher import Dispatcher
from wf_core.handlers.jobs import Measure, Service
from wf_core.journal.parts import PartArchive
from wf_core.journal.progress import Job, JobState
from wf_core.journal.records import JobChanged
from wf_core.machine.context import StepContext
from wf_core.machine.stops import Stop
from wf_core.values.hiding import Hiding

# After so many refused jobs and no accepted one, the fault is not that of a few requests.
_REFUSALS_BEFORE_ALL_FAIL: Final = 15
_LONGEST_WAIT_FOR_ROOM: Final = 3600.0


def new_tag(now: float) -> str:
    """It is short, and has only what every provider allows in an id or a file's name."""
    return f"wf-{int(now)}-{secrets.token_hex(6)}"


def time_in(tag: str) -> float:
    """No job with this tag is older than this."""
    return float(tag.split("-")[1])


def id_of_request(tag: str, position: int) -> str:
    return f"{tag}-{position}"


def position_in(tag: str, request_id: object) -> int | None:
    """None if that is not the id of a request of this job."""
    start, _, position = str(request_id).rpartition("-")
    return int(position) if start == tag and position.isdecimal() else None


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a call adds to a job. `after` is the job that has last had it."""

    value: Any
    service: Service
    handler: str
    group: str
    measure: Measure
    estimate: float
    since: float | None
    after: Job | None


@dataclass(eq=False)
class Filling:
    """A job that has not been submitted yet."""

    tag: str
    first: Request
    most: int
    requests: dict[int, Any] = field(default_factory=dict)
    joined: int = 0
    count: int = 0
    size: int = 0
    estimate: float = 0.0
    since: float = math.inf

    def has_room_for(self, measure: Measure) -> bool:
        job = self.first.service.job
        is_few = self.joined < self.most and self.count + measure.count <= job._max_requests
        return is_few and self.size + measure.size <= job._max_bytes


class Jobs:
    def __init__(
        self, context: StepContext, dispatcher: Dispatcher, archive: PartArchive, *, are_used: bool
    ) -> None:
        # False where each request is to be sent as an ordinary call.
        self.are_used = are_used
        self.known = context.journal.jobs
        self.open = {tag: job for tag, job in self.known.items() if job.is_open}
        self.filling: dict[Hashable, Filling] = {}
        self.full: deque[Filling] = deque()
        self.grew_at = 0.0
        # When the requests that are held back should be tried again.
        self.retry_at = math.inf
        self.is_short_of_money = False
        # For each job: how many calls wait for it, and their service.
        self.awaited = Counter[str]()
        self.services: dict[str, Service] = {}
        # The services of each handler, for the jobs that no call waits for.
        self.of_handler = defaultdict[str, set[Service]](set)
        # The lost jobs that a call of this session asks about.
        self.asked: set[str] = set()
        # Where the request of each cached call is, as equal calls share one.
        self.by_cache_key: dict[str, tuple[str, int]] = {}
        # The hidden texts of the requests, as the error of a whole job may quote any.
        self.hiding = Hiding()
        self.has_changed = True
        self._context = context
        self._dispatcher = dispatcher
        self._archive = archive
        self._began_at = time.time()
        # For each group: how many more requests this session may submit.
        self._room: dict[str, float] = {}
        dispatcher.reserved = sum(job.estimate for job in self.open.values())

    def change(self, job: Job, *with_it: Any) -> None:
        """Record a job as it is now, in one commit with the entries that belong to that."""
        before = self.open.pop(job.tag, None)
        self._dispatcher.reserved -= before.estimate if before else 0
        if job.is_open:
            self.open[job.tag] = job
            self._dispatcher.reserved += job.estimate
        self.known[job.tag], self.has_changed = job, True
        self._archive.log(*with_it, JobChanged(job))

    def note_waiting(self, tag: str, service: Service) -> None:
        self.has_changed |= tag not in self.services
        self.awaited[tag] += 1
        self.services[tag] = service

    def join(self, request: Request) -> tuple[Filling, int] | None:
        """Gives the job and the request's position there, or None if it is held back."""
        now, group, after = self._context.now, request.group, request.after
        if group not in self._room:
            self._room[group] = self._room_for(group, now)
        if self._room[group] < 1:
            if self.retry_at == math.inf:
                self.retry_at, self.has_changed = self._next_try(request), True
            return None
        # A little is left over, or the estimates alone would stop the run.
        if request.estimate and request.estimate >= self._dispatcher.left_to_spend():
            self.is_short_of_money = True
            return None
        # The requests of a refused job go in halves, apart from all others.
        refused = after if after is not None and after.state is JobState.REFUSED else None
        # Two objects that only a key tells apart may be two accounts, so each has its own jobs.
        key = group, id(request.service.job), refused.tag if refused else ""
        options = request.service.options
        filling = self.filling.get(key)
        if filling is not None and not filling.has_room_for(request.measure):
            self.full.append(self.filling.pop(key))
        if key not in self.filling:
            most = (refused.count + 1) // 2 if refused else options.max_requests
            self.filling[key] = Filling(
                new_tag(now), request, most or request.service.job._max_requests
            )
        filling, self.grew_at = self.filling[key], now
        position, filling.joined = filling.joined, filling.joined + 1
        filling.requests[position] = request.value
        filling.count += request.measure.count
        filling.size += request.measure.size
        filling.estimate += request.estimate
        filling.since = min(filling.since, request.since or math.inf)
        self._dispatcher.reserved += request.estimate
        self._room[group] -= 1
        if filling.joined >= filling.most:
            self.full.append(self.filling.pop(key))
        return filling, position

    def close_all(self) -> None:
        self.full.extend(self.filling.values())
        self.filling.clear()

    def intent_of(self, filling: Filling, now: float) -> Job | None:
        """Call this as a job's turn comes. None if it is not to be submitted after all."""
        self._dispatcher.reserved -= filling.estimate
        first, deadline = filling.first, filling.first.service.options.deadline
        if self._room[first.group] < 0:
            self.retry_at = min(self.retry_at, self._next_try(first))
        if self._room[first.group] < 0 or not filling.requests:
            return None
        return Job(
            tag=filling.tag,
            handler=first.handler,
            group=first.group,
            about=first.service.about,
            count=len(filling.requests),
            submitted_at=now,
            session=self._began_at,
            state=JobState.SUBMITTING,
            estimate=filling.estimate,
            deadline_at=None if deadline is None else min(filling.since, now) + deadline,
        )

    def stop_if_short_of_money(self) -> None:
        """Call this when nothing can move. An open job may still cost less than its estimate."""
        cap = self._dispatcher.max_cost
        if (
            self.is_short_of_money
            and cap is not None
            and not self.open
            and not self._context.wants_replay
        ):
            self._context.scheduler.stop(Stop.at_max_cost(cap))

    # A service that has no room.

    def turned_away(self, job: Job, service: Service) -> Job:
        """The job, with the time of its group's next try. Each wait is twice the one before."""
        group, now = self._jobs_of(job.group), job.ended_at or 0
        freed_at = max(
            (each.ended_at or 0 for each in group if each.state is JobState.ENDED), default=0
        )
        times = sum(each.retry_at > 0 and (each.ended_at or 0) > freed_at for each in group)
        wait = min(service.options.poll_seconds[0] * 2 ** min(times, 20), _LONGEST_WAIT_FOR_ROOM)
        self._room[job.group] = -1
        return replace(job, retry_at=max(job.retry_at, now + wait))

    def _room_for(self, group: str, now: float) -> float:
        """After a job that had no room: half as many. After one that had: twice as many.

        A job that has ended since then has made room for at least its own size.
        """
        jobs = self._jobs_of(group)
        if not any(job.retry_at for job in jobs):
            return math.inf
        last = jobs[-1]
        since = max(last.submitted_at, (last.ended_at or 0) if last.retry_at else 0)
        freed = sum(job.count for job in _ended_since(jobs, since) if not job.retry_at)
        if not freed and now < max(job.retry_at for job in jobs):
            return 0
        full = [
            job.count
            for job in jobs
            if job.state is JobState.NO_ROOM and (job.ended_at or 0) >= last.submitted_at
        ]
        if full:
            return max(max(full) // 2, freed, 1)
        has_been_full = any(job.state is JobState.NO_ROOM for job in jobs)
        return max(2 * last.count, freed) if has_been_full else math.inf

    def _next_try(self, request: Request) -> float:
        """The service is given two polls' time to say whether it had room for the last job."""
        soonest = self._context.now + 2 * request.service.options.poll_seconds[0]
        latest = max(job.retry_at for job in self._jobs_of(request.group))
        return latest if latest > self._context.now else soonest

    def is_refusal_final(self, job: Job) -> bool:
        states = Counter(each.state for each in self._jobs_of(job.group))
        is_accepted = states[JobState.RUNNING] or states[JobState.ENDED]
        return job.count == 1 or (
            not is_accepted and states[JobState.REFUSED] >= _REFUSALS_BEFORE_ALL_FAIL
        )

    def failed_submits(self, group: str) -> int:
        """How many of the group's latest jobs in a row have never reached the service."""
        jobs = self._jobs_of(group)[::-1]
        return next(
            (n for n, job in enumerate(jobs) if job.state is not JobState.NOT_SENT), len(jobs)
        )

    def _jobs_of(self, group: str) -> list[Job]:
        return [job for job in self.known.values() if job.group == group]


def _ended_since(jobs: Sequence[Job], since: float) -> Iterable[Job]:
    return (job for job in jobs if job.state is JobState.ENDED and (job.ended_at or 0) > since)
