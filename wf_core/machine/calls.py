"""The journal records and the trace row of a call that is made in this session."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Raw
from msgspec.structs import replace

from wf_core.compiler.plan import Link
from wf_core.journal.records import Called, Failed, Keyed, Postponed
from wf_core.journal.trace import Row, shown
from wf_core.machine.cache_key import CachedCall
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Call, Steps
from wf_core.machine.failures import StepError, describe_error
from wf_core.machine.waits import sleep_until
from wf_core.values import decode


def continue_attempts(context: StepContext, call: Call, postponed: Postponed) -> Steps[None]:
    """Go on with a call that an earlier session left between two attempts."""
    call.retries_used, call.waited = postponed.retries_used, postponed.waited
    yield from sleep_until(context, call.frame, postponed.due)


def look_in_cache(context: StepContext, call: Call, asked: CachedCall) -> Steps[bool]:
    """Give the call its result if the cache has one. Says whether it has."""
    assert context.cache is not None
    call.cache_key = context.cache.key_of(call.key, asked)
    lookup = yield from context.look_up(call.frame, call.cache_key)
    call.edit = lookup.edit
    if lookup.entry is not None:
        call.use_entry(lookup.entry)
    return lookup.entry is not None


def without_undone_edits(records: Sequence[Keyed], asked: CachedCall) -> Sequence[Keyed]:
    """A run pays for a few calls before it stops at an edit. Undoing the edit drops those too."""
    stands = "", asked.fingerprint.code
    return [each for each in records if type(each) is not Called or each.code in stands]


def record_result(context: StepContext, call: Call, row: Row, record: Called) -> None:
    """Log a result that its step has accepted."""
    # The row goes first: a result that is stored is then always traced.
    context.trace(row, call.frame)
    key, cache = call.cache_key, context.cache
    if key is not None and call.edit is not None:
        record = replace(record, code=key.asked.fingerprint.code)
    context.log.append(record)
    if key is None or cache is None:
        return
    if call.hit is not None:
        cache.count_hit(key, call.hit)
    elif call.is_cacheable:
        cache.keep(key, record.outcome, record.output, call.cost, context.now, call.key)


def call_row(context: StepContext, call: Call, link: Link | None, error: str | None = None) -> Row:
    row = context.row(call.key, call.frame, call.step, link, call.started or context.now)
    hidden = call.step.inputs.hidden
    row.resolved_input = shown(decode(call.payload), hidden) if hidden else Raw(call.payload)
    row.attempts, row.earlier_errors = call.attempts, call.earlier_errors
    row.error, row.cost, row.tokens = error, call.cost, call.tokens
    if call.hit is not None:
        row.saved = call.hit.cost
    return row


def record_failure(
    context: StepContext, call: Call, error: BaseException, refused_result: Called | None
) -> StepError:
    """Log a call's failure. A result that broke a rule is kept too, as the rule may be wrong."""
    hidden = call.hidden_in(error)
    error_type, message = describe_error(error, hidden, context.mask)
    context.trace(call_row(context, call, None, f"{error_type}: {message}"), call.frame)
    failed = Failed(call.key, call.digest, error_type, message, call.frame.item_labels)
    context.log.extend([failed] if refused_result is None else [refused_result, failed])
    return StepError(error_type, message, hidden)


def record_unfinished(context: StepContext, call: Call, *, is_postponed: bool) -> None:
    """Log a call that a stop has left without a result."""
    if call.last_error is not None:
        hidden = call.hidden_in(call.last_error)
        text = ": ".join(describe_error(call.last_error, hidden, context.mask))
        context.trace(call_row(context, call, None, text), call.frame)
    if is_postponed and call.due:
        progress = call.due, call.retries_used, call.waited
        context.log.append(Postponed(call.key, call.digest, *progress, call.frame.item_labels))
