"""An SQLite file serves one machine at a time. Here, another machine is another boot id."""

import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import wf_core as wf
from dev.private_airflow import ROOT, wait_for
from tests.support.bodies import Service, execute
from tests.support.paying import DAY, each_of, results_of
from wf_core.database import one_machine
from wf_core.database.connection import Database
from wf_core.database.settings import DatabaseSettings
from wf_core.errors import DatabaseError

FILE = Path("mounted/wf.sqlite")
REFUSAL = "is in use on another machine"


@pytest.fixture(autouse=True)
def _quick_marks(monkeypatch):
    """A test that waited for the end of a watch would fail, so none can pass by that."""
    monkeypatch.setattr(one_machine, "_RENEW_SECONDS", 0.02)
    monkeypatch.setattr(one_machine, "_WATCH_SECONDS", 100)


def database_on(machine, file=FILE):
    """It is not opened yet."""
    Path("boot_id").write_text(machine)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(one_machine, "_BOOT_ID", Path("boot_id"))
        return Database(DatabaseSettings.of("it", file))


def use(database):
    return database.run(lambda connection: connection.exec_driver_sql("SELECT 1").scalar())


@contextmanager
def in_use_on(machine):
    with database_on(machine) as database:
        use(database)
        yield database


def marks():
    return list(FILE.parent.glob("*-machine-*"))


@pytest.mark.parametrize(
    "options",
    [{"cache": DAY}, {"limit": wf.RateLimit("api", requests=1000, per=1)}],
    ids=["cache", "rate limit"],
)
def test_a_run_is_refused_before_it_pays_while_another_machine_uses_the_file(options):
    service = Service(**options)
    with in_use_on("another"):
        run = execute(each_of(service.work, [1]), database=FILE)
    assert REFUSAL in run.error
    assert f'host name is "{socket.gethostname()}"' in run.error
    assert "Set database= to a PostgreSQL database" in run.error
    assert service.calls == []


def test_a_refused_machine_has_not_opened_the_file():
    other = database_on("another")
    with other, database_on("this") as database:
        other._mark.require_alone()
        with pytest.raises(DatabaseError, match=REFUSAL):
            use(database)
    assert list(FILE.parent.iterdir()) == []


def test_the_machine_that_was_first_goes_on_and_may_start_more_work():
    with in_use_on("first") as first, database_on("second") as second:
        with pytest.raises(DatabaseError, match=REFUSAL):
            use(second)
        assert use(first) == 1
        with database_on("first") as more:
            assert use(more) == 1


def test_a_run_that_was_refused_goes_on_later_and_pays_for_nothing_twice():
    cached, plain = Service(cache=DAY, name="cached"), Service()
    results_of(cached.work, [1], FILE)

    async def job():
        return [await plain.work(0), await cached.work(1), await cached.work(2)]

    with in_use_on("another"):
        assert REFUSAL in execute(job, database=FILE, store="run").error
    assert execute(job, database=FILE, store="run").output == {"value": [0, 1, 2]}
    assert plain.calls == [0]
    assert cached.calls == [1, 2]


def test_a_link_to_the_file_is_the_same_file():
    with in_use_on("another"):
        Path("link.sqlite").symlink_to(FILE)
        with (
            database_on("this", "link.sqlite") as database,
            pytest.raises(DatabaseError, match=REFUSAL),
        ):
            use(database)


def test_another_file_in_the_same_folder_is_free():
    with in_use_on("another"), database_on("this", FILE.with_name("own.sqlite")) as database:
        assert use(database) == 1


def test_of_machines_that_start_together_at_most_one_gets_the_file():
    start = threading.Barrier(4)

    def is_let_in(database):
        start.wait()
        try:
            return use(database)
        except DatabaseError as error:
            return REFUSAL not in str(error)

    with ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        databases = [stack.enter_context(database_on(name)) for name in "abcd"]
        assert sum(threads.map(is_let_in, databases)) <= 1


def test_containers_of_one_machine_share_the_file_whatever_their_host_names(monkeypatch):
    with in_use_on("this"):
        monkeypatch.setattr(socket, "gethostname", lambda: "a-new-container")
        with database_on("this") as database:
            assert use(database) == 1


def test_without_a_boot_id_a_machine_is_known_by_its_host_name(monkeypatch):
    monkeypatch.setattr(one_machine, "_BOOT_ID", Path("missing"))
    settings = DatabaseSettings.of("it", FILE)
    with Database(settings) as first:
        use(first)
        monkeypatch.setattr(socket, "gethostname", lambda: "another")
        with Database(settings) as second, pytest.raises(DatabaseError, match=REFUSAL):
            use(second)


def test_two_machines_may_use_the_file_one_after_the_other():
    service = Service(cache=DAY)
    results_of(service.work, [1], FILE)
    assert marks() == []
    with in_use_on("another"):
        assert len(marks()) == 1
    assert results_of(service.work, [1], FILE) == [1]
    assert service.calls == [1]


KILLED = """
import os, pathlib, signal, sys
from wf_core.database import connection, one_machine, settings

one_machine._BOOT_ID = pathlib.Path(sys.argv[2])
database = connection.Database(settings.DatabaseSettings.of("it", sys.argv[1]))
database.run(lambda _: os.kill(os.getpid(), signal.SIGKILL))
"""


def mark_of_killed_process(machine):
    (boot_id := Path("boot_id").absolute()).write_text(machine)
    subprocess.run([sys.executable, "-c", KILLED, FILE.absolute(), boot_id], cwd=ROOT)
    (mark,) = marks()
    return mark


def test_a_mark_from_before_a_reboot_is_watched_and_then_removed(monkeypatch):
    mark_of_killed_process("before the reboot")
    monkeypatch.setattr(one_machine, "_WATCH_SECONDS", 0.2)
    assert results_of(Service(cache=DAY).work, [1], FILE) == [1]
    assert marks() == []


def test_an_old_mark_is_removed_without_a_wait():
    yesterday = time.time() - DAY.total_seconds()
    os.utime(mark_of_killed_process("another"), (yesterday, yesterday))
    assert results_of(Service(cache=DAY).work, [1], FILE) == [1]
    assert marks() == []


def test_a_killed_process_does_not_hold_up_its_own_machine(monkeypatch):
    mark_of_killed_process("this")
    monkeypatch.setattr(one_machine, "_BOOT_ID", Path("boot_id").absolute())
    assert results_of(Service(cache=DAY).work, [1], FILE) == [1]


def test_a_process_that_was_taken_for_dead_looks_again_before_it_goes_on():
    with in_use_on("stalled") as stalled:
        marks()[0].unlink()
        with in_use_on("another"), pytest.raises(DatabaseError, match=REFUSAL):
            wait_for(lambda: not use(stalled), "the refusal", 30, every=0.02)
