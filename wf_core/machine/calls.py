"""The node step: a recorded result stands in for the call, or else the call is made."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from wf_core.errors import RuleError, suggest
from wf_core.machine.failures import AbandonedError, StepError, describe_error
from wf_core.machine.frames import Frame
from wf_core.machine.journal import Called, Failed, digest_of
from wf_core.machine.trace import Row, shown
from wf_core.machine.work import Call
from wf_core.plan.steps import CallStep, Link
from wf_core.plan.writes import Write
from wf_core.values import decode, encode, encode_sorted, pack, shorten, unpack
from wf_core.values.notes import distinguishing, notes_in

if TYPE_CHECKING:
    from wf_core.machine.machine import Machine


def run_call(
    machine: Machine, frame: Frame, step: CallStep, key: str
) -> Generator[None, None, Link]:
    payload = step.inputs.payload(frame)
    notes, arguments = notes_in(payload), encode_sorted(payload)
    if notes and not machine.journal.began_in_format_1 and (extra := distinguishing(notes)):
        arguments += encode_sorted(extra)
    digest = digest_of(step.signature + frame.item_digest + arguments)
    record = machine.recall(frame, key, digest)
    if record is not None and isinstance(record, Called | Failed):
        machine.tally.calls_reused += 1
        return _replay(machine, frame, step, record)
    call = Call(frame, step, key, digest, encode(payload), notes)
    machine.scheduler.offer(call)
    yield
    if call.result is None and call.error is None:
        raise AbandonedError
    return _finish(machine, call)


def _replay(machine: Machine, frame: Frame, step: CallStep, record: Called | Failed) -> Link:
    if isinstance(record, Failed):
        raise StepError(record.error_type, record.message)
    try:
        return _take(machine, frame, step, record.outcome, unpack(record.output))[0]
    except RuleError as error:
        if not frame.guarded:  # The workflow has changed, and the result now fails the run.
            machine.log.append(Failed(record.key, record.digest, *describe_error(error)))
        raise


def _finish(machine: Machine, call: Call) -> Link:
    frame, step, error = call.frame, call.step, call.error
    if call.result is not None:
        outcome, output = call.result
        try:
            link, writes = _take(machine, frame, step, outcome, output)
        except RuleError as broken:
            error = broken
        else:
            encoded = Raw(pack(output))
            row = row_of(machine, call, link)
            row.output = shown(output, step.outputs.hidden)
            machine.show_writes(row, frame, step, writes)
            # The row goes first: a result that is stored is then always traced.
            machine.log.append(row)
            machine.log.append(Called(call.key, call.digest, outcome, encoded))
            return link
    assert error is not None
    machine.log.append(row_of(machine, call, None, error))
    machine.log.append(Failed(call.key, call.digest, *describe_error(error)))
    raise StepError(*describe_error(error)) from error


def _take(
    machine: Machine, frame: Frame, step: CallStep, outcome: str, output: Any
) -> tuple[Link, list[Write]]:
    if (link := step.links.get(outcome)) is None:
        raise RuleError(
            f'the handler "{step.handler_name}" gave the outcome "{shorten(outcome, 80)}", which '
            f"it does not declare. {suggest(outcome, step.links)}"
        )
    return link, machine.write_output(frame, step, output)


def row_of(
    machine: Machine, call: Call, link: Link | None, error: BaseException | None = None
) -> Row:
    row = machine.row(call.key, call.frame, call.step, link, call.started or machine.now)
    hidden = call.step.inputs.hidden
    row.resolved_input = shown(decode(call.payload), hidden) if hidden else Raw(call.payload)
    row.attempts, row.earlier_errors = call.attempts, call.earlier_errors
    if error is not None:
        row.error = ": ".join(describe_error(error))
    return row
