import re
import time
from email.utils import formatdate
from importlib import metadata

from dev.private_airflow import ROOT, wait_for
from tests.support.live import Run, http_server


def test_input_takes_templates_and_upstream_outputs_and_output_reaches_the_next_task(airflow):
    run = Run(airflow, "passing").succeed()
    assert run.output("downstream") == ["{{ ds }}", "b", run.id, "{{ run_id }} stays"]
    summary = run.output(key="wf_run")
    assert (summary["status"], summary["outcome"], summary["store"]) == (
        "completed",
        "ok",
        "task_state",
    )
    assert run.output("doubled") == {"all": [2, 4], "extra": 0}
    assert run.output("doubled_each", index=1) == {"all": [4, 6], "extra": 7}
    assert run.output("mapped", index=1) == {"seen": [2]}
    assert run.get(task="mapped", index=1).json()["status"] == "completed"


def test_a_failed_item_fails_the_task_with_its_step_item_and_traceback(airflow):
    run = Run(airflow, "plain", count=5, refuse=[3])
    assert run.wait() == "failed"
    assert 'step "work", item 3 of "each" (frame root:each:3): ValueError: refused 3' in run.log()
    assert re.search(r'probe.py", line \d+, in work', run.log())
    assert run.output(key="wf_run")["status"] == "failed"


def test_ten_thousand_items_are_one_task_that_logs_progress_and_sends_metrics(airflow, metrics):
    run = Run(airflow, "plain", count=10_000, delay=0.01).succeed()
    assert (len(run.instances()), run.output()["seen"]) == (1, list(range(10_000)))
    assert re.search(r"\d+ of 10000 items done, [\d.]+ a second, 0 failed, .* left", run.log())
    assert len(run.log().splitlines()) < 60
    assert any(line.endswith("wf.calls_made:10000|c") for line in metrics[1])
    assert {"wf.cost", "wf.duration"} <= {re.search(r"wf\.\w+", line)[0] for line in metrics[1]}


def test_a_broken_workflow_is_an_import_error_that_names_the_file_step_and_cause(airflow):
    (error,) = wait_for(
        lambda: airflow.api("GET", "importErrors")["import_errors"], "the import error"
    )
    assert 'broken.py, task "run"' in error["stack_trace"]
    assert 'step "work": there is no handler "work". Did you mean "wrok"?' in error["stack_trace"]


def test_the_audit_example_counts_every_installed_package(airflow):
    output = Run(airflow, "licence_audit").succeed().output("audit")
    licences = {verdict["package"]: verdict["licence"] for verdict in output["verdicts"]}
    assert len(licences) + len(output["unclassified"]) == len(
        {d.name for d in metadata.distributions()}
    )
    assert [licences[name] for name in ("apache-airflow", "jinja2", "pydantic")] == [
        "Apache-2.0",
        "BSD-3-Clause",
        "MIT",
    ]


def test_the_review_example_is_answered_from_the_command_line(airflow):
    run = Run(airflow, "licence_review").reach("deferred", "review")
    asked = run.questions(task="review")
    assert asked[0]["id"] in airflow.cli("wf", "questions", "licence_review").stdout
    run.command("answer", "--id", asked[0]["id"], "--outcome", "reject", task="review")
    run.command(
        "answer", "--all", "--outcome", "accept", "--payload", '{"note": "fine"}', task="review"
    )
    decisions = run.succeed().output("review")["decisions"]
    assert sorted(d["decision"] for d in decisions) == ["accept"] * (len(asked) - 1) + ["reject"]


def test_the_yaml_example_is_resumed_by_its_sensor(airflow):
    airflow.api("POST", "variables", {"key": "licence_signer", "value": "legal"})
    output = Run(airflow, "licence_signoff").succeed().output("resume")
    assert (output["signed_by"], len(output["declared"])) == ("legal", 3)


def test_the_http_example_handles_retries_429s_and_400s_under_its_budget(airflow):
    requests, later = [], time.time() + 20
    refusals = {
        "invalid": (400, {}),
        "limited": (429, {"Retry-After": 2}),
        "down": (503, {"Retry-After": formatdate(later, usegmt=True)}),
        "flaky": (503, {}),
        "slow": (408, {}),
        "busy": (409, {}),
    }

    def respond(headers, body):
        domain = body["domain"]
        is_first = domain not in [seen for seen, *_ in requests]
        requests.append((domain, headers["Idempotency-Key"], headers["Authorization"], time.time()))
        if domain == "invalid" or (is_first and domain in refusals):
            return *refusals[domain], "no"
        return 200, {}, {"name": domain.title(), "employees": 3, "cost": 0.01}

    with http_server(respond) as port:
        connection = {"conn_type": "http", "schema": "http", "host": "127.0.0.1", "port": port}
        airflow.api(
            "POST",
            "connections",
            {"connection_id": "company_api", "password": "the-key", **connection},
        )
        domains = [*refusals, *(f"d{n}" for n in range(17))]
        run = Run(airflow, "enrich_companies", {"domains": domains}).succeed()

    output = run.output("enrich")
    assert (len(output["companies"]), [f["item"] for f in output["failures"]]) == (22, ["invalid"])
    assert (len(requests), len({key for _, key, *_ in requests})) == (28, 23)
    first, second = (at for domain, *_, at in requests if domain == "limited")
    assert second - first >= 2
    assert max(at for domain, *_, at in requests if domain == "down") >= int(later)
    assert (requests[0][2], run.output("enrich", "wf_run")["cost"]) == ("Bearer the-key", 0.22)


def test_the_daily_example_is_backfilled_over_the_night_when_the_clocks_go_forward(airflow):
    def backfilled():
        path = "dags/daily_usage/dagRuns?run_type=backfill&order_by=logical_date"
        runs = airflow.api("GET", path)["dag_runs"]
        return runs if len(runs) == 3 else None

    airflow.wait_for_dag("daily_usage")
    days = {"from_date": "2026-03-28T00:00:00+01:00", "to_date": "2026-03-30T00:00:00+02:00"}
    airflow.api("POST", "backfills", {"dag_id": "daily_usage", **days})
    hours = []
    for run in wait_for(backfilled, "three DAG runs"):
        assert airflow.wait_for_run("daily_usage", run["dag_run_id"]) == "success"
        output = airflow.xcom("daily_usage", run["dag_run_id"], "usage")
        hours.append([usage["hour"] for usage in output["hours"]])
    assert [len(day) for day in hours] == [24, 23, 24]
    assert hours[1][:3] == ["00:00 CET", "01:00 CET", "03:00 CEST"]


def test_every_example_sets_retries(airflow):
    examples = [p for p in (ROOT / "dags").glob("*.py") if "DAG(" in p.read_text()]
    for example in examples:
        airflow.wait_for_dag(example.stem)
        tasks = airflow.api("GET", f"dags/{example.stem}/tasks")["tasks"]
        ours = [task for task in tasks if task["class_ref"]["module_path"].startswith("wf_airflow")]
        assert {task["retries"] for task in ours} == {2}
    assert len(examples) == 6


def test_the_sharded_example_cleans_every_row_once(airflow):
    assert Run(airflow, "clean_orders").succeed().output("total") == {
        "rows": 99_990,
        "rejected": 10,
    }


def test_dag_test_runs_a_task_that_asks_nothing(airflow):
    airflow.wait_for_dag("lengths")
    # Otherwise the scheduler may take the task first.
    airflow.api("PATCH", "dags/lengths", {"is_paused": True})
    airflow.cli("dags", "test", "lengths")
    (run,) = airflow.api("GET", "dags/lengths/dagRuns")["dag_runs"]
    assert airflow.xcom("lengths", run["dag_run_id"], "lengths")["lengths"] == [3, 5]


def test_the_tutorials_dag_asks_and_collects_as_it_says(airflow):
    run = Run(airflow, "tickets").reach("deferred", "triage")
    run.command("answer", "--all", "--payload", '{"topic": "bug"}', task="triage")
    output = run.succeed().output("triage")
    assert (output["topics"], output["failures"][0]["item"]) == (["billing", "bug"], "a crash")
