"""Opening runs from inside a task: its own, and those that it carries on."""

from __future__ import annotations

import time

from airflow.sdk import Context

from wf_airflow.options import config
from wf_airflow.options.job import TASK_STATE, XCOM, Job
from wf_airflow.state.address import Address
from wf_airflow.state.location import Location
from wf_airflow.state.mirror import MirroredStore
from wf_airflow.state.supervisor import OffloadedState, OwnState, XComs, is_state_offloaded
from wf_airflow.state.text import TextStore
from wf_airflow.worker.privacy import AirflowPrivacy
from wf_core import RunStore
from wf_core.platform import (
    HEAD_SLOTS,
    PUBLISH_SECONDS,
    REWRITE_SECONDS,
    RetryingStore,
    RunStores,
    StoredRun,
    StoreError,
)


class TaskStores:
    """The stores that one task uses. `own` holds its run, and `state` is its task state store."""

    def __init__(self, job: Job, context: Context, *, is_sensor: bool) -> None:
        self.address = Address.of(context["ti"])
        self.retry_seconds = config.STORE_PATIENCE_SECONDS.number()
        self.privacy = AirflowPrivacy()
        self.state = self._retrying(TextStore(OwnState(context["ti"].id)))
        self._custom = None if isinstance(job.store, str) else job.store
        self.location = self._locate(job, is_sensor=is_sensor)
        if self.location.kind != TASK_STATE:
            data = self._shared(self.location)
            heads = MirroredStore(
                self.state, data, REWRITE_SECONDS if self.location.may_be_remote else 0
            )
            self.own = RunStores(heads, data, self.privacy, mirror=heads)
        elif is_state_offloaded():
            data = self._retrying(TextStore(OffloadedState(context["task_state_store"])))
            self.own = RunStores(self.state, data, self.privacy)
        else:
            self.own = RunStores(self.state, self.state, self.privacy)

    def _locate(self, job: Job, *, is_sensor: bool) -> Location:
        own = self.address.task_id, self.address.map_index
        if not isinstance(job.store, str):
            return Location("custom", *own)
        # A sensor's XComs are wiped whenever it is rescheduled.
        if job.store == TASK_STATE or (job.store == XCOM and is_sensor):
            return Location("task_state", *own)
        if job.store == XCOM:
            return Location("xcom", *own, holder=job.xcom_holder and job.xcom_holder.task_id)
        return Location("url", *own, url=job.store)

    def upstream_run(self, location: Location) -> StoredRun:
        store = self._shared(location)
        run = RunStores(store, store, self.privacy).open()
        if run is None:
            raise StoreError(
                f'The run of "{location.task_id}" is not in {store}. Check that every worker '
                "reaches that store, and then clear that task and this one."
            )
        return run

    def hand_over(self, run: StoredRun) -> Location:
        """Where another task can read the run. A state store is private, so that is copied."""
        if self.location.kind != TASK_STATE:
            return self.location
        location = Location("xcom", self.location.task_id, self.location.map_index)
        copy = self._shared(location)
        for name in (*run.listed_names(), *HEAD_SLOTS):
            store = self.own.heads if name in HEAD_SLOTS else self.own.store_of(name)
            data = store.read(name)
            if data is not None:
                copy.write(name, data)
        return location

    def _shared(self, location: Location) -> RunStore:
        return self._retrying(
            location.shared_store(self.address, XComs, self._custom, is_writer=True)
        )

    def _retrying(self, store: RunStore) -> RunStore:
        return RetryingStore(store, self.retry_seconds)


def open_to_write(stores: RunStores) -> StoredRun | None:
    """An earlier try may go on writing interim heads, until its next head is refused."""
    run = stores.open()
    if run is None or run.head.next_head is None:
        return run
    time.sleep(PUBLISH_SECONDS)
    return stores.open()
