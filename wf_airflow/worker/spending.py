"""What one try may spend: its cap, whether it runs only a sample, and whether it uses the cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from airflow.sdk.exceptions import AirflowFailException

from wf_airflow.options.job import Job
from wf_airflow.state.record import SharedState, TaskRecord
from wf_airflow.worker.role import RunRole
from wf_core.platform import HandlerLimit, Sample, StoredRun

# The keys of a DAG run's conf.
_SAMPLE: Final = "wf_sample"
_REFRESH_CACHE: Final = "wf_refresh_cache"


@dataclass(frozen=True)
class SpendingRules:
    """What a person decides for a run holds in the tasks that carry it on too."""

    job: Job
    role: RunRole
    conf: Mapping[str, Any]
    shared: SharedState
    upstream_runs: Sequence[StoredRun]

    def max_cost(self) -> float | None:
        """The cap of the whole run."""
        if self.job.max_cost is None:
            return None
        return max(self.job.max_cost, *(each.raised_max_cost or 0 for each in self._decisions()))

    def own_max_cost(self) -> float | None:
        """A shard gets its share of what the plan task has left."""
        max_cost, shards = self.max_cost(), self.role.shard_count
        if max_cost is None or shards == 1:
            return max_cost
        spent = self.upstream_runs[0].head.progress.cost
        return spent + max(max_cost - spent, 0) / shards

    def sample(self) -> Sample | None:
        size = self.conf.get(_SAMPLE, self.job.sample)
        is_after_plan = bool(self.upstream_runs) and not self.role.is_sensor
        if size is None or is_after_plan or any(each.runs_all for each in self._decisions()):
            return None
        if type(size) is not int or size < 1:
            raise _refusal(_SAMPLE, size, "a whole number of at least 1, or null for all items")
        limits = {
            name: HandlerLimit(limit.max_active, limit.per_second)
            for name, limit in self.job.node_limits.items()
        }
        return Sample(size, self.shared.shards or 1, limits)

    def refreshes_cache(self) -> bool:
        given = self.conf.get(_REFRESH_CACHE, False)
        if not isinstance(given, bool):
            raise _refusal(_REFRESH_CACHE, given, "true or false")
        return given or self.shared.is_started_over

    def _decisions(self) -> list[SharedState]:
        return [self.shared, *(TaskRecord.of(run.head).shared for run in self.upstream_runs[:1])]


def _refusal(key: str, given: object, wanted: str) -> AirflowFailException:
    return AirflowFailException(
        f"The DAG run's conf has {key}: {given!r:.80}. Trigger a new run, with {wanted}."
    )
