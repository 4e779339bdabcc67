"""The cache, samples and spending caps, in Airflow."""

import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest
from airflow.models.log import Log
from airflow.sdk import Connection
from cryptography.fernet import Fernet
from sqlalchemy import select

from tests.support.paying import sql
from tests.support.simulated import Run
from wf_airflow import compat
from wf_airflow.options.database import database_settings
from wf_airflow.server.database import transaction
from wf_core.errors import DatabaseError

SETTING = "AIRFLOW__WF_AIRFLOW__DATABASE"


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.setenv(SETTING, f"sqlite:///{tmp_path}/wf.sqlite")
    return f"sqlite:///{tmp_path}/wf.sqlite"


def values(run, **wanted):
    return sorted(call["value"] for call in run.calls(step="label", **wanted))


def tab(run, task="run"):
    page = run.airflow.client().get(f"/wf{run.path(task)}").text
    return " ".join(re.sub(r"<[^>]*>", " ", page).split())


def test_a_dags_later_runs_pay_only_for_new_rows_and_show_what_was_saved(airflow):
    Run(airflow, "cached", cost=0.5).succeed()
    second = Run(airflow, "cached", count=4, cost=0.5).succeed()
    assert (values(second), second.output()) == ([3], {"value": 6})
    spent = {"cost": 0.5, "tokens": 100, "cache_hits": 3, "saved": 1.5, "unpriced": 0}
    assert second.get().json()["spending"]["label"] == spent
    assert "Saved by the cache 3 in 6 hits" in tab(second)
    assert "label 0.5 100 3 1.5" in tab(second)
    assert values(Run(airflow, "cached_too").succeed()) == [0, 1, 2]
    assert values(Run(airflow, "cached", {"wf_refresh_cache": True}).succeed()) == [0, 1, 2]

    wrong = Run(airflow, "cached", {"wf_refresh_cache": "false"})
    assert (wrong.wait(), "with true or false" in wrong.log()) == ("failed", True)


def test_restart_and_start_over_say_their_cost_and_bypass_the_cache_but_a_clear_does_not(airflow):
    Run(airflow, "cached", count=2, cost=0.5).succeed()
    run = Run(airflow, "cached", cost=0.25).succeed()
    assert run.post("/estimate", {"items": ["0", "2"]}, user="viewer").json()["cost"] == 1.5
    assert "about 2.5," in run.command("start-over", "--dry-run").stdout
    assert "about 1," in run.command("restart", "--item", "1", "--dry-run").stdout
    assert run.ti()["state"] == "success"

    assert "about 1," in run.command("restart", "--item", "1").stdout
    assert values(run.succeed(), **{"try": 2}) == [1]
    assert run.post("/estimate", {"items": ["1"]}).json()["cost"] == 0.5
    run.command("start-over")
    assert values(run.succeed(), **{"try": 3}) == [0, 1, 2]
    assert values(run.clear().succeed(), **{"try": 4}) == []
    head = run.get().json()
    assert (head["cost"], head["earlier_cost"]) == (0, 1 + 1.5)
    assert "Spent before this run 2.5 outside max_cost" in tab(run)


def test_start_over_can_keep_using_the_cache(airflow):
    run = Run(airflow, "cached").succeed()
    assert (
        "the calls that the cache does not have" in run.command("start-over", "--use-cache").stdout
    )
    assert values(run.succeed(), **{"try": 2}) == []
    run.post("/start-over", {"use_cache": True}).raise_for_status()
    assert values(run.succeed(), **{"try": 3}) == []
    assert run.post("/start-over", {"use_cache": "yes"}).status_code == 422


def stopped_by_edit(airflow, style="new", **orders):
    run = Run(airflow, "edited", count=4, style=style, **orders)
    assert run.wait() == "failed"
    assert (
        'the cached handler "describe" has changed: the constant STYLE' in run.get().json()["error"]
    )
    return run


@pytest.mark.parametrize("how", ["tab", "command"])
def test_the_old_results_can_be_kept_after_an_edit(airflow, how):
    first = Run(airflow, "edited", count=8).succeed()
    assert first.post("/keep-results", {}).status_code == 409
    run = stopped_by_edit(airflow)
    assert "Keep the old results Pay for new results" in tab(run)
    assert run.post("/keep-results", {}, user="viewer").status_code == 403
    if how == "tab":
        run.post("/keep-results", {}).raise_for_status()
    else:
        assert "keeps its old results" in airflow.cli("wf", "cache", "--keep").stdout
        run.clear()
    assert run.succeed().output() == {"value": ["new"] + ["old"] * 3}
    assert "Keep the old results" not in tab(run)
    assert Run(airflow, "edited", count=8, style="new").succeed().calls() == []


@pytest.mark.parametrize("how", ["tab", "clear"])
def test_an_agreement_to_pay_is_for_the_edit_that_the_stop_has_named(airflow, how):
    Run(airflow, "edited", count=8).succeed()
    run = stopped_by_edit(airflow)
    if how == "tab":
        run.post("/pay-again", {}).raise_for_status()
    else:
        run.clear()
    assert run.succeed().output() == {"value": ["new"] * 4}
    assert Run(airflow, "edited", count=8, style="new").succeed().output() == {"value": ["new"] * 8}

    run = stopped_by_edit(airflow, "newer")
    run.order(style="newest")
    assert run.clear().wait() == "failed"


@pytest.mark.parametrize(("route", "style"), [("/keep-results", "old"), ("/pay-again", "new")])
def test_a_decision_on_an_edit_lets_all_shards_go_on(airflow, route, style):
    Run(airflow, "edited_shards", count=4).succeed()
    run = Run(airflow, "edited_shards", count=4, style="new")
    assert run.wait() == "failed"
    run.post(route, {}, task="big.merge").raise_for_status()
    assert run.succeed().output("big.merge") == {"value": [style] * 4}


def test_keys_depend_on_a_secret_that_outlasts_the_fernet_key(airflow, database, monkeypatch):
    def night(*keys):
        monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", ",".join(keys))
        compat.get_fernet.cache_clear()
        return Run(airflow, "edited", count=len(nights) + 1)

    def stored_keys():
        return set(sql(database, 'SELECT key, "call", code FROM wf_cache')[0])

    old, new, lost = (Fernet.generate_key().decode() for _ in range(3))
    nights = []
    try:
        for keys in ([""], [old], [new, old]):
            nights.append(night(*keys).succeed())
        assert [len(run.calls()) for run in nights] == [1, 1, 1]
        sql(
            database,
            "DELETE FROM wf_cache WHERE created_at < (SELECT max(created_at) FROM wf_cache)",
        )
        assert sorted(call["value"] for call in night(new).succeed().calls()) == [0, 1, 3]

        run = night(lost)
        assert (run.wait(), run.calls()) == ("failed", [])
        assert "was encrypted with another key" in run.log()
        nights, seen = [], []
        for key in (lost, new):
            airflow.cli("wf", "cache", "--remove", "--scope", "edited")
            night(key).succeed()
            seen.append(stored_keys())
        assert seen[0].isdisjoint(seen[1])
    finally:
        monkeypatch.undo()
        compat.get_fernet.cache_clear()


def test_the_counter_gets_each_cost_once_over_wakes_and_shards(airflow):
    with mock.patch("wf_airflow.compat.stats") as stats:
        run = Run(airflow, "cached", cost=0.25, doubtful=[1])
        run.answer(run.questions()).raise_for_status()
        run.succeed()
        Run(airflow, "sampled_shards", {"wf_sample": None}, count=4, cost=1).succeed()
    sent = [call.args[1] for call in stats.incr.mock_calls if call.args[0] == "wf.cost_micros"]
    assert sent == [1_000_000, 500_000, 0, 4_000_000, 4_000_000, 0]


def test_a_default_answer_is_never_kept_but_a_persons_is(airflow, database):
    Run(airflow, "cached_default", doubtful=[1]).succeed()
    assert sql(database, "SELECT key FROM wf_cache WHERE handler = '?check'") == []
    run = Run(airflow, "cached", doubtful=[1])
    run.answer(run.questions()).raise_for_status()
    run.succeed()
    Run(airflow, "cached", doubtful=[1]).succeed()


def test_entries_are_encrypted_and_a_secret_in_a_hit_is_masked(airflow, database, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_SIGNING_SECRET", "hunter2-of-signing")
    first, second = (Run(airflow, "cached_secret").succeed() for _ in range(2))
    ((is_encrypted, data),) = sql(database, "SELECT is_encrypted, data FROM wf_cache")
    assert (is_encrypted, b"private" in data) == (True, False)
    assert (len(first.calls()), len(second.calls())) == (1, 0)
    entry = second.get("/trace").json()["entries"][0]
    assert (entry["from_cache"], entry["output"]) == (True, {"value": "a private text ***"})


def test_the_commands_show_the_cache_and_clean_removes_what_has_expired(airflow, database):
    Run(airflow, "cached").succeed()
    assert re.search(r"cached +label +Label this\. +3 +0", airflow.cli("wf", "cache").stdout)
    sql(database, "UPDATE wf_cache SET expires_at = 0 WHERE handler = 'label'")
    with mock.patch("wf_airflow.server.cleaning.candidates", return_value=[]):
        assert "Would remove 3 expired entries" in airflow.cli("wf", "clean", "--dry-run").stdout
        assert "Removed 3 expired entries" in airflow.cli("wf", "clean").stdout
    assert "removed: 3." in airflow.cli("wf", "cache", "--remove", "--handler", "clean").stdout


def test_the_default_is_a_file_under_airflow_home_unless_there_may_be_several_machines(
    airflow, monkeypatch
):
    monkeypatch.delenv(SETTING)
    assert database_settings().locate() == Path(os.environ["AIRFLOW_HOME"], "wf_airflow.sqlite")
    with monkeypatch.context() as patch:
        patch.setenv("AIRFLOW__CORE__EXECUTOR", "near:LocalExecutor;team=CeleryExecutor")
        with pytest.raises(
            DatabaseError, match=r"as CeleryExecutor may .* \[wf_airflow\] database"
        ):
            database_settings().locate()
    monkeypatch.setenv("AIRFLOW_IS_K8S_EXECUTOR_POD", "True")
    run = Run(airflow, "cached")
    assert (run.wait(), run.calls()) == ("failed", [])
    assert "Set [wf_airflow] database to a PostgreSQL URL" in run.log()
    Run(airflow, "body").succeed()
    with mock.patch("wf_airflow.server.cleaning.candidates", return_value=[]):
        airflow.cli("wf", "clean")


def test_the_database_may_be_a_connection(airflow, monkeypatch, tmp_path):
    monkeypatch.setenv(SETTING, "shared")
    run = Run(airflow, "cached")
    assert (run.wait(), "no Connection has it as its id" in run.log()) == ("failed", True)
    sqlite = {"conn_type": "sqlite", "host": f"{tmp_path}/other.sqlite"}
    monkeypatch.setenv("AIRFLOW_CONN_SHARED", json.dumps(sqlite))
    run.clear().succeed()
    assert sql(f"sqlite:///{tmp_path}/other.sqlite", "SELECT count(*) FROM wf_cache") == [(6,)]

    address = {"host": "db", "port": 5433, "schema": "wf", "login": "me", "password": "p@ss/"}
    extra = json.dumps({"sslmode": "require", "cursor": "dictcursor"})
    postgres = Connection(conn_id="shared", conn_type="postgres", **address, extra=extra)
    with mock.patch.object(Connection, "get", return_value=postgres):
        url = database_settings().locate().render_as_string(hide_password=False)
    assert url == "postgresql://me:p%40ss%2F@db:5433/wf?sslmode=require"


def test_a_sample_skips_the_task_until_someone_runs_all_items(airflow):
    run = Run(airflow, "sampled", count=40, cost=0.5).succeed()
    assert (run.ti()["state"], run.ti("later")["state"]) == ("skipped", "skipped")
    assert (values(run), run.output(key="wf_run")["forecast"]["cost"]) == ([5, 15, 25, 35], 40)
    assert "Forecast of the cost: 40 in all, for 4,000 tokens." in run.log()
    assert "sampled" in tab(run)
    assert "Run all items" in tab(run)
    assert (run.clear().succeed().ti()["state"], len(run.calls())) == ("skipped", 8)

    assert run.post("/run-all", user="viewer").status_code == 403
    run.command("run-all")
    assert run.succeed().output() == run.output("later") == {"value": sum(range(40))}
    assert (values(run), run.post("/run-all").status_code) == (list(range(40)), 409)


def test_a_dag_runs_conf_asks_for_a_sample(airflow):
    assert values(Run(airflow, "cached", {"wf_sample": 1}).succeed()) == [1]
    wrong = Run(airflow, "cached", {"wf_sample": "5"})
    assert (wrong.wait(), wrong.calls(), "wf_sample: '5'" in wrong.log()) == ("failed", [], True)


def test_the_plan_task_runs_the_sample_and_the_shards_reuse_it(airflow):
    run = Run(airflow, "sampled_shards", {"wf_refresh_cache": True}, count=40, cost=0.5).succeed()
    assert {ti["state"] for ti in run.instances()} == {"skipped"}
    run.command("run-all", task="big.plan")
    assert run.succeed().output("big.merge") == {"value": sum(range(40))}
    assert (values(run), run.get(task="big.merge").json()["cost"]) == (list(range(40)), 40)
    for task in ("big.plan", "big.merge"):
        assert run.post("/estimate", task=task).json()["cost"] == 40
    run.command("start-over", task="big.merge")
    assert run.succeed().get(task="big.merge").json()["earlier_cost"] == 40


def test_a_sensor_finishes_the_sample_that_its_source_began(airflow):
    run = Run(airflow, "sampled_sensor", count=8, doubtful=[2]).succeed()
    assert (run.ti("resume")["state"], values(run)) == ("skipped", [2, 6])
    run.command("run-all")
    assert (run.succeed().output("resume"), values(run)) == ({"value": 28}, list(range(8)))


def test_a_person_raises_the_cap_for_one_run_and_that_is_audited(airflow):
    run = Run(airflow, "cached_capped", count=5, cost=1)
    assert (run.wait(), len(run.calls())) == ("failed", 4)
    assert f"airflow wf max-cost cached_capped {run.id} run N" in run.log()
    assert "Raise max_cost for this run, from 4 to" in tab(run)
    assert run.post("/max-cost", {"max_cost": 7}, user="viewer").status_code == 403
    for wrong in (4, "7", -1, True):
        assert run.post("/max-cost", {"max_cost": wrong}).status_code == 422
    for wrong in ("nan", "inf"):
        assert "above 4" in run.command("max-cost", wrong, check=False).stderr

    run.post("/max-cost", {"max_cost": 7}, user="editor").raise_for_status()
    assert (run.wait(), len(run.calls())) == ("failed", 7)
    assert (run.clear().wait(), len(run.calls())) == ("failed", 7)
    run.command("max-cost", "11")
    assert (run.succeed().output(), run.repeats()) == ({"value": 10}, 0)
    assert run.post("/max-cost", {"max_cost": 20}).status_code == 409
    with transaction() as session:
        entry = session.scalar(select(Log).filter_by(run_id=run.id, owner="editor"))
        assert (entry.event, json.loads(entry.extra)) == ("wf_max_cost", {"max_cost": [7]})

    run.command("start-over")
    assert (run.wait(), run.get().json()["max_cost"]) == ("success", 11)


@pytest.mark.parametrize("where", [{"task": "big.merge"}, {"task": "big.shard", "index": 1}])
def test_a_raised_cap_is_divided_among_the_shards(airflow, where):
    run = Run(airflow, "capped_shards", count=6, cost=1)
    assert (run.wait(), len(run.calls())) == ("failed", 8)
    run.post("/max-cost", {"max_cost": 13}, **where).raise_for_status()
    assert (run.succeed().output("big.merge"), len(run.calls())) == ({"value": 15}, 12)
