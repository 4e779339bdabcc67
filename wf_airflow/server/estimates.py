"""What Start over and Restart items would cost, for the person who is about to confirm one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy.orm import Session

from wf_airflow.server import clearing
from wf_airflow.server.actions import current_run, decisions_of, first_task, frames_of
from wf_airflow.server.runs import UnreadableError, find_run, require_run, retry_read
from wf_airflow.state.address import Address
from wf_core import RunStatus
from wf_core.platform import DamagedError, Head, amount


@dataclass(frozen=True)
class Estimate:
    """`cost` is None where it is not known. `detail` says it in words."""

    cost: float | None
    detail: str


def cost_to_start_over(session: Session, address: Address) -> Estimate:
    """A start over bypasses the cache, so it pays for what the cache has saved too."""
    try:
        run_id = require_run(session, address).head.run_id
    except DamagedError:
        return Estimate(None, "The cost is not known, as the run is damaged.")
    heads = list(_heads_from(session, first_task(session, address)))
    own = [head for head in heads if head.run_id == run_id]
    cost = sum(head.own_cost + head.own_saved for head in own)
    later = sum(head.own_cost for head in heads if head.run_id != run_id)
    if any(head.progress.unpriced for head in heads):
        return _without_price(cost + later)
    detail = _in_words(cost)
    if cost and any(head.status != RunStatus.COMPLETED for head in own):
        detail += " That is for the work that has been done so far."
    if any(head.forecast for head in own) and not decisions_of(session, address)[0]:
        detail += " Only the sample runs again."
    cap = require_run(session, address).record.settings.max_cost
    if cap is not None and cost > cap:
        detail += f" The run stops earlier, at its max_cost of {amount(cap)}."
    if any(head.own_saved for head in own):
        detail += " It includes what the cache saved, and is less if many calls are equal."
    if later:
        detail += f" The workflow tasks after it start over too, for about {amount(later)} more."
    return Estimate(cost + later, detail)


def cost_to_restart(session: Session, address: Address, items: Sequence[str]) -> Estimate:
    def read() -> tuple[float, int]:
        run = current_run(session, address)
        return run.trace().cost_of(set(frames_of(run, items)))

    try:
        cost, unpriced = retry_read(read)
    except UnreadableError:
        return Estimate(None, "The cost is not known, as the trace cannot be read here.")
    return _without_price(cost) if unpriced else Estimate(cost, _in_words(cost))


def _heads_from(session: Session, first: Address) -> Iterator[Head]:
    """The heads of this task, and of those that are cleared with it."""
    for address in clearing.with_downstream(session, [first]):
        with suppress(DamagedError):
            run = find_run(session, address)
            if run is not None and run.address == address:
                yield run.head


def _without_price(known: float) -> Estimate:
    return Estimate(None, f"The cost is {amount(known, 1)}, as some replies had no known price.")


def _in_words(cost: float) -> str:
    if not cost:
        return "No cost was recorded for these calls."
    return f"This will cost about {amount(cost)}, going by what these calls cost last time."
