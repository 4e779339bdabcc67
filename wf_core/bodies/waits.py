"""A body's wait."""

from __future__ import annotations

from collections.abc import Coroutine
from datetime import UTC, datetime
from typing import Any

from wf_core.bodies.body import Await, Body
from wf_core.bodies.scope import Line
from wf_core.compiler.plan import Link
from wf_core.journal.keys import digest_of
from wf_core.machine import waits
from wf_core.machine.effects import Steps
from wf_core.machine.frames import Frame
from wf_core.machine.limits import require_amount
from wf_core.values import encode, seconds_of


def wait(body: Body, line: Line, duration: Any, until: Any) -> Coroutine[Any, Any, None]:
    try:
        if (duration is None) == (until is None):
            raise ValueError("give it either seconds or until=.")
        if until is None:
            require_amount("seconds", seconds_of(duration))
        elif not isinstance(until, datetime):
            raise ValueError(f"until is a {type(until).__name__}. Give a datetime.")
    except ValueError as error:
        raise body.host.mistake(line, f"wf.wait cannot wait so: {error}") from None
    awaited = Await(body.steps.plain("wait", "wait"), line)
    due = None if until is None else until.replace(tzinfo=until.tzinfo or UTC).timestamp()
    return body.expect(awaited, _run(body, awaited, float(seconds_of(duration or 0)), due))


async def _run(body: Body, awaited: Await, seconds: float, until: float | None) -> None:
    # Its length is not in its key, so a wait with random jitter is the same wait on a resume.
    await body.begin(awaited, "+wait" if until is None else f"+wait@{digest_of(encode(until))}")
    frame = body.frame_for(awaited)
    await body.perform(awaited, frame, _steps(body, awaited, frame, seconds, until), is_long=True)
    body.host.context.stats.visits[awaited.step] += 1


def _steps(
    body: Body, awaited: Await, frame: Frame, seconds: float, until: float | None
) -> Steps[None]:
    context, digest = body.host.context, digest_of(frame.item_digest)
    records = context.journal.recall(awaited.key, digest)
    started = yield from waits.wait_as_recorded(
        context, frame, awaited.key, digest, records, seconds, until
    )
    context.trace_once(
        context.row(awaited.key, frame, awaited.step, Link("done", None), started), frame
    )
