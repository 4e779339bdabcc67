"""What a task says about its run: in its log, in its `wf_run` XCom and to Airflow's metrics."""

from __future__ import annotations

import logging
import time
from datetime import timedelta
from typing import Final

import msgspec
from airflow.sdk import conf

from wf_airflow import compat
from wf_airflow.options.budget import is_pooled
from wf_airflow.state.address import Address
from wf_airflow.state.location import Location
from wf_airflow.state.record import TaskRecord, TaskSettings
from wf_airflow.state.supervisor import is_state_offloaded
from wf_core.platform import Head, Json, Monitor, Privacy, Progress, amount, name_of_frame

log = logging.getLogger(__name__)

PROGRESS_SECONDS: Final = 5.0
LARGE_RUN_BYTES: Final = 50_000_000
_FAILURES_LOGGED: Final = 5


def wf_run(head: Head, location: Location, status: str | None = None) -> Json:
    return {
        "id": head.run_id,
        "workflow": head.workflow_name,
        "status": status or str(head.status),
        "outcome": head.outcome,
        "store": str(location),
        "location": msgspec.to_builtins(location),
        **msgspec.to_builtins(head.progress),
        **({"outputs": head.outputs} if head.outputs else {}),
        **({"forecast": msgspec.to_builtins(head.forecast)} if head.forecast else {}),
    }


def log_settings(settings: TaskSettings) -> None:
    """Log the task's pool, budget and store, and warn of Airflow settings that cost something."""
    pool = f'Pool "{settings.pool}"' if is_pooled(settings.pool) else "No pool"
    log.info(
        "%s, slots %d, call budget %s. Store: %s.",
        *(pool, settings.pool_slots, settings.budget or "unlimited", settings.location),
    )
    if settings.location.kind != "task_state":
        return
    if is_state_offloaded():
        log.warning(
            "[workers] state_store_backend holds this run's journal and trace, so the Workflow tab "
            "cannot show its trace or failures. An object-storage store avoids that."
        )
    if conf.getboolean("state_store", "clear_on_success", fallback=False):
        log.warning(
            "[state_store] clear_on_success deletes this run when the task succeeds, and with it "
            "its trace and the means to retry failed items. An object-storage store avoids that."
        )


class ProgressReporter:
    """Logs a run's progress and failures as it goes, and sends metrics at the end.

    `counted` is the progress that earlier tries and wakes, and other tasks, have sent already.
    """

    def __init__(
        self,
        monitor: Monitor,
        head: Head,
        record: TaskRecord,
        privacy: Privacy,
        counted: list[Progress],
    ) -> None:
        self._counted = counted
        self._monitor = monitor
        self._head = head
        self._record = record
        self._privacy = privacy
        self._began = self._logged_at = time.monotonic()
        self._at_start = monitor.progress()
        self._failures_seen = len(monitor.failures())
        self._failures_logged = self._tracebacks_seen = 0
        self._has_warned_of_size = False
        self._new_cost_micros = 0
        if self._at_start.calls_reused or self._at_start.calls_changed:
            self._log_reuse("Resuming")

    def update(self) -> None:
        now, progress = time.monotonic(), self._monitor.progress()
        rate = (progress.items_done - self._at_start.items_done) / (now - self._began)
        self._record.gauges.items_per_second = rate
        if now < self._logged_at + PROGRESS_SECONDS:
            return
        self._logged_at = now
        left = (
            timedelta(seconds=round((progress.items - progress.items_done) / rate)) if rate else "?"
        )
        log.info(
            "%d of %d items done, %.1f a second, %d failed, %d questions open, %s left.",
            *(progress.items_done, progress.items, rate),
            *(progress.items_failed, progress.questions, left),
        )
        if progress.projected_cost:
            cost, total = (
                amount(n, progress.unpriced) for n in (progress.cost, progress.projected_cost)
            )
            log.info("It has cost %s so far. The projected total is %s.", cost, total)
        self._head.loops_at_max_outstanding = self._monitor.loops_at_max_outstanding()
        self._log_problems()

    def count_cost(self) -> None:
        """Call this before the last commit, which then says that `close` has sent this cost."""
        shared = self._record.shared
        cost = max(self._monitor.progress().cost - self._head.inherited_cost, shared.cost_counted)
        self._new_cost_micros = round(cost * 1e6) - round(shared.cost_counted * 1e6)
        shared.cost_counted = cost

    def close(self, address: Address) -> None:
        head, progress = self._head, self._head.progress
        self._log_problems()
        self._log_reuse(f"Run {head.status}")
        log.info(
            "%d of %d items done, %d failed, %d questions open, cost %s. Peak calls in flight: %d.",
            *(progress.items_done, progress.items, progress.items_failed, progress.questions),
            *(amount(progress.cost, progress.unpriced), self._record.gauges.peak),
        )
        if progress.cache_hits:
            saved = f", and saved {amount(progress.saved)}" if progress.saved else ""
            log.info("The cache had %d hits%s.", progress.cache_hits, saved)
        tags, stats = {"dag_id": address.dag_id, "task_id": address.task_id}, compat.stats
        for name in ("items_done", "items_failed"):
            before = sum(getattr(counted, name) for counted in self._counted)
            stats.incr(f"wf.{name}", max(getattr(progress, name) - before, 0), tags=tags)
        stats.incr("wf.calls_made", progress.calls_made, tags=tags)
        stats.incr("wf.calls_reused", progress.calls_reused, tags=tags)
        stats.incr("wf.cost_micros", self._new_cost_micros, tags=tags)
        stats.gauge("wf.cost", progress.cost, tags=tags)
        stats.gauge("wf.unpriced_replies", progress.unpriced, tags=tags)
        stats.gauge("wf.open_questions", progress.questions, tags=tags)
        stats.gauge("wf.peak_calls", self._record.gauges.peak, tags=tags)
        stats.timing("wf.duration", timedelta(seconds=time.monotonic() - self._began), tags=tags)

    def _log_reuse(self, occasion: str) -> None:
        progress = self._monitor.progress()
        log.info(
            "%s: %d recorded calls reused, %d no longer matched, %d calls made.",
            *(occasion, progress.calls_reused, progress.calls_changed, progress.calls_made),
        )

    def _log_tracebacks(self) -> None:
        """Log one for each handled cause. A failure that ends the run is logged with its error."""
        for traceback in self._monitor.tracebacks(self._tracebacks_seen):
            self._tracebacks_seen += 1
            if traceback.text and traceback.is_handled:
                text = self._privacy.mask(traceback.text)
                log.warning('A new cause of failure at step "%s":\n%s', traceback.node_id, text)

    def _log_problems(self) -> None:
        failures = self._monitor.failures(self._failures_seen)
        for failure in failures[: _FAILURES_LOGGED - self._failures_logged]:
            self._failures_logged += 1
            cause = self._privacy.mask(f"{failure.error_type}: {failure.message}")
            log.warning(
                '%s failed at step "%s". %s',
                name_of_frame(failure.frame_id),
                failure.node_id,
                cause,
            )
        self._failures_seen += len(failures)
        self._log_tracebacks()
        for loop in self._head.loops_at_max_outstanding:
            log.info(
                '"%s" has reached max_outstanding: more items start as these are answered or due.',
                loop,
            )
        is_large = (
            self._record.settings.location.is_in_database
            and self._head.size * 4 / 3 > LARGE_RUN_BYTES
        )
        if is_large and not self._has_warned_of_size:
            self._has_warned_of_size = True
            log.warning(
                "This run has put over 50 MB into Airflow's database. Give the task an "
                'object-storage store, such as store="s3://conn@bucket/prefix".'
            )
