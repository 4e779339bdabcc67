"""What a try does with the run that it finds, after a retry, a Clear, a wake or an action.

`decide` is a pure function. `opening.py` gathers its facts, and `docs/resuming.md` has the same
rules for users.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from wf_airflow.state.actions import PendingAction
from wf_core.platform import RETRY_FAILED, Forgot, Restarted, retry_of


@dataclass(frozen=True, kw_only=True)
class Facts:
    """All that the decision depends on."""

    # What the task's store holds.
    found: Literal["nothing", "damaged", "completed", "unfinished"]
    has_failed_items: bool = False
    has_output: bool = False
    # Whether a try of this task has returned that output.
    is_delivered: bool = False
    # Whether the sensor or merge task that took the run over has completed it.
    successor_has_completed: bool = False
    is_from_deleted_dag_run: bool = False
    xcoms_were_wiped: bool = False
    store_has_changed: bool = False

    # What has happened since the last try.
    actions: Sequence[PendingAction] = ()
    was_cleared: bool = False
    upstream_has_new_run: bool = False

    # The task.
    has_upstream_runs: bool = False
    is_plan_or_shard: bool = False
    on_clear: Literal["restart", "resume"] = "restart"
    fail_if_items_failed: bool = False


class Verdict(Enum):
    START_NEW = auto()
    # Start again under the old run's id, so that calls keep their idempotency keys.
    START_WITH_SAME_KEYS = auto()
    RESUME = auto()
    RETURN_OUTPUT = auto()
    REFUSE_DAMAGED = auto()
    REFUSE_CHANGED_STORE = auto()


@dataclass(frozen=True)
class Decision:
    """`reason` says why an existing run is replaced. `resets` says what a resume makes again."""

    verdict: Verdict
    reason: str | None = None
    resets: Sequence[Forgot | Restarted] = ()


def decide(facts: Facts) -> Decision:
    if facts.found == "nothing":
        return Decision(Verdict.START_NEW)
    if any(pending.action == "start_over" for pending in facts.actions):
        return Decision(Verdict.START_NEW, "a start over was asked for")
    if facts.found == "damaged":
        return Decision(Verdict.REFUSE_DAMAGED)
    if facts.upstream_has_new_run:
        return Decision(Verdict.START_NEW, "the task whose run it carries on has started one")
    if facts.is_from_deleted_dag_run:
        reason = "the store holds the run of a deleted DAG run with this id"
        return Decision(Verdict.START_NEW, reason)

    is_finished = _is_finished(facts)
    restarts_on_clear = facts.on_clear == "restart" and not facts.has_upstream_runs
    if is_finished and facts.was_cleared and restarts_on_clear:
        return Decision(Verdict.START_NEW, "the task was cleared after its run had completed")
    if facts.xcoms_were_wiped:
        reason = "its calls are made again, with the same idempotency keys"
        return Decision(Verdict.START_WITH_SAME_KEYS, reason)
    if facts.store_has_changed:
        return Decision(Verdict.REFUSE_CHANGED_STORE)
    if is_finished and not facts.was_cleared and facts.has_output:
        return Decision(Verdict.RETURN_OUTPUT)
    return Decision(Verdict.RESUME, resets=_resets(facts))


def _is_finished(facts: Facts) -> bool:
    """Whether the run's output has been returned, and nobody has asked for more since."""
    if facts.actions:
        return False
    if facts.found == "completed" and not facts.is_plan_or_shard:
        return facts.is_delivered
    return facts.successor_has_completed


def _resets(facts: Facts) -> list[Forgot | Restarted]:
    resets: list[Forgot | Restarted] = []
    for pending in facts.actions:
        if pending.action == "retry_failed":
            resets += retry_of(pending.frames, pending.id) if pending.frames else [RETRY_FAILED]
        elif pending.action == "restart_items":
            resets.append(Restarted(pending.frames, pending.id))
    has_failed_items = facts.found == "completed" and facts.has_failed_items
    failed_the_task = facts.fail_if_items_failed and not facts.is_delivered
    has_chosen = any(each.action == "retry_failed" and each.frames for each in facts.actions)
    if has_failed_items and failed_the_task and not facts.is_plan_or_shard and not has_chosen:
        resets.append(RETRY_FAILED)
    return resets
