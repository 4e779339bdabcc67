"""Documents that the builder of version 0.1 made, and that people then saved as JSON.

The builder knew two things that the JSON does not say. This module works them out again, so that a
run which the builder began goes on from the saved document with no call repeated.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Final
from zoneinfo import ZoneInfo, available_timezones

from wf_core.handlers.marks import Handler
from wf_core.models.steps import NodeUse
from wf_core.models.workflow import Workflow
from wf_core.values import Json
from wf_core.values.notes import Notes

_TIME_WITH_OFFSET: Final = re.compile(r'"(\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d)"')


def is_built_call(workflow: Workflow, step: NodeUse, handler: Handler) -> bool:
    """Whether the builder wrote this step. Its whole output then stands for the handler's result.

    In other documents, a result that is no object and has no hint is `{"value": …}`.
    """
    bindings = [(binding.source, binding.target) for binding in step.output]
    return bindings == [(".", f"state.{step.id}")] and handler.definition in workflow.node_defs


def fixed_times_in(workflow: Workflow) -> frozenset[str]:
    """The times with an offset in a document that the builder may have made."""
    text = workflow.model_dump_json() if workflow.node_defs else ""
    return frozenset(_TIME_WITH_OFFSET.findall(text))


def notes_with_lost_zones(fixed: frozenset[str], payload: Json, notes: Notes) -> Iterator[Notes]:
    """The notes that a payload may have had, when its `fixed` times still knew their zone.

    JSON keeps a time's offset, but not the name of its zone, which is a part of a call's digest.
    """
    times = dict(_times_in(payload, (), fixed))
    for zone in _zones_of(frozenset(times.values())) if times else ():
        yield [*notes, *((list(path), {"is": "datetime", "zone": zone}) for path in times)]


def _times_in(
    value: Any, path: tuple[str | int, ...], fixed: frozenset[str]
) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if type(value) is str and value in fixed:
        yield path, value
    elif isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _times_in(member, (*path, key), fixed)


@functools.lru_cache(maxsize=64)
def _zones_of(texts: frozenset[str]) -> list[str]:
    """The zones in which each of these times has the offset that it is written with."""
    try:
        times = [datetime.fromisoformat(text) for text in texts]
        return [
            name
            for name in sorted(available_timezones())
            if all(at.astimezone(ZoneInfo(name)).utcoffset() == at.utcoffset() for at in times)
        ]
    except (ValueError, OverflowError):  # The text only looks like a time.
        return []
