"""`wf forget`: takes items out of one stored run, and out of the cache."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Final

from wf_core.cli.inspecting import stored_run
from wf_core.database.settings import DatabaseSettings
from wf_core.errors import StoreError
from wf_core.forgetting.carrying_out import (
    checked_keys,
    described,
    forget_in,
    needs_writing,
    remove_entries,
)
from wf_core.forgetting.consent import agrees
from wf_core.forgetting.plan import ForgetPlan
from wf_core.runtime.api import stores_in
from wf_core.storage.background import HEARTBEAT_SECONDS
from wf_core.storage.reader import StoredRun
from wf_core.storage.stores import open_store

_SILENCE_SECONDS: Final = 3 * HEARTBEAT_SECONDS


def forget(keys: list[str], where: str, database: str | None, *, is_agreed: bool) -> None:
    run = stored_run(where)
    _require_not_running(run)
    plan = ForgetPlan([run], checked_keys(keys))
    has_work = needs_writing(run, plan)
    lines = [*(["No item has any of these keys."] if plan.is_empty else []), *described(plan)]
    if not agrees(lines, (), has_work=has_work, is_agreed=is_agreed):
        return
    remove_entries(
        [plan], DatabaseSettings.of("--database", database).for_command(), run.stores.privacy
    )
    _require_not_running(stored_run(where))
    forget_in(replace(run, stores=stores_in(open_store(where)).claim()), plan)
    print("They are forgotten.")


def _require_not_running(run: StoredRun) -> None:
    """A process that has the run writes its head every few seconds."""
    head = run.head
    silent_at = min(head.updated_at, time.time()) + _SILENCE_SECONDS
    while head.next_name is not None and time.time() < silent_at:
        time.sleep(0.2)
        if run.stores.reopen().head.sequence != head.sequence:
            raise StoreError(f"{run.stores} is running. Stop it or let it end, and try again.")
