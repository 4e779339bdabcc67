"""How a run stands, as its task's tab says it. A stored head alone may be out of date."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Final

from wf_airflow.server.database import state_of, task_state
from wf_airflow.server.runs import TaskRun
from wf_airflow.state.actions import read_actions
from wf_airflow.state.address import ENDED_STATES, Address
from wf_core import RunStatus

_ABOUT_TO_RUN: Final = (None, "scheduled", "queued", "restarting")
_FAILED: Final = ("failed", "upstream_failed")
# A running task writes its head every two seconds, or as often as a slow store lets it.
_SILENT_SECONDS: Final = 30.0
_ACTIONS: Final = {
    "retry_failed": "retries the failed items",
    "restart_items": "restarts the chosen items",
    "start_over": "starts the run over",
    "run_all": "runs all the items",
    "keep_results": "goes on with the old results",
    "pay_again": "goes on, and pays for new results",
    "max_cost": "goes on with the higher max_cost",
}


@dataclass(frozen=True)
class Standing:
    """`successor` is the task in which the run goes on, if it has left this one."""

    status: str
    may_change: bool
    # What the next try will do.
    action: str | None = None
    successor: Address | None = None
    successor_run: TaskRun | None = None
    # For how many seconds a running task has saved nothing, if that is unusually long.
    silent_for: float | None = None


def standing_of(run: TaskRun) -> Standing:
    state = task_state(run.session, run.address)
    own = _own_standing(run, state)
    name = run.record.settings.successor
    if name is None or state not in ENDED_STATES or "output" in run.head.attachments:
        return own
    later = run.successor()
    if later is not None and later.head.updated_at > run.head.updated_at:
        theirs = _own_standing(later, task_state(run.session, later.address))
        return Standing(theirs.status, theirs.may_change, theirs.action, later.address, later)
    if state != "success":
        return own
    is_mapped_too = run.record.settings.hands_over
    address = run.address.beside(name, run.address.map_index if is_mapped_too else -1)
    state = task_state(run.session, address)
    status = "failed" if state in _FAILED else "waiting"
    return Standing(status, state not in ENDED_STATES, None, address)


def _own_standing(run: TaskRun, state: str | None) -> Standing:
    if state in _ABOUT_TO_RUN:
        pending = read_actions(state_of(run.session, run.address))
        return Standing("queued", True, _ACTIONS.get(pending[-1].action) if pending else None)
    if state == "running":
        return Standing("running", True, silent_for=_silence_of(run))
    if run.head.status == RunStatus.FAILED or state in _FAILED:
        status = "failed"
    elif run.head.status == RunStatus.COMPLETED:
        status = "completed"
    else:
        status = "sampled" if run.head.forecast else "waiting"
    return Standing(status, state not in ENDED_STATES)


def _silence_of(run: TaskRun) -> float | None:
    """A task cannot store the news that its store is down. Only the age of its head shows that."""
    seconds = time.time() - run.head.updated_at
    return seconds if run.head.status == RunStatus.RUNNING and seconds > _SILENT_SECONDS else None
