"""The routes: their parameters, their paging, and what they keep from view."""

import csv
import io
import json

import pytest

from tests.support.simulated import Run
from wf_airflow.plugin.app import create_app
from wf_core.errors import StoreError
from wf_core.runtime.api import stores_in
from wf_core.storage.stores import FolderStore


def test_a_login_cookie_alone_lets_no_other_site_write(airflow):
    run = Run(airflow, "plain").succeed()
    url = f"/wf/api{run.path()}/retry-failed"
    with airflow.client() as client:
        del client.headers["Authorization"]
        statuses = [
            client.post(url, content="{}", headers=headers).status_code
            for headers in (
                {"Content-Type": "text/plain"},
                {"Content-Type": "application/json", "Origin": "http://elsewhere.example"},
                {"Content-Type": "application/json", "Sec-Fetch-Site": "same-site"},
                {"Content-Type": "application/json", "Sec-Fetch-Site": "same-origin"},
            )
        ]
    assert statuses == [403, 403, 403, 409]


def test_the_trace_is_paged_without_gaps_or_repeats(airflow):
    run, entries, cursor = Run(airflow, "plain", count=250).succeed(), [], ""
    while cursor is not None:
        page = run.get("/trace", node_id="work", limit=100, cursor=cursor).json()
        entries, cursor = entries + page["entries"], page["next_cursor"]
    assert sorted(entry["output"]["value"] for entry in entries) == list(range(250))
    assert "'failed' or 'retried'" in run.get("/trace", status="faild").json()["detail"]


def test_secrets_are_masked_wherever_people_look_but_reach_the_resumed_run(airflow, monkeypatch):
    secrets = ("hunter2-of-the-vault", "sk-in-a-field", "sk-in-an-error")
    monkeypatch.setenv(
        "AIRFLOW_CONN_VAULT", json.dumps({"conn_type": "http", "password": secrets[0]})
    )
    run = Run(airflow, "secrets").succeed()

    seen = [run.log(), *(run.get(route).text for route in ("", "/trace", "/items", "/export"))]
    seen += [run.get("/items", status="failed").text, run.get("/export", format="csv").text]
    seen += [airflow.client().get(f"/wf{run.path()}?view={v}").text for v in ("failures", "trace")]
    assert [secret for secret in secrets if any(secret in text for text in seen)] == []
    assert "db://user:***@host" in seen[2]
    assert all(secret in (airflow.home / "verified").read_text() for secret in secrets[:2])

    (folder,) = airflow.home.glob("runs/dag_id=secrets/*/*/*")
    stored = stores_in(FolderStore(folder)).open()
    with pytest.raises(StoreError, match="encrypted journal"):
        list(stored.journal({}))


def test_each_route_declares_the_parameters_that_it_uses():
    def route(method, ending):
        (found,) = [
            r[method]
            for path, r in paths.items()
            if path.endswith(f"{{task_id}}{ending}") and "/api/" in path
        ]
        return found

    def query(ending):
        return {
            p["name"]: p["schema"] for p in route("get", ending)["parameters"] if p["in"] == "query"
        }

    paths, shared = (
        create_app().openapi()["paths"],
        {"map_index", "iteration", "node_id", "status", "q", "frame_id"},
    )
    assert query("/trace").keys() == shared | {"limit", "cursor"}
    assert query("/items").keys() == shared | {"limit", "cursor", "cause"}
    assert query("/export").keys() == shared | {"format"}
    statuses = ["", "completed", "failed", "running", "waiting", "stopped"]
    assert query("/items")["status"]["enum"] == statuses
    assert query("/interrupts")["map_index"]["type"] == "integer"
    body = route("post", "/restart-items")["requestBody"]["content"]["application/json"]
    assert body["schema"]["required"] == ["items"]


def test_lists_are_filtered_and_a_parameter_of_another_route_is_still_accepted(airflow):
    def frames(route, name, **query):
        return [entry["frame_id"] for entry in run.get(route, **query).json()[name]]

    run = Run(airflow, "collecting", count=12, refuse=[1, 10]).succeed()
    assert frames("/items", "items", frame_id="root:each:1") == ["root:each:1"]
    assert frames("/items", "items", frame_id="root:each:1", status="failed") == ["root:each:1"]
    assert frames("/trace", "entries", status="failed", cause="x") == [
        "root:each:1",
        "root:each:10",
    ]
    assert run.get("/export", limit=1, cursor="3", cause="x").text == run.get("/export").text
    assert [run.get(index=index).status_code for index in ("{MAP_INDEX}", "", "x")] == [
        200,
        200,
        422,
    ]


def test_items_stay_text_in_exports(airflow):
    hostile = ["<script>alert(1)</script>", "{{ ds }}", "=1+1", "@sum"]
    run = Run(airflow, "keyed", items=hostile, refuse=hostile)
    assert run.wait() == "failed"
    text = run.get("/export", format="csv").content.decode("utf-8-sig")
    cells = {cell for row in csv.reader(io.StringIO(text)) for cell in row}
    assert ("'=1+1" in cells, [cell for cell in cells if cell.startswith("=")]) == (True, [])
    lines = run.get("/export", status="failed", node_id="=1+1").text.splitlines()
    assert sorted(json.loads(line)["resolved_input"]["value"] for line in lines) == sorted(hostile)


def test_the_server_reads_no_store_that_it_does_not_trust(airflow):
    run = Run(airflow, "untrusted").succeed()
    assert (run.get().status_code, "trusted_stores" in run.get("/trace").text) == (200, True)
