import json
import re

from playwright.sync_api import expect

from tests.support.browsing import Visitor
from tests.support.live import Run


def test_each_cause_has_one_masked_traceback_in_the_log_and_on_the_tab(airflow, browser):
    password = "hunter2-of-billing"
    billing = {"connection_id": "billing", "conn_type": "http", "password": password}
    airflow.api("POST", "connections", billing)
    run = Run(airflow, "causes", count=40).succeed()

    messages = [failure["message"] for failure in run.output()["errors"]]
    assert messages == ["*** was refused", *["'amount'"] * 39]
    assert (run.log().count("Traceback"), password in run.log()) == (2, False)
    assert 'return {"value": payload["amount"]}' in run.log()
    with Visitor(browser, airflow) as visitor:
        tab = visitor.open_tab(run)
        tab.get_by_role("link", name=re.compile("^Failures")).click()
        cause = tab.get_by_role("row", name="39 work KeyError")
        cause.get_by_text("Traceback", exact=True).click()
        expect(cause.locator("pre")).to_contain_text(
            re.compile(r'failing.py", line \d+, in charge')
        )
        visitor.photograph("traceback")
        assert password not in tab.locator("main").inner_html()


def test_airflow_fail_exception_from_a_handler_means_no_retry_of_the_call_or_the_task(airflow):
    run = Run(airflow, "final")
    assert (run.wait(), run.ti()["try_number"], len(run.calls())) == ("failed", 1, 1)
    assert "AirflowFailException: the account is closed" in run.log()
    run = Run(airflow, "final_items", count=2)
    assert (run.wait(), run.ti()["try_number"], len(run.calls())) == ("failed", 1, 2)


def test_an_asset_event_has_the_counts_and_the_cost(airflow):
    Run(airflow, "counted", count=4, refuse=[2], cost=0.5).succeed()
    (event,) = airflow.api("GET", "assets/events?source_dag_id=counted")["asset_events"]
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
        rendered = json.dumps(run.ti(task, index)["rendered_fields"])
        assert ("42" in rendered, "hidden" in rendered) == (True, False)
        assert run.output(task, index=index)["seen"] == ["hidden-42"]
