"""Comparing runs, their costs, and forgetting items, in Airflow."""

import base64
import csv
import json
import time
import uuid
from contextlib import suppress

import pytest
from sqlalchemy import select, text

from dev.private_airflow import wait_for
from tests.support.forgetting import places_of
from tests.support.simulated import Run
from wf_airflow import compat
from wf_airflow.server import database
from wf_airflow.server.runs import find_run
from wf_airflow.state.encryption import Encryption
from wf_core.platform import StoreError

EARLIER = {
    "same": "glad a",
    "changed": "glad b",
    "gone": "glad c",
    "failed": "glad",
    "fixed": "bad",
}
LATER = {"same": "glad a", "changed": "sad b", "new": "=sad()", "failed": "bad", "fixed": "glad"}
GROUPS = ("same", "changed", "new", "gone", "failed", "fixed")


def fresh():
    """Text that is not in the cache. It has only digits, as hex can spell "bad"."""
    return str(uuid.uuid4().int)


def night(airflow, customers, dag_id="rated", **orders):
    return Run(airflow, dag_id, {"customers": customers}, **orders)


@pytest.fixture(scope="module")
def nights(airflow):
    first = night(airflow, EARLIER).succeed()
    assert night(airflow, {"x": "bad"}).wait() == "failed"
    return first, night(airflow, LATER).succeed()


def test_a_run_is_compared_with_the_previous_successful_one_or_any_other(nights):
    first, second = nights
    reply = second.get("/compare", group="changed", user="viewer").json()
    assert (reply["against"], [reply[name] for name in GROUPS]) == (first.id, [1] * 6)
    assert [(each["key"], each["fields"]) for each in reply["items"]] == [
        ("changed", ["mood", "summary"])
    ]
    assert first.get("/compare", against=second.id, group="new").json()["items"][0]["key"] == "gone"
    assert "no earlier successful run" in first.get("/compare").json()["detail"]
    assert first.get("/compare", against="typo").status_code == 404
    assert json.loads(second.command("compare", "--json").stdout)["gone"] == 1
    assert second.command("compare", "--list", "gone").stdout.startswith('"gone"  {"mood":"glad"')


def test_the_export_has_each_item_once(nights):
    rows = list(
        csv.DictReader(nights[1].get("/compare/export", format="csv").text[1:].splitlines())
    )
    assert sorted((row["group"], row["key"]) for row in rows) == sorted(
        zip(GROUPS, GROUPS, strict=True)
    )


def test_large_runs_are_compared_in_another_process_and_only_once(nights, monkeypatch):
    monkeypatch.setattr("wf_airflow.server.comparing.SMALL_ROWS", 0)
    monkeypatch.setattr("wf_airflow.server.comparing.compare", None)
    run = nights[1]
    assert run.get("/compare").status_code == 202
    assert "data-pending" in run.airflow.client().get(f"/wf{run.path()}?view=compare").text
    wait_for(lambda: run.get("/compare").status_code != 202, "the comparison")
    monkeypatch.setattr("subprocess.run", None)
    assert run.get("/compare", group="new").json()["items"][0]["key"] == "new"


def test_a_merge_is_compared_with_all_its_shards(airflow):
    runs = [night(airflow, each, "rated_in_shards").succeed() for each in (EARLIER, LATER)]
    reply = runs[1].get("/compare", task="big.merge").json()
    assert [reply[name] for name in GROUPS] == [1] * 6


def costs(airflow, user="admin", **query):
    return airflow.client(user).get("/wf/api/costs", params=query)


def test_the_costs_count_each_run_once_and_outlive_it(airflow):
    run = night(airflow, {name: fresh() for name in "ab"}, "rated_too").succeed()
    assert costs(airflow, dag="rated_too").json()["total"]["cost"] == 0.5
    run.clear().succeed()
    run.command("start-over")
    published = run.succeed().output(key="wf_run")
    assert (published["cost"], published["total_cost"]) == (0.5, 1)
    wanted = {"cost": 1, "tokens": 400, "calls": 4, "cache_hits": 2, "saved": 0.5, "unpriced": 0}
    names = {
        "day": time.strftime("%Y-%m-%d", time.gmtime()),
        "dag": "rated_too",
        "task": "run",
        "handler": "rate",
    }
    assert costs(airflow, dag="rated_too", by="day,task,handler").json()["rows"] == [names | wanted]
    with database.transaction() as session:
        find_run(session, run.address()).stored.remove()
    assert (
        json.loads(airflow.cli("wf", "costs", "--dag", "rated_too", "--json").stdout)["total"]
        == wanted
    )
    assert airflow.cli("wf", "costs", "--dag", "rated_too").stdout.split()[-6:] == [
        "total",
        "1",
        "400",
        "4",
        "2",
        "0.5",
    ]
    assert costs(airflow, to="2020-01-01").json()["rows"] == []


def test_a_run_that_could_not_be_read_is_counted_once_it_can_be(airflow, monkeypatch):
    def fail(*_):
        raise StoreError("The store is down.")

    monkeypatch.setattr("wf_airflow.server.ledger._OVERLAP_SECONDS", 0)
    before = costs(airflow, dag="rated").json()["total"]["cost"]
    night(airflow, {"a": fresh()}).succeed()
    with monkeypatch.context() as patch:
        patch.setattr("wf_airflow.server.ledger.find_run", fail)
        for _ in range(2):
            assert costs(airflow, dag="rated").json()["total"]["cost"] == before
    assert costs(airflow, dag="rated").json()["total"]["cost"] == before + 0.25


@pytest.mark.parametrize("route", ["/costs", "/api/costs", "/api/costs/export"])
def test_people_get_only_the_costs_of_dags_that_they_may_read(airflow, nights, monkeypatch, route):
    assert "rated" in airflow.client().get(f"/wf{route}").text
    monkeypatch.setattr(
        "wf_airflow.plugin.access.may", lambda _user, _right, dag: "rated" not in dag
    )
    reply = airflow.client().get(f"/wf{route}")
    assert (reply.status_code, "rated" in reply.text) == (200, False)


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ({"by": "colour"}, 'no group "colour"'),
        ({"from": "soon"}, "from is refused"),
        ({"from": "2030-01-02", "to": "2030-01-01"}, "Swap"),
    ],
)
def test_a_bad_question_about_costs_is_explained(airflow, query, said):
    assert said in costs(airflow, **query).json()["detail"]


def left_of(marker, airflow):
    """Where a marker is in what we have stored: in the database, in files and in the cache."""
    blobs = [
        path.read_bytes() for path in airflow.home.glob("wf_airflow.sqlite*") if path.is_file()
    ]
    folders = (path for path in airflow.home.rglob("*") if "dag_id=rated" in str(path))
    blobs += [path.read_bytes() for path in folders if path.is_file() and "logs" not in path.parts]
    with database.transaction() as session:
        for table in ("task_state_store", "xcom"):
            rows = session.execute(text(f"SELECT value FROM {table} WHERE key LIKE 'wf.%'"))
            blobs += [base64.b64decode(json.loads(value)) for (value,) in rows]

    def decrypted(data):
        # A token starts a blob, and its length is 9 more than a multiple of 16.
        for end in range(73, len(data) + 1, 16) if data[:1] == b"\x80" else ():
            with suppress(StoreError):
                return Encryption().decrypt(data[:end])
        return b""

    return places_of(marker, blobs, decrypted)


@pytest.mark.parametrize(
    "dag_id", ["in_task_state", "in_xcom", "in_file", "in_own", "by_sensor", "in_shards"]
)
def test_a_waiting_run_goes_on_without_a_forgotten_customer(airflow, dag_id, monkeypatch):
    monkeypatch.setattr("wf_airflow.server.cleaning._dag_in", lambda *given: airflow.dags[given[2]])
    marker, dag_id = f"zebra{fresh()[:8]}", f"rated_{dag_id}"
    others = {f"c{number}": f"glad {fresh()}" for number in range(4)}
    customers = {f"{marker}-{end}": f"sad {marker} {end}" for end in ("asked", "answered")} | others
    run = night(airflow, customers, dag_id, asks=True)
    tasks = {
        "rated_by_sensor": [("resume", -1)],
        "rated_in_shards": [("big.shard", 0), ("big.shard", 1)],
    }.get(dag_id, [("run", -1)])
    for task, index in tasks:
        for question in run.reach("deferred", task, index).questions(task=task, index=index):
            if "asked" not in question["payload"]["id"]:
                summary = {"summary": f"seen {question['payload']['id']}"}
                answer = {
                    "interrupt_id": question["id"],
                    "outcome": "submitted",
                    "payload": summary,
                }
                run.post("/answers", {"answers": [answer]}, task, index).raise_for_status()
    if dag_id != "rated_in_file":  # There the task has not taken the answers yet.
        airflow.advance(dag_id, run.id)
    assert left_of(marker, airflow)

    said = airflow.cli(
        "wf", "forget", f"{marker}-asked", f"{marker}-answered", "--dag", dag_id, "--yes"
    ).stdout
    assert ("To remove: items: 2, questions: 2, cache entries: 2." in said, "XComs" in said) == (
        True,
        True,
    )
    assert left_of(marker, airflow) == []
    output = run.succeed().output("big.merge" if len(tasks) > 1 else tasks[0][0])
    assert output["value"] == [f"seen {name}" for name in others]
    assert (len(run.calls()), left_of(marker, airflow)) == (6, [])
    with database.transaction() as session:
        entries = session.scalars(
            select(compat.Log.extra).filter_by(event="wf_forget", run_id=run.id)
        )
        assert list(entries) == ['{"keys": 2, "items": 2}']
    assert costs(airflow, dag=dag_id).json()["total"]["cost"] >= 1.5


def test_a_running_task_is_named_and_left_and_nothing_goes_without_a_yes(airflow, monkeypatch):
    running, ended = (
        night(airflow, {"yak-1": "glad yak"}, "rated_in_file").succeed() for _ in "12"
    )
    with database.transaction() as session:
        database.task_instance(session, running.address()).state = "running"
    monkeypatch.setattr("builtins.input", lambda _: "no")
    assert (
        "Nothing was removed"
        in airflow.cli("wf", "forget", "yak-1", "--dag", "rated_in_file", check=False).stderr
    )
    assert len(ended.get("/items").json()["items"]) == 1
    done = airflow.cli("wf", "forget", "yak-1", "--dag", "rated_in_file", "--yes", check=False)
    assert f"Out of reach: {running.address()}. run is running." in done.stderr
    assert [len(run.get("/items").json()["items"]) for run in (running, ended)] == [1, 0]
    with database.transaction() as session:
        database.task_instance(session, running.address()).state = "success"


def test_a_run_whose_task_has_lost_its_xcoms_is_found_too(airflow):
    run = night(airflow, {"emu-1": "glad emu"}, "rated_in_file").succeed().clear()
    with database.transaction() as session:
        database.XComs(session, run.address()).delete("wf_run")
    assert "in 1 run" in airflow.cli("wf", "forget", "emu-1", "--dag", run.dag_id, "--yes").stdout
    assert left_of("glad emu", airflow) == []
