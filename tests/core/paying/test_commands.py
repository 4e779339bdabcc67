"""`wf run --sample`, `wf cache`, and what `wf inspect` says about money."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.paying import sql
from wf_core.cli.app import app

JOB = """
import os
import wf_core as wf

@wf.node(cache=3600, version=os.environ.get("PROMPT", "v1"))
async def label(number: int) -> int:
    with open("calls", "a") as log:
        print(number, file=log)
    wf.context().charge(0.5, tokens=100)
    return number

@wf.node(cache=3600, cache_name="shared")
async def total(numbers: list[int]) -> int:
    return sum(numbers)

@wf.workflow
async def job(count: int = 20):
    return await total((await wf.foreach(range(count), label, max_active=4)).results)
"""


@pytest.fixture
def wf(database):
    Path("job.py").write_text(JOB)

    def run(*arguments):
        setting = [] if arguments[0] == "inspect" else ["--database", database]
        result = CliRunner().invoke(app, [*arguments, *setting], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


def calls():
    return sorted(map(int, Path("calls").read_text().split()))


def store_in(output):
    return re.search(r"stored in (\S+)", output)[1]


def test_a_sample_prints_its_forecast_and_the_next_run_of_that_input_goes_on_from_it(wf):
    printed = wf("run", "job.py", "--sample", "2")
    assert "The sample ran 2 of the 20 items of root:label." in printed
    assert "Forecast of the cost: 10 in all, for 2,000 tokens." in printed
    assert "Run all items with: wf resume job.py --database URL --store .wf-runs/job/" in printed
    assert "Forecast of the time:" in wf("inspect", store_in(printed))

    full = wf("run", "job.py", "--refresh-cache")
    assert (store_in(full), calls()) == (store_in(printed), list(range(20)))
    assert store_in(wf("run", "job.py")) != store_in(full)


@pytest.mark.slow
def test_a_sample_of_another_input_is_left_alone(wf):
    sampled = wf("run", "job.py", "--sample", "2")
    whole = wf("run", "job.py", "--input", '{"count": 2}', "--sample", "2")
    assert store_in(whole) != store_in(sampled)
    assert "No loop has more than 2 items" in whole


def test_inspect_shows_cost_tokens_and_hits_by_handler(wf):
    wf("run", "job.py", "--input", '{"count": 15}')
    store = store_in(wf("run", "job.py"))
    shown = wf("inspect", store)
    assert "Cost: 2.5\nSaved by the cache: 7.5, in 15 hits\n" in shown
    assert re.search(r"label +2.5 +500 +15 +7.5\n", shown)
    spent = json.loads(wf("inspect", store, "--json"))["spending"]["label"]
    assert spent == {"cost": 2.5, "tokens": 500, "cache_hits": 15, "saved": 7.5, "unpriced": 0}


def test_a_run_can_bypass_the_cache(wf):
    wf("run", "job.py")
    wf("run", "job.py", "--refresh-cache")
    assert len(calls()) == 40


def test_the_cache_is_listed_by_handler_and_entries_are_removed(wf, database, monkeypatch):
    monkeypatch.setattr("wf_core.database.upkeep._REMOVED_AT_ONCE", 3)

    def listed(*chosen):
        found = json.loads(wf("cache", "--json", *chosen))
        return [(u["scope"], u["handler"], u["version"], u["entries"], u["hits"]) for u in found]

    assert "has no entries" in wf("cache")
    for prompt in ("v1", "v1", "v2"):
        monkeypatch.setenv("PROMPT", prompt)
        wf("run", "job.py")
    shared, old, new = everything = listed()
    assert everything == [
        ("@shared", "total", "", 1, 2),
        ("job", "label", "v1", 20, 20),
        ("job", "label", "v2", 20, 0),
    ]
    assert re.search(r"\ntotal +41 +0 +[\d,]+ +22\n", wf("cache"))
    assert (listed("--scope", "@shared"), listed("--handler", "label")) == ([shared], [old, new])

    assert wf("cache", "--remove", "--older-than", "1") == "Entries removed: 0.\n"
    assert wf("cache", "--remove", "--version", "v1") == "Entries removed: 20.\n"
    assert (listed(), sql(database, "SELECT handler FROM wf_cache_hits")) == (
        [shared, new],
        [("total",)],
    )
    sql(database, "UPDATE wf_cache SET expires_at = 0 WHERE handler = 'total'")
    assert wf("cache", "--remove", "--expired") == "Entries removed: 1.\n"
    sql(database, "UPDATE wf_cache SET created_at = created_at - 2 * 86400")
    assert wf("cache", "--remove", "--older-than", "1.5") == "Entries removed: 20.\n"


def test_removing_needs_a_choice_and_looking_makes_no_file():
    result = CliRunner().invoke(app, ["cache", "--remove"])
    assert "Say what to remove" in str(result.exception)
    assert "has no entries" in CliRunner().invoke(app, ["cache"]).output
    assert not Path(".wf-runs").exists()


def test_the_command_that_goes_on_from_a_sample_keeps_the_limits(wf):
    printed = wf("run", "job.py", "--sample", "2", "--max-cost", "50", "--budget", "3", "--strict")
    assert re.search(r"wf resume .* --budget 3 --max-cost 50.0 .* --strict", printed)


def test_a_sample_that_refreshed_the_cache_is_not_paid_for_again(wf):
    Path("job.py").write_text(JOB.replace("range(count)", "[7] * count"))
    wf("run", "job.py", "--sample", "4", "--refresh-cache")
    wf("run", "job.py", "--refresh-cache")
    assert calls() == [7]


def test_a_body_calls_its_own_handlers_although_two_have_one_name(wf):
    Path("two.py").write_text(
        "import wf_core as wf\n"
        "def make(model):\n"
        "    async def label(text): return model\n"
        "    return wf.node(label)\n"
        "small, large = make('small'), make('large')\n"
        "@wf.workflow\n"
        "async def job(): return await small('x') + await large('y')\n"
    )
    assert '"smalllarge"' in wf("run", "two.py")
