"""Retrying failed items, restarting items and starting over: an intent is stored, then a Clear."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.orm import Session

from wf_airflow import internals
from wf_airflow.address import Address
from wf_airflow.server.database import RefusedError, lock, state_of, task_instance
from wf_airflow.server.runs import TaskRun, UnreadableError, find_run, require_run, steadily
from wf_airflow.stores.record import Intent, read_intents, write_intents
from wf_core.errors import StoreError
from wf_core.machine.frames import ROOT
from wf_core.plan.steps import escape
from wf_core.storage.browsing import Filter
from wf_core.storage.format import HEAD_SLOTS, RunStatus
from wf_core.storage.stores import RunStore
from wf_core.storage.summary import Outline


def retry_failed(session: Session, address: Address) -> str:
    run = _current(session, address)
    if not (count := run.head.progress.failures):
        raise RefusedError(409, f"{run.address} has no failed items, so there is nothing to retry.")
    # A merge makes no call while one of its shards has failed.
    bases = (find_run(session, base.owner(address)) for base in run.record.bases)
    failed = [base for base in bases if base and base.head.status == RunStatus.FAILED]
    for chosen in (run, *failed):
        _clear_with(session, chosen.address, Intent(uuid.uuid4().hex, "retry_failed"))
    return f"The failed items of {run.address} will be tried again: {count:,} in all."


def restart_items(session: Session, address: Address, items: Sequence[str]) -> str:
    """An item is its frame id, or else its index or key in the workflow's one outermost loop."""
    run = _current(session, address)
    frames = steadily(lambda: [_frame_of(_current(session, address), item) for item in items])
    _clear_with(session, run.address, Intent(uuid.uuid4().hex, "restart_items", frames))
    return f"The chosen items of {run.address} will start again: {len(frames):,} in all."


def start_over(session: Session, address: Address) -> str:
    """It begins at the task that began the run. A damaged run can be started over too."""
    with suppress(StoreError):
        run = require_run(session, address)
        address = run.record.bases[0].owner(address) if run.record.bases else run.address
    _clear_with(session, address, Intent(uuid.uuid4().hex, "start_over"))
    return f"{address} will start over, and pay for its calls again."


def _current(session: Session, address: Address) -> TaskRun:
    """The run in the task that has it now: a sensor or a merge, once that has taken it over."""
    run = require_run(session, address)
    return run if run.head.status == RunStatus.FAILED else run.heir() or run


def _frame_of(run: TaskRun, item: str) -> str:
    outline = run.stored.value("graph", list[Outline], [])[:1]
    loops = [step_id for graph in outline for step_id, kind, _ in graph.steps if kind == "foreach"]
    spellings = [f"{ROOT}:{escape(loop)}:{escape(item)}" for loop in loops]
    try:
        trace = run.trace()
    except UnreadableError:
        if item.startswith(f"{ROOT}:"):
            return item
        raise
    found = [
        frame
        for frame in ([item] if item.startswith(f"{ROOT}:") else spellings)
        if any(row.outcome == "loop" for _, row in trace.rows(Filter(key=frame)))
    ]
    if len(found) != 1:
        cause = "is in several loops" if found else "has not been started"
        raise RefusedError(
            422, f'The item "{item}" {cause}. Give its frame id, such as root:each:7.'
        )
    return found[0]


def _clear_with(session: Session, address: Address, intent: Intent) -> None:
    """The tasks downstream are cleared too, as the output that they took will change.

    Unless this is a start over, the workflow tasks among them keep their results.
    """
    lock(session, address)
    dag_run, model = task_instance(session, address).dag_run, internals.TaskInstance
    _add_intent(state_of(session, address), intent)
    dag = internals.DBDagBag(load_op_links=False).get_dag_for_run(dag_run=dag_run, session=session)
    if dag is None or not dag.has_task(address.task_id):
        raise RefusedError(409, f"{address} is no longer in its DAG, so it cannot run again.")
    downstream = dag.get_task(address.task_id).get_flat_relative_ids(upstream=False)
    query = select(model).where(model.dag_id == address.dag_id, model.run_id == address.run_id)
    chosen = [
        ti
        for ti in session.scalars(query.where(model.task_id.in_([address.task_id, *downstream])))
        if Address.of(ti) == address or (ti.task_id in downstream and ti.state is not None)
    ]
    for ti in chosen:
        state = state_of(session, Address.of(ti))
        if intent.action != "start_over" and ti.task_id in downstream and state.read(HEAD_SLOTS[0]):
            _add_intent(state, Intent(uuid.uuid4().hex, "resume"))
    internals.clear_task_instances(chosen, session)


def _add_intent(state: RunStore, intent: Intent) -> None:
    write_intents(state, [*read_intents(state), intent])
