"""Failed items, as Airflow's users expect to meet them."""

import json
import re

from airflow.sdk.execution_time import comms

from tests.support.simulated import Run


def test_airflow_fail_exception_from_a_handler_means_no_retry_of_the_call_or_the_task(airflow):
    run = Run(airflow, "final")
    assert (run.wait(), run.ti()["try_number"], len(run.calls())) == ("failed", 1, 1)
    assert "AirflowFailException: the account is closed" in run.log()
    run = Run(airflow, "final_items", count=2)
    assert (run.wait(), run.ti()["try_number"], len(run.calls())) == ("failed", 1, 2)


def test_an_asset_event_has_the_counts_and_the_cost(airflow):
    run = Run(airflow, "counted", count=4, refuse=[2], cost=0.5).succeed()
    (event,) = run.sent(comms.SucceedTask).outlet_events
    expected = {"items": 4, "items_done": 4, "items_failed": 1, "failures": 1, "cost": 2.0}
    assert event["extra"] == expected


def test_a_task_can_fail_once_every_item_has_finished_and_repeat_only_the_failures(airflow):
    run = Run(airflow, "alerting", count=50, refuse=[7])
    assert (run.wait(), len(run.calls(**{"try": 1}))) == ("failed", 50)
    assert "has finished, but has failed items: 1." in run.log()

    run.order(refuse=[])
    assert run.clear().succeed().output() == {"seen": list(range(50)), "errors": []}
    assert [(call["try"], call["value"]) for call in run.calls()[50:]] == [(2, 7), (3, 7)]


def test_a_hidden_field_of_the_input_is_used_but_not_among_the_rendered_fields(airflow):
    run = Run(airflow, "rendering").succeed()
    for task, index in (("run", -1), ("mapped", 0), ("decorated", -1), ("decorated_each", 0)):
        rendered = json.dumps(run.sent(comms.SetRenderedFields, task, index).rendered_fields)
        assert ("42" in rendered, "hidden" in rendered) == (True, False)
        assert run.output(task, index=index)["seen"] == ["hidden-42"]


def test_a_failed_item_fails_the_task_with_its_step_item_and_traceback(airflow):
    run = Run(airflow, "plain", count=5, refuse=[3])
    assert run.wait() == "failed"
    assert 'step "work", item 3 of "each": ValueError: refused 3' in run.log()
    assert re.search(r'probe.py", line \d+, in work', run.log())
    assert run.output(key="wf_run")["status"] == "failed"


def test_each_cause_has_one_masked_traceback_in_the_log(airflow, monkeypatch):
    password = "hunter2-of-billing"
    monkeypatch.setenv(
        "AIRFLOW_CONN_BILLING", json.dumps({"conn_type": "http", "password": password})
    )
    run = Run(airflow, "causes", count=40).succeed()

    messages = [failure["message"] for failure in run.output()["errors"]]
    assert messages == ["*** was refused", *["'amount'"] * 39]
    assert (run.log().count("Traceback"), password in run.log()) == (2, False)
    assert 'return {"value": payload["amount"]}' in run.log()
