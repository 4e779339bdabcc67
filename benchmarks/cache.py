"""What a hit costs in a cache that holds a million entries, on either database."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy

from benchmarks.rows import Row
from benchmarks.trials import Entry, contest
from dev.private_postgres import PrivatePostgres

# Their keys are spread as evenly as real ones, so a look-up goes through the whole index.
_FILL = """
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :count)
INSERT INTO wf_cache
SELECT {key}, 'other', handler, version, code, origin, created_at, expires_at, cost, is_encrypted,
       data, {key}
FROM numbers, (SELECT * FROM wf_cache LIMIT 1) AS example
"""
_KEYS = {"sqlite": "lower(hex(randomblob(16)))", "postgresql": "md5(CAST(n AS text))"}


def cache_hits(scale: float, rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="wf-bench-") as folder:
        yield _row("SQLite", f"sqlite:///{folder}/cache.sqlite", scale, rounds)
        with PrivatePostgres(Path(folder, "postgres.log")) as server:
            yield _row("PostgreSQL", server.create("cache"), scale, rounds)


def _row(name: str, url: str, scale: float, rounds: int) -> Row:
    size, entries = int(10_000 * scale), int(1_000_000 * scale)
    contest(Entry("ours.cache_misses", size, True, server=url), rounds=1)
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        fill = sqlalchemy.text(_FILL.format(key=_KEYS[engine.name]))
        connection.execute(fill, {"count": entries - size})
        connection.exec_driver_sql("ANALYZE")
    hits, calls = contest(
        Entry("ours.cache_hits", size, True, server=url),
        Entry("ours.one_call_in_body", size, True),
        rounds=rounds,
    )
    figures = hits.seconds / size * 1e6, "a stored call", calls.seconds / size * 1e6
    return Row(f"a hit among {entries:,} entries, {name}", "µs", *figures, "within", 3)
