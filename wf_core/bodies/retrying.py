"""What is made again when a body that has failed is retried.

A recorded failure always replays, so one that a body has caught stands. When a body fails, a
`BodyFailed` record lists the failures to forget, and the undone calls to go back on.
"""

from __future__ import annotations

from collections.abc import Iterable

from wf_core.bodies.awaits import FailedAwait
from wf_core.bodies.body import Body
from wf_core.errors import RuleError, causes_of
from wf_core.journal.keys import digest_of
from wf_core.journal.records import BodyFailed, Forgot, Restarted


def retry_if_due(body: Body) -> BodyFailed | None:
    """Call this as a body starts. Gives its earlier failure, if that still stands.

    If the body cannot be retried, this sets its `error`, and it must not run.
    """
    frame, context = body.frame, body.host.context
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
    """Call this when a body has ended, or was abandoned."""
    frame, context = body.frame, body.host.context
    failed: list[str] = []
    undone: list[str] = []
    refusal = ""
    if body.undo_log and (body.error is not None or frame.is_abandoned):
        undone, refusal = _once(body.undo_log.keys_to_redo()), body.undo_log.refusal()
    if body.refused_results:
        causes = set(map(id, causes_of(body.error)))
        undone = _once([*undone, *(key for key, e in body.refused_results if id(e) in causes)])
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


def _not_dealt_with(body: Body, failures: list[FailedAwait]) -> list[str]:
    """The keys of the failures that led to the body's exception, or that nothing has followed."""
    causes = set(map(id, causes_of(body.error)))
    return _once(f.key for f in failures if id(f.error) in causes or not f.is_dealt_with())


def _reset(body: Body, failed: list[str], undone: list[str]) -> None:
    context = body.host.context
    if failed:
        context.record(Forgot(failed))
    if undone:
        earlier_salts = b" ".join(context.journal.salts.get(key, b"") for key in undone)
        context.record(Restarted(undone, digest_of(earlier_salts)))


def _once(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(keys))
