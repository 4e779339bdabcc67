"""The operator's input and output, and the example DAGs."""

import json
import re
import time
import warnings
from email.utils import formatdate
from importlib import metadata

import pytest

import wf_core as wf
from dev.private_airflow import ROOT
from tests.support.http import http_server
from tests.support.paying import sql
from tests.support.simulated import Run
from tests.support.sources import lines_of

EXAMPLES = [path.stem for path in (ROOT / "dags").glob("*.py") if "DAG(" in path.read_text()]


@pytest.fixture(scope="module", autouse=True)
def _examples(airflow):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        airflow.parse(*EXAMPLES, "tickets_dag")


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


def test_the_audit_example_counts_every_installed_package(airflow):
    output = Run(airflow, "licence_audit").succeed().output("audit")
    licences = {verdict["package"]: verdict["licence"] for verdict in output["verdicts"]}
    assert len(licences) + len(output["unclassified"]) == len(
        {d.name for d in metadata.distributions()}
    )
    assert [licences[name] for name in ("apache-airflow-core", "jinja2", "pydantic")] == [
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


def test_the_notices_example_falls_back_takes_a_review_and_undoes_what_it_cannot_finish(airflow):
    run = Run(airflow, "licence_notices").reach("deferred", "notices")
    asked = run.questions(task="notices")[0]
    run.command("answer", "--all", "--payload", '{"remark": "seen"}', task="notices")
    output, folder = run.succeed().output("notices"), airflow.home / "notices"
    notice = json.loads((folder / asked["payload"]["package"] / "notice.json").read_text())
    assert notice == {"licence": asked["draft"]["licence"], "remark": "seen"}
    assert {failure["error_type"] for failure in output["failures"]} == {"FileNotFoundError"}
    assert sorted(path.name for path in folder.iterdir()) == output["published"]


def test_the_yaml_example_is_resumed_by_its_sensor(airflow, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_LICENCE_SIGNER", "legal")
    output = Run(airflow, "licence_signoff").succeed().output("resume")
    assert (output["signed_by"], len(output["declared"])) == ("legal", 3)


def test_the_http_example_handles_retries_429s_and_400s_under_its_budget(airflow, monkeypatch):
    requests, later = [], time.time() + 3
    refusals = {
        "invalid": (400, {}),
        "limited": (429, {"Retry-After": 1}),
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
        monkeypatch.setenv(
            "AIRFLOW_CONN_COMPANY_API", json.dumps({"password": "the-key", **connection})
        )
        domains = [*refusals, *(f"d{n}" for n in range(17))]
        run = Run(airflow, "enrich_companies", {"domains": domains}).succeed()

    output = run.output("enrich")
    assert (len(output["companies"]), [f["item"] for f in output["failures"]]) == (22, ["invalid"])
    assert (len(requests), len({key for _, key, *_ in requests})) == (28, 23)
    first, second = (at for domain, *_, at in requests if domain == "limited")
    assert second - first >= 1
    assert max(at for domain, *_, at in requests if domain == "down") >= int(later)
    assert (requests[0][2], run.output("enrich", "wf_run")["cost"]) == ("Bearer the-key", 0.22)


def test_the_agents_example_refunds_only_what_is_approved(airflow):
    run = Run(airflow, "support_agents").reach("deferred", "answer")
    first, second = sorted(run.questions(2, task="answer"), key=lambda each: each["frame_id"])
    run.command("answer", "--id", first["id"], "--outcome", "approve", task="answer")
    run.command("answer", "--id", second["id"], "--outcome", "deny", task="answer")
    replies = run.succeed().output("answer")["replies"]
    assert replies[0] == "Order 1001 has shipped."
    assert "29.90 for order 1002 is on its way" in replies[1]
    assert "denied" in replies[3]
    assert run.output("answer", "wf_run")["cost"] > 0


def test_the_batch_example_takes_two_rounds_of_jobs(airflow, monkeypatch):
    monkeypatch.setattr("batch_summaries.SECONDS", 0)
    monkeypatch.setattr("wf_core.jobs.client.next_poll", lambda *_: 0.1)
    run = Run(airflow, "batch_summaries").succeed()
    titles = {each["package"]: each["title"] for each in run.output("summaries")["packages"]}
    assert titles["pydantic"] == "Data validation using Python"
    jobs = run.get(task="summaries").json()["jobs"]
    assert sum(job["requests"] for job in jobs) >= 2 * len(titles) > 200 * (len(jobs) - 2)


def test_the_table_example_stays_in_step_also_after_a_failed_night(airflow, monkeypatch, capsys):
    def night(**tickets):
        run = Run(airflow, "topics_table", {"tickets": tickets})
        state, printed = run.wait(), capsys.readouterr().out
        rows = sql(f"sqlite:///{airflow.home}/topics.sqlite", "SELECT * FROM topics")
        return run, state, dict(rows), "".join(re.findall(r"Changes\(.*", printed))

    first, _, rows, _ = night(a="charged", b="error", c="hello")
    assert rows == {"a": "billing", "b": "bug", "c": "other"}
    _, _, rows, said = night(a="refund", b="hello", d="error")
    assert rows == {"a": "billing", "b": "other", "d": "bug"}
    assert said == f"Changes(since='{first.id}', changed=['b'], new=['d'], gone=['c'], failed=[])"
    with monkeypatch.context() as patch:
        patch.setattr("topics_table.DATABASE", "/nowhere/at/all")
        assert night(a="error")[1] == "failed"
    _, _, rows, said = night(a="error", e="hello")
    assert (rows, "since=None" in said) == ({"a": "bug", "e": "other"}, True)


def test_every_example_sets_retries(airflow):
    for example in EXAMPLES:
        tasks = airflow.dags[example].tasks
        assert {t.retries for t in tasks if t.operator_extra_links} == {2}
    assert len(EXAMPLES) == 11


def test_the_sharded_example_cleans_every_row_once(airflow):
    run = Run(airflow, "clean_orders").succeed()
    assert run.output("orders.merge") == {"rows": 9990, "rejected": 10}
    (folder,) = run.output("orders.merge", "wf_run")["outputs"]
    cents = {n: n % 500 * 100 + 25 for n in range(10_000) if n % 1000 != 7}
    assert [(row["id"], row["cents"]) for row in wf.read(folder)] == list(cents.items())
    assert "line 9: amount has" in lines_of(f"{folder}/_failures.jsonl")[0]["message"]


def test_the_tutorials_dag_asks_and_collects_as_it_says(airflow):
    run = Run(airflow, "tickets").reach("deferred", "triage")
    run.command("answer", "--all", "--payload", '{"topic": "bug"}', task="triage")
    output = run.succeed().output("triage")
    assert (output["topics"], output["failures"][0]["item"]) == (["billing", "bug"], "a crash")
