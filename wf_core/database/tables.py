"""The tables, and how they are created. `docs/storage-format.md` describes them."""

from __future__ import annotations

from typing import Any, Final

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    func,
    inspect,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

SCHEMA_VERSION: Final = 1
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


def create_tables(connection: Connection) -> None:
    """Call this in a transaction. Of many processes that start at once, one creates the tables."""
    if connection.dialect.name == "postgresql":  # On SQLite, the transaction is the lock.
        connection.execute(select(func.pg_advisory_xact_lock(_CREATION_LOCK)))
    if stored_version(connection) is None:
        _metadata.create_all(connection)
        connection.execute(schema.insert().values(version=SCHEMA_VERSION))
