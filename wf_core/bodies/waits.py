"""A body's wait. It is known by its length or its end.

That may differ on each resume, as with random jitter or `now + delay`, and the wait would then
never end. So a wait with no record goes on with an unused one that the same line of code began.
"""

from __future__ import annotations

import linecache
import time
from collections.abc import Coroutine
from datetime import UTC, datetime
from typing import Any, Final

from wf_core.bodies.awaits import Await
from wf_core.bodies.body import Body
from wf_core.bodies.scope import Line
from wf_core.compiler.plan import Link
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Timed
from wf_core.machine.effects import Steps, Turn, perform
from wf_core.machine.frames import Frame
from wf_core.machine.limits import require_amount
from wf_core.machine.waits import sleep_until
from wf_core.values import encode, seconds_of

_SAME_LENGTH_SECONDS: Final = 0.25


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
    await body.begin(awaited, f"+wait@{digest_of(encode([seconds, until]))}")
    if body.may_hold_back:
        await body.hold_back(awaited, has_ended=awaited.key in body.host.context.traced)
    frame = body.frame_for(awaited)
    await body.perform(awaited, frame, _steps(body, awaited, frame, seconds, until), is_long=True)
    body.host.context.stats.visits[awaited.step] += 1


def _steps(
    body: Body, awaited: Await, frame: Frame, seconds: float, until: float | None
) -> Steps[None]:
    context, key, digest = body.host.context, awaited.key, digest_of(frame.item_digest)
    code = digest_of(linecache.getline(*awaited.line).strip().encode())
    length = seconds if until is None else until - time.time()

    def is_same_wait(earlier: Timed) -> bool:
        # Another fixed time is another wait, and a time as far ahead as before is `now + delay`.
        is_as_long = until is None or abs(earlier.seconds - length) < _SAME_LENGTH_SECONDS
        return earlier.code == code and earlier.digest == digest and is_as_long

    records = context.journal.recall(key, digest)
    if not records and context.journal.has_records:
        key = body.host.repeats.similar_wait(key, is_same_wait) or key
        records = context.journal.recall(key, digest)
    timed = records[-1] if records else None
    if not isinstance(timed, Timed):
        yield from perform(Turn(frame))
        due = context.now + seconds if until is None else until
        timed = Timed(key, digest, due, frame.item_labels, length, code)
        context.log.append(timed)
    yield from sleep_until(context, frame, timed.due)
    started = min(timed.due - timed.seconds, context.now)
    context.trace_once(context.row(key, frame, awaited.step, Link("done", None), started), frame)
