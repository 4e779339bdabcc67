"""The steps that wait: the interrupt, for an answer, and the wait, for a time."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import partial
from typing import Any

from wf_core.compiler.plan import InterruptStep, Link, WaitStep
from wf_core.errors import RuleError
from wf_core.graph.frames import GraphFrame
from wf_core.machine.context import StepContext
from wf_core.machine.effects import Steps
from wf_core.machine.questions import Asking
from wf_core.machine.waits import wait
from wf_core.values import copy_json, shorten


def run_interrupt(
    context: StepContext, frame: GraphFrame, step: InterruptStep, key: str
) -> Steps[Link]:
    payload = copy_json(step.inputs.payload(frame))
    answer = yield from Asking(context, frame, step, key, payload, partial(frame.write, step)).run()
    frame.answered_by, frame.answered_at = answer.by, answer.at
    return step.links[answer.outcome or ""]


def run_wait(context: StepContext, frame: GraphFrame, step: WaitStep, key: str) -> Steps[Link]:
    until = _timestamp(step, step.until(frame)) if step.until else None
    started = yield from wait(context, frame, key, step.seconds, until)
    context.trace_once(context.row(key, frame, step, step.links["done"], started), frame)
    return step.links["done"]


def _timestamp(step: WaitStep, value: Any) -> float:
    """Read an ISO time. One without a zone is in UTC."""
    try:
        moment = datetime.fromisoformat(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (TypeError, ValueError, OverflowError):
        found = "a hidden value" if step.is_hidden else shorten(repr(value), 80)
        raise RuleError(
            f'"until" leads to {found}, which is not an ISO time. '
            "Give it text such as 2030-01-31T09:00:00Z."
        ) from None
