"""Compares two runs of a task, without holding up the API server.

Large runs are compared in a process of their own, which runs this module. What that gives is kept
in memory, so the next page needs only the few rows that it shows.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

import msgspec
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.server.database import RefusedError, task_state, transaction
from wf_airflow.server.runs import TaskRun, find_run, require_run, retry_read
from wf_airflow.state.address import Address
from wf_airflow.state.encryption import Encryption
from wf_core import RunStatus
from wf_core.platform import Comparison, Runs, StoreError, compare

# Up to so many rows of trace, or bytes, two runs are compared while the request waits.
SMALL_ROWS: Final = 30_000
_SMALL_BYTES: Final = 10_000_000
_KEPT: Final = 4
_RUNS_OFFERED: Final = 50
# A large run that is running is compared anew this often.
_RUNNING_SECONDS: Final = 300

_lock: Final = threading.Lock()
_results: dict[object, Future[Comparison]] = {}
_one_at_a_time: Final = ThreadPoolExecutor(1, "wf-compare")


@dataclass(frozen=True)
class Pair:
    earlier: TaskRun
    later: TaskRun

    def runs(self) -> tuple[Runs, Runs]:
        return _with_key(self.earlier), _with_key(self.later)

    def comparison(self) -> Comparison | None:
        """None while it is being made."""
        runs = self.runs()
        heads = [run.head for side in runs for run in side]
        rows = sum(run.row_count() for side in runs for run in side)
        if rows <= SMALL_ROWS and sum(head.size for head in heads) <= _SMALL_BYTES:
            return compare(*runs)
        addresses = self.earlier.address, self.later.address
        is_running = any(head.status == RunStatus.RUNNING for head in heads)
        moment = time.time() // _RUNNING_SECONDS if is_running else rows
        stamp = addresses, moment, *((head.run_id, head.epoch, head.status) for head in heads)
        with _lock:
            result = _results.pop(stamp, None) or _one_at_a_time.submit(_in_process, addresses)
            if not result.done() or result.exception() is None:
                _results[stamp] = result
            for oldest in list(_results)[:-_KEPT]:
                _results.pop(oldest).cancel()
        return result.result() if result.done() else None


def _with_key(run: TaskRun) -> Runs:
    """The digests of hidden results are encrypted."""
    runs = [*run.upstream_runs(), run.stored]
    if not run.head.is_encrypted:
        return runs
    return [replace(each, stores=replace(each.stores, privacy=Encryption())) for each in runs]


def pair_of(session: Session, task: Address, against: str) -> Pair:
    """Without `against`, the earlier run is the task's previous successful one."""
    later = _latest(require_run(session, task))
    if against:
        return Pair(_latest(require_run(session, _in_run(task, against))), later)
    for run_id in other_runs(session, task, only_earlier=True):
        earlier = find_run(session, address := _in_run(task, run_id))
        if earlier is not None and task_state(session, address) == "success":
            return Pair(_latest(earlier), later)
    raise RefusedError(404, "This task has no earlier successful run. Choose another run.")


def other_runs(session: Session, task: Address, *, only_earlier: bool = False) -> list[str]:
    """The latest DAG runs in which the task has started. A backfill goes by its logical date."""
    run, row = compat.DagRun, compat.TaskInstance
    when = func.coalesce(run.logical_date, run.run_after)
    started = select(row.run_id).filter_by(dag_id=task.dag_id, task_id=task.task_id)
    started = started.where(row.state == "success" if only_earlier else row.try_number > 0)
    query = select(run.run_id).filter_by(dag_id=task.dag_id).where(run.run_id.in_(started))
    if only_earlier:
        own = select(when).where(run.dag_id == task.dag_id, run.run_id == task.run_id)
        query = query.where(when < own.correlate(None).scalar_subquery())
    query = query.where(run.run_id != task.run_id).order_by(when.desc())
    return list(session.scalars(query.limit(_RUNS_OFFERED)))


def _in_run(task: Address, run_id: str) -> Address:
    return msgspec.structs.replace(task, run_id=run_id)


def _latest(run: TaskRun) -> TaskRun:
    """A run that was handed to a sensor goes on there."""
    return (run.record.settings.hands_over and run.successor()) or run


def _in_process(addresses: tuple[Address, Address]) -> Comparison:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "comparison")
        done = subprocess.run(
            [sys.executable, "-m", __name__, path],
            input=msgspec.json.encode(addresses),
            capture_output=True,
            check=False,
            env=os.environ | {"_AIRFLOW_PROCESS_CONTEXT": "server"},
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise StoreError(
                f"The runs were not compared: {cause or 'the process was killed'}. Try again, or "
                "run `airflow wf compare`."
            )
        return msgspec.msgpack.decode(path.read_bytes(), type=Comparison)


def _main(path: Path) -> None:
    os.nice(10)
    addresses = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[Address, Address])

    def work() -> Comparison:
        return compare(*Pair(*(require_run(session, each) for each in addresses)).runs())

    with transaction() as session:
        path.write_bytes(msgspec.msgpack.encode(retry_read(work)))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
