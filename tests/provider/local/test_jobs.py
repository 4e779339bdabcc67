"""Agents in batch jobs with the real scheduler, Anthropic's SDK, `kill -9` and a browser."""

import os

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.batch_server import BatchServer
from tests.support.browsing import Visitor
from tests.support.live import Run

# With 2,000 agents, this takes about six minutes.
COUNT = int(os.environ.get("WF_LIVE_AGENTS", "100"))


def test_agents_take_as_many_rounds_as_turns(airflow, browser):
    def waits_for(jobs):
        run.until(lambda: len(server.jobs) >= jobs, f"{jobs} jobs")
        run.reach("deferred")
        run.until(lambda: not airflow.api("GET", "pools/eight")["occupied_slots"], "free slots")

    def kill_after_create(path):
        if path == "POST /v1/messages/batches" and len(server.jobs) == 2:
            psutil.Process(run.last_call()["pid"]).kill()

    with BatchServer(seconds=10**6).running() as server, Visitor(browser, airflow) as visitor:
        connection = {"connection_id": "batches", "conn_type": "generic", "host": server.url}
        airflow.api("POST", "connections", connection | {"password": "the-key"})
        server.after = kill_after_create
        run = Run(airflow, "batching", count=COUNT, suspend=[{"try": 1, "after": COUNT // 2}])
        waits_for(1)
        run.until(lambda: "No job has news" in run.log(), "a wake that only polls")
        server.finish()
        run.suspended().kill()
        waits_for(2)
        run.until(lambda: run.ti()["try_number"] == 3, "the try after the second kill")
        waits_for(2)

        tab = visitor.open_tab(run)
        expect(tab.get_by_role("table", name="Batch jobs")).to_contain_text(f"{COUNT:,}")
        visitor.examine("jobs")
        file = airflow.home / "dags/batching.py"
        file.write_text(file.read_text().replace('f"paid {text}"', 'f"settled {text}"'))
        airflow.api("PUT", f"parseDagFile/{airflow.api('GET', 'dags/batching')['file_token']}")
        run.until(lambda: "settled" in str(airflow.api("GET", "dagSources/batching")), "the edit")
        server.seconds = 1
        run.until(lambda: run.get().json()["questions"] == COUNT, "all questions")
        run.reach("deferred").command("answer", "--all", "--outcome", "approve")
        replies = run.succeed(400).output()["value"]

    print(f"jobs: {server.sizes}, cost: {run.output(key='wf_run')['cost']}, bill: {server.cost}")
    assert replies == [f"T{n} found t{n} settled t{n}" for n in range(COUNT)]
    assert (len(server.billed), set(server.billed.values())) == (3 * COUNT, {1})
    assert (len(server.jobs) <= 4, server.ordinary) == (True, 0)
    assert run.output(key="wf_run")["cost"] == pytest.approx(server.cost)
