"""Looking after the cache: what it holds, and removing entries."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Final

from msgspec import Struct
from sqlalchemy import ColumnElement, Delete, Select, Table, case, delete, func, select, tuple_

from wf_core.database import tables
from wf_core.database.connection import Database

# Each statement is short, so that running tasks do not wait for their locks.
_REMOVED_AT_ONCE: Final = 5000
_GROUP: Final = ("scope", "handler", "version")


@dataclass(frozen=True)
class Selection:
    """Chooses entries. One that gives nothing chooses all."""

    scope: str | None = None
    handler: str | None = None
    version: str | None = None
    older_than_days: float | None = None
    expired: bool = False

    def of_handlers(self, table: Table) -> list[ColumnElement[bool]]:
        given = {name: getattr(self, name) for name in _GROUP}
        return [table.c[name] == text for name, text in given.items() if text is not None]

    def conditions(self, now: float) -> list[ColumnElement[bool]]:
        found = self.of_handlers(tables.cache)
        if self.older_than_days is not None:
            found.append(tables.cache.c.created_at < now - self.older_than_days * 86400)
        if self.expired:
            found.append(tables.cache.c.expires_at <= now)
        return found


class Usage(Struct):
    """The entries of one version of a handler. `bytes` is the size of their results."""

    scope: str
    handler: str
    version: str
    entries: int
    expired: int
    bytes: int
    hits: int


def usage_of(database: Database, selection: Selection) -> list[Usage]:
    if not database.exists:
        return []
    cache, hits, now = tables.cache.c, tables.cache_hits, time.time()
    group = [cache[name] for name in _GROUP]
    expired = func.sum(case((cache.expires_at <= now, 1), else_=0))
    query = select(*group, func.count(), expired, func.sum(func.length(cache.data)))
    query = query.where(*selection.conditions(now)).group_by(*group)
    sizes = database.run(lambda db: db.execute(query).all())
    counts = {row[:3]: row.hits for row in database.run(lambda db: db.execute(select(hits)).all())}
    return [Usage(*row, counts.get(row[:3], 0)) for row in sorted(map(tuple, sizes))]  # type: ignore[call-arg]


def remove(database: Database, selection: Selection) -> int:
    """Remove entries, and say how many. A version with no entry left loses all else too."""
    if not database.exists:
        return 0
    cache = tables.cache
    conditions, removed, last_key = selection.conditions(time.time()), 0, ""
    while True:
        query = select(cache.c.key).where(cache.c.key > last_key, *conditions)
        keys = _keys(database, query.order_by(cache.c.key).limit(_REMOVED_AT_ONCE))
        if not keys:
            break
        chunk = cache.c.key.between(keys[0], keys[-1])
        removed += _delete(database, delete(cache).where(chunk, *conditions))
        last_key = keys[-1]
    left = select(*(cache.c[name] for name in _GROUP)).distinct()
    for table in (tables.cache_hits, tables.cache_codes):
        unused = delete(table).where(tuple_(*(table.c[name] for name in _GROUP)).not_in(left))
        if table is tables.cache_codes:  # A run that has just begun has no entry yet.
            unused = unused.where(table.c.used_at < time.time() - 86400)
        _delete(database, unused)
    return removed


def _keys(database: Database, query: Select[tuple[str]]) -> list[str]:
    return database.run(lambda db: list(db.scalars(query)))


def _delete(database: Database, statement: Delete) -> int:
    return database.run(lambda db: db.execute(statement).rowcount)
