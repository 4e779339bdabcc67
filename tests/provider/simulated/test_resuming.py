"""What a retry, a Clear and each action do with a stored run."""

import json
from collections import Counter

import pytest
from airflow.models.log import Log
from sqlalchemy import select

from tests.support.live import IS_3_4
from tests.support.simulated import Run
from wf_airflow.server.database import task_instance, transaction


def keys_by_value(run):
    found = {}
    for call in run.calls():
        found.setdefault(call["value"], []).append(call["key"])
    return found


def test_an_output_that_xcom_cannot_carry_fails_with_its_path_and_loses_no_call(airflow):
    run = Run(airflow, "uncarried")
    assert (run.wait(), run.clear().wait()) == ("failed", "failed")
    assert "XCom cannot carry the output: output.odd.__classname__" in run.log()
    assert len(run.calls()) == 1


def test_a_run_in_its_own_xcoms_starts_again_with_the_same_keys_and_a_warning(airflow):
    run = Run(airflow, "wiped", refuse=[2])
    assert run.wait() == "failed"
    assert "Pass xcom_holder" in run.log()
    assert [Counter(keys).most_common()[0][1] for keys in keys_by_value(run).values()] == [2, 2, 2]


def test_a_thousand_writes_beside_a_megabyte_store_under_three(airflow):
    assert Run(airflow, "long_chain").succeed().output() == {"count": 1000}
    (sizes,) = (airflow.home / "own/dag_id=long_chain").rglob("written")
    assert 500_000 < sum(map(int, sizes.read_text().split())) < 3_000_000


def test_failed_items_are_retried_then_one_is_restarted_then_all_start_over(airflow):
    broken = list(range(7, 100, 34))
    run = Run(airflow, "collecting", count=100, refuse=broken).succeed()
    assert [record["index"] for record in run.output()["errors"]] == broken

    run.order(refuse=[])
    run.command("retry-failed")
    assert run.succeed().output() == {"seen": list(range(100)), "errors": []}
    assert sorted(call["value"] for call in run.calls(**{"try": 2})) == broken
    assert "nothing to retry" in run.command("retry-failed", check=False).stderr

    run.command("restart", "--item", "5")
    assert [call["value"] for call in run.succeed().calls(**{"try": 3})] == [5]
    assert len(set(keys_by_value(run)[5])) == 2
    listed = run.get("/items", limit=1000).json()
    assert (len(listed["items"]), listed["next_cursor"]) == (100, None)

    run.command("start-over")
    assert len(run.succeed().calls(**{"try": 4})) == 100
    assert len(set(keys_by_value(run)[0])) == 2


@pytest.mark.parametrize(("dag_id", "keys"), [("plain", 6), ("keeping", 3)])
def test_a_clear_of_a_completed_run_starts_a_new_run_unless_told_to_resume(airflow, dag_id, keys):
    run = Run(airflow, dag_id).succeed().clear().succeed()
    assert (len(run.calls()), len({call["key"] for call in run.calls()})) == (keys, keys)
    assert run.output() == {"seen": [0, 1, 2]}


def test_a_retry_of_a_completed_run_returns_its_stored_result(airflow):
    run = Run(airflow, "failing_after").succeed()
    assert (run.ti()["try_number"], len(run.calls()), run.output()) == (2, 3, {"seen": [0, 1, 2]})


def test_stop_run_and_max_cost_fail_without_a_retry_and_a_clear_goes_on(airflow):
    run = Run(airflow, "capped", count=1000, revoke=list(range(100, 1000)))
    assert (run.wait(), run.ti()["try_number"]) == ("failed", 1)
    assert len(run.calls()) <= 116

    run.order(revoke=[], cost=1)
    assert (run.clear().wait(), run.ti()["try_number"]) == ("failed", 2)
    assert "max_cost is 100" in run.log()
    first, second = ({call["value"] for call in run.calls(**{"try": n})} for n in (1, 2))
    assert (min(first & second), first | second >= set(range(100))) == (100, True)
    assert 100 <= run.output(key="wf_run")["cost"] <= 116


def test_a_changed_input_stops_at_max_repeats_until_it_is_cleared(airflow):
    run = Run(airflow, "plain", count=300, refuse=[299])
    assert run.wait() == "failed"
    before = len(run.calls())  # The failure may come before a call beside it has begun.
    run.order(items=list(range(1000, 1300)), refuse=[])
    assert run.clear().wait() == "failed"
    assert 50 < len(run.calls()) - before <= 100  # The stop also holds back those about to begin.
    assert "at least 101 recorded calls would be paid for again" in run.log()
    assert run.clear().succeed().output() == {"seen": list(range(1000, 1300))}


def test_an_item_that_is_put_in_front_repeats_no_other(airflow):
    run = Run(airflow, "plain", count=300, refuse=[299])
    assert run.wait() == "failed"
    run.order(items=[-1, *range(300)], refuse=[])
    assert run.clear().succeed().output() == {"seen": [-1, *range(300)]}
    assert sorted(call["value"] for call in run.calls()[300:]) == [-1, 299]


def test_a_damaged_run_is_an_error_until_it_is_started_over(airflow):
    run = Run(airflow, "fenced", refuse=[1])
    assert run.wait() == "failed"
    run.order(refuse=[])
    folder = airflow.home / "runs" / run.address().folder
    for path in folder.rglob("*-[0-9]*"):
        if path.is_file() and not path.name.startswith("head"):
            path.write_bytes(b"spoilt")
    assert (run.clear().wait(), len(run.calls())) == ("failed", 3)
    assert "is damaged" in run.log()
    run.command("start-over")
    assert run.succeed().output() == {"seen": [0, 1, 2]}


def test_a_clear_keeps_a_completed_run_whose_task_then_failed(airflow):
    run = Run(airflow, "unclosed")
    assert run.wait() == "failed"
    assert (run.clear().succeed().output(), len(run.calls())) == ({"seen": [0, 1, 2]}, 3)


def test_retrying_failed_items_repeats_nothing_in_a_workflow_downstream(airflow):
    run = Run(airflow, "chained", refuse=[1]).succeed()
    run.order(refuse=[])
    run.post("/retry-failed").raise_for_status()
    assert run.succeed().output("second") == {"seen": [0, 1, 2]}
    assert [call["value"] for call in run.calls(task="second")] == [0, 2, 1]


def test_answers_and_actions_are_in_the_audit_log_with_their_user(airflow):
    run = Run(airflow, "busy", count=1)
    asked = run.questions()
    run.answer(asked, user="editor").raise_for_status()
    run.succeed().command("restart", "--item", "0")
    run.reach("deferred").post("/start-over", user="editor").raise_for_status()

    with transaction() as session:
        entries = session.scalars(select(Log).filter_by(run_id=run.id).order_by(Log.id))
        ours = [(e.event, e.owner.split(":")[0], e.task_id, e.extra) for e in entries]
    assert [entry[:3] for entry in ours] == [
        ("wf_answer", "editor", "run"),
        ("wf_restart_items", "cli", "run"),
        ("wf_start_over", "editor", "run"),
    ]
    assert json.loads(ours[0][3])["answers"][0]["id"] == asked[0]["id"]


def test_an_action_repeats_setups_and_teardowns_and_waits_for_a_workflow_downstream(airflow):
    run = Run(airflow, "framed", refuse=[5], items=[5])
    assert run.wait() == "failed"
    run.order(refuse=[])
    run.post("/retry-failed").raise_for_status()
    assert [len(run.succeed().calls(task=task)) for task in ("setup", "teardown")] == [2, 2]

    with transaction() as session:
        task_instance(session, run.address("second")).state = "running"
    refused = run.post("/start-over")
    assert (refused.status_code, "second of" in refused.text) == (409, True)


def test_a_run_in_any_store_is_kept_until_clean_removes_it(airflow):
    run, waiting = Run(airflow, "expiring").succeed(), Run(airflow, "busy", count=1)
    asked, stores = waiting.questions(), ("task_state", "xcom", "file")
    assert {run.get("/trace", store).status_code for store in stores} == {200}

    assert airflow.cli("wf", "clean").stdout.count(run.id) == 3

    assert {run.get(task=store).status_code for store in stores} == {404}
    assert list((airflow.home / "runs" / run.address("file").folder).iterdir()) == []
    waiting.answer(asked)
    waiting.succeed()


def test_a_run_is_not_started_afresh_when_its_task_is_given_another_store(airflow, monkeypatch):
    run = Run(airflow, "plain", refuse=[1])
    assert run.wait() == "failed"
    monkeypatch.setattr(
        airflow.dags["plain"].get_task("run").job, "store", f"file://{airflow.home}/runs"
    )
    assert (run.clear().wait(), len(run.calls())) == ("failed", 3)
    assert "Set the store back until the run ends" in run.log()


def test_after_its_list_has_changed_an_item_is_restarted_only_by_its_frame_id(airflow):
    run = Run(airflow, "cached", items=[5, 6], revoke=[6])
    assert run.wait() == "failed"
    run.order(items=[6, 5], revoke=[])
    run.clear().succeed()
    assert "could mean two items" in run.post("/restart-items", {"items": ["0"]}).text
    run.post("/restart-items", {"items": ["root:handle:0"]}).raise_for_status()
    assert {call["value"] for call in run.succeed().calls(**{"try": 3})} == {5}


def test_on_3_4_a_mapped_task_that_may_have_lost_its_run_stops_without_the_plugin(
    airflow, monkeypatch
):
    run = Run(airflow, "cleared_before_it_ran", revoke=[0])
    assert run.wait() == "failed"
    run.order(revoke=[])
    with monkeypatch.context() as patch:
        patch.setattr("wf_airflow.state.supervisor.REQUEST", "wf.not answered:")
        run.clear().wait()
    assert ("has not loaded that plugin" in run.log("later")) == IS_3_4
    assert (run.calls(task="later") == []) == IS_3_4
    assert run.clear("later").succeed().output("later", index=1) == {"seen": [10, 11]}
