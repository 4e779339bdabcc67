"""Traces what an item of a body's loop has returned."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any
from zlib import crc32

from pydantic import BaseModel

from wf_core.bodies.body import Body
from wf_core.bodies.results import VALUE
from wf_core.bodies.stored_items import StoredItem
from wf_core.compiler.plan import Step
from wf_core.compiler.redaction import Hidden
from wf_core.journal.trace import RESULT, shown
from wf_core.values import Json
from wf_core.values.annotations import fields_of, is_record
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
        context.trace(row, frame)


def _as_json(body: Body, result: Any) -> tuple[Json, Hidden]:
    """A list's item may return any object. One that has no JSON form is shown as its class."""
    whole, by_class = {VALUE: result}, {VALUE: f"({type(result).__name__})"}
    try:
        if _holds_iterator(result):
            return by_class, ()
        conversion = Conversion(ANY_STORABLE)
        converted: Json = conversion.run(whole, "result")
    except Exception:  # A model's own code may raise, and showing a result must not fail its item.
        return by_class, ()
    if conversion.was_json:
        return converted, ()
    return converted, body.hiding.learn(whole, converted)


def _holds_iterator(value: Any) -> bool:
    """Pydantic would use such a member up as it converts it."""
    if type(value) in SCALARS:
        return False
    if isinstance(value, BaseModel):
        members: Collection[Any] = [member for _, member in value]
    elif is_record(value):
        members = [getattr(value, field.name, None) for field in fields_of(type(value))]
    elif isinstance(value, Mapping):
        members = value.values()
    elif isinstance(value, list | tuple | Set | deque):
        members = value
    else:
        return isinstance(value, Iterator)
    return not SCALARS.issuperset(map(type, members)) and any(map(_holds_iterator, members))
