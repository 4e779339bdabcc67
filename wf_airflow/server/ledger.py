"""The table of what all tasks have spent, in Airflow's database.

A worker cannot reach that database, so it keeps a ledger in its run's head. The server copies those
ledgers here: before each report, before it removes runs, and now and then. A ledger only grows, so
to copy it again counts nothing twice.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import cache, partial
from hashlib import blake2b
from typing import Any, Final

import msgspec
from msgspec.structs import asdict
from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    MetaData,
    String,
    Table,
    Text,
    func,
    inspect,
    select,
)
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.server.database import find_task_instance, tasks_with_runs, transaction
from wf_airflow.server.runs import find_run, retry_read
from wf_airflow.state.address import Address
from wf_core.platform import Json, Ledger, StoreError, Use

log = logging.getLogger(__name__)

_COPY_EVERY_SECONDS: Final = 600
# A task that has changed this long before the last copy is read again, as clocks differ.
_OVERLAP_SECONDS: Final = 300
_TASKS_PER_COMMIT: Final = 200

_metadata: Final = MetaData()
_costs: Final = Table(
    "wf_costs",
    _metadata,
    Column("id", String(32), primary_key=True),
    Column("day", String(10), nullable=False, index=True),
    Column("dag_id", String(250), nullable=False),
    Column("task_id", String(250), nullable=False),
    Column("handler", Text, nullable=False),
    *(
        Column(name, Double if type(zero) is float else BigInteger, nullable=False)
        for name, zero in asdict(Use()).items()
    ),
)
# The Unix time at which the last whole copy began, with a row for each task that it could not read.
_copied: Final = Table(
    "wf_costs_copied", _metadata, Column("at", Double, nullable=False), Column("unread", Text)
)


def bring_up_to_date(session: Session) -> None:
    """Copy the ledgers that may have changed, or could not be read the last time. This commits."""
    began, row = time.time(), compat.TaskInstance
    last = session.execute(select(_copied)).all() if _exists(session) else []
    since = datetime.fromtimestamp(max([0, *(each.at - _OVERLAP_SECONDS for each in last)]), UTC)
    missed = [msgspec.json.decode(each.unread, type=Address) for each in last if each.unread]
    changed = tasks_with_runs(session, (row.updated_at >= since) | (row.state == "running"))
    tasks = list({*changed, *(task for task in missed if find_task_instance(session, task))})
    if not tasks:
        return
    _create(session)
    unread: list[str] = []
    for start in range(0, len(tasks), _TASKS_PER_COMMIT):
        lines: list[Json] = []
        for task in tasks[start : start + _TASKS_PER_COMMIT]:
            try:
                lines += retry_read(partial(_lines_of, session, task))
            except StoreError as error:
                log.warning("The costs of %s cannot be read now. %s", task, error)
                unread.append(msgspec.json.encode(task).decode())
        _store(session, lines)
    session.execute(_copied.delete())
    session.execute(_copied.insert(), [{"at": began, "unread": each} for each in [None, *unread]])
    session.commit()


def copy(session: Session, address: Address, ledger: Ledger) -> None:
    """For a run that is about to be removed. This commits."""
    _create(session)
    _store(session, list(_lines(address, ledger)))


def totals(session: Session, first: date, last: date) -> Iterator[tuple[Json, Use]]:
    """The use of each DAG, task and handler on each day of a period."""
    if not _exists(session):
        return
    names = [_costs.c[name] for name in ("day", "dag_id", "task_id", "handler")]
    zeros = asdict(Use())
    query = select(*names, *(func.sum(_costs.c[name]) for name in zeros)).group_by(*names)
    for day, dag, task, handler, *sums in session.execute(
        query.where(_costs.c.day.between(first.isoformat(), last.isoformat()))
    ):
        use = Use(*(type(zero)(each) for zero, each in zip(zeros.values(), sums, strict=True)))
        yield {"day": day, "dag": dag, "task": task, "handler": handler}, use


def _exists(session: Session) -> bool:
    return inspect(session.connection()).has_table(_copied.name)


def _create(session: Session) -> None:
    if _exists(session):
        return
    try:
        _metadata.create_all(session.connection())
        session.commit()
    except DBAPIError:
        session.rollback()
        if not _exists(session):  # Otherwise another process has just made it.
            raise


def _lines_of(session: Session, task: Address) -> list[Json]:
    run = find_run(session, task)
    return [] if run is None else list(_lines(run.address, run.stored.ledger()))


def _lines(address: Address, ledger: Ledger) -> Iterator[Json]:
    for day, uses in ledger.days.items():
        for handler, use in uses.items():
            name = blake2b(f"{ledger.id} {day} {handler}".encode(), digest_size=16).hexdigest()
            where = {"dag_id": address.dag_id, "task_id": address.task_id, "handler": handler}
            yield {"id": name, "day": day, **where, **asdict(use)}


def _store(session: Session, lines: list[Json]) -> None:
    write = partial(_write, session, {line["id"]: line for line in lines})
    with suppress(IntegrityError):
        write()
        return
    session.rollback()  # Another process has added some of these meanwhile.
    write()


def _write(session: Session, lines: dict[str, Json]) -> None:
    found = session.execute(select(_costs).where(_costs.c.id.in_(lines))).mappings()
    stored: dict[str, Any] = {row["id"]: dict(row) for row in found}
    for name, line in sorted(lines.items()):
        if name not in stored:
            session.execute(_costs.insert().values(line))
        elif stored[name] != line:
            is_no_newer = (_costs.c.cost <= line["cost"]) & (_costs.c.calls <= line["calls"])
            session.execute(_costs.update().where(_costs.c.id == name, is_no_newer).values(line))
    session.commit()


@cache
def keep_up_to_date() -> None:
    """For the API server, so that the costs outlive a DAG run that someone deletes."""

    def work() -> None:
        while True:
            time.sleep(_COPY_EVERY_SECONDS)
            try:
                with transaction() as session:
                    bring_up_to_date(session)
            except Exception:
                log.exception("The workflows' costs were not copied, which is tried again later.")

    threading.Thread(target=work, name="wf-ledger", daemon=True).start()
