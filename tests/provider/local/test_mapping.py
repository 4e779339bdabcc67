"""Mapped tasks and a Clear, which Airflow's versions keep and do in different ways."""

from playwright.sync_api import expect

from tests.support.browsing import Visitor
from tests.support.live import IS_3_4, Run

ASKING = [("run", 0), ("run", 1), ("group.resume", 0), ("sharded.shard", 0), ("sharded.shard", 1)]


def test_mapped_tasks_groups_sensors_and_shards_are_answered_retried_and_cleaned(airflow, browser):
    run = Run(airflow, "all_mapped", refuse=[11, 31])
    asked = {task: run.questions(1, *task) for task in ASKING[:-1]}
    listed = airflow.cli("wf", "questions", run.dag_id, run.id).stdout
    assert "run --map-index 1" in listed
    with Visitor(browser, airflow) as visitor:
        expect(visitor.open_tab(run, index=1).locator(".payload")).to_have_text("value10")
    for (task, index), questions in asked.items():
        run.answer(questions, task=task, index=index).raise_for_status()
    assert run.succeed().output(index=1)["seen"] == [10]
    assert run.output("group.resume", index=0) == {"seen": [20]}

    run.order(refuse=[])
    run.post("/retry-failed", index=1).raise_for_status()
    run.post("/retry-failed", task="sharded.merge").raise_for_status()
    for task, index in [("run", 1), ("sharded.merge", -1)]:
        run.answer(run.questions(1, task, index), task=task, index=index).raise_for_status()
    assert run.succeed().output(index=1)["seen"] == [10, 11]
    assert run.output("sharded.merge")["seen"] == [30, 31]
    assert sorted(call["value"] for call in run.calls(step="before")) == [
        *(0, 1, 10, 11, 11, 20, 30, 31, 31)
    ]

    run.clear(["group.source", 0], ["group.resume", 0]).questions(1, "group.resume", 0)
    assert len({call["key"] for call in run.calls(step="before", value=20)}) == 2
    run.answer(run.questions(1, "group.resume", 0), task="group.resume", index=0)
    run.succeed()

    airflow.cli("wf", "clean")
    assert {run.get(task=task, index=index).status_code for task, index in ASKING} == {404}
    assert run.get(task="group.source", index=0).status_code == 404


def test_a_clear_resumes_a_stopped_run_and_treats_other_tasks_as_airflow_does(airflow):
    run = Run(airflow, "cleared", count=3, revoke=[2])
    assert run.wait() == "failed"
    run.order(revoke=[])
    run.clear().succeed()

    for task in ("run", "held"):
        assert run.output(task) == {"seen": [0, 1, 2]}
        assert [call["value"] for call in run.calls(task=task)] == [0, 1, 2, 2]
        assert run.get("/trace", task).json()["entries"] != []
    left = [call["value"] for call in run.calls(step="ordinary")]
    assert left == [None, None if IS_3_4 else "left over"]
