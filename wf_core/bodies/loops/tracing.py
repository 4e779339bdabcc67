"""Traces what an item of a body's loop has returned."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any
from zlib import crc32

from msgspec import Raw
from pydantic import BaseModel

from wf_core.bodies.body import Body
from wf_core.bodies.loops.items import StoredItem
from wf_core.bodies.results import VALUE
from wf_core.journal.trace import NO_DIGEST, RESULT, digest_of_value, shown
from wf_core.machine.frames import Step
from wf_core.values import Json, copy_json, encode, unpack
from wf_core.values.annotations import fields_of, is_record
from wf_core.values.conversion import ANY_STORABLE, Conversion, are_simple
from wf_core.values.exact import SECRETS, exact_form
from wf_core.values.files import ENCODED_MARK, MARK, found_in, shown_files
from wf_core.values.hidden import Hidden
from wf_core.values.notes import SCALARS


def trace_result(body: Body, step: Step, result: Any, stored: StoredItem | None) -> None:
    """`stored` is the result's stored form, if its loop has made that."""
    context, frame = body.context, body.frame
    row = context.row(f"{frame.id}:=", frame, step, None, context.now)
    row.step_type = RESULT
    found: tuple[Json, Hidden] | None = None
    if stored is None and are_simple((result,)):
        row.output = Raw(encode({VALUE: result}))
    elif stored is None and (found := _as_json(body, result)) is None:
        row.output, row.whole = Raw(encode({VALUE: f"({type(result).__name__})"})), NO_DIGEST
    elif stored is not None and (stored.hidden or type(result) not in SCALARS):
        found = {VALUE: stored.as_json()}, tuple((VALUE, *path) for path in stored.hidden)
    elif stored is not None:
        row.output = stored.output
    if found is not None:
        row.output = shown(*found)
    has_files = bool(body.looks) and ENCODED_MARK in bytes(row.output)
    if not row.whole and (frame.hiding.has_texts or has_files or (found and found[1])):
        row.whole = _digest_of_whole(
            body, result, (found[0] if found else unpack(row.output))[VALUE]
        )
    row.mark = crc32(row.output, crc32(frame.item_digest + frame.salt)) or 1
    earlier = context.traced.get(row.key)
    if earlier != row.mark:
        context.stats.has_revised_result |= earlier is not None
        context.trace(row, frame)


def _digest_of_whole(body: Body, result: Any, value: Any) -> str:
    """Its JSON has stars for a secret, and no checksum for a file that the body was given."""
    checksums = {look.seen._url: look.seen._checksum for look in body.looks.values() if look.seen}
    value = copy_json(value)
    for file in shown_files(value):
        file[MARK] = file[MARK] or checksums.get(file["url"], "")
    secrets = [exact_form(each)["data"] for kind in SECRETS for each in found_in(result, kind)]
    return digest_of_value([value, secrets] if secrets else value)


def _as_json(body: Body, result: Any) -> tuple[Json, Hidden] | None:
    """A list's item may return any object. None for one that has no JSON form."""
    whole = {VALUE: result}
    try:
        if _holds_iterator(result):
            return None
        conversion = Conversion(ANY_STORABLE)
        converted: Json = conversion.run(whole, "result")
    except Exception:  # A model's own code may raise, and showing a result must not fail its item.
        return None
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
