"""Tells a later task which items have changed since it last ran, so that it can update a table.

Airflow's "previous run" goes by logical dates, which a manual run lacks and a backfill disorders.
What counts here is the run that the table was last brought to. A Variable remembers that.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

import msgspec
from airflow.sdk import Variable, get_current_context
from msgspec import Struct
from msgspec.structs import replace

from wf_airflow.state.address import Address
from wf_airflow.state.encryption import Encryption
from wf_airflow.state.location import Location
from wf_airflow.state.record import RUN_XCOM, TaskRecord
from wf_airflow.state.supervisor import XComs, task_state
from wf_core import RunStatus, WorkflowExecutionError
from wf_core.platform import (
    Filter,
    Json,
    Runs,
    RunStores,
    StoredRun,
    StoreError,
    compare,
    encode,
    failures_in,
    is_cut,
    parse,
)

log = logging.getLogger(__name__)

_LISTED_AS: Final = {
    "changed": "changed",
    "fixed": "changed",
    "unknown": "changed",
    "new": "new",
    "gone": "gone",
    "failed": "failed",
    "still_failed": "failed",
}


@dataclass(frozen=True)
class Changes:
    """The keys of a loop's items, against the DAG run `since`. With no `key`, they are the items.

    If `since` is None, nothing is known of the table, and every key is new or failed.
    A `failed` item has no result now, and a `changed` one may have had none before.
    """

    since: str | None
    changed: list[Any]
    new: list[Any]
    gone: list[Any]
    failed: list[Any]


class _Stamp(Struct):
    """One state of a workflow's run."""

    dag_run: str
    runs: list[tuple[str, int]]


class _Memory(Struct):
    """The last call has compared `last` with `base`."""

    last: _Stamp
    base: _Stamp | None


def changes(task_id: str, *, loop: str | None = None) -> Changes:
    """What has changed in a workflow task of this DAG run, since the calling task last succeeded.

    `loop` is needed if the workflow has several.
    """
    ti = get_current_context()["ti"]
    own = Address.of(ti)
    source = own.beside(task_id, -1)
    later = _runs_at(source)
    if later[-1].head.status != RunStatus.COMPLETED:
        raise WorkflowExecutionError(f'"{task_id}" has not completed. Put this task after it.')
    names = sorted(later[-1].head.progress.loops)
    if loop not in names and (loop is not None or len(names) > 1):
        raise WorkflowExecutionError(
            f'Say which loop of "{task_id}": give one of {names} as loop=.'
        )
    name = f"wf_changes {own.dag_id} {own.task_id} {own.map_index} {task_id} {loop or ''}".rstrip()
    now = _stamp_of(own.run_id, later)
    base = _base_of(Variable.get(name, default=None), now, ti, own)
    earlier = _still_stored(replace(source, run_id=base.dag_run), base) if base else None
    found: dict[str, list[Any]] = {group: [] for group in ("changed", "new", "gone", "failed")}
    for group, entry in _entries(earlier, later):
        if loop in (None, entry["loop"]):
            found[group].append(entry["key"])
    base = base if earlier else None
    Variable.set(name, encode(_Memory(now, base)).decode(), "Kept by wf_airflow.changes.")
    return Changes(base.dag_run if base else None, **found)


def _base_of(stored: str | None, now: _Stamp, ti: Any, own: Address) -> _Stamp | None:
    """A try that has failed may have changed a part of the table. Only a retry can mend that."""
    if stored is None:
        return None
    memory = parse(stored.encode(), _Memory, "The Variable of wf_airflow.changes")
    if memory.last == now:
        return memory.base
    has_succeeded = task_state(ti.id, replace(own, run_id=memory.last.dag_run)) == "success"
    return memory.last if has_succeeded else None


def _still_stored(task: Address, stamp: _Stamp) -> Runs | None:
    try:
        runs = _runs_at(task)
    except _NoRunError:
        runs = []
    if _stamp_of(task.run_id, runs) == stamp:
        return runs
    log.warning("The run of %s has changed or is gone, so every key counts as new.", task)
    return None


def _entries(earlier: Runs | None, later: Runs) -> Iterator[tuple[str, Json]]:
    failed = {each.frame_id for _, each in failures_in(later, Filter())}
    comparison = compare(earlier or later, later)
    if comparison.has_strays:
        raise WorkflowExecutionError(
            "A run's source has changed between its tries, so its keys are unknown. Start it over."
        )
    for group in _LISTED_AS if earlier else ("same", "unknown", "still_failed"):
        for entry in comparison.entries(earlier or later, later, group):
            if is_cut(entry["frame_id"], entry["key"]):
                raise WorkflowExecutionError(
                    f'The key of "{entry["loop"]}" is hidden. Give the loop one that is traced.'
                )
            has_failed = group != "gone" and entry["frame_id"] in failed
            yield "failed" if has_failed else _LISTED_AS[group] if earlier else "new", entry


def _stamp_of(dag_run: str, runs: Runs) -> _Stamp:
    return _Stamp(dag_run, [(run.head.run_id, run.row_count()) for run in runs])


class _NoRunError(StoreError):
    pass


def _runs_at(task: Address) -> Runs:
    published = XComs(task).get(RUN_XCOM)
    if published is None:
        raise _NoRunError(
            f"{task} has no run. Name a workflow task before this one, not a mapped one."
        )
    run = _open(task, msgspec.convert(published["location"], Location))
    return [*(_open(task, each) for each in TaskRecord.of(run.head).settings.upstream_runs), run]


def _open(near: Address, location: Location) -> StoredRun:
    if location.kind not in ("url", "xcom"):
        raise _NoRunError(
            f'Other tasks cannot read the store of "{location.task_id}". Give it one such as '
            'store="s3://conn@bucket/prefix", or store="xcom".'
        )
    store = location.shared_store(near, XComs, None, is_writer=False)
    run = RunStores(store, store, Encryption()).open()
    if run is None:
        raise _NoRunError(
            f"The run of {near} is not in {store}. Check that this worker reaches it."
        )
    return run
