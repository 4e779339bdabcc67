import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from playwright.sync_api import expect

from dev.private_airflow import ROOT, wait_for
from tests.support.browsing import Visitor
from tests.support.http import http_server
from tests.support.live import Run, program
from tests.support.model_server import LimitedServer
from tests.support.tables import ids_in, put_rows


def test_the_compose_file_is_valid_checks_every_service_and_listens_on_loopback_only():
    command = [program("docker-compose"), "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=ROOT))["services"]
    assert [name for name, given in services.items() if "healthcheck" not in given] == ["init"]
    assert [p["host_ip"] for s in services.values() for p in s.get("ports", ())] == ["127.0.0.1"]
    assert services["redis"]["image"].startswith("redis:7.2")
    for worker in (services["worker-1"], services["worker-2"]):
        assert worker["environment"]["DUMB_INIT_SETSID"] == "0"
        assert worker["depends_on"]["api-server"]["condition"] == "service_healthy"


ODD = {"at": "2030-01-02T00:00:00", "__classname__": ["a\0b", 2**70]}
STORES = ("task_state", "xcom", "file", "s3", "own")


def test_every_store_keeps_odd_values_until_clean_removes_the_run(airflow):
    run = Run(airflow, "stores").succeed()
    for store in STORES:
        assert len(run.calls(task=store, step="odd")) == 1
        assert [call["value"] for call in run.calls(task=store, step="look")] == [ODD, ODD]
        trace = run.get("/trace", store)
        if store == "own":
            assert (trace.status_code, "own RunStore" in trace.text) == (409, True)
        else:
            assert trace.json()["entries"][0]["output"] == {"value": ODD}

    assert "Removed 5 expired runs" in airflow.cli("wf", "clean").stdout
    assert {run.get(task=store).status_code for store in STORES} == {404}
    left = [
        path for name in ("runs", "own") for path in airflow.home.glob(f"{name}/*=stores/**/*-*")
    ]
    assert [path for path in left if path.is_file()] == []


def test_the_daily_example_is_backfilled_over_the_night_when_the_clocks_go_forward(airflow):
    def backfilled():
        path = "dags/daily_usage/dagRuns?run_type=backfill&order_by=logical_date"
        runs = airflow.api("GET", path)["dag_runs"]
        return runs if len(runs) == 3 else None

    airflow.wait_for_dag("daily_usage")
    days = {"from_date": "2026-03-28T00:00:00+01:00", "to_date": "2026-03-30T00:00:00+02:00"}
    airflow.api("POST", "backfills", {"dag_id": "daily_usage", **days})
    hours = []
    for run in wait_for(backfilled, "three DAG runs"):
        assert airflow.wait_for_run("daily_usage", run["dag_run_id"]) == "success"
        output = airflow.xcom("daily_usage", run["dag_run_id"], "usage")
        hours.append([usage["hour"] for usage in output["hours"]])
    assert [len(day) for day in hours] == [24, 23, 24]
    assert hours[1][:3] == ["00:00 CET", "01:00 CET", "03:00 CEST"]


def test_users_with_rights_on_one_dag_answer_only_there_and_the_first_answer_wins(airflow, browser):
    sharded = Run(airflow, "sharded_asking", count=4)
    allowed, other = Run(airflow, "busy", count=1), Run(airflow, "assigned", count=1)
    asked, _ = allowed.questions(), other.questions()
    parts = ("DAG:busy", "DAG Runs", "Task Instances", "HITL Detail")
    reading = [("can_read", resource) for resource in parts]
    airflow.add_user("reader", reading)
    airflow.add_user("writer", reading + [("can_edit", resource) for resource in parts])

    for route in ("", "/trace", "/items", "/export", "/interrupts"):
        assert httpx.get(allowed.get(route).url, trust_env=False).status_code == 401
        assert allowed.get(route, user="reader").status_code == 200
        assert other.get(route, user="writer").status_code == 403
    for route in (
        "/answers",
        "/retry-failed",
        "/restart-items",
        "/start-over",
        "/run-all",
        "/max-cost",
    ):
        assert allowed.post(route, user="reader").status_code == 403
        assert httpx.post(allowed.get(route).url, json={}, trust_env=False).status_code == 401
        assert other.post(route, user="writer").status_code == 403
    assert airflow.client("writer").get(f"/wf{other.path()}").status_code == 403
    inbox = airflow.client("reader").get("/wf/inbox").text
    assert ("busy" in inbox, ">assigned<" in inbox) == (True, False)

    def answer(number):
        return allowed.answer(asked, lambda _: number, user="writer").status_code

    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(answer, range(8)))
    assert sorted(statuses) == [200] + [409] * 7

    sharded.reach("deferred", "big.shard", 0).reach("deferred", "big.shard", 1)
    with Visitor(browser, airflow) as visitor:
        inbox = visitor.open_inbox()
        form = inbox.locator("form", has_text="sharded_asking")
        form.get_by_label("Choose all").check()
        form.get_by_label("value").fill("7")
        form.get_by_role("button", name="Submit").click()
        expect(inbox.get_by_role("status")).to_have_text("Answered 4 questions.")
        assert sharded.succeed().output("big.merge") == {"seen": [7] * 4}
        expect(visitor.open_tab(sharded, "big.merge").locator(".figures")).to_contain_text("4 of 4")
    assert allowed.succeed().output() == {"seen": [statuses.index(200)]}


def test_runs_are_compared_added_up_and_forgotten_on_postgresql(airflow):
    nights = ({"ibis-1": "glad ibis", "b": "glad b"}, {"ibis-1": "glad ibis", "b": "sad b"})
    later = [Run(airflow, "rated", {"customers": each}).succeed() for each in nights][1]
    assert later.get("/compare").json()["changed"] == 1
    airflow.add_user(
        "payer", [("can_read", each) for each in ("DAG:rated", "DAG Runs", "Task Instances")]
    )
    assert "in 2 runs" in airflow.cli("wf", "forget", "ibis-1", "--dag", "rated", "--yes").stdout
    assert "ibis" not in later.get("/export").text
    rows = airflow.client("payer").get("/wf/api/costs").json()["rows"]
    assert [(row["dag"], row["cost"], row["calls"]) for row in rows] == [("rated", 0.75, 3)]


def test_two_reviewers_at_once_get_different_questions_and_each_answer_is_kept(airflow, browser):
    run = Run(airflow, "labelling_on_s3", count=40)
    run.reach("deferred").questions(40)
    parts = ("DAG:labelling_on_s3", "DAG Runs", "Task Instances", "HITL Detail")
    rights = [(action, part) for action in ("can_read", "can_edit") for part in parts]
    airflow.add_user("second", [*rights, ("can_read", "Website"), ("can_read", "Plugins")])
    expected = {}
    with Visitor(browser, airflow) as admin, Visitor(browser, airflow, "second") as second:
        for visitor in (admin, second):
            visitor.open_queue(run)
        for _ in range(15):
            for visitor, name in ((admin, "admin"), (second, "second")):
                title = visitor.frame.locator("#kind")
                shown = title.inner_text()
                number = int(shown.rpartition("›")[2])
                assert number not in expected
                expected[number] = ["accept", f"{name} {number}", name]
                visitor.frame.get_by_label("Topic").fill(f"{name} {number}")
                visitor.press("Control+Enter")
                expect(title).not_to_have_text(shown)
                expect(title).to_be_visible()
        for visitor in (admin, second):
            expect(visitor.frame.locator("#counts")).to_contain_text("15 saved")
            expect(visitor.frame.locator("#problems")).to_be_empty()
    rest = [{"interrupt_id": q["id"], "outcome": "reject"} for q in run.questions(10)]
    run.post("/answers", {"answers": rest}).raise_for_status()

    untouched = ["reject", "billing", "admin"]
    assert run.succeed().output()["value"] == [expected.get(n, untouched) for n in range(40)]
    exported = [json.loads(line) for line in run.get("/answers").text.splitlines()]
    changed = {each["answer"]["topic"]: each["answered_by"] for each in exported if each["changed"]}
    assert (len(exported), changed) == (40, {topic: by for _, topic, by in expected.values()})


def kill_worker_of(airflow, pid):
    """Kill the worker that runs this process, with all its tasks."""
    ancestors = {process.pid for process in psutil.Process(pid).parents()}
    (name,) = (name for name, process in airflow.processes.items() if process.pid in ancestors)
    worker = psutil.Process(airflow.processes[name].pid)
    for process in [worker, *worker.children(recursive=True)]:
        process.kill()
    airflow.stop(name)


def test_three_dags_on_two_workers_share_one_limit_also_when_one_is_killed(airflow):
    server = LimitedServer(requests=200, seconds=5)
    with http_server(server.respond) as port:
        runs = [Run(airflow, f"limited_{name}", count=400, port=port) for name in "abc"]
        processes = [run.process(after=20) for run in runs]
        workers = {p.pid for process in processes for p in process.parents()}
        assert {airflow.processes[name].pid for name in ("worker-1", "worker-2")} <= workers
        began = time.time()
        runs[0].process(after=len(runs[0].calls()) + 60).kill()
        killed = time.time()
        for run in runs:
            assert run.succeed().output() == {"value": 400}

    # Until the first of the others has finished, more calls wait than the limit lets through.
    ended = min(run.calls()[-1]["at"] for run in runs[1:])
    shares = server.share_used(began, killed), server.share_used(killed, ended)
    print("shares of the limit that were used, before and after the kill:", shares)
    assert (server.refused, runs[0].ti()["try_number"]) == (0, 2)
    assert min(shares) >= 0.9


def test_four_shards_from_s3_to_s3_outlive_a_killed_worker_and_the_merge_replays_nothing(
    airflow, s3
):
    count = int(os.environ.get("WF_CLUSTER_ITEMS", 40_000))
    run = Run(airflow, "converted_in_shards", note_every=100, **put_rows(s3, "shards", count))
    kill_worker_of(
        airflow, run.until(lambda: run.calls()[min(count // 1000, 200) :], "calls")[-1]["pid"]
    )

    assert run.succeed(1800).output("big.merge") == {"count": count, "failed": 0}
    assert ids_in(s3, "shards") == list(range(count))
    assert any(ti["try_number"] > 1 for ti in run.instances())
    merge = run.get(task="big.merge").json()
    assert (merge["calls_made"], merge["calls_reused"], run.repeats() < 50) == (0, 1, True)
    whole = merge["updated_at"] - run.get(task="big.plan").json()["started_at"]
    print(f"the merge took {merge['updated_at'] - merge['started_at']:.1f} s of {whole:.0f} s")
