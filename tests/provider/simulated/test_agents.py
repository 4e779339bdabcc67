"""An agent's key from a Connection, and a task's spans."""

import json

import pytest

from tests.support.chat_server import KEY, chat_server
from tests.support.simulated import Run
from tests.support.tracing import recording

pytestmark = pytest.mark.filterwarnings("ignore::pydantic_ai.exceptions.DeprecatedModelWarning")


@pytest.fixture(scope="module", autouse=True)
def _dags(airflow):
    airflow.parse("agents")


def connect(monkeypatch, **fields):
    monkeypatch.setenv("AIRFLOW_CONN_MODEL", json.dumps({"conn_type": "generic", **fields}))


def test_the_key_comes_from_the_connection_and_the_spans_are_under_the_tasks(airflow, monkeypatch):
    with chat_server() as server, recording() as traced:
        connect(monkeypatch, host=server.url, password=KEY)
        run = Run(airflow, "agents", items=["where is 1"]).succeed()
    assert run.output() == {"value": ["Dear customer: <b>1</b> has shipped"]}
    assert traced.paths()["task > handle item > support.model"] == 2
    assert KEY not in traced.text()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (None, 'there is no Connection "model"'),
        ({"host": "http://127.0.0.1:9"}, "has no password"),
        ({"host": "127.0.0.1", "password": KEY}, "needs the whole URL"),
    ],
)
def test_a_connection_that_cannot_be_used_stops_the_run(airflow, monkeypatch, fields, words):
    if fields is not None:
        connect(monkeypatch, **fields)
    run = Run(airflow, "agents", items=["where is 1"])
    assert run.wait() == "failed"
    assert words in run.get().json()["error"]
