"""Carries a plan out, in an order that lets a kill leave every run whole.

The cache goes first, as only the run knows which entries are the items'. Then each run takes three
steps: it is taken over, it is written anew and committed, and its old blobs are removed.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Final

from wf_core.database.settings import DatabaseSettings
from wf_core.errors import StoreError, WorkflowExecutionError
from wf_core.forgetting.plan import ForgetPlan
from wf_core.forgetting.rewriting import Rewriting, mark_forgotten
from wf_core.journal.forgotten import is_forgotten
from wf_core.journal.progress import RunStatus
from wf_core.journal.records import Uncached
from wf_core.storage.privacy import Privacy
from wf_core.storage.reader import StoredRun
from wf_core.storage.writer import RunWriter

MAX_KEYS: Final = 1000


def checked_keys(keys: Sequence[str]) -> list[str]:
    if len(keys) > MAX_KEYS:
        raise WorkflowExecutionError(
            f"These are over {MAX_KEYS:,} keys. Give them in several turns."
        )
    if not all(keys):
        raise WorkflowExecutionError("A key is empty. Give each as its items have it.")
    return list(dict.fromkeys(keys))


def needs_writing(run: StoredRun, plan: ForgetPlan) -> bool:
    """Even a run without the items may come to them later, or may be left over from a kill."""
    head = run.head
    if plan.is_empty and _is_marked(run, plan):
        return head.next_name is not None or any(
            run.stores.store_of(n).read(n) for n in head.garbage
        )
    return not plan.is_empty or any(each.head.status != RunStatus.COMPLETED for each in plan.runs)


def _is_marked(run: StoredRun, plan: ForgetPlan) -> bool:
    return all(is_forgotten(run.head.forgotten, label) for label in plan.labels)


def described(plan: ForgetPlan) -> Iterator[str]:
    """What a person is told of one run before they agree."""
    if not plan.is_empty:
        counts = {
            "items": plan.count,
            "questions": len(plan.questions),
            "cache entries": len(plan.cached) + len(plan.old_entries),
        }
        yield f"To remove: {', '.join(f'{name}: {count:,}' for name, count in counts.items())}."
    if plan.dropped:
        names = sorted(
            {key.rpartition(":")[2].partition("@")[0].lstrip("?") for key in plan.dropped}
        )
        yield (
            f"Also what {', '.join(names)} gave for them, outside the items. If the run goes on, "
            "that is done again without them."
        )
    yield from (f"Not searched: {each}." for each in plan.unsearched())
    yield from (f"Out of reach: {each}." for each in plan.out_of_reach())


def remove_entries(
    plans: Sequence[ForgetPlan], settings: DatabaseSettings, privacy: Privacy
) -> None:
    from wf_core.database.cache import Cache
    from wf_core.database.connection import Database

    now = time.time()
    removals = [Uncached("", *name, "", now) for plan in plans for name in plan.cached]
    removals += [Uncached("", scope, "", key, now) for p in plans for scope, key in p.old_entries]
    if not removals:
        return
    with Database(settings) as database:
        if not database.exists:
            raise StoreError(
                f"These items have used a cache, and there is none at {database}. Name it with "
                f"{settings.setting}. If it is gone, make an empty file there."
            )
        cache = Cache(database, privacy, "", (), refreshes=False)
        for removal in removals:
            cache.remove(removal)
        database.wipe_free_space()


def forget_in(
    run: StoredRun,
    plan: ForgetPlan,
    step: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """`run` is as the plan has read it. A platform keeps other writers out during each `step`."""

    def require_as(run_now: StoredRun) -> None:
        stored = run.stores.reopen().head
        if (stored.epoch, stored.sequence) != (run_now.head.epoch, run_now.head.sequence):
            raise StoreError(f"{run.stores} has gone on meanwhile. Run this command again.")

    with step():
        require_as(run)
        writer = RunWriter(run.stores.reopen())
    with step():
        require_as(writer.run)
        if not _is_marked(run, plan) or not plan.is_empty:
            mark_forgotten(writer, plan)
        if not plan.is_empty:
            Rewriting(writer, plan).run()
        writer.commit()
    with step():
        require_as(writer.run)
        writer.clean_up()
