"""A run's ledger counts all that is spent once, on its day."""

import shutil

import wf_core as wf
from tests.core.storage.test_stored_runs import SAMPLES
from tests.support.jobs import shouting
from tests.support.paying import DAY
from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core.database.settings import DatabaseSettings
from wf_core.journal.ledger import Use, day_of
from wf_core.storage.stores import open_store


def test_each_day_has_what_was_spent_on_it_and_a_replay_adds_nothing(tmp_path, monkeypatch):
    @wf.node(cache=DAY * 9)
    async def label(number: int) -> int:
        wf.context().charge(0.5, tokens=10)
        return 1 // number

    async def job():
        await wf.foreach([1, 1, 0], label, on_error="collect")
        await wf.ask("go on")
        await label(2)

    stored = Stored(MemoryStore(), database=DatabaseSettings.of("", tmp_path / "db"))
    monkeypatch.setattr("wf_core.journal.ledger.day_of", lambda _: today)
    today = "first"
    asked = stored.run(job).interrupts
    today = "second"
    stored.run(job)
    today = "third"
    stored.run(job, answer=asked, retry=True)
    assert stored.stored.ledger().days == {
        "first": {"label": Use(1, 20, calls=2, cache_hits=1, saved=0.5)},
        "third": {"label": Use(1, 20, calls=2)},
    }
    assert stored.stores.replacing_run("job", None).ledger() == stored.stored.ledger()


def test_a_job_s_requests_are_its_calls():
    shout, service = shouting()
    service.price = 0.25

    async def job():
        await wf.foreach(["a", "b"], shout, max_active=2)

    stored = Stored(MemoryStore())
    for _ in range(2):
        stored.run(job)
    assert list(stored.stored.ledger().days.values()) == [{"shout": Use(0.5, calls=2)}]


def test_a_run_of_an_earlier_format_counts_for_its_first_day(tmp_path):
    run = Stored(
        open_store(shutil.copytree(SAMPLES / "version-2/counting/run", tmp_path / "r"))
    ).stored
    assert run.ledger().days == {day_of(run.head.started_at): {"double": Use(6)}}
