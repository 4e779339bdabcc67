"""Opens the database, and retries what fails there as a store's operations are.

Behind PgBouncer in transaction mode, each transaction may get another connection to PostgreSQL. So
nothing may outlast a transaction: no prepared statement, temporary table, plain `SET` or session's
advisory lock. We send no startup parameter either, as PgBouncer refuses most.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import Any, Final, Self, TypeVar

from sqlalchemy import URL, Connection, Engine, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError

from wf_core.database import tables
from wf_core.database.one_machine import MachineMark
from wf_core.database.settings import DatabaseSettings
from wf_core.errors import DatabaseError, StoreError
from wf_core.retrying import is_permanent, with_retries

log = logging.getLogger(__name__)

T = TypeVar("T")

_LASTING_SQLITE_FAULTS: Final = ("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_ERROR")
# How long one try waits for a lock or a connection.
_WAIT_SECONDS: Final = 5
# A machine that dies inside a transaction must not keep its locks.
_BEGIN_ON_POSTGRESQL: Final = (
    f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = '{2 * _WAIT_SECONDS}s'; "
    f"SET LOCAL lock_timeout = '{_WAIT_SECONDS}s'"
)


class Database:
    """An open database. Its methods block, and any thread may call them."""

    def __init__(self, settings: DatabaseSettings) -> None:
        self._settings = settings
        self._url = _checked_url(settings)
        self._is_ready = False
        self._engine = self._create_engine()
        self._mark = MachineMark(Path(str(self)), settings.setting) if self._is_sqlite else None
        if self._mark is not None:  # Work that was given up may go on after `close`.
            weakref.finalize(self, self._mark.release)

    def __str__(self) -> str:
        """Its name in messages, which has no user, password or query."""
        url = self._url
        if self._is_sqlite:
            return str(url.database)
        return str(URL.create("postgresql", host=url.host, port=url.port, database=url.database))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()
        if self._mark is not None:
            self._mark.release()

    @property
    def exists(self) -> bool:
        """False for an SQLite file that no run has made yet."""
        return not self._is_sqlite or Path(str(self)).exists()

    def run(self, work: Callable[[Connection], T]) -> T:
        """Do some work, again if it fails. Outside a `transaction`, each statement commits."""
        try:
            return with_retries(
                lambda: self._try(work), self._settings.retry_seconds, _is_permanent, self._warn
            )
        except StoreError:
            raise
        except (DBAPIError, OSError) as error:
            if _is_refused_parameter(error):
                raise DatabaseError(
                    f"{self._settings.setting} names {self}, where PgBouncer refuses the "
                    f"connection ({_cause_of(error)}). Take that parameter out of the URL, the "
                    "Connection's extras or PGOPTIONS. Give the setting to the database's user "
                    "instead, as in ALTER ROLE name SET search_path = wf."
                ) from None
            raise self._settings.unavailable(str(self), _cause_of(error)) from None

    def wipe_free_space(self) -> None:
        """SQLite keeps the bytes of deleted rows. PostgreSQL drops them when it next vacuums."""
        for statement in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)") if self._is_sqlite else ():
            self.run(methodcaller("exec_driver_sql", statement))

    @property
    def _is_sqlite(self) -> bool:
        return self._url.get_backend_name() == "sqlite"

    def _create_engine(self) -> Engine:
        wait = min(_WAIT_SECONDS, self._settings.retry_seconds / 4)
        options = {"timeout": wait} if self._is_sqlite else {"connect_timeout": _WAIT_SECONDS}
        arguments: dict[str, Any] = {k: v for k, v in options.items() if k not in self._url.query}
        try:
            if self._url.get_driver_name() == "psycopg":  # It would prepare frequent statements.
                arguments["prepare_threshold"] = None
            return create_engine(
                self._url,
                isolation_level="AUTOCOMMIT",
                hide_parameters=True,
                connect_args=arguments,
            )
        except (ImportError, ArgumentError) as error:
            raise DatabaseError(
                f"{self._settings.setting} names {self}, whose driver cannot be loaded ({error}). "
                'Install the extra "postgres" of wf-airflow.'
            ) from None

    def _try(self, work: Callable[[Connection], T]) -> T:
        if self._mark is not None:
            self._mark.require_alone()  # It also makes the file's folder.
        with self._engine.connect() as connection:
            try:
                if not self._is_ready:
                    self._prepare(connection)
                return work(connection)
            except BaseException:
                connection.invalidate()  # Closing it ends its transaction, whatever went wrong.
                raise

    def _prepare(self, connection: Connection) -> None:
        if self._is_sqlite:  # In this mode, readers and the writer do not wait for each other.
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        if (tables.stored_version(connection) or 0) < tables.SCHEMA_VERSION:
            with transaction(connection):
                tables.bring_up_to_date(connection)
        version = tables.stored_version(connection)
        if version != tables.SCHEMA_VERSION:
            raise DatabaseError(
                f"The database {self} has schema version {version}, and this release uses "
                f"{tables.SCHEMA_VERSION}. Upgrade wf-airflow, or name another database with "
                f"{self._settings.setting}."
            )
        self._is_ready = True

    def _warn(self, error: Exception) -> None:
        log.warning("The database %s failed, and is tried again. %s", self, _cause_of(error))


@contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    """For work inside `Database.run`. On SQLite, it keeps all other writers out from its start."""
    is_sqlite = connection.dialect.name == "sqlite"
    connection.exec_driver_sql("BEGIN IMMEDIATE" if is_sqlite else _BEGIN_ON_POSTGRESQL)
    yield
    connection.exec_driver_sql("COMMIT")


def _checked_url(settings: DatabaseSettings) -> URL:
    location = settings.locate()
    if isinstance(location, Path):
        return URL.create("sqlite", database=str(location))
    remedy = "Give one such as postgresql://user:password@host/name or sqlite:////path/to/file."
    try:
        url = make_url(location)
    except (ArgumentError, ValueError):
        raise DatabaseError(f"{settings.setting} is not a database's URL. {remedy}") from None
    if url.drivername == "postgres":  # Airflow's Connections, and many hosts, spell it so.
        url = url.set(drivername="postgresql")
    kind = url.get_backend_name()
    if kind not in ("sqlite", "postgresql"):
        raise DatabaseError(f'{settings.setting} is a URL for "{kind}". {remedy}')
    if kind == "sqlite" and url.database in (None, "", ":memory:"):
        raise DatabaseError(f"{settings.setting} names no file, so nothing is kept. {remedy}")
    return url


def _is_permanent(error: Exception) -> bool:
    if isinstance(error, OSError):
        return is_permanent(error)
    if _is_refused_parameter(error):
        return True
    if not isinstance(error, OperationalError | InterfaceError):
        return not getattr(error, "connection_invalidated", False) and not _has_timed_out(error)
    return getattr(error.orig, "sqlite_errorname", "").startswith(_LASTING_SQLITE_FAULTS)


def _is_refused_parameter(error: Exception) -> bool:
    """Whether PgBouncer refuses a parameter that the user has given, such as `options`."""
    return "unsupported startup parameter" in _cause_of(error)


def _has_timed_out(error: Exception) -> bool:
    """Whether PostgreSQL ended a transaction of ours because this process had stalled."""
    return type(getattr(error, "orig", None)).__name__ == "IdleInTransactionSessionTimeout"


def _cause_of(error: Exception) -> str:
    cause = error.orig if isinstance(error, DBAPIError) else error
    return " ".join(str(cause).partition("\n")[0].split())
