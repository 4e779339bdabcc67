"""The cache and the rate limits behind PgBouncer, where a session is not ours to keep."""

import uuid
from contextlib import contextmanager

import pytest

import wf_core as wf
from dev.private_pgbouncer import PrivatePgBouncer, find_pgbouncer
from tests.support.bodies import Service, execute
from tests.support.paying import DAY, each_of, results_of, sql
from wf_core.database.commands import cache_command
from wf_core.database.settings import DatabaseSettings
from wf_core.database.upkeep import Selection

pytestmark = pytest.mark.postgres

LIMIT = wf.RateLimit("api", requests=10_000, per=1)
# Psycopg prepares a statement once it has run five times.
VALUES = list(range(12))
LEFT_IN_SESSION = """
SELECT name FROM pg_prepared_statements
UNION ALL SELECT name FROM pg_settings WHERE source = 'session' AND name != 'application_name'
UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
UNION ALL SELECT relname FROM pg_class WHERE relpersistence = 't'
"""


@pytest.fixture(params=["psycopg", "psycopg2"])
def behind_pgbouncer(request, postgres_server, tmp_path):
    """Gives the URL of a new database. All its clients share one session of PostgreSQL."""
    if find_pgbouncer() is None:
        pytest.skip("PgBouncer is not installed")

    @contextmanager
    def start(**settings):
        direct = postgres_server.create(f"test_{uuid.uuid4().hex}")
        log = tmp_path / "pgbouncer.log"
        with PrivatePgBouncer(postgres_server, log, default_pool_size="1", **settings) as pooler:
            yield pooler.url_for(direct).replace("postgresql:", f"postgresql+{request.param}:")

    return start


# With the second, each transaction finds its session as new, as it would on another connection.
@pytest.mark.parametrize("is_reset", ["0", "1"], ids=["a shared session", "a new session"])
def test_later_runs_use_the_cache_and_the_rate_limit(behind_pgbouncer, is_reset, caplog):
    service = Service(cache=DAY, limit=LIMIT)
    with behind_pgbouncer(server_reset_query_always=is_reset) as database:
        for values in (VALUES, VALUES, list(range(24))):
            run = execute(each_of(service.work, values, max_active=1), database=database)
            assert run.error is None
        assert sql(database, "SELECT name FROM wf_rate_limits") == [("api",)]
    assert service.calls == list(range(24))
    assert "is tried again" not in caplog.text


def test_a_run_leaves_nothing_in_the_session_that_other_clients_get(behind_pgbouncer):
    job = each_of(Service(cache=DAY, limit=LIMIT).work, VALUES, max_active=1)
    with behind_pgbouncer() as database:
        assert execute(job, database=database).error is None
        assert sql(database, LEFT_IN_SESSION) == []


def test_a_command_removes_entries(behind_pgbouncer):
    with behind_pgbouncer() as database:
        results_of(Service(cache=DAY).work, VALUES, database)
        settings, selection = DatabaseSettings.of("it", database), Selection(handler="work")
        printed = cache_command(settings, selection, removes=True, keeps=False, as_json=False)
    assert printed == "Entries removed: 12."


def test_a_startup_parameter_stops_the_run_at_once_with_the_remedy(behind_pgbouncer, caplog):
    service = Service(cache=DAY)
    with behind_pgbouncer() as database:
        run = execute(each_of(service.work, [1]), database=f"{database}?options=-cwork_mem%3D8MB")
    assert "ALTER ROLE" in run.error
    assert service.calls == []
    assert "is tried again" not in caplog.text


def test_the_tables_go_into_the_schema_that_is_set_for_the_user(behind_pgbouncer):
    with behind_pgbouncer(server_lifetime="0") as database:  # A setting is for new sessions.
        name = database.rpartition("/")[2]
        sql(database, "CREATE SCHEMA wf")
        sql(database, f"ALTER ROLE CURRENT_USER IN DATABASE {name} SET search_path = wf")
        results_of(Service(cache=DAY).work, [1], database)
        assert sql(database, "SELECT count(*) FROM wf.wf_cache") == [(1,)]
