"""Makes the cache's keys depend on a secret, so that a reader of the database cannot test a guess.

Each scope has a random secret, which is stored encrypted. So the keys outlast a new Fernet key.
"""

from __future__ import annotations

import secrets
import time
from dataclasses import dataclass
from hashlib import blake2b

from sqlalchemy import Connection, exists, select, update

from wf_core.database import tables
from wf_core.database.connection import Database
from wf_core.errors import DatabaseError, StoreError
from wf_core.storage.privacy import Privacy


@dataclass(frozen=True)
class Hashing:
    """Without a secret, digests are stored as they are."""

    secret: bytes | None

    def stored(self, digest: str) -> str:
        if self.secret is None:
            return digest
        return blake2b(digest.encode(), digest_size=16, key=self.secret).hexdigest()

    def spellings(self, digest: str) -> set[str]:
        """Rows from a time with no Fernet key have the digest itself."""
        return {self.stored(digest), digest}


def hashing_of(database: Database, privacy: Privacy, scope: str, *, may_replace: bool) -> Hashing:
    """`may_replace` says that the run wants no entry, so a lost key need not stop it."""
    table = tables.cache_secrets
    of_scope = table.c.scope == scope

    def read(connection: Connection) -> bytes | None:
        if privacy.encrypts:
            new = {"scope": scope, "data": privacy.encrypt(secrets.token_bytes(32))}
            connection.execute(tables.insert(connection, table).on_conflict_do_nothing(), new)
        data: bytes | None = connection.scalar(select(table.c.data).where(of_scope))
        return data

    data = database.run(read)
    if data is None:
        return Hashing(None)
    secret = _decrypted(privacy, data)
    if secret is None and not may_replace:
        _require_no_entry(database, privacy, scope)
    if not privacy.encrypts:
        return Hashing(None)
    # It is stored under the newest key each time, so that older keys can be dropped.
    renewed = privacy.encrypt(secret or secrets.token_bytes(32))
    renew = update(table).where(of_scope, table.c.data == data).values(data=renewed)
    database.run(lambda db: db.execute(renew))
    # Another process may have replaced a lost secret first.
    return Hashing(secret or _decrypted(privacy, database.run(read) or b""))


def _decrypted(privacy: Privacy, data: bytes) -> bytes | None:
    try:
        return privacy.decrypt(data) if privacy.encrypts else None
    except StoreError:
        return None


def _require_no_entry(database: Database, privacy: Privacy, scope: str) -> None:
    """Without the secret no entry would be found, and all would be paid for again."""
    cache = tables.cache.c
    alive = exists().where(cache.scope == scope, cache.is_encrypted, cache.expires_at > time.time())
    if database.run(lambda db: db.scalar(select(alive))):
        cause = (
            "was encrypted with another key. Add the old key after the new one."
            if privacy.encrypts
            else "is encrypted, and there is no key here."
        )
        raise DatabaseError(
            f'The cache of "{scope}" at {database} {cause} To pay for its calls again, remove its '
            "entries with `wf cache` or `airflow wf cache`."
        )
