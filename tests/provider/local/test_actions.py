"""The actions, and Airflow's own, behave alike."""

import random

from dev.private_airflow import wait_for
from tests.support.live import Run


def names(instances):
    return {(ti["task_id"], ti["map_index"]) for ti in instances}


def check_actions_clear_what_airflow_lists(run, dice):
    airflow = run.airflow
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


def test_an_action_clears_the_same_tasks_and_dag_version_as_airflows_own_clear(airflow):
    generated = [Run(airflow, f"generated_{seed}") for seed in range(3)]
    runs = [Run(airflow, dag_id) for dag_id in ("latest_version", "same_version")]
    for seed, run in enumerate(generated):
        check_actions_clear_what_airflow_lists(run.succeed(), random.Random(seed))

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
