"""Reserves start times under a rate limit, in one short transaction."""

from __future__ import annotations

import time
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, select

from wf_core.database import tables
from wf_core.database.connection import Database, transaction
from wf_core.database.pace import Refusal
from wf_core.database.schedule import Reservation, Schedule
from wf_core.errors import DatabaseError
from wf_core.handlers.policies import RateLimit
from wf_core.values import encode

_IS_WANTED = tables.rate_limits.c.name == bindparam("wanted")
_LOCK = select(tables.rate_limits.c.schedule).where(_IS_WANTED).with_for_update()
_UPDATE = tables.rate_limits.update().where(_IS_WANTED)


@dataclass(frozen=True)
class Granted:
    """Its times are those of `time.monotonic` in this process, so machines may disagree on time.

    `rate` is the requests a second that the limit allows now. `other_definition` is set
    if the name was last used with other numbers.
    """

    reservations: list[Reservation]
    paused_until: float
    decided_at: float
    other_definition: str | None
    rate: float | None


def reserve(
    database: Database,
    limit: RateLimit,
    *,
    tokens: list[int],
    has_one: bool,
    is_first: bool,
    lead: float,
    corrections: list[tuple[int, int]],
    refusals: list[Refusal],
    paused_until: float,
) -> Granted:
    """Report corrections, refusals and a pause, and reserve as `Schedule.reserve` does.

    No start is sooner than `lead` seconds from now, which the reply may need to arrive. `is_first`
    says that this is a session's first visit.
    """
    definition = f"requests={limit.requests}, tokens={limit.tokens}, per={limit._seconds:g}"

    def work(connection: Connection) -> Granted:
        with transaction(connection):
            schedule = _locked_schedule(database, connection, limit.name)
            now, local_now = _clocks(connection)
            if paused_until > local_now:
                schedule.pause(now + paused_until - local_now)
            if schedule.definition != definition:
                schedule.shorten_waits(limit, now)
            schedule.correct(limit, now, corrections)
            if is_first:
                schedule.pace.begin_run(now)
            schedule.refuse(limit, refusals)
            reserved = schedule.reserve(limit, now, now + lead, tokens, has_one=has_one)
            earlier, schedule.definition = schedule.definition, definition
            stored = encode(schedule).decode()
            connection.execute(_UPDATE, {"wanted": limit.name, "schedule": stored})
        return Granted(
            [replace(each, start=each.start - now + local_now) for each in reserved],
            schedule.paused_until - now + local_now,
            local_now,
            None if earlier in ("", definition) else earlier,
            schedule.rate_of(limit),
        )

    return database.run(work)


def _locked_schedule(database: Database, connection: Connection, name: str) -> Schedule:
    if connection.dialect.name == "postgresql":  # Others need not wait for the disk.
        connection.exec_driver_sql("SET LOCAL synchronous_commit = off")
    while (stored := connection.scalar(_LOCK, {"wanted": name})) is None:
        insert = tables.insert(connection, tables.rate_limits).values(name=name, schedule="{}")
        connection.execute(insert.on_conflict_do_nothing())
    try:
        return msgspec.json.decode(stored, type=Schedule)
    except msgspec.DecodeError:
        raise DatabaseError(
            f'The rate limit "{name}" in the database {database} is damaged. Delete its row from '
            f"the table {tables.rate_limits.name}."
        ) from None


def _clocks(connection: Connection) -> tuple[float, float]:
    """The database's time, and `time.monotonic` at the same moment."""
    if connection.dialect.name == "sqlite":
        return time.time(), time.monotonic()
    before = time.monotonic()
    now = connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one()
    return float(now), (before + time.monotonic()) / 2
