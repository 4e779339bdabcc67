"""Reads and writes the entries of the cache."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct
from sqlalchemy import Connection, bindparam, select

from wf_core.database import tables
from wf_core.database.connection import Database, transaction
from wf_core.errors import DatabaseError, StoreError
from wf_core.journal.records import CacheEntry
from wf_core.storage.privacy import Privacy
from wf_core.values import Json, encode

# Old versions of SQLite take no more than 999 values in a statement.
_ENTRIES_AT_ONCE: Final = 500
_PLAIN_COLUMNS: Final = CacheEntry.__struct_fields__[:-2]
_SELECT: Final = select(tables.cache).where(
    tables.cache.c.key.in_(bindparam("keys", expanding=True))
)


class _Data(Struct, array_like=True, gc=False):
    """The encrypted part of an entry. A run that takes it must mask its `secrets` too."""

    outcome: str
    value: Raw
    secrets: list[str]


_DATA: Final = msgspec.json.Decoder(_Data)


class Cache:
    """The cache, as a run uses it."""

    def __init__(self, database: Database, privacy: Privacy) -> None:
        self._database = database
        self._privacy = privacy

    def read(self, keys: Collection[str]) -> dict[str, Any]:
        """The stored rows, by key. `entry_of` opens one."""
        found = {}
        for chunk in _chunks(list(keys)):
            found.update(self._read_chunk(chunk))
        return found

    def _read_chunk(self, keys: Sequence[str]) -> dict[str, Any]:
        rows = self._database.run(lambda db: db.execute(_SELECT, {"keys": keys}).all())
        return {row[0]: row for row in rows}

    def entry_of(self, row: Any) -> CacheEntry:
        *plain, is_encrypted, data = row
        try:
            stored = _DATA.decode(self._decrypt(row, data) if is_encrypted else data)
        except msgspec.DecodeError:
            raise self._unreadable(row, "is damaged.") from None
        if stored.secrets:
            self._privacy.remember(stored.secrets)
        return CacheEntry(*plain, outcome=stored.outcome, value=stored.value)  # type: ignore[misc]

    def _decrypt(self, row: Any, data: bytes) -> bytes:
        if not self._privacy.encrypts:
            raise self._unreadable(row, "is encrypted, and there is no key here.")
        try:
            return self._privacy.decrypt(data)
        except StoreError:
            cause = "was encrypted with another key. Add the old key after the new one."
            raise self._unreadable(row, cause) from None

    def _unreadable(self, row: Any, cause: str) -> DatabaseError:
        return DatabaseError(
            f'An entry of "{row.handler}" in the cache at {self._database} {cause} To pay for its '
            "calls again, remove its entries with `wf cache` or `airflow wf cache`."
        )

    def write(self, entries: Iterable[CacheEntry]) -> None:
        newest = {entry.key: entry for entry in entries}
        # Two writers that lock their rows in the same order cannot deadlock.
        for chunk in _chunks([newest[key] for key in sorted(newest)]):
            self._write_chunk([self._row_of(entry) for entry in chunk])

    def _write_chunk(self, rows: list[Json]) -> None:
        def write(connection: Connection) -> None:
            insert = tables.insert(connection, tables.cache)
            upsert = insert.on_conflict_do_update(
                index_elements=["key"],
                set_={name: insert.excluded[name] for name in rows[0] if name != "key"},
                where=tables.cache.c.created_at <= insert.excluded.created_at,
            )
            with transaction(connection):
                connection.execute(upsert, rows)

        self._database.run(write)

    def _row_of(self, entry: CacheEntry) -> Json:
        privacy = self._privacy
        data = encode(_Data(entry.outcome, entry.value, privacy.secrets_in(bytes(entry.value))))
        row = {name: getattr(entry, name) for name in _PLAIN_COLUMNS}
        return row | {
            "is_encrypted": privacy.encrypts,
            "data": privacy.encrypt(data) if privacy.encrypts else data,
        }

    def add_hits(self, hits: Mapping[tuple[str, str, str], int]) -> None:
        names = ("scope", "handler", "version")
        rows = [dict(zip(names, key, strict=True), hits=hits[key]) for key in sorted(hits)]

        def add(connection: Connection) -> None:
            insert = tables.insert(connection, tables.cache_hits)
            total = {"hits": tables.cache_hits.c.hits + insert.excluded.hits}
            with transaction(connection):
                connection.execute(
                    insert.on_conflict_do_update(index_elements=names, set_=total), rows
                )

        if rows:
            self._database.run(add)


def _chunks(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    for start in range(0, len(values), _ENTRIES_AT_ONCE):
        yield values[start : start + _ENTRIES_AT_ONCE]
