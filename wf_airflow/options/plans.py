"""Compiles a task's workflow. The tasks of a DAG file that have the same one share its plan."""

from __future__ import annotations

import inspect
import os
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from wf_core import Workflow
from wf_core.platform import InvalidWorkflowError, Plan, compile_plan, read_workflow

# Each with all that it was made from.
_RECENT: Final = deque[tuple[object, Plan]](maxlen=8)


def document_of(given: Any, folder: Path) -> Any:
    if not isinstance(given, str | os.PathLike):
        if inspect.isfunction(given):
            raise InvalidWorkflowError(f"{given.__name__} is a function. Mark it @wf.workflow.")
        return given
    workflow, report = read_workflow(folder / given)
    if workflow is None or not report.ok:
        raise report.as_error()
    return workflow


def plan_of(given: Any, folder: Path, handlers: Any, reducers: Any, subgraphs: Any) -> Plan:
    content = None if subgraphs else _content_of(given, folder)
    named = dict(handlers) if isinstance(handlers, Mapping) else dict(enumerate(handlers))
    # A plan keeps only some of these alive, so the objects are kept here beside their ids.
    parts = [(name, id(each), each) for name, each in (*named.items(), *(reducers or {}).items())]
    made_from = content, parts
    plan = next((plan for earlier, plan in _RECENT if earlier == made_from), None)
    if plan is None:
        plan = compile_plan(document_of(given, folder), handlers, reducers, subgraphs)
        if content is not None:
            _RECENT.append((made_from, plan))
    return plan


def _content_of(given: Any, folder: Path) -> object:
    """What is equal only for the same document, unchanged. None if that is not known."""
    if isinstance(given, Workflow):
        return id(given), given, repr(given.model_dump(warnings=False))
    path = folder / given if isinstance(given, str | os.PathLike) else None
    if path is not None and path.is_file() and path.stat().st_size < 1_000_000:
        return path, path.read_bytes()
    return None
