"""The node step: it uses the recorded result of its call, or else has the call made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from wf_core.compiler.built import notes_with_lost_zones
from wf_core.compiler.plan import CallStep, Link
from wf_core.errors import RuleError, suggest
from wf_core.graph.frames import GraphFrame
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Called, Failed, Keyed, Postponed
from wf_core.journal.trace import shown
from wf_core.machine.cache_key import CachedCall
from wf_core.machine.calls import (
    call_row,
    continue_attempts,
    look_in_cache,
    record_failure,
    record_result,
    without_undone_edits,
)
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Call, Steps
from wf_core.machine.failures import AbandonedError
from wf_core.values import Json, encode, encode_sorted, in_own_order, pack, shorten, unpack
from wf_core.values.exact import without_modules
from wf_core.values.notes import Noted, distinguishing, notes_in


def run_call(context: StepContext, frame: GraphFrame, step: CallStep, key: str) -> Steps[Link]:
    journal, payload = context.journal, step.inputs.payload(frame)
    notes = notes_in(payload) if Noted.any_exists else []
    arguments = encode_sorted(payload)
    if notes and not journal.began_in_format_1:
        extra = distinguishing(notes)
        arguments += encode_sorted(extra) if extra else b""
    digest = digest_of(step.signature + frame.item_digest + arguments)
    asked = step.handler.cache and _for_cache(context, frame, step, payload, arguments)
    records = context.recall(frame, key, digest) if journal.has_records else ()
    if step.fixed_times and not records and journal.first_version == 2:
        digest, records = _recall_with_zone(context, frame, step, key, payload) or (digest, ())
    if records and asked:
        records = without_undone_edits(records, asked)
    if records:
        link = _replay(context, frame, step, key, records)
        if link is not None:
            return link
    call = Call(frame, step, key, digest, encode(payload), notes)
    if asked and (yield from look_in_cache(context, call, asked)):
        try:
            return _take_result(context, frame, call)
        except RuleError:  # The handler or its step has changed since, so the call is made.
            call.hit = call.result = None
    if journal.has_records and not records and call.edit is None:
        journal.count_if_changed(key, step.handler_name)
    if records and type(records[-1]) is Postponed:
        yield from continue_attempts(context, call, records[-1])
    yield call
    if call.result is not None:
        try:
            return _take_result(context, frame, call)
        except RuleError as error:
            raise record_failure(context, call, error, _record_of(call)) from error
    if call.error is not None:
        raise record_failure(context, call, call.error, None) from call.error
    raise AbandonedError


def _recall_with_zone(
    context: StepContext, frame: GraphFrame, step: CallStep, key: str, payload: Json
) -> tuple[str, Sequence[Keyed]] | None:
    """The digest and the records of a call that was made before its document was saved as JSON."""
    start = step.signature + frame.item_digest + encode_sorted(payload)
    for notes in notes_with_lost_zones(step.fixed_times, payload, notes_in(payload)):
        digest = digest_of(start + encode_sorted(distinguishing(notes)))
        if records := context.journal.recall(key, digest):
            return digest, records
    return None


def _for_cache(
    context: StepContext, frame: GraphFrame, step: CallStep, payload: Json, arguments: bytes
) -> CachedCall | None:
    callee, typed = step.handler.callee, step.handler.typed
    if context.cache is None or callee is None or callee.cache is None or typed is None:
        return None
    # The notes tell apart two models that have the same JSON.
    notes = sorted(encode_sorted(without_modules(note)) for note in notes_in(payload))
    old = b"".join([step.signature, arguments, *notes])
    identity = old + (encode(payload) if typed.takes_whole else in_own_order(payload))
    fingerprint = context.fingerprint(typed.function, callee.result)
    item = next((each for each in reversed(frame.ancestry()) if each.kind == "item"), None)
    counted = digest_of(f"{item and item.id} {fingerprint.carried}".encode() + identity)
    number = context.equal_cached_calls[counted] = context.equal_cached_calls.get(counted, 0) + 1
    return CachedCall(
        step.handler_name, callee.cache, identity, fingerprint, lambda: (old, b""), number
    )


def _replay(
    context: StepContext, frame: GraphFrame, step: CallStep, key: str, records: Sequence[Keyed]
) -> Link | None:
    """Take the newest result that can be used. None means that the call must be made."""
    last, unwritable = records[-1], None
    for record in reversed(records):
        if type(record) is not Called:
            continue
        output = unpack(record.output)
        try:
            link = _checked_link(step, record.outcome, output)
        except RuleError:
            continue
        is_traced_here = record is last and record.key == key
        row = None if is_traced_here else context.row(key, frame, step, link, context.now)
        try:
            frame.write(step, output, row)
        except RuleError as error:
            unwritable = unwritable or error
            continue
        context.stats.calls_reused += 1
        if row is not None:
            row.output = shown(output, step.outputs.hidden)
            context.trace_once(row, frame)
        if isinstance(last, Failed):  # The result is used now, so it no longer counts as failed.
            context.log.append(replace(record, key=key, item=frame.item_labels))
        return link
    failure = context.recorded_failure(frame, last)
    if failure is not None:
        context.stats.calls_reused += 1
        raise failure
    if type(last) is Called:
        # The result still fits its handler, so an edit to the workflow is at fault.
        if unwritable is not None and not context.journal.retries_failures:
            raise RuleError(
                f"{unwritable} The call's recorded result is kept. To make the call again "
                "instead, retry the failed items."
            )
        context.journal.changed += 1
    return None


def _record_of(call: Call) -> Called:
    assert call.result is not None
    outcome, output = call.result
    return Called(call.key, call.digest, outcome, Raw(pack(output)), call.frame.item_labels)


def _take_result(context: StepContext, frame: GraphFrame, call: Call) -> Link:
    """Write and log a call's result. Raises `RuleError` if it breaks a rule."""
    assert call.result is not None
    step, record, output = call.step, _record_of(call), call.result[1]
    link = _checked_link(step, record.outcome, output)
    row = call_row(context, call, link)
    frame.write(step, output, row)
    is_shown_whole = not step.outputs.hidden and not Noted.any_exists
    row.output = record.output if is_shown_whole else shown(output, step.outputs.hidden)
    record_result(context, call, row, record)
    return link


def _checked_link(step: CallStep, outcome: str, output: Any) -> Link:
    """The edge that a result takes. Raises `RuleError` if it does not fit its handler."""
    link = step.links.get(outcome)
    if link is None:
        raise RuleError(
            f'the handler "{step.handler_name}" gave the outcome "{shorten(outcome, 80)}", which '
            f"it does not declare. {suggest(outcome, step.links)}"
        )
    step.result.check(output)
    return link
