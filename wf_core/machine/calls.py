"""The node step: a recorded result stands in for the call, or else the call is made."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Raw
from msgspec.structs import replace

from wf_core.compiler.plan import CallStep, Link
from wf_core.errors import RuleError, suggest
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Called, Failed, Keyed, Postponed
from wf_core.journal.trace import Row, shown
from wf_core.machine.failures import AbandonedError, StepError, describe_error, hidden_from
from wf_core.machine.frames import Frame
from wf_core.machine.waits import wait_until
from wf_core.machine.work import Call
from wf_core.values import decode, encode, encode_sorted, pack, shorten, unpack
from wf_core.values.notes import Noted, distinguishing, notes_in

if TYPE_CHECKING:
    from wf_core.machine.machine import Machine


def run_call(
    machine: Machine, frame: Frame, step: CallStep, key: str
) -> Generator[None, None, Link]:
    payload = step.inputs.payload(frame)
    notes, arguments = notes_in(payload) if Noted.any_exists else [], encode_sorted(payload)
    if notes and not machine.journal.began_in_format_1 and (extra := distinguishing(notes)):
        arguments += encode_sorted(extra)
    digest = digest_of(step.signature + frame.item_digest + arguments)
    records: Sequence[Keyed] = ()
    if machine.journal.has_records:
        if not (records := machine.recall(frame, key, digest)):
            machine.journal.note_mismatch(key, step.handler_name)
        elif (link := _replay(machine, frame, step, key, records)) is not None:
            return link
    call = Call(frame, step, key, digest, encode(payload), notes)
    if records and type(last := records[-1]) is Postponed:
        call.retries_used, call.waited = last.retries_used, last.waited
        yield from wait_until(machine, frame, last.due)
    machine.scheduler.offer(call)
    yield
    if call.result is None and call.error is None:
        raise AbandonedError
    return _finish(machine, call)


def _replay(
    machine: Machine, frame: Frame, step: CallStep, key: str, records: Sequence[Keyed]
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
        try:
            writes = machine.write(frame, step, output)
        except RuleError as error:
            unwritable = unwritable or error
            continue
        machine.tally.calls_reused += 1
        if record is not last or record.key != key:  # The trace does not show this result here.
            row = machine.row(key, frame, step, link, machine.now)
            row.output = shown(output, step.outputs.hidden)
            machine.show_writes(row, frame, step, writes)
            machine.trace_once(row, frame)
        if isinstance(last, Failed):  # It has been taken now, so it no longer counts as failed.
            machine.log.append(replace(record, key=key, item=frame.item_labels))
        return link
    if failure := machine.standing_failure(frame, last):
        machine.tally.calls_reused += 1
        raise failure
    if type(last) is Called:
        # The result still fits its handler, so it is an edit to the workflow that is at fault.
        if unwritable is not None and not machine.retries_failures:
            raise RuleError(
                f"{unwritable} The call's recorded result is kept. To make the call again "
                "instead, retry the failed items."
            )
        machine.journal.changed += 1
    return None


def _finish(machine: Machine, call: Call) -> Link:
    frame, step, error = call.frame, call.step, call.error
    paid = None
    if call.result is not None:
        outcome, output = call.result
        stored = Raw(pack(output))
        paid = Called(call.key, call.digest, outcome, stored, frame.item_labels)
        try:
            link = _checked_link(step, outcome, output)
            writes = machine.write(frame, step, output)
        except RuleError as broken:
            error = broken
        else:
            row = row_of(machine, call, link)
            is_shown_whole = not step.outputs.hidden and not Noted.any_exists
            row.output = stored if is_shown_whole else shown(output, step.outputs.hidden)
            machine.show_writes(row, frame, step, writes)
            # The row goes first: a result that is stored is then always traced.
            machine.log.append(row)
            machine.log.append(paid)
            return link
    assert error is not None
    hidden = [*hidden_from(call), *(error.hidden_texts if isinstance(error, RuleError) else ())]
    failed = Failed(
        call.key, call.digest, *describe_error(error, hidden, machine.mask), frame.item_labels
    )
    # A result that broke a rule is kept too, as the rule may be what is wrong.
    row = row_of(machine, call, None, f"{failed.error_type}: {failed.message}")
    machine.log.extend(filter(None, (row, paid, failed)))
    raise StepError(failed.error_type, failed.message, hidden) from error


def _checked_link(step: CallStep, outcome: str, output: Any) -> Link:
    """The edge that a result takes. Raises `RuleError` if it does not fit its handler."""
    if (link := step.links.get(outcome)) is None:
        raise RuleError(
            f'the handler "{step.handler_name}" gave the outcome "{shorten(outcome, 80)}", which '
            f"it does not declare. {suggest(outcome, step.links)}"
        )
    step.result.check(output)
    return link


def row_of(machine: Machine, call: Call, link: Link | None, error: str | None = None) -> Row:
    row = machine.row(call.key, call.frame, call.step, link, call.started or machine.now)
    hidden = call.step.inputs.hidden
    row.resolved_input = shown(decode(call.payload), hidden) if hidden else Raw(call.payload)
    row.attempts, row.earlier_errors = call.attempts, call.earlier_errors
    row.error = error
    return row
