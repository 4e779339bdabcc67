"""The tables, and how they are created. `docs/storage-format.md` describes them."""

from __future__ import annotations

from typing import Any, Final

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    func,
    inspect,
    literal,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

SCHEMA_VERSION: Final = 2
# Among the codes of a handler, this says that it has entries from the first schema.
SCHEMA_1: Final = "schema 1"
# Any number will do, if other users of PostgreSQL's advisory locks are unlikely to choose it.
_CREATION_LOCK: Final = 0x77665F736368656D

_metadata: Final = MetaData()

schema: Final = Table("wf_schema", _metadata, Column("version", Integer, nullable=False))

cache: Final = Table(
    "wf_cache",
    _metadata,
    Column("key", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("handler", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("code", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("cost", Double, nullable=False),
    Column("is_encrypted", Boolean, nullable=False),
    Column("data", LargeBinary, nullable=False),
    # The same as `key`, but without the code. An entry of schema 1 has none.
    Column("call", Text),
)
_BY_CALL: Final = Index("wf_cache_by_call", cache.c.call)

cache_codes: Final = Table(
    "wf_cache_codes",
    _metadata,
    Column("scope", Text, primary_key=True),
    Column("handler", Text, primary_key=True),
    Column("version", Text, primary_key=True),
    Column("code", Text, primary_key=True),
    Column("parts", Text, nullable=False, server_default="{}"),
    Column("used_at", Double, nullable=False, server_default="0"),
    Column("carries_other_names", Boolean, nullable=False, server_default=false()),
    Column("stopped_at_limit", BigInteger),
    Column("replaces", Text, nullable=False, server_default=""),
    Column("is_paid", Boolean, nullable=False, server_default=false()),
    Column("is_kept", Boolean, nullable=False, server_default=false()),
    Column("keeps", Text, nullable=False, server_default=""),
)

cache_bindings: Final = Table(
    "wf_cache_bindings",
    _metadata,
    Column("callable", Text, primary_key=True),
    Column("code", Text, nullable=False),
    Column("carried", Text, nullable=False),
)

cache_secrets: Final = Table(
    "wf_cache_secrets",
    _metadata,
    Column("scope", Text, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

cache_hits: Final = Table(
    "wf_cache_hits",
    _metadata,
    Column("scope", Text, primary_key=True),
    Column("handler", Text, primary_key=True),
    Column("version", Text, primary_key=True),
    Column("hits", BigInteger, nullable=False),
)


rate_limits: Final = Table(
    "wf_rate_limits",
    _metadata,
    Column("name", Text, primary_key=True),
    Column("schedule", Text, nullable=False),
)


def insert(connection: Connection, table: Table) -> Any:
    """An INSERT that can say what to do on a conflict. Both databases spell that alike."""
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    return dialect.insert(table)


def stored_version(connection: Connection) -> int | None:
    if not inspect(connection).has_table(schema.name):
        return None
    version: int | None = connection.scalar(select(schema.c.version))
    return version


def bring_up_to_date(connection: Connection) -> None:
    """Call this in a transaction. Of many processes that start at once, one does the work."""
    if connection.dialect.name == "postgresql":  # On SQLite, the transaction is the lock.
        connection.execute(select(func.pg_advisory_xact_lock(_CREATION_LOCK)))
    version = stored_version(connection)
    if version is None:
        _metadata.create_all(connection)
        connection.execute(schema.insert().values(version=SCHEMA_VERSION))
    elif version == 1:
        _migrate_from_schema_1(connection)


def _migrate_from_schema_1(connection: Connection) -> None:
    """No entry is changed. `cache.py` binds each to the code that first runs afterwards."""
    connection.exec_driver_sql('ALTER TABLE wf_cache ADD COLUMN "call" TEXT')
    _BY_CALL.create(connection)
    _metadata.create_all(connection)
    names = ["scope", "handler", "version"]
    handlers = select(*(cache.c[name] for name in names), literal(SCHEMA_1)).distinct()
    connection.execute(cache_codes.insert().from_select([*names, "code"], handlers))
    connection.execute(schema.update().values(version=SCHEMA_VERSION))
