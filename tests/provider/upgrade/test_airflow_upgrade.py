"""Airflow is upgraded under unfinished runs. `WF_OLD_VENV` is the environment with 3.3."""

import os
from pathlib import Path

from playwright.sync_api import expect

from dev.private_airflow import BIN, PrivateAirflow
from tests.support.browsing import Visitor
from tests.support.live import Run, deploy, postgres, settings_for

ASKING = [("unmapped", -1), ("waiting", 0), ("waiting", 1), ("resume", 0)]


def test_waiting_and_half_done_runs_go_on_after_the_upgrade_to_3_4(tmp_path, browser):
    old = Path(os.environ["WF_OLD_VENV"], "bin").absolute()
    with postgres(tmp_path / "postgres.log") as database:
        settings = settings_for(s3=None)
        settings["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = database.create("airflow")
        # How soon Airflow retries a task whose worker has gone without a word.
        settings["AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT"] = "45"
        # It looks for the old scheduler's tasks at its start, when that one may still seem alive.
        settings["AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL"] = "10"
        dags = deploy(tmp_path, only="mapping")
        with PrivateAirflow(tmp_path, dags, settings, bin_folder=old) as airflow:
            run = leave_unfinished(airflow)
            link = run.link("waiting", 1)
            asked = {task: run.questions(1, *task) for task in ASKING}
            airflow.stop("triggerer")
            run.answer(asked["waiting", 1][:1], task="waiting", index=1).raise_for_status()
            # The end of its scheduler kills this task, in the middle of a call.
            run.suspended()

            airflow.upgrade(BIN)
            assert airflow.api("GET", "version")["version"].startswith("3.4.")
            with Visitor(browser, airflow) as visitor:
                visitor.page.goto(link)
                expect(visitor.frame.locator(".payload")).to_have_text("value11")
            for (task, index), questions in asked.items():
                run.answer(questions, task=task, index=index).raise_for_status()
            assert run.wait() == "failed"
            # Airflow 3.4 gives a task that 3.3 had mapped a new state store on this Clear.
            run.order(revoke=[])
            run.clear("stopped").succeed()

            assert run.output("unmapped") == {"seen": [0, 1]}
            assert run.output("waiting", index=1) == {"seen": [10, 11]}
            assert run.output("resume", index=0) == {"seen": [10, 11]}
            assert run.output("stopped", index=1) == {"seen": [20, 21, 22]}
            assert run.output("killed", index=0) == {"seen": [30, 31, 32, 33, 34]}
            assert made(run, "stopped", 1) == [20, 21, 22, 22]
            assert made(run, "killed", 0) == [30, 31, 32, 32, 33, 34]
            assert len({call["key"] for call in run.calls(task="stopped", index=0)}) == 2
            assert run.repeats() == 3
            assert {run.ti(*task)["try_number"] for task in ASKING} == {1}


def leave_unfinished(airflow):
    suspend = [{"task": "killed", "try": 1, "after": 3}]
    run = Run(airflow, "airflow_upgraded", count=2, revoke=[22], suspend=suspend)
    for task in ASKING:
        run.reach("deferred", *task)
    return run.reach("success", "stopped", 0).reach("failed", "stopped", 1)


def made(run, task, index):
    return [call["value"] for call in run.calls(task=task, index=index)]
