"""What people can do to a run, such as start it over. Each stores an action and clears tasks."""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy.orm import Session

from wf_airflow.server import audit, clearing
from wf_airflow.server.database import RefusedError, state_of, task_state
from wf_airflow.server.runs import TaskRun, UnreadableError, find_run, require_run, retry_read
from wf_airflow.state.actions import PendingAction, read_actions, write_actions
from wf_airflow.state.address import Address
from wf_airflow.state.record import TaskRecord
from wf_core import RunStatus, RunStore
from wf_core.platform import (
    HEAD_SLOTS,
    LIST_CHANGED,
    ROOT,
    Filter,
    StoreError,
    amount,
    escape,
    failures_in,
)


def retry_failed(session: Session, address: Address, user: str, items: Sequence[str] = ()) -> str:
    """With `items`, only those of them that have failed are tried again."""
    run = current_run(session, address)
    frames = (
        retry_read(lambda: _failed_among(current_run(session, address), items)) if items else []
    )
    count = len(frames) or run.head.progress.failures
    if not count:
        raise RefusedError(409, f"{run.address} has no failed items, so there is nothing to retry.")
    # A merge makes no call while one of its shards has failed.
    upstream_runs = (
        find_run(session, base.owner(address)) for base in run.record.settings.upstream_runs
    )
    failed = [base for base in upstream_runs if base and base.head.status == RunStatus.FAILED]
    chosen = [each.address for each in (run, *failed)]
    _clear_with(session, chosen, PendingAction(uuid.uuid4().hex, "retry_failed", frames), user)
    which = "chosen" if items else "failed"
    return f"The {which} items of {run.address} will be tried again: {count:,} in all."


def _failed_among(run: TaskRun, items: Sequence[str]) -> list[str]:
    listed = failures_in([*run.upstream_runs(), run.stored], Filter())
    failed = {failure.frame_id for _, failure in listed}
    frames = [frame for frame in dict.fromkeys(frames_of(run, items)) if frame in failed]
    if not frames:
        raise RefusedError(
            409, "None of the chosen items has failed, so there is nothing to retry."
        )
    return frames


def restart_items(session: Session, address: Address, items: Sequence[str], user: str) -> str:
    """Have chosen items run again from their start.

    An item is its frame id, or else its index or key in the workflow's one outermost loop.
    """
    run = current_run(session, address)
    frames = retry_read(lambda: frames_of(current_run(session, address), items))
    _clear_with(
        session, [run.address], PendingAction(uuid.uuid4().hex, "restart_items", frames), user
    )
    return f"The chosen items of {run.address} will start again: {len(frames):,} in all."


def start_over(session: Session, address: Address, user: str, *, uses_cache: bool) -> str:
    """Have the run discarded, and a new one started.

    It begins at the task that began the run. A damaged run can be started over too. The new run
    keeps what people have decided for this one, as its estimate is for the same work.
    """
    runs_all, max_cost = decisions_of(session, address)
    address = first_task(session, address)
    pending = PendingAction(
        uuid.uuid4().hex, "start_over", max_cost=max_cost, uses_cache=uses_cache, runs_all=runs_all
    )
    _clear_with(session, [address], pending, user)
    calls = "the calls that the cache does not have" if uses_cache else "its calls again"
    return f"{address} will start over, and pay for {calls}."


def decisions_of(session: Session, address: Address) -> tuple[bool, float | None]:
    """Whether the run was told to go on after its sample, and the `max_cost` that it was given."""
    decided = []
    with suppress(StoreError):
        own = require_run(session, address)
        for run in filter(None, (own, own.successor())):
            decided += [TaskRecord.of(head).shared for head in (run.head, *run.upstream_heads())]
    caps = (each.raised_max_cost for each in decided if each.raised_max_cost)
    return any(each.runs_all for each in decided), max(caps, default=None)


def run_all(session: Session, address: Address, user: str) -> str:
    run = current_run(session, address)
    if run.head.forecast is None:
        raise RefusedError(409, f"{run.address} has not stopped after a sample.")
    _clear_with(session, [run.address], PendingAction(uuid.uuid4().hex, "run_all"), user)
    return f"{run.address} will run all its items, and reuse the calls of the sample."


def raise_max_cost(session: Session, address: Address, max_cost: float, user: str) -> str:
    """Let a run that `max_cost` has stopped go on, up to a higher cap."""
    run = current_run(session, address)
    if not run.is_stopped_by_max_cost():
        raise RefusedError(409, f"{run.address} has not been stopped by max_cost.")
    least = max(run.record.settings.max_cost or 0, run.head.progress.cost)
    if not least < max_cost < math.inf:
        raise RefusedError(422, f"The run could not go on. Give a max_cost above {amount(least)}.")
    chosen = _with_all_shards(session, run)
    pending = PendingAction(uuid.uuid4().hex, "max_cost", max_cost=max_cost)
    _clear_with(session, [chosen], pending, user)
    return f"{chosen} will go on, until it has spent {amount(max_cost)} in all."


def decide_on_edits(session: Session, address: Address, user: str, *, keeps: bool) -> str:
    """Let a run go on that an edited, cached handler has stopped. It `keeps` results, or pays."""
    run = current_run(session, address)
    edits = [edit for edit in run.edits() if edit.can_keep or not keeps]
    if not edits:
        cause = "has not been stopped by the edit of a cached handler"
        if run.edits():
            cause = "cannot keep its old results, as they cannot be matched to its calls"
        raise RefusedError(409, f"{run.address} {cause}.")
    chosen, codes = _with_all_shards(session, run), [edit.code for edit in edits] if keeps else []
    pending = PendingAction(uuid.uuid4().hex, "keep_results" if keeps else "pay_again", codes=codes)
    _clear_with(session, [chosen], pending, user)
    handlers = ", ".join(dict.fromkeys(f'"{edit.handler}"' for edit in edits))
    what = "keep the old results" if keeps else "pay for new results"
    return f"{chosen} will go on, and {what} of {handlers}. So will later runs of this code."


def _with_all_shards(session: Session, run: TaskRun) -> Address:
    """The task to clear so that a stopped run goes on. Shards take decisions from the plan task."""
    first = require_run(session, first_task(session, run.address))
    return first.address if first.record.shared.shards else run.address


def first_task(session: Session, address: Address) -> Address:
    """The task that began this task's run."""
    with suppress(StoreError):
        run = require_run(session, address)
        upstream_runs = run.record.settings.upstream_runs
        return upstream_runs[0].owner(address) if upstream_runs else run.address
    return address


def current_run(session: Session, address: Address) -> TaskRun:
    """The run in the task that has it now: a sensor or a merge, once that has taken it over."""
    run = require_run(session, address)
    return run if run.head.status == RunStatus.FAILED else run.successor() or run


def frames_of(run: TaskRun, items: Sequence[str]) -> list[str]:
    return [_frame_of(run, item) for item in items]


def _frame_of(run: TaskRun, item: str) -> str:
    outline = run.stored.graph()[:1]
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
    if len(found) == 1 and found[0] != item:
        moved = Filter(key=f"{found[0].rpartition(':')[0]}:{LIST_CHANGED}")
        if any(trace.rows(moved)):
            raise RefusedError(
                422,
                f'The list has changed since the run began, so "{item}" could mean two items. Tick '
                "it on the Workflow tab, or give its frame id, such as root:each:7.",
            )
    if len(found) != 1:
        cause = "is in several loops" if found else "has not been started"
        raise RefusedError(
            422, f'The item "{item}" {cause}. Give its frame id, such as root:each:7.'
        )
    return found[0]


def _clear_with(session: Session, chosen: list[Address], pending: PendingAction, user: str) -> None:
    """Store an action for the chosen tasks, and clear them.

    The tasks downstream are cleared too, as the output that they took will change.

    Unless this is a start over, the workflow tasks among them keep their results. A setup or a
    teardown does not, as it is cleared to have its effect again.
    """
    clearing.lock_for_clear(session, chosen)
    cleared = clearing.with_downstream(session, chosen)
    for address in cleared:
        is_running = task_state(session, address) in ("running", "restarting")
        if is_running and (address in chosen or _is_calling(session, address)):
            raise RefusedError(
                409,
                f"{address} is running, and clearing it would lose its calls in flight. Wait "
                "until it ends or defers, or mark it failed, which lets those calls finish.",
            )
    run_anew = clearing.setups_and_teardowns(session, chosen)
    for address in cleared:
        state = state_of(session, address)
        if address in chosen:
            _add_action(state, pending)
        elif (
            pending.action != "start_over"
            and address.task_id not in run_anew
            and state.read(HEAD_SLOTS[0])
        ):
            _add_action(state, PendingAction(uuid.uuid4().hex, "resume"))
    clearing.clear_with_downstream(session, chosen)
    caps = [pending.max_cost] if pending.max_cost else []
    audit.record(session, pending.action, chosen[0], user, items=pending.frames, max_cost=caps)


def _is_calling(session: Session, address: Address) -> bool:
    """Whether a running task may have calls in flight.

    An ordinary task is not, and nor is a sensor between two pokes.
    """
    with suppress(StoreError):  # A task whose run is damaged makes no call.
        run = find_run(session, address)
        return (
            run is not None and run.address == address and run.head.status != RunStatus.INTERRUPTED
        )
    return False


def _add_action(state: RunStore, pending: PendingAction) -> None:
    write_actions(state, [*read_actions(state), pending])
