"""The actions, and Airflow's own, behave alike."""

import json
import random

import psutil
import pytest

from dev.private_airflow import wait_for
from tests.support.live import Run


def names(instances):
    return {(ti["task_id"], ti["map_index"]) for ti in instances}


@pytest.mark.parametrize("seed", range(3))
def test_an_action_clears_what_airflows_clear_lists(airflow, seed):
    run, dice = Run(airflow, f"generated_{seed}").succeed(), random.Random(seed)
    airflow.api("PATCH", f"dags/{run.dag_id}", {"is_paused": True})
    everything, cleared = names(run.instances()), set()
    for task in sorted({task for task, _ in everything if task.endswith(".run")}):
        index = dice.choice(sorted(index for name, index in everything if name == task))
        asked = {"dry_run": True, "only_failed": False, "include_downstream": True}
        asked |= {"dag_run_id": run.id, "task_ids": [task if index < 0 else [task, index]]}
        listed = airflow.api("POST", f"dags/{run.dag_id}/clearTaskInstances", asked)
        cleared |= names(listed["task_instances"])

        route, body = dice.choice([("/start-over", {}), ("/restart-items", {"items": ["0"]})])
        run.post(route, body, task, index).raise_for_status()
        assert names(ti for ti in run.instances() if ti["state"] is None) == cleared
    assert 4 < len(cleared) < len(everything) < 100


def test_an_action_takes_the_latest_version_of_the_dag_if_the_dag_says_so(airflow):
    runs = [Run(airflow, dag_id) for dag_id in ("latest_version", "same_version")]
    for run in runs:
        run.succeed()
    (airflow.home / "added_tasks.json").write_text('["added"]')
    airflow.api("PUT", f"parseDagFile/{airflow.api('GET', 'dags/same_version')['file_token']}")
    for run in runs:
        path = f"dags/{run.dag_id}/dagVersions"
        wait_for(lambda path=path: airflow.api("GET", path)["total_entries"] == 2, "the edit")

    versions = []
    for run in runs:
        airflow.api("PATCH", f"dags/{run.dag_id}", {"is_paused": True})
        run.post("/start-over").raise_for_status()
        versions.append(run.ti()["dag_version"]["version_number"])
    assert versions == [2, 1]


def test_an_action_on_a_running_task_is_refused_and_a_clear_needs_no_retry_delay(airflow):
    run = Run(airflow, "patient", count=800, delay=0.2)
    run.process(after=50)
    refused = run.post("/start-over")
    assert (refused.status_code, "is running" in refused.text) == (409, True)

    # The DAG's retry_delay is 5 minutes.
    assert run.clear().succeed(120).output() == {"seen": list(range(800))}
    assert run.calls(**{"try": 2}) != []


def test_an_action_waits_for_a_workflow_downstream_and_repeats_setups_and_teardowns(airflow):
    run = Run(airflow, "framed", refuse=[5], items=[5])
    assert run.wait() == "failed"
    run.order(refuse=[], delay=4)
    run.post("/retry-failed").raise_for_status()
    run.process(after=1, task="second", **{"try": 2})
    refused = run.post("/start-over")
    assert (refused.status_code, "second" in refused.text) == (409, True)
    run.order(delay=0)
    assert [len(run.succeed().calls(task=task)) for task in ("setup", "teardown")] == [2, 2]


def test_a_task_that_is_marked_failed_stops_calling_before_airflow_ends_it(airflow):
    run = Run(airflow, "plain", count=5000, delay=0.2)
    process = run.process(after=50)
    run.mark_failed()
    assert psutil.wait_procs([process], timeout=60)[1] == []
    assert "Airflow has ended this try, so no more calls start" in run.log()

    run.order(delay=0)
    assert (run.clear().succeed().output(), run.repeats()) == ({"seen": list(range(5000))}, 0)


def test_answers_and_actions_are_in_the_audit_log_with_their_user(airflow):
    run = Run(airflow, "busy", count=1)
    asked = run.questions()
    run.answer(asked, user="editor").raise_for_status()
    run.succeed().command("restart", "--item", "0")
    run.reach("deferred").post("/start-over", user="editor").raise_for_status()

    query = {"dag_id": "busy", "run_id": run.id, "order_by": "id"}
    entries = airflow.client().get("/api/v2/eventLogs", params=query).json()["event_logs"]
    ours = [entry for entry in entries if entry["event"].startswith("wf_")]
    assert [(e["event"], e["owner"].split(":")[0], e["task_id"]) for e in ours] == [
        ("wf_answer", "editor", "run"),
        ("wf_restart_items", "cli", "run"),
        ("wf_start_over", "editor", "run"),
    ]
    assert json.loads(ours[0]["extra"])["answers"][0]["id"] == asked[0]["id"]
