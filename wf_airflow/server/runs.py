"""Opening a task's run on the server, which reads only built-in stores and trusted prefixes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, NoReturn, TypeVar
from urllib.parse import unquote

import msgspec
from sqlalchemy.orm import Session

from wf_airflow.options import config
from wf_airflow.server.database import RefusedError, XComs, state_of, task_instance
from wf_airflow.state.address import Address
from wf_airflow.state.location import Location
from wf_airflow.state.record import RUN_XCOM, SEE_SOURCE, TaskRecord
from wf_core import RunStore
from wf_core.platform import (
    CacheEdit,
    Head,
    RetryingStore,
    RunStores,
    StopReason,
    StoredRun,
    StoreError,
    Summary,
    Trace,
    parse,
)

T = TypeVar("T")

_READ_ATTEMPTS: Final = 6


@dataclass(frozen=True)
class TaskRun:
    """The stored run of one task instance."""

    session: Session
    address: Address
    stored: StoredRun
    record: TaskRecord

    @property
    def head(self) -> Head:
        return self.stored.head

    def upstream_runs(self) -> list[StoredRun]:
        """The runs that this one carries on, as far as they are still stored."""
        stores = (
            DataStore(self.session, self.address, base)
            for base in self.record.settings.upstream_runs
        )
        found = (RunStores(store, store).open() for store in stores)
        return [run for run in found if run and run.head.run_id == self.head.run_id]

    def trace(self) -> Trace:
        return Trace([*self.upstream_runs(), self.stored])

    def summary(self) -> Summary:
        return self.stored.summary()

    def upstream_heads(self) -> list[Head]:
        """The heads of those runs. They are in the state store, so no trust is needed."""
        owners = (each.owner(self.address) for each in self.record.settings.upstream_runs)
        found = (find_run(self.session, owner) for owner in owners)
        return [run.head for run in found if run and run.head.run_id == self.head.run_id]

    def earlier_cost(self) -> float:
        """What was spent before a Clear or a Start over."""
        return sum(head.earlier_cost for head in (self.head, *self.upstream_heads()))

    def earlier_unpriced(self) -> int:
        """More than 0 if that leaves out replies whose price is not known."""
        return sum(head.earlier_unpriced for head in (self.head, *self.upstream_heads()))

    def is_stopped_by_max_cost(self) -> bool:
        heads = (self.head, *self.upstream_heads())
        return any(head.stopped_by == StopReason.MAX_COST for head in heads)

    def edits(self) -> list[CacheEdit]:
        """The edits of cached handlers that have stopped it, or one of its shards."""
        return [edit for head in (self.head, *self.upstream_heads()) for edit in head.edits]

    def successor(self) -> TaskRun | None:
        """The same run in the sensor or merge task, once that has taken it over."""
        if self.record.settings.successor is None:
            return None
        for map_index in {self.address.map_index, -1}:
            successor = find_run(
                self.session, self.address.beside(self.record.settings.successor, map_index)
            )
            if (
                successor
                and successor.address != self.address
                and successor.head.run_id == self.head.run_id
            ):
                return successor
        return None


def find_run(session: Session, address: Address) -> TaskRun | None:
    state = state_of(session, address)
    stored = RunStores(state, state).open()
    source = state.read(SEE_SOURCE)
    if source is not None:
        address = parse(source, Location, "The sensor's state").owner(address)
        state = state_of(session, address)
        stored = RunStores(state, state).open()
    stored = stored or _beside_data(session, address)
    if stored is None:
        return None
    record = TaskRecord.of(stored.head)
    if record.settings.location.kind != "task_state":
        data = DataStore(session, address, record.settings.location)
        stored = replace(stored, stores=replace(stored.stores, data=data))
    return TaskRun(session, address, stored, record)


def require_run(session: Session, address: Address) -> TaskRun:
    run = find_run(session, address)
    if run is None:
        task_instance(session, address)
        raise RefusedError(404, f"{address} is no workflow task, or it has not started.")
    return run


def _beside_data(session: Session, address: Address) -> StoredRun | None:
    """The head's copy, for a task whose state store Airflow has emptied."""
    with suppress(TypeError, KeyError, msgspec.ValidationError):
        location = msgspec.convert(XComs(session, address).get(RUN_XCOM)["location"], Location)
        if location.owner(address) == address and (
            location.kind == "xcom" or is_trusted(location.url)
        ):
            store = DataStore(session, address, location)
            return RunStores(store, store).open()
    return None


def retry_read(read: Callable[[], T]) -> T:
    """Read a run, and again if that fails.

    A running task removes old blobs, so a read that overlaps two commits is made again.
    """
    for _ in range(_READ_ATTEMPTS - 1):
        try:
            return read()
        except UnreadableError:
            raise
        except StoreError:
            continue
    return read()


def is_trusted(url: str) -> bool:
    prefixes = (
        p.strip().rstrip("/")
        for p in (config.STORE.text(), *config.TRUSTED_STORES.text().split(","))
    )
    is_plain = ".." not in unquote(url).split("/") and not any(
        mark in url for mark in ("::", "?", "#", "\\")
    )
    return is_plain and any("://" in p and f"{url}/".startswith(f"{p}/") for p in prefixes)


class UnreadableError(StoreError):
    """The run is sound, but this part of it is where the server does not read."""


class DataStore:
    """A run's segments. The store is opened on first use, as most pages need only the head."""

    def __init__(self, session: Session, near: Address, location: Location) -> None:
        self._open = partial(
            location.shared_store, near, partial(XComs, session), None, is_writer=False
        )
        self._location = location
        self._store: RunStore | None = None

    def __str__(self) -> str:
        return str(self._location)

    def read(self, name: str) -> bytes | None:
        if self._location.kind == "custom":
            raise UnreadableError(
                "This run is in the DAG's own RunStore, which the API server does not load, so its "
                "trace and failures cannot be shown here. Open it with `wf inspect`."
            )
        if self._location.kind == "url" and not is_trusted(self._location.url):
            raise UnreadableError(
                f"This run is in {self._location.url}, where the API server may not read. Add that "
                "to [wf_airflow] trusted_stores to see its trace and failures."
            )
        self._store = self._store or RetryingStore(self._open(), retry_seconds=0)
        return self._store.read(name)

    def write(self, name: str, data: bytes = b"") -> NoReturn:
        raise StoreError(f"The server may not write to {self}. Only its task changes a run.")

    delete = write
