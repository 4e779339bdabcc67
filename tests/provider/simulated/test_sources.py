from pathlib import Path

import pytest
from airflow.sdk.execution_time import comms

import wf_core as wf
from tests.support.simulated import Run
from wf_core.bodies.loops import feeding, sources


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PART_ITEMS", 4)
    monkeypatch.setattr(feeding, "_MAX_UNSAVED_WHILE_WAITING", 1)
    (tmp_path / "in.csv").write_text(
        "id,text\n" + "".join(f"{n},row {n}\n" for n in range(100, 120))
    )
    return {"source": str(tmp_path / "in.csv"), "target": f"file://{tmp_path}/out.parquet"}


def ids_in(folder):
    return [row["id"] for row in wf.read(folder)]


def test_questions_actions_and_the_lists_work_on_a_loop_over_a_file(airflow, paths):
    run = Run(airflow, "converted", refuse=[105, 117], doubtful=[102], **paths).reach("deferred")
    Path(paths["source"]).unlink()

    def listed(**query):
        return [item["frame_id"][-3:] for item in run.get("/items", **query).json()["items"]]

    assert (listed(status="failed"), listed(status="waiting")) == (["105", "117"], ["102"])
    assert (listed(q="row 111"), len(listed(status="completed"))) == (["111"], 17)
    run.answer(run.questions()).raise_for_status()
    assert run.succeed().output() == {"count": 18, "failed": 2}
    assert run.output(key="wf_run")["calls_reused"] == 20

    run.order(refuse=[])
    run.post("/retry-failed").raise_for_status()
    run.succeed().post("/restart-items", {"items": ["110"]}).raise_for_status()
    assert (run.succeed().output()["count"], listed(status="failed")) == (20, [])
    assert [call["value"] for call in run.calls()[20:]] == [105, 117, 110]
    assert (ids_in(paths["target"]), len(listed())) == (list(range(100, 120)), 20)


def test_a_folder_becomes_an_event_of_the_tasks_asset_alias(airflow, paths):
    (event,) = Run(airflow, "converted", **paths).succeed().sent(comms.SucceedTask).outlet_events
    assert (event["dest_asset_key"]["uri"], event["extra"]["items"]) == (paths["target"], 20)


def test_a_bad_file_fails_the_task_unpaid_and_failed_items_can_fail_it_too(airflow, paths):
    run = Run(airflow, "converted_strictly", **paths | {"source": "nowhere://a/in.csv"})
    assert (run.wait(), run.calls()) == ("failed", [])
    assert "nowhere://a/in.csv cannot be opened" in run.log()

    run.order(refuse=[107], **paths)
    assert (run.clear().wait(), "has failed items: 1." in run.log()) == ("failed", True)
    run.order(refuse=[])
    assert (run.clear().succeed().output()["count"], len(run.calls())) == (20, 21)


def test_a_sensor_carries_on_a_loop_over_a_file(airflow, paths):
    run = Run(airflow, "converted_by_sensor", doubtful=[102, 113], **paths).succeed()
    assert (run.output("resume")["count"], len(run.calls())) == (20, 20)
    assert ids_in(paths["target"]) == list(range(100, 120))
