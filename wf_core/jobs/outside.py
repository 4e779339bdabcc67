"""Polls or cancels a run's jobs with no session, and so with no replay.

That works for the handlers that a module declares. Only a session knows one that a body makes.
"""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from typing import Final

from wf_core.handlers.jobs import Service, declared_as
from wf_core.jobs.polls import News, Poll, Scope, next_poll
from wf_core.journal.progress import Job, JobState

# The news of further jobs is left for the session, which stores that of one job at a time.
_MAX_BYTES_OF_NEWS: Final = 10_000_000


@dataclass
class Findings:
    """What a session should know: the `news`, and when each job that had none is due again."""

    news: list[News] = field(default_factory=list)
    polls: dict[str, float] = field(default_factory=dict)
    # Whether every job was polled, and none has changed.
    is_quiet: bool = True


async def poll_all(jobs: Sequence[Job], scope: Scope) -> Findings:
    findings, size = Findings(), 0
    wanted = [job for job in jobs if job.is_open and job.state is not JobState.LOST]
    async with aclosing(_with_services(wanted)) as pairs:
        async for job, service in pairs:
            if service is None or size > _MAX_BYTES_OF_NEWS:
                findings.is_quiet = False
                continue
            news = await Poll(job, service, scope, time.time()).look(is_wanted=True)
            findings.polls[job.tag] = next_poll(news.job, service, time.time())
            if news.job != job or news.charges or news.error is not None:
                findings.news.append(news)
                findings.is_quiet = False
                size += sum(len(blob.data) for blob in news.blobs)
    return findings


async def cancel_all(jobs: Sequence[Job], scope: Scope) -> list[tuple[Job, str]]:
    """Cancel the open jobs, and delete all uploads. Gives the jobs that are left, each with why."""
    left = []
    wanted = [job for job in jobs if job.is_left_over]
    async with aclosing(_with_services(wanted)) as pairs:
        async for job, service in pairs:
            if service is None:
                left += [(job, f'no module declares its handler "{job.handler}"')] * job.is_open
                continue
            news = await Poll(job, service, scope, time.time()).give_up()
            if news.error is None:
                news = await Poll(news.job, service, scope, time.time()).clean_up()
            if news.error is not None:
                left.append((job, f"its service has raised {type(news.error).__name__}"))
    return left


async def _with_services(jobs: Sequence[Job]) -> AsyncGenerator[tuple[Job, Service | None], None]:
    services: dict[tuple[str, str], Service | None] = {}
    async with AsyncExitStack() as stack:
        for job in jobs:
            declared = declared_as(job.handler)
            if declared is None or job.about is None:
                yield job, None
                continue
            if (key := (job.handler, job.about)) not in services:
                services[key] = await stack.enter_async_context(declared.open(job.about))
            yield job, services[key]
