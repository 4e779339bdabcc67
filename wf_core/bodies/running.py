"""Starts a body's task, turns its end into its frame's result, and resets it for a retry."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from wf_core.bodies.awaits import Branch, FailedAwait, never_started
from wf_core.bodies.body import Body
from wf_core.bodies.host import Host
from wf_core.bodies.results import VALUE
from wf_core.bodies.scope import at_line, current
from wf_core.bodies.steps import StepTable
from wf_core.data.contents import UnusableFileError
from wf_core.errors import (
    CallerError,
    RuleError,
    StopRun,
    causes_of,
    deciding,
    interrupts_process,
    members_of,
    text_of,
)
from wf_core.handlers.marks import Handler
from wf_core.journal.keys import digest_of
from wf_core.journal.progress import Outline
from wf_core.journal.records import BodyFailed, Forgot, Restarted
from wf_core.machine.context import StepContext
from wf_core.machine.frames import Effect, Frame, Step, Steps
from wf_core.machine.plan import Plan, WorkflowResult
from wf_core.machine.stops import Failure, Stop, StopReason, describe_error, describe_step
from wf_core.values import Json, copy_json, copy_with_notes
from wf_core.values.annotations import read_signature
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.hidden import masked
from wf_core.values.hiding import may_hide
from wf_core.values.hints import Hint

log = logging.getLogger(__name__)

_NO_CALLS: Final = (
    "the workflow has recorded no call, so a resume does all its work again. Mark the functions "
    "that are slow or paid @wf.node."
)


@dataclass(eq=False, repr=False, kw_only=True)
class BodyPlan(Plan):
    """A body that is ready to run. `overrides` replace its own handlers of the same name."""

    body: Callable[..., Any]
    input_hint: Hint
    overrides: Mapping[str, Handler]

    def start(self, context: StepContext, frame: Frame, given: Json) -> Json:
        assert context.run_body is not None
        self.check_input(given)
        names = self.input_hint.schema["properties"]
        checked = context.checker.input(self.input_hint, names, frame.id, given)
        frame.steps = context.run_body(frame, self, checked)
        return checked

    def outline(self, edges: Sequence[tuple[Step, str, Step]]) -> Outline:
        own = [edge for edge in edges if edge[0].subgraph == self.subgraph]
        steps = {self.name: (self.name, "body", "")}
        for _, _, step in own:
            steps.setdefault(step.id, (step.id, step.type, step.detail))
        arrows = dict.fromkeys((source.id, outcome, target.id) for source, outcome, target in own)
        return Outline(self.subgraph, self.name, list(steps.values()), list(arrows))


class WorkflowBodies:
    """Runs the workflows of a session that are bodies: the run's own, and its subgraphs."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._steps: dict[Plan, StepTable] = {}

    def run(
        self, frame: Frame, plan: BodyPlan, given: Json
    ) -> Steps[WorkflowResult | Failure | None]:
        host, function, hint = self._host, plan.body, plan.input_hint
        steps = self._steps.get(plan) or StepTable(plan.name, plan.subgraph, plan.overrides)
        self._steps[plan] = steps
        code = inspect.unwrap(function).__code__
        line = code.co_filename, code.co_firstlineno
        body, frame.step = Body(host, steps, frame, None, line), steps.start
        shard = host.context.shard
        body.is_outside_shard = frame.parent is None and shard is not None and shard.count > 0
        body.hiding.learn(given, given, plan.hidden)

        async def call_function(_body: Body) -> Json:
            restored = hint.restore(copy_with_notes(given), "input")
            if may_hide(hint.classes):
                body.hiding.learn(restored, given)
            values = vars(restored).values()
            returned = await function(
                **dict(zip(read_signature(function).parameters, values, strict=True))
            )
            try:
                output = to_json({} if returned is None else returned, "output", ANY_STORABLE)
            except RuleError as error:
                raise RuleError(at_line(line, str(error))) from None
            return output if isinstance(output, dict) else {VALUE: output}

        def start() -> None:
            start_task(
                body, Branch(((steps.start, "ok"),)), call_function, contextvars.copy_context()
            )

        failure = yield from run_body(body, functools.partial(host.when_open, start))
        if failure is not None or frame.is_abandoned:
            return failure
        stats = host.context.stats
        stats.visits[steps.start] += 1
        has_calls = any(step.type == "node" for step in (*stats.visits, *stats.errors))
        if frame.parent is None and not has_calls and not stats.calls_made:
            log.warning(at_line(line, _NO_CALLS))
        return WorkflowResult("ok", copy_json(body.result) if frame.parent is None else body.result)


def run_body(body: Body, start: Callable[[], None]) -> Steps[Failure | None]:
    """The steps of a body's frame. They give its failure, if it has one."""
    frame, host = body.frame, body.host
    if frame.is_abandoned:
        return None
    earlier = retry_if_due(body)
    if body.error is not None:
        return _failure_of(body, body.error)
    host.open_bodies[body] = None
    start()
    yield Effect(frame)
    if not body.is_over:
        body.cancel()
    while body.awaited:
        yield Effect(frame)
    del host.open_bodies[body]
    if body.error is None and not frame.is_abandoned:
        body.error = body.unseen_exception()
    is_clean = body.error is None and not body.not_awaited and not host.is_closed
    if not frame.is_abandoned and not is_clean and _stops_run(body):
        yield Effect(frame)
    if frame.is_abandoned and frame.is_in_item_set_aside():
        return None
    if earlier is not None or body.error is not None or frame.is_abandoned:
        record_end(body, earlier)
    if frame.is_abandoned or body.error is None:
        return None
    failure = _failure_of(body, body.error)
    frame.retry = functools.partial(_retry_after_outage, body, failure)
    return failure


def start_task(
    body: Body, branch: Branch, function: Callable[[Body], Any], variables: contextvars.Context
) -> None:
    if not body.can_move():
        return
    # It is made directly, as the task factory would take it for a branch of the body around it.
    task = asyncio.Task(_call(body, function), loop=body.host.loop, context=variables)
    body.branches[task] = branch
    body.host.watcher.mark_busy(body, check=False)


async def _call(body: Body, function: Callable[[Body], Any]) -> None:
    current.set(body)
    task = asyncio.current_task()
    assert task is not None
    try:
        body.result = await require_awaitable(function(body))
    except BaseException as error:
        if isinstance(error, GeneratorExit):
            raise
        if interrupts_process(error):
            body.host.stop_for_crash(error)
        if body.can_move():
            is_cancellation = isinstance(error, asyncio.CancelledError)
            body.error = _cancelled(error) if is_cancellation else error
    body.function_ended(task)


def require_awaitable(returned: Any) -> Any:
    if not hasattr(returned, "__await__"):
        raise _NotAsyncError
    return returned


class _NotAsyncError(Exception):
    pass


def _cancelled(cause: BaseException) -> Exception:
    error = RuntimeError("the body was cancelled by its own code. Let it finish, or raise.")
    error.__cause__ = cause
    return error


def _stops_run(body: Body) -> bool:
    """Stop the run if the body has ended in a way that every item would."""
    host, error = body.host, body.error
    if isinstance(error, _NotAsyncError):
        host.mistake(body.line, "the body of a loop must be async. Write `async def`.")
    forgotten = never_started(body.not_awaited) if body.not_awaited else None
    # An exception may simply have come before the `await`, unless it is about the coroutine.
    if forgotten is not None and (error is None or "coroutine" in text_of(error)):
        cause = f'"{forgotten.step.id}" was never awaited. Put `await` before it.'
        if isinstance(error, AttributeError):
            cause += f" To read a field of its result, write `(await …).{error.name}`."
        host.mistake(forgotten.line, cause)
    if error is not None and isinstance(main := deciding(members_of(error)), StopRun | CallerError):
        where = describe_step(body.frame, body.frame.node_id)
        hidden = body.hiding.texts_in(error)
        message = f"{where} stopped it: {masked(text_of(main), hidden)}"
        host.stop(Stop(StopReason.STOP_RUN, message, error, hidden))
    return host.is_closed


def _failure_of(body: Body, error: BaseException) -> Failure:
    """The failure of the await that the body's exception came from, or else a new one."""
    context, frame = body.context, body.frame
    members = set(map(id, [error, *members_of(error)]))
    for failed in body.failures:
        if id(failed.error) in members and failed.failure is not None:
            context.stats.add_example(failed.failure)
            return failed.failure
    hidden = body.hiding.texts_in(error)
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


# What is made again when a body that has failed is retried.
#
# A recorded failure always replays, so one that a body has caught stands. When a body fails, a
# `BodyFailed` record lists the failures to forget, and the undone calls to go back on.


def retry_if_due(body: Body) -> BodyFailed | None:
    """Call this as a body starts. Gives its earlier failure, if that still stands.

    If the body cannot be retried, this sets its `error`, and it must not run.
    """
    frame, context = body.frame, body.context
    journal = context.journal
    failure = journal.failure_of_body(frame.id)
    if failure is None:
        return None
    fails_run = frame.kind == "item" and not frame.failure_is_handled
    is_due = journal.is_retry_wanted(failure) or (fails_run and not journal.keeps_failures)
    if failure.refusal and (is_due or not frame.failure_is_handled):
        body.error = RuleError(failure.refusal)
    if not is_due or failure.refusal:
        return failure
    _reset(body, failure.failed, failure.undone)
    context.record(BodyFailed(frame.id, [], []))
    return None


def record_end(body: Body, earlier: BodyFailed | None) -> None:
    """Call this when a body has failed or was abandoned, or has ended after an earlier failure."""
    frame, context = body.frame, body.context
    failed: list[str] = []
    undone: list[str] = []
    refusal = ""
    if body.undo_log and (body.error is not None or frame.is_abandoned):
        undone, refusal = _once(body.undo_log.keys_to_redo()), body.undo_log.refusal()
    if body.refused_results:
        causes = set(map(id, causes_of(body.error)))
        undone = _once([*undone, *(key for key, e in body.refused_results if id(e) in causes)])
    if body.looks and _looks_again(body):
        undone = _once([*undone, *filter(None, (look.retry_key for look in body.looks.values()))])
    if frame.is_abandoned:
        failed = _not_dealt_with(body, [*body.failures, *body.given_up])
        if earlier is not None:
            failed, undone = _once(earlier.failed + failed), _once(earlier.undone + undone)
            refusal = refusal or earlier.refusal
    elif body.error is not None:
        # The frame's own id has the failed items of its inner loops retried with it.
        failed = _once([frame.id, *(each.key for each in body.failures)])
        failed = _once([*failed, *_not_dealt_with(body, body.given_up)])
        if (
            frame.kind != "item"
            and not frame.failure_is_handled
            and not context.journal.keeps_failures
            and not refusal
        ):
            # The run fails, and any resume retries it. A fallback that worked is kept, as all
            # that the run has paid for since may depend on it.
            _reset(body, _not_dealt_with(body, [*body.failures, *body.given_up]), undone)
            undone = []
    record = BodyFailed(frame.id, failed, undone, refusal)
    if record != earlier and (failed or undone or refusal or earlier):
        context.record(record)


def _looks_again(body: Body) -> bool:
    """Someone may correct a failed item's file. All of a run's calls may depend on its own."""
    if body.frame.kind == "item":
        return body.error is not None
    return any(isinstance(each, UnusableFileError) for each in causes_of(body.error))


def _retry_after_outage(body: Body, failure: Failure) -> None:
    """Forget only what the outage has caused. A fallback that has worked is kept."""
    recorded = body.context.journal.failure_of_body(body.frame.id)
    if recorded is None or recorded.refusal:
        return

    def is_of_outage(other: Failure | None) -> bool:
        return other is failure or bool(other and other.passing and other.passing.may_repeat)

    of_outage = [each for each in body.failures if is_of_outage(each.failure)]
    _reset(body, _not_dealt_with(body, [*of_outage, *body.given_up]), recorded.undone)
    body.context.record(BodyFailed(body.frame.id, [], []))


def _not_dealt_with(body: Body, failures: list[FailedAwait]) -> list[str]:
    """The keys of the failures that led to the body's exception, or that nothing has followed."""
    causes = set(map(id, causes_of(body.error)))
    return _once(f.key for f in failures if id(f.error) in causes or not f.is_dealt_with())


def _reset(body: Body, failed: list[str], undone: list[str]) -> None:
    context = body.context
    if failed:
        context.record(Forgot(failed))
    if undone:
        earlier_salts = b" ".join(context.journal.salts.get(key, b"") for key in undone)
        context.record(Restarted(undone, digest_of(earlier_salts)))


def _once(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(keys))
