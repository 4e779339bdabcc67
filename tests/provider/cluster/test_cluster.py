import json
import subprocess

import httpx
import psutil
from playwright.sync_api import expect

from dev.private_airflow import ROOT, wait_for
from tests.support import scenarios
from tests.support.browsing import Visitor
from tests.support.live import Run, program


def test_the_compose_file_is_valid_checks_every_service_and_listens_on_loopback_only():
    command = [program("docker-compose"), "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=ROOT))["services"]
    assert [name for name, given in services.items() if "healthcheck" not in given] == ["init"]
    assert [p["host_ip"] for s in services.values() for p in s.get("ports", ())] == ["127.0.0.1"]
    assert services["redis"]["image"].startswith("redis:7.2")
    for worker in (services["worker-1"], services["worker-2"]):
        assert worker["environment"]["DUMB_INIT_SETSID"] == "0"
        assert worker["depends_on"]["api-server"]["condition"] == "service_healthy"


def test_every_store_works_on_postgresql(airflow):
    scenarios.check_every_store_meets_the_contract_and_keeps_odd_values(airflow)


def test_the_first_of_simultaneous_answers_wins_on_postgresql(airflow):
    scenarios.check_the_first_of_simultaneous_answers_wins(airflow)


def test_rights_on_one_dag_give_none_on_another(airflow):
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
    for route in ("/answers", "/retry-failed", "/restart-items", "/start-over"):
        assert allowed.post(route, user="reader").status_code == 403
        assert other.post(route, user="writer").status_code == 403
    assert airflow.client("writer").get(f"/wf{other.path()}").status_code == 403
    inbox = airflow.client("reader").get("/wf/inbox").text
    assert ("busy" in inbox, "assigned ·" in inbox) == (True, False)

    assert allowed.answer(asked, user="writer").status_code == 200
    allowed.succeed()


def test_a_question_in_a_shard_is_answered_from_the_inbox_under_a_url_prefix(airflow, browser):
    run = Run(airflow, "sharded_asking", count=4)
    for index in (0, 1):
        wait_for(lambda index=index: run.ti("big.shard", index)["state"] == "deferred", "a shard")
    with Visitor(browser, airflow) as visitor:
        inbox = visitor.open_inbox()
        form = inbox.locator("form", has_text="sharded_asking")
        form.get_by_label("Choose all").check()
        form.get_by_label("value").fill("7")
        form.get_by_role("button", name="Submit").click()
        expect(inbox.get_by_role("status")).to_have_text("Answered 4 questions.")
        assert run.succeed().output("big.merge") == {"seen": [7] * 4}
        expect(visitor.open_tab(run, "big.merge").locator(".figures")).to_contain_text("4 of 4")


def test_a_hundred_thousand_items_in_eight_shards_outlive_a_killed_worker(airflow):
    run = Run(airflow, "sharded_eight", count=100_000, delay=0.005)

    def in_a_late_shard():
        return (found := run.last_call()) and found["index"] >= 4 and found

    ancestors = {
        p.pid for p in psutil.Process(wait_for(in_a_late_shard, "shard 4")["pid"]).parents()
    }
    (name,) = (name for name, process in airflow.processes.items() if process.pid in ancestors)
    worker = psutil.Process(airflow.processes[name].pid)
    finished = {ti["map_index"] for ti in run.instances() if ti["state"] == "success"} - {-1}
    for process in [worker, *worker.children(recursive=True)]:
        process.kill()
    airflow.stop(name)

    assert run.succeed(400).output("big.merge") == {"seen": list(range(100_000)), "errors": []}
    retried = {ti["map_index"] for ti in run.instances() if ti["try_number"] > 1}
    assert (bool(finished), bool(retried), finished & retried) == (True, True, set())
    assert run.repeats() < 2500
