"""What the API server does so that a task keeps its run through a Clear, where Airflow would not.

A worker can read only its current state store and the current tries' XComs. What a Clear has put
out of its reach, it asks the server for. Its only way to do that is to read a key of its state
store, so the server answers the keys that start with `REQUEST` itself.
"""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

from sqlalchemy.orm import Session

from wf_airflow.server.database import address_of, find_task_instance
from wf_airflow.server.runs import find_run
from wf_airflow.state.address import Address
from wf_airflow.state.supervisor import REQUEST
from wf_airflow.versions import Airflow34, installed
from wf_core.platform import StoreError


@functools.cache
def install() -> None:
    if isinstance(installed, Airflow34):
        installed.spare_our_state_on_clear()
        installed.serve_keys(REQUEST, functools.partial(_reply, installed))


def _reply(airflow: Airflow34, session: Session, row: Any, request: str) -> list[Any]:
    """The reply is in a list, as a missing key reads as None."""
    address = address_of(session, row)
    match request.split(":", 2):
        case ["restore"]:
            _restore(airflow, session, address)
            return [True]
        case ["successor"]:
            return [_has_successor_delivered(session, address)]
        case ["state", map_index, task_id] if map_index.removeprefix("-").isdecimal():
            row = find_task_instance(session, address.beside(task_id, int(map_index[:9])))
            return [row.state if row else "removed"]
    return []


def _restore(airflow: Airflow34, session: Session, address: Address) -> None:
    """Bring back the task's state, and the XComs in which a holder keeps its run."""
    airflow.move_state_to_current_try(session, address)
    with suppress(StoreError):  # The task will meet the same damage, and report it.
        run = find_run(session, address)
        location = run and run.record.settings.location
        if location and location.holder:
            holder = location.keeper(address)
            airflow.move_xcoms_to_current_try(session, holder, location.prefix)


def _has_successor_delivered(session: Session, address: Address) -> bool:
    with suppress(StoreError):
        run = find_run(session, address)
        successor = run and run.successor()
        return bool(successor and successor.record.shared.delivered)
    return False
