"""A wait that survives a resume: its end is recorded when it begins."""

from __future__ import annotations

from wf_core.journal.keys import digest_of
from wf_core.journal.records import Timed
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Steps, Timer, Turn, perform
from wf_core.machine.frames import Frame
from wf_core.values import encode_sorted


def wait(
    context: StepContext, frame: Frame, key: str, seconds: float, until: float | None
) -> Steps[float]:
    """Wait for `seconds`, or until a Unix time. Gives the time at which the wait began."""
    digest = digest_of(frame.item_digest + encode_sorted([seconds, until]))
    records = context.recall(frame, key, digest)
    if records and type(records[-1]) is Timed:
        due = records[-1].due
    else:
        yield from perform(Turn(frame))
        due = context.now + seconds if until is None else until
        context.log.append(Timed(key, digest, due, frame.item_labels))
    started = due - seconds if until is None else context.now
    yield from sleep_until(context, frame, due)
    return started


def sleep_until(context: StepContext, frame: Frame, due: float) -> Steps[None]:
    if due > context.now:
        yield from perform(Timer(frame, due))
