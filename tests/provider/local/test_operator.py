"""The operator among Airflow's own parts: the DAG processor, logs, metrics, assets and the CLI."""

import re

import pytest

from dev.private_airflow import wait_for
from tests.support.live import Run


@pytest.mark.basic
def test_ten_thousand_items_are_one_task_that_reports_as_any_other_does(airflow, metrics):
    counted = Run(airflow, "counted", count=4, refuse=[2], cost=0.5)
    mapped = Run(airflow, "passing")
    run = Run(airflow, "plain", count=10_000, delay=0.01)

    assert (run.succeed().output()["seen"], len(run.instances())) == (list(range(10_000)), 1)
    assert re.search(r"\d+ of 10000 items done, [\d.]+ a second, 0 failed, .* left", run.log())
    assert len(run.log().splitlines()) < 60
    assert any(line.endswith("wf.calls_made:10000|c") for line in metrics[1])
    assert {"wf.cost", "wf.duration"} <= {re.search(r"wf\.\w+", line)[0] for line in metrics[1]}
    assert mapped.succeed().output("doubled_each", index=1) == {"all": [4, 6], "extra": 7}
    counted.succeed()
    assert any(line.endswith("wf.cost_micros:2000000|c") for line in metrics[1])
    (event,) = airflow.api("GET", "assets/events?source_dag_id=counted")["asset_events"]
    assert (event["extra"]["items_failed"], event["extra"]["cost"]) == (1, 2.0)

    errors = wait_for(lambda: airflow.api("GET", "importErrors")["import_errors"], "the error")
    error, *others = sorted(errors, key=lambda each: each["filename"] != "broken.py")
    assert others == []
    assert 'broken.py, task "run"' in error["stack_trace"]
    assert 'step "work": there is no handler "work". Did you mean "wrok"?' in error["stack_trace"]
