"""Reads and writes the entries of the cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct
from sqlalchemy import Connection, bindparam, delete, select

from wf_core.database import tables
from wf_core.database.codes import Code, code_of
from wf_core.database.connection import Database, transaction
from wf_core.database.hashing import Hashing, hashing_of
from wf_core.errors import DatabaseError, StoreError
from wf_core.journal.progress import CacheEdit
from wf_core.journal.records import CacheEntry, Uncached
from wf_core.machine.cache import CacheKey
from wf_core.storage.privacy import Privacy
from wf_core.values import Json, encode

# Old versions of SQLite take no more than 999 values in a statement.
_ENTRIES_AT_ONCE: Final = 500
_PLAIN_COLUMNS: Final = CacheEntry.__struct_fields__[:-3]
_KEYS: Final[Any] = bindparam("keys", expanding=True)
_BY_KEY: Final = select(tables.cache).where(tables.cache.c.key.in_(_KEYS))
_BY_CALL: Final = select(tables.cache).where(tables.cache.c.call.in_(_KEYS))
_BINDINGS: Final = select(tables.cache_bindings).where(tables.cache_bindings.c.callable.in_(_KEYS))

Finding = CacheEntry | CacheEdit


class _Data(Struct, array_like=True, gc=False):
    """The encrypted part of an entry. A run that takes it must mask its `secrets` too."""

    outcome: str
    value: Raw
    secrets: list[str]


_DATA: Final = msgspec.json.Decoder(_Data)


class Cache:
    """The cache, as one session uses it. Its methods never run at the same time."""

    def __init__(
        self,
        database: Database,
        privacy: Privacy,
        run_id: str,
        paid_codes: Collection[str],
        *,
        refreshes: bool,
    ) -> None:
        self._database = database
        self._privacy = privacy
        self._run_id = run_id
        self._paid_codes = paid_codes
        self._refreshes = refreshes
        self._hashings: dict[str, Hashing] = {}
        self._codes: dict[tuple[str, str, str], Code] = {}
        # For each callable of schema 1: the code and the carried values that it is bound to.
        self._bindings: dict[str, tuple[str, str]] = {}

    def _hashing(self, scope: str) -> Hashing:
        if scope not in self._hashings:
            self._hashings[scope] = hashing_of(
                self._database, self._privacy, scope, may_replace=self._refreshes
            )
        return self._hashings[scope]

    def _code(self, key: CacheKey) -> Code:
        known_as = key.scope, key.asked.handler, key.code
        code = self._codes.get(known_as)
        if code is None:
            hashing = self._hashing(key.scope)
            code = self._codes[known_as] = code_of(self._database, hashing, key, self._paid_codes)
        return code

    def look_up(self, keys: Collection[CacheKey], now: float) -> dict[CacheKey, Finding]:
        """The entry for each key. For a miss, the edit that has caused it, if one has."""
        stored = {key: self._hashing(key.scope).stored(key.digest) for key in keys}
        rows = {row[0]: row for row in self._select(_BY_KEY, stored.values())}
        found: dict[CacheKey, Finding] = {}
        missed = []
        for key in keys:
            self._code(key)
            row = rows.get(stored[key])
            # A row that is not wanted is not opened, so a lost key does not stop a refresh.
            if row is not None and key.takes(row, now):
                found[key] = self.entry_of(row)
            elif not key.bypasses:
                missed.append(key)
        return found | self._of_other_code(missed, now) if missed else found

    def _of_other_code(self, keys: list[CacheKey], now: float) -> dict[CacheKey, Finding]:
        keys = [key for key in keys if self._code(key).others]
        calls = {key: self._hashing(key.scope).spellings(key.call) for key in keys}
        by_call = defaultdict[str, list[Any]](list)
        for row in self._select(_BY_CALL, chain.from_iterable(calls.values())):
            by_call[row.call].append(row)
        old = self._of_schema_1([key for key in keys if self._code(key).has_entries_of_schema_1])
        found: dict[CacheKey, Finding] = {}
        for key in keys:
            code = self._code(key)
            made = [(row.code, row) for call in calls[key] for row in by_call[call]]
            is_first = key.asked.number == 1
            made += [old[key]] if key in old and is_first else []
            fresh = [(name, row) for name, row in made if key.takes(row, now)]
            kept = [row for name, row in fresh if name in code.takes]
            if kept:
                found[key] = self.entry_of(max(kept, key=lambda row: row.created_at))
                continue
            # Two handlers of one name may run side by side. Neither is an edit of the other.
            edit = code.edit_since(n for n, row in fresh if not row.origin.startswith(self._run_id))
            if edit is None and key in old and not is_first and key.takes(old[key][1], now):
                edit = code.edit_of_equal_calls()
            if (edit := edit or code.edit_of_carried_names()) is not None:
                found[key] = edit
        return found

    def _of_schema_1(self, keys: list[CacheKey]) -> dict[CacheKey, tuple[str, Any]]:
        """The entries that the first schema has for these calls, each after its code.

        That schema did not know all that a callable carries. So the first callable that looks for
        such entries gets them, and they are bound to its code and to what it carries.
        """
        names = {key: key.in_schema_1() for key in keys}
        rows = {row[0]: row for row in self._select(_BY_KEY, (name for name, _ in names.values()))}
        callables, own = {}, {}
        for key, (_, of_callable) in names.items():
            hashing = self._hashing(key.scope)
            callables[key] = hashing.stored(of_callable)
            own[key] = hashing.stored(key.code), hashing.stored(key.asked.fingerprint.carried)
        new = {callables[key]: own[key] for key in reversed(keys)}
        self._bind({name: new[name] for name in sorted(new) if name not in self._bindings})
        bound = {key: self._bindings[callables[key]] for key in keys}
        return {
            key: (bound[key][0], rows[name])
            for key, (name, _) in names.items()
            if name in rows
            and bound[key][1] == own[key][1]
            and rows[name].created_at >= key.asked.files_changed_at
        }

    def _bind(self, new: dict[str, tuple[str, str]]) -> None:
        table = tables.cache_bindings
        rows = [{"callable": name, "code": c, "carried": v} for name, (c, v) in new.items()]
        if rows:
            self._database.run(
                lambda db: db.execute(tables.insert(db, table).on_conflict_do_nothing(), rows)
            )
            self._bindings.update((row[0], row[1:]) for row in self._select(_BINDINGS, new))

    def _select(self, query: Any, keys: Iterable[str]) -> Iterator[Any]:
        for chunk in _chunks(list(keys)):
            yield from self._select_chunk(query, chunk)

    def _select_chunk(self, query: Any, keys: Sequence[str]) -> Sequence[Any]:
        return self._database.run(lambda db: db.execute(query, {"keys": keys}).all())

    def entry_of(self, row: Any) -> CacheEntry:
        *plain, is_encrypted, data, _ = row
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

    def write(self, entries: Collection[CacheEntry]) -> None:
        newest = {row["key"]: row for row in map(self._row_of, entries)}
        # Two writers that lock their rows in the same order cannot deadlock.
        for chunk in _chunks([newest[key] for key in sorted(newest)]):
            self._write_chunk(list(chunk))
        # An earlier release has left these in a run's journal.
        for scope, handler, version in {
            (e.scope, e.handler, e.version) for e in entries if not e.call
        }:
            self._note_schema_1({"scope": scope, "handler": handler, "version": version})

    def _note_schema_1(self, handler: Json) -> None:
        row, table = {**handler, "code": tables.SCHEMA_1}, tables.cache_codes
        self._database.run(
            lambda db: db.execute(tables.insert(db, table).on_conflict_do_nothing(), row)
        )

    def remove(self, removal: Uncached) -> None:
        """Remove the entries of one call, whichever code made them. A newer one stays."""
        cache, calls = tables.cache.c, self._hashing(removal.scope).spellings(removal.call)
        of_call = cache.call.in_(calls) | (cache.key == removal.key_in_schema_1)
        statement = delete(tables.cache).where(of_call, cache.created_at <= removal.at)
        self._database.run(lambda db: db.execute(statement))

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
        row["call"] = None
        if entry.call:
            hashing = self._hashing(entry.scope)
            row |= {name: hashing.stored(getattr(entry, name)) for name in ("key", "code", "call")}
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
