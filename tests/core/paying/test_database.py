"""The database that runs share: where it is, how it is made, and what its faults cost."""

import sqlite3
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy

import wf_core as wf
from dev.private_airflow import free_port
from tests.support.bodies import Service, execute, resume
from tests.support.live import postgres
from tests.support.paying import DAY, each_of, results_of, sql
from wf_core import retrying


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr(retrying, "DEFAULT_RETRY_SECONDS", 0.4)


def test_the_default_is_a_file_that_is_made_on_first_use():
    results_of(Service().work, [1], None)
    assert not Path(".wf-runs").exists()

    service = Service(cache=DAY)
    for database in (None, None, Path(".wf-runs/database.sqlite")):
        results_of(service.work, [1], database)
    assert service.calls == [1]


STARTER = """
import sys
import sqlalchemy
from wf_core.database.connection import Database
from wf_core.database.settings import DatabaseSettings

database = Database(DatabaseSettings("it", lambda: sys.argv[1], retry_seconds=20))
database._warn = lambda error: sys.exit(str(error))
print("ready", flush=True)
sys.stdin.read()
database.run(lambda connection: None)
"""


@pytest.mark.slow
def test_many_processes_may_create_the_tables_at_once(database):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    started = [
        subprocess.Popen([sys.executable, "-c", STARTER, database], **pipes) for _ in range(6)
    ]
    for process in started:
        process.stdout.readline()
    for process in started:
        process.stdin.close()

    assert [process.wait() for process in started] == [0] * 6
    assert sql(database, "SELECT version FROM wf_schema") == [(2,)]


def test_tables_of_a_later_release_are_refused_before_anything_is_paid(database):
    service = Service(cache=DAY)
    results_of(service.work, [1], database)
    sql(database, "UPDATE wf_schema SET version = 3")

    error = execute(each_of(service.work, [2]), database=database).error

    assert ("has schema version 3" in error, "database=" in error) == (True, True)
    assert service.calls == [1]


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://user:hunter2@127.0.0.1/wf", 'is a URL for "mysql"'),
        ("sqlite://", "names no file"),
        ("postgresql://user:hunter2@127.0.0.1:port/wf", "is not a database's URL"),
        ("postgresql+unknown://user:hunter2@127.0.0.1/wf", "driver cannot be loaded"),
        ("postgres://user:hunter2@127.0.0.1:{port}/wf?password=hunter2", "Connection refused"),
        ("sqlite:///{folder}", "unable to open database file"),
        ("sqlite:///{folder}/notes.txt", "file is not a database"),
        ("sqlite:///{folder}/notes.txt/wf.sqlite", "File exists"),
    ],
)
def test_a_database_that_cannot_be_used_names_the_setting_and_no_password(url, cause, tmp_path):
    (tmp_path / "notes.txt").write_text("This is not a database. " * 100)
    service = Service(cache=DAY)

    run = execute(
        each_of(service.work, [1]), database=url.format(port=free_port(), folder=tmp_path)
    )

    assert (cause in run.error, "database=" in run.error) == (True, True), run.error
    assert ("hunter2" in run.error, service.calls) == (False, [])


@contextmanager
def locked(database):
    engine = sqlalchemy.create_engine(database, poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        is_sqlite = database.startswith("sqlite")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if is_sqlite else "LOCK TABLE wf_cache")
        yield


@contextmanager
def full(database):
    """SQLite is really out of pages. PostgreSQL is made to give the error of a full disk."""
    if database.startswith("sqlite"):

        def limit_size(connection, *_):
            if isinstance(connection, sqlite3.Connection):
                connection.execute("PRAGMA max_page_count = 1")

        sqlalchemy.event.listen(sqlalchemy.Pool, "checkout", limit_size)
        yield
        sqlalchemy.event.remove(sqlalchemy.Pool, "checkout", limit_size)
        return
    refuse = "BEGIN RAISE EXCEPTION 'the disk is full' USING ERRCODE = 'disk_full'; END"
    sql(database, f"CREATE FUNCTION no() RETURNS trigger AS $$ {refuse} $$ LANGUAGE plpgsql")
    sql(database, "CREATE TRIGGER no BEFORE INSERT ON wf_cache EXECUTE FUNCTION no()")
    yield
    sql(database, "DROP TRIGGER no ON wf_cache")


def require_nothing_lost(database, fault, count, store):
    """Let the fault begin in the last call but one. Gives the run's error."""
    values, calls = [f"{number} " * 3000 for number in range(count)], []

    @wf.node(cache=DAY)
    async def work(value: str) -> str:
        calls.append(value)
        if len(calls) == 3:
            fault.__enter__()
        return value

    job = each_of(work, values, max_active=2)
    run = execute(job, database=database, store=store)
    fault.__exit__(None, None, None)
    assert (run.status, "database=" in run.error) == ("failed", True)

    if store is None:
        resumed = resume(job, run, database=database)
    else:
        resumed = execute(job, database=database, store=store)
    assert resumed.output["results"] == values
    assert results_of(work, values, database) == values
    assert sorted(calls) == sorted(values)
    return run.error


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize(("count", "store"), [(3, "run"), (10, None)], ids=["at the end", "midway"])
@pytest.mark.parametrize(("fault", "cause"), [(locked, "lock|no answer"), (full, "is full")])
def test_a_locked_or_full_database_fails_the_run_and_its_resume_fills_the_cache(
    database, fault, cause, count, store
):
    error = require_nothing_lost(database, fault(database), count, store)
    assert any(word in error for word in cause.split("|")), error


@pytest.mark.postgres
@pytest.mark.slow
def test_a_server_that_is_down_is_waited_for_and_then_fails_the_run(tmp_path, monkeypatch):
    with postgres(tmp_path / "log", fsync="off") as server:
        database, calls = server.create("wf"), []

        @wf.node(cache=DAY, threaded=True)
        def restart(number: int) -> int:
            calls.append(number)
            server.stop()
            server.start()
            return number

        async def job():
            return [await wf.call(restart, 1), await wf.call(restart, 2)]

        assert [execute(job, database=database).error for _ in range(2)] == [None, None]
        assert calls == [1, 2]

        @contextmanager
        def down():
            server.stop()
            yield
            server.start()

        monkeypatch.setattr(retrying, "DEFAULT_RETRY_SECONDS", 0.4)
        assert "Connection refused" in require_nothing_lost(database, down(), 10, "run")


def test_a_damaged_entry_stops_the_run_and_a_refresh_replaces_it(database):
    service = Service(cache=DAY)
    results_of(service.work, [1], database)
    sql(database, "UPDATE wf_cache SET data = substr(data, 1, 5)")

    error = execute(each_of(service.work, [1]), database=database).error
    assert ('An entry of "work"' in error, "is damaged" in error) == (True, True)
    for refreshes in (True, False):
        assert results_of(service.work, [1], database, refresh_cache=refreshes) == [1]
    assert service.calls == [1, 1]
