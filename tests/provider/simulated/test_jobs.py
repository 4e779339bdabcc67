"""Batch jobs in a task: its wakes, and what cancels them."""

import json

import pytest
from playwright.sync_api import expect

from tests.support import pages
from tests.support.batch_server import BatchServer
from tests.support.simulated import Run
from wf_airflow.worker import runner


@pytest.fixture
def server(airflow, monkeypatch):
    airflow.parse("batching")
    with BatchServer(seconds=1000).running() as running:
        connection = {"conn_type": "generic", "host": running.url, "password": "the-key"}
        monkeypatch.setenv("AIRFLOW_CONN_BATCHES", json.dumps(connection))
        yield running


def with_jobs(run, server, count):
    run.until(lambda: len(server.jobs) >= count, f"{count} jobs")
    return run


def approve(run, questions):
    answers = [{"interrupt_id": q["id"], "outcome": "approve", "payload": {}} for q in questions]
    run.post("/answers", {"answers": answers}).raise_for_status()


def test_a_wake_with_no_news_opens_no_session_but_an_answer_does(airflow, server, monkeypatch):
    sessions, real = [], runner.Session
    monkeypatch.setattr(runner, "Session", lambda *a, **k: sessions.append(1) or real(*a, **k))
    run = with_jobs(Run(airflow, "batching", count=3), server, 1)
    run.until(lambda: run.log().count("No job has news") == 2, "two quiet wakes")
    assert len(sessions) == 1

    server.finish()
    with_jobs(run, server, 2)
    server.finish()
    first, *others = run.questions(3)
    approve(run, [first])
    with_jobs(run, server, 3)
    quiet = run.log().count("No job has news")
    run.until(lambda: run.log().count("No job has news") > quiet, "a quiet wake with questions")
    approve(run, others)
    with_jobs(run, server, 4)
    server.finish()

    assert run.succeed().output()["value"] == [f"T{n} found t{n} paid t{n}" for n in range(3)]
    assert run.output(key="wf_run")["cost"] == pytest.approx(server.cost)
    assert [(job["requests"], job["state"]) for job in run.get().json()["jobs"]] == [
        (count, "ended") for count in (3, 3, 1, 2)
    ]


def test_start_over_cancels_the_old_job_before_it_submits_the_new_one(airflow, server):
    run = with_jobs(Run(airflow, "batching", count=4), server, 1)
    run.post("/start-over").raise_for_status()
    with_jobs(run, server, 2)
    changes = [path.rpartition("/")[2] for path in server.paths if path.startswith("POST")]
    assert changes == ["batches", "cancel", "batches"]
    run.until(lambda: run.get().json()["cost"], "the cost of the finished part")
    assert run.get().json()["cost"] == pytest.approx(server.cost)


@pytest.mark.parametrize(("items", "state"), [(["0", "1"], "cancelled"), (["0"], "running")])
def test_restart_items_cancels_a_job_once_no_item_needs_it(airflow, server, items, state):
    run = with_jobs(Run(airflow, "batching", count=2), server, 1)
    run.post("/restart-items", {"items": items}).raise_for_status()
    with_jobs(run, server, 2)
    assert (server.sizes, server.jobs["job0"].state) == ([2, len(items)], state)


def test_clean_cancels_the_jobs_of_a_run_that_it_removes(airflow, server, monkeypatch):
    monkeypatch.setattr("wf_airflow.server.cleaning._dag_in", lambda *_: airflow.dags["batching"])
    run = with_jobs(Run(airflow, "batching", count=2), server, 1).mark_failed()
    assert run.id in airflow.cli("wf", "clean").stdout
    assert server.jobs["job0"].state == "cancelled"


def test_clean_names_a_job_that_it_cannot_cancel(airflow, server):
    with_jobs(Run(airflow, "batching", count=2), server, 1).mark_failed()
    server.before = lambda _: (403, {}, {})
    assert 'The job job0 of "batched_clerk.model" may be left' in airflow.cli("wf", "clean").stdout


@pytest.mark.browser
def test_the_tab_lists_the_jobs_and_what_they_have_saved(airflow, server, person):
    run = with_jobs(pages.Run(airflow, "batching", count=4), server, 1)
    server.finish()
    page = person().open(with_jobs(run, server, 2).tab)
    rows = page.get_by_role("table", name="Batch jobs").locator("tbody tr")
    expect(rows.locator("td:nth-child(-n+3)")).to_have_text(
        ["job1 of batched_clerk.model", "4", "running", "job0 of batched_clerk.model", "4", "ended"]
    )
    expect(page.locator("#saved-by-jobs")).to_have_text("0.003")
