"""Which code made the cache's entries, and what a person has decided about each edit.

An entry is bound to its handler's code. After an edit, a call misses although the earlier code has
an entry for it. Such a miss counts against `max_repeats`, and a run that stops there notes that
beside the new code. A person then decides once, for all later runs of that code:

- to pay: its misses are ordinary ones from then on;
- to keep: it also takes the entries of the code that it replaces.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Final

from sqlalchemy import ColumnElement, Connection, and_, select, update

from wf_core.database import tables
from wf_core.database.connection import Database, transaction
from wf_core.database.hashing import Hashing
from wf_core.database.upkeep import Selection
from wf_core.errors import DatabaseError
from wf_core.identity.findings import CARRIED_NAMES
from wf_core.journal.progress import CacheEdit
from wf_core.machine.cache import CacheKey
from wf_core.machine.limits import MAX_REPEATS_OF_BODY
from wf_core.values import decode, encode

_CODES: Final = tables.cache_codes
_OWN_ENTRIES: Final = ("each equal call of an item now has an entry of its own",)


@dataclass(frozen=True)
class Code:
    """One state of a handler's code, as a session finds it."""

    row: Any
    # The other codes of this handler and version, by their names.
    others: dict[str, Any]
    parts: dict[str, set[str]]
    # Whose entries it takes: its own, and those that a person has kept for it.
    takes: set[str]

    @property
    def has_entries_of_schema_1(self) -> bool:
        return tables.SCHEMA_1 in self.others

    def edit_since(self, earlier: Iterable[str]) -> CacheEdit | None:
        """What it means that these codes have an entry for a call which this one has missed."""
        rows = [self.others[name] for name in earlier if name in self.others]
        if not rows or self.row.is_paid or self.row.is_kept:
            return None
        # One that waits for a decision has only the few entries that it made before its stop.
        nearest = min(
            rows, key=lambda row: (_is_waiting(row), len(self._changed(row)), -row.used_at)
        )
        return self._edit(nearest.code, self._changed(nearest), can_keep=True)

    def edit_of_carried_names(self) -> CacheEdit | None:
        """Code that reads other carried values has other keys, so no miss finds the old entry."""
        rows = [row for row in self.others.values() if row.code != tables.SCHEMA_1]
        if self.row.is_paid or not self.row.carries_other_names or not rows:
            return None
        latest = max(rows, key=lambda row: row.used_at)
        return self._edit(latest.code, self._changed(latest), can_keep=False)

    def edit_of_equal_calls(self) -> CacheEdit | None:
        """In schema 1, all the equal calls of an item had the entry of the first."""
        return None if self.row.is_paid else self._edit(tables.SCHEMA_1, _OWN_ENTRIES, False)

    def _edit(self, earlier: str, changed: tuple[str, ...], can_keep: bool) -> CacheEdit:
        return CacheEdit(
            self.row.scope, self.row.handler, self.row.code, earlier, changed, can_keep
        )

    def _changed(self, earlier: Any) -> tuple[str, ...]:
        before: dict[str, str] = decode(earlier.parts)
        return tuple(
            name
            for name in {**self.parts, **before}
            if before.get(name) not in self.parts.get(name, ())
        )


def _is_waiting(row: Any) -> bool:
    return row.stopped_at_limit is not None and not row.is_paid and not row.is_kept


def code_of(database: Database, hashing: Hashing, key: CacheKey, paid: Collection[str]) -> Code:
    """Note that this code is in use, and read what is known of it. `paid` has new agreements."""
    asked, name = key.asked, hashing.stored(key.code)
    parts = {part: hashing.spellings(digest) for part, digest in asked.fingerprint.parts.items()}
    group = {"scope": key.scope, "handler": asked.handler, "version": asked.policy.version}
    of_group = select(_CODES).where(*(_CODES.c[column] == text for column, text in group.items()))

    def register(connection: Connection) -> dict[str, Any]:
        rows = {row.code: row for row in connection.execute(of_group)}
        stored = {part: hashing.stored(digest) for part, digest in asked.fingerprint.parts.items()}
        new = {**group, "code": name, "parts": encode(stored).decode(), "used_at": time.time()}
        earlier = [decode(row.parts) for row in rows.values() if row.code != tables.SCHEMA_1]
        new["carries_other_names"] = bool(earlier and parts) and not any(
            each.get(CARRIED_NAMES) in parts[CARRIED_NAMES] for each in earlier
        )
        if name != key.code and key.code in rows:  # The same code ran before there was a key.
            plain = rows[key.code]
            new |= {"is_paid": plain.is_paid, "is_kept": plain.is_kept, "keeps": _with_kept(plain)}
        insert = tables.insert(connection, _CODES)
        connection.execute(
            insert.on_conflict_do_update(
                index_elements=_CODES.primary_key, set_={"used_at": insert.excluded.used_at}
            ),
            new,
        )
        if name in paid:
            own = (
                _CODES.c.scope == key.scope,
                _CODES.c.handler == asked.handler,
                _CODES.c.code == name,
            )
            connection.execute(update(_CODES).where(*own).values(is_paid=True))
        return {row.code: row for row in connection.execute(of_group)}

    others = database.run(register)
    row = others.pop(name)
    return Code(row, others, parts, {name, *row.keeps.split()})


def _with_kept(row: Any) -> str:
    return f"{row.code} {row.keeps}".strip()


def _is(edit: CacheEdit) -> ColumnElement[bool]:
    columns = _CODES.c
    return and_(
        columns.scope == edit.scope, columns.handler == edit.handler, columns.code == edit.code
    )


def note_stop(database: Database, edits: Counter[CacheEdit], max_repeats: int) -> None:
    """These edits wait for a decision. An earlier edit of the same code no longer does."""

    def note(connection: Connection) -> None:
        with transaction(connection):
            for edit, _ in sorted(edits.items(), key=lambda pair: (pair[0].can_keep, pair[1])):
                of_handler = _CODES.c.scope == edit.scope, _CODES.c.handler == edit.handler
                now_stopped = [each.code for each in edits]
                overtaken = _CODES.c.replaces == edit.earlier, _CODES.c.code.not_in(now_stopped)
                connection.execute(
                    update(_CODES).where(*of_handler, *overtaken).values(replaces="")
                )
                stop = {"stopped_at_limit": max_repeats, "replaces": edit.earlier * edit.can_keep}
                connection.execute(update(_CODES).where(_is(edit)).values(stop))

    database.run(note)


def note_paid(database: Database, edits: Counter[CacheEdit], max_repeats: int | None) -> None:
    """A run has paid for these edits. That is an agreement if someone had raised its limit."""
    for edit, count in edits.items():
        limit = _CODES.c.stopped_at_limit
        is_raised = limit.is_not(None) if max_repeats is None else limit < max_repeats
        agreed = update(_CODES).where(_is(edit)).values(is_paid=True)
        statement = agreed if count > MAX_REPEATS_OF_BODY else agreed.where(is_raised)
        database.run(lambda db: db.execute(statement))  # noqa: B023 - it is run at once


def keep(database: Database, selection: Selection, codes: Iterable[str] | None = None) -> list[Any]:
    """Have the edits that wait for a decision keep the old results. Gives their rows."""
    columns = _CODES.c
    waiting = select(_CODES).where(columns.replaces != "", ~columns.is_kept, ~columns.is_paid)
    waiting = waiting.where(*selection.of_handlers(_CODES)).order_by(*_CODES.primary_key)
    if codes is not None:
        waiting = waiting.where(columns.code.in_(list(codes)))

    def keep_all(connection: Connection) -> list[Any]:
        with transaction(connection):
            rows = list(connection.execute(waiting))
            scopes = sorted({row.scope for row in rows})
            if len(scopes) > 1 and codes is None and selection.handler is None:
                raise DatabaseError(
                    f"Edits in {', '.join(scopes)} wait for a decision. Say whose old results to "
                    "keep, with --scope or --handler."
                )
            for row in rows:
                of_handler = columns.scope == row.scope, columns.handler == row.handler
                earlier = select(_CODES).where(*of_handler, columns.code == row.replaces)
                keeps = " ".join([row.keeps, *map(_with_kept, connection.execute(earlier))])
                kept = update(_CODES).where(*of_handler, columns.code == row.code)
                connection.execute(kept.values(is_kept=True, keeps=keeps.strip()))
        return rows

    return database.run(keep_all) if database.exists else []
