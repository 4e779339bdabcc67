"""Traces what an item of a body's loop has returned."""

from __future__ import annotations

from typing import Any
from zlib import crc32

from wf_core.bodies.body import Body
from wf_core.bodies.results import VALUE
from wf_core.bodies.stored_items import StoredItem
from wf_core.compiler.plan import Step
from wf_core.compiler.redaction import Hidden
from wf_core.errors import RuleError
from wf_core.journal.trace import RESULT, shown
from wf_core.values import Json
from wf_core.values.conversion import ANY_STORABLE, Conversion
from wf_core.values.notes import SCALARS


def trace_result(body: Body, step: Step, result: Any, stored: StoredItem | None) -> None:
    """`stored` is the result's stored form, if its loop has made that."""
    context, frame = body.host.context, body.frame
    row = context.row(f"{frame.id}:=", frame, step, None, context.now)
    row.step_type = RESULT
    if stored is None:
        row.output = shown(*_as_json(body, result))
    elif stored.hidden or type(result) not in SCALARS:
        hidden = tuple((VALUE, *path) for path in stored.hidden)
        row.output = shown({VALUE: stored.as_json()}, hidden)
    else:
        row.output = stored.output
    row.mark = crc32(row.output, crc32(frame.item_digest + frame.salt)) or 1
    earlier = context.traced.get(row.key)
    if earlier != row.mark:
        context.stats.has_revised_result |= earlier is not None
        context.log.append(row)


def _as_json(body: Body, result: Any) -> tuple[Json, Hidden]:
    """A list's item may return any object. One that has no JSON form is shown as its class."""
    whole = {VALUE: result}
    if type(result) in (int, bool) and not body.hiding.has_texts:
        return whole, ()
    try:
        converted: Json = Conversion(ANY_STORABLE).run(whole, "result")
    except RuleError:
        return {VALUE: f"({type(result).__name__})"}, ()
    return converted, body.hiding.hidden_in(whole, converted)
