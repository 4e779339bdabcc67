"""Starts a body's task, and turns its end into its frame's result or failure."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

from wf_core.bodies.body import Body
from wf_core.bodies.branches import Branch
from wf_core.bodies.host import Host
from wf_core.bodies.results import VALUE
from wf_core.bodies.retrying import causes_of, record_end, retry_if_due
from wf_core.bodies.scope import Line, current
from wf_core.bodies.steps import StepTable
from wf_core.compiler.plan import Plan
from wf_core.compiler.redaction import masked
from wf_core.errors import CallerError, StopRun
from wf_core.errors.reading import deciding, interrupts_process, members_of, text_of
from wf_core.machine.effects import External, Steps, WorkflowResult
from wf_core.machine.failures import Failure, describe_error, describe_step
from wf_core.machine.frames import Frame
from wf_core.machine.stops import Stop, StopReason
from wf_core.values import Json, copy_json, copy_with_notes
from wf_core.values.conversion import ANY_STORABLE, to_json


class WorkflowBodies:
    """Runs the workflows of a session that are bodies: the run's own, and its subgraphs."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._steps: dict[Plan, StepTable] = {}

    def run(self, frame: Frame, plan: Plan, given: Json) -> Steps[WorkflowResult | Failure | None]:
        host, function, hint = self._host, plan.body, plan.workflow._origin.input
        assert function is not None
        assert hint is not None
        steps = self._steps[plan] = self._steps.get(plan) or StepTable(plan)
        body, frame.step = Body(host, steps, frame, None), steps.start
        shard = host.options.shard
        body.is_outside_shard = frame.parent is None and shard is not None and shard.count > 0
        host.hiding.hidden_in(given, given, plan.hidden)

        async def call_function() -> Json:
            values = vars(hint.restore(copy_with_notes(given), "input")).values()
            returned = await function(
                **dict(zip(inspect.signature(function).parameters, values, strict=True))
            )
            output = to_json({} if returned is None else returned, "output", ANY_STORABLE)
            return output if isinstance(output, dict) else {VALUE: output}

        def start() -> None:
            start_task(
                body, Branch(((steps.start, "ok"),)), call_function, contextvars.copy_context()
            )

        code = inspect.unwrap(function).__code__
        line = code.co_filename, code.co_firstlineno
        failure = yield from run_body(body, functools.partial(host.when_open, start), line)
        if failure is not None or frame.is_abandoned:
            return failure
        host.context.stats.visits[steps.start] += 1
        return WorkflowResult("ok", copy_json(body.result) if frame.parent is None else body.result)


def run_body(body: Body, start: Callable[[], None], line: Line) -> Steps[Failure | None]:
    """The steps of a body's frame. They give its failure, if it has one."""
    frame, host = body.frame, body.host
    if frame.is_abandoned:
        return None
    earlier = retry_if_due(body)
    host.open_bodies[body] = None
    start()
    yield External(frame)
    if not body.is_cancelled:
        body.cancel()
    while body.awaited and body.has_frames_left():
        yield External(frame)
    del host.open_bodies[body]
    body.end_replay()
    if not frame.is_abandoned and _stops_run(body, line):
        yield External(frame)
    record_end(body, earlier)
    return None if frame.is_abandoned or body.error is None else _failure_of(body, body.error)


def start_task(
    body: Body, branch: Branch, function: Callable[[], Any], variables: contextvars.Context
) -> None:
    if body.is_cancelled or body.host.is_closed:
        return
    # It is made directly, as the task factory would take it for a branch of the body around it.
    task = asyncio.Task(_call(body, function), loop=body.host.loop, context=variables)
    body.branches[task] = branch
    body.host.watcher.mark_busy(body, check=False)


async def _call(body: Body, function: Callable[[], Any]) -> None:
    current.set(body)
    task = asyncio.current_task()
    assert task is not None
    try:
        returned = function()
        if not inspect.isawaitable(returned):
            raise _NotAsyncError
        body.result = await returned
    except BaseException as error:
        if isinstance(error, GeneratorExit):
            raise
        if interrupts_process(error):
            body.host.stop_for_crash(error)
        if not body.is_cancelled and not body.host.is_closed:
            is_cancellation = isinstance(error, asyncio.CancelledError)
            body.error = _cancelled(error) if is_cancellation else error
    body.function_ended(task)


class _NotAsyncError(Exception):
    pass


def _cancelled(cause: BaseException) -> Exception:
    error = RuntimeError("the body was cancelled by its own code. Let it finish, or raise.")
    error.__cause__ = cause
    return error


def _stops_run(body: Body, line: Line) -> bool:
    """Stop the run if the body has ended in a way that every item would."""
    host, error = body.host, body.error
    if isinstance(error, _NotAsyncError):
        host.mistake(line, "the body of a loop must be async. Write `async def`.")
    forgotten = body.forgotten_await() if body.not_awaited else None
    # An exception may simply have come before the `await`, unless it is about the coroutine.
    if forgotten is not None and (error is None or "coroutine" in text_of(error)):
        cause = f'"{forgotten.step.id}" was never awaited. Put `await` before it.'
        host.mistake(forgotten.line, cause)
    if error is not None and isinstance(main := deciding(members_of(error)), StopRun | CallerError):
        where = describe_step(body.frame, body.frame.node_id)
        message = f"{where} stopped it: {masked(text_of(main), host.hiding.texts)}"
        host.stop(Stop(StopReason.STOP_RUN, message, error, list(host.hiding.texts)))
    return host.is_closed


def _failure_of(body: Body, error: BaseException) -> Failure:
    """The failure of the await that the body's exception came from, or else a new one."""
    context, frame = body.host.context, body.frame
    members = set(map(id, [error, *members_of(error)]))
    for failed in body.failures:
        if id(failed.error) in members and failed.failure is not None:
            context.stats.add_example(failed.failure)
            return failed.failure
    said = "".join(text_of(each) for each in causes_of(error))
    hidden = [text for text in body.host.hiding.texts if text in said]
    assert frame.step is not None
    failure = Failure(
        frame, frame.step.id, *describe_error(error, hidden, context.mask), error, hidden
    )
    context.stats.add_example(failure)
    context.stats.errors[frame.step] += 1
    row = context.row(f"{frame.id}:!", frame, frame.step, None, context.now)
    row.error = f"{failure.error_type}: {failure.message}"
    context.trace_once(row, frame)
    return failure
