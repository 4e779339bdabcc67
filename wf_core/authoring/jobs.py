"""What `wf.node` makes of a `BatchJob`: a function of one request."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from typing import Any, Final

from wf_core.bodies.body import Body
from wf_core.bodies.results import store_result
from wf_core.bodies.scope import Line, current
from wf_core.errors import RuleError
from wf_core.handlers.callees import Callee
from wf_core.handlers.jobs import (
    BatchJob,
    Declared,
    JobOptions,
    Service,
    declare,
    declared_as,
)
from wf_core.handlers.marks import is_async
from wf_core.jobs.calls import JobCall
from wf_core.jobs.filling import id_of_request, new_tag
from wf_core.values import Json, seconds_of

DEFAULT_BATCH: Final = 10_000


def function_of(job: BatchJob[Any, Any], poll_seconds: float) -> Callable[..., Any]:
    """The job as it is called outside a body, with the hints of one request and one result."""

    async def send(request: Any) -> Any:
        if job._is_for_models:
            return await job._ordinary(request)
        tag = new_tag(time.time())
        job_id = await job.submit({id_of_request(tag, 0): request}, tag)
        while (results := await job.results(job_id)) is None:
            await asyncio.sleep(poll_seconds)
        result = results.get(
            id_of_request(tag, 0), RuntimeError(f"the job {job_id} has ended with no result.")
        )
        if isinstance(result, BaseException):
            raise result
        return result

    request, result = job._hints()
    send.__annotations__ = {"request": request, "return": result}
    send.__name__ = send.__qualname__ = type(job).__name__
    return send


def job_options(
    job: BatchJob[Any, Any],
    batch: int | None,
    poll_seconds: object,
    deadline: object,
    retry: int | None,
) -> JobOptions:
    """Raises `RuleError`."""
    for name in filter(job._has, ("submit", "results", "find", "cancel")):
        if not is_async(getattr(job, name)):
            raise RuleError(
                f"its method {name} is not async. Write `async def`, and put what blocks into "
                "asyncio.to_thread."
            )
    poll = checked_seconds("poll_seconds", 60 if poll_seconds is None else poll_seconds)
    return JobOptions(
        max_requests=batch or (None if job._is_for_models else DEFAULT_BATCH),
        poll_seconds=(poll, poll),
        deadline=None if deadline is None else checked_seconds("deadline", deadline),
        max_submits=max(JobOptions.max_submits, (retry or 0) + 1),
    )


def checked_seconds(option: str, given: object) -> float:
    seconds = seconds_of(given)
    if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        raise RuleError(
            f"{option} is {given!r:.80}. Give a duration, or a number of seconds above 0."
        )
    return float(seconds)


class JobHandler:
    """Makes the calls of one `wf.node(job)`. Its jobs can be polled by its name."""

    def __init__(self, job: BatchJob[Any, Any], callee: Callee, options: JobOptions) -> None:
        self._callee = callee
        store = functools.partial(store_result, callee.result)
        self._private = callee.job = Service(job, options, store)
        self._public = public = Service(job, options, store, about="")
        self._declared = None
        if current.get() is None:
            self._declared = declare(Declared(callee.name, lambda _about: nullcontext(public)))

    def call(
        self, body: Body, args: tuple[Any, ...], kwargs: Json, line: Line
    ) -> Coroutine[Any, Any, Any]:
        name = self._callee.name
        if body.steps.cached((JobHandler, name), lambda: self) is not self:
            raise body.host.mistake(
                line,
                f'two batch jobs are named "{name}", so a resume could ask the wrong one about a '
                "job. Make each once, outside the loop, and give it a name of its own.",
            )
        step = body.steps.of_call(self._callee)
        call = JobCall(body.new_await(step, line), body.context, step)
        is_declared = (
            self._declared is not None and declared_as(self._callee.name) is self._declared
        )
        call.service = self._public if is_declared else self._private
        job: Any = call.service.job
        return call.prepare(body, self._callee, job, args, kwargs)
