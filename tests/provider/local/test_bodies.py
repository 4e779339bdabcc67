"""Workflows in plain Python, with the real scheduler, `kill -9` and a browser."""

import re
from collections import Counter

import pytest
from playwright.sync_api import expect

from tests.support.browsing import Visitor
from tests.support.live import Run

COUNT = 5000
DOUBTFUL = [7, 1200, 4900]
BEFORE = "await first(number)\n    await second(number)"
AFTER = "await added(number)\n    await asyncio.gather(second(number), first(number))"


@pytest.fixture
def dag_file(airflow):
    path = airflow.home / "dags/bodies.py"
    text = path.read_text()
    yield path
    path.write_text(text)


def test_a_body_survives_a_kill_an_edit_and_questions_and_pays_only_for_what_is_new(
    airflow, browser, dag_file
):
    suspend = [{"try": 1, "after": 5000}]
    run = Run(airflow, "body_strict", count=COUNT, doubtful=DOUBTFUL, delay=0.01, suspend=suspend)
    process = run.suspended()
    dag_file.write_text(dag_file.read_text().replace(BEFORE, AFTER))
    process.kill()
    asked = run.reach("deferred").questions(3)
    run.answer([q for q in asked if q["payload"]["value"] == 7], lambda _: -7).raise_for_status()

    with Visitor(browser, airflow) as visitor:
        run.until(lambda: run.calls(value=-7), "the answered item to go on")
        tab = visitor.open_tab(run.reach("deferred"))
        expect(tab.locator("a.step.waiting")).to_contain_text("2 open")
        tab.get_by_label("Choose handle › 1200", exact=True).check()
        expect(tab.get_by_label("note")).to_have_value("a draft")
        expect(tab.get_by_label("value")).to_have_value("1200")
        visitor.photograph("body-draft")
        tab.get_by_label("value").fill("-1200")
        tab.get_by_role("button", name="Submit").click()
        expect(tab.get_by_role("status")).to_have_text("Answered 1 question.")
        tab.get_by_role("button", name="Submit").press("Enter")
        expect(tab.locator("header .badge")).to_have_text("completed", timeout=90_000)
        visitor.follow(tab.get_by_role("link", name=re.compile("^Trace")))
        visitor.photograph("body-completed")

    assert run.succeed().output()["seen"] == [-n if n in (7, 1200) else n for n in range(COUNT)]
    made = Counter((call["step"], call["value"], call["key"]) for call in run.calls())
    assert len(made) == 4 * COUNT + 2
    assert made.total() - len(made) <= 64


def test_the_same_body_runs_in_shards_and_a_body_reads_variables_and_connections(airflow):
    airflow.api("POST", "variables", {"key": "settings", "value": '{"scale": 2}'})
    airflow.api("POST", "connections", {"connection_id": "service", "conn_type": "http", "port": 1})
    reading = Run(airflow, "body_reading")
    run = Run(airflow, "body_sharded", count=COUNT, doubtful=[7])
    asked = run.questions(task="big.shard", index=0)
    run.answer(asked, lambda _: -7, task="big.shard", index=0).raise_for_status()
    assert run.succeed().output("big.merge")["seen"] == [-7 if n == 7 else n for n in range(COUNT)]
    assert len(run.calls()) == 3 * COUNT + 2
    assert reading.succeed().output() == {"value": [2 * n + 1 for n in range(20)]}
