"""Answers and actions in Airflow's audit log. An entry is stored with what it records, or not."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Final

from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.server.database import task_instance
from wf_airflow.state.address import Address

# On MySQL, an entry's `extra` holds 64 KB.
_MAX_EXTRA_CHARACTERS: Final = 30_000


def record(
    session: Session, event: str, address: Address, user: str, **listed: Sequence[Any]
) -> None:
    """Add an entry to the audit log.

    What is listed goes into the entry's `extra`. A long list takes several entries.
    """
    extras: list[dict[str, list[Any]]] = [{}]
    size = 0
    for name, members in listed.items():
        for member in members:
            if size > _MAX_EXTRA_CHARACTERS:
                extras.append({})
                size = 0
            extras[-1].setdefault(name, []).append(member)
            size += len(json.dumps(member))
    # Only its row tells Airflow which iteration an entry is about.
    where: dict[str, Any] = {**address.ids, "task_instance_id": task_instance(session, address).id}
    for extra in extras:
        text = json.dumps(extra) if extra else None
        session.add(compat.Log(f"wf_{event}", owner=user, extra=text, **where))
