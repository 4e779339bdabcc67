import base64

from dev.releases import FIRST, extract
from tests.support.live import Run


def restart(airflow, python_path):
    airflow.stop()
    airflow.env["PYTHONPATH"] = python_path
    airflow.start()


def test_tasks_that_the_first_release_deferred_finish_after_an_upgrade(airflow, tmp_path):
    extract(FIRST, tmp_path)
    current = airflow.env["PYTHONPATH"]
    try:
        restart(airflow, f"{tmp_path}:{current}")
        run = Run(airflow, "upgraded")
        run.reach("deferred").reach("deferred", "resume").reach("deferred", "polling")
        assert airflow.api("GET", "pools/default_pool")["running_slots"] == 0
        head = f"dags/upgraded/dagRuns/{run.id}/taskInstances/run/state-store/wf.head-0"
        assert base64.b64decode(airflow.api("GET", head)["value"]).startswith(b"wf-run 1 ")
    finally:
        restart(airflow, current)

    for task in ("run", "resume"):
        run.answer(run.questions(3, task), task=task).raise_for_status()
    assert run.succeed().output() == run.output("resume") == {"seen": [0, 1, 2]}
    assert (run.repeats(), {ti["try_number"] for ti in run.instances()}) == (0, {1})
    submitted, polled = run.calls(step="submit"), run.calls(step="poll")
    assert (len(polled), polled[0]["at"] - submitted[0]["at"] >= 35) == (3, True)
