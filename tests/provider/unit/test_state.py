"""What a worker and the server share: the task's record, its inbox and its state store."""

from types import SimpleNamespace
from uuid import uuid4

import pytest
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType

from tests.support.stores import MemoryStore
from wf_airflow import compat
from wf_airflow.server.runs import is_trusted
from wf_airflow.state.inbox import Inbox
from wf_airflow.state.record import TaskRecord
from wf_airflow.state.supervisor import OwnState
from wf_core import Answer
from wf_core.platform import FencedError, record_of


def test_a_record_keeps_each_field_that_format_1_stored():
    location = {"kind": "url", "task_id": "run", "map_index": -1, "url": "file:///runs"}
    stored = {
        "location": location,
        "bases": [location],
        "heir": "resume",
        "hands_over": True,
        "ti_id": "id",
        "try_number": 2,
        "max_tries": 3,
        "pool": "api",
        "pool_slots": 4,
        "budget": 5,
        "in_flight": 6,
        "peak": 7,
        "items_per_second": 8.0,
        "shards": 9,
        "delivered": True,
        "repeats_shown": "digest",
        "intents_done": ["action"],
        "answer_timeout": 10.0,
        "closing": ["question"],
        "notified_until": 11.0,
        "expires_at": 12.0,
    }
    written = TaskRecord.of(SimpleNamespace(platform=stored)).as_json()
    assert {name: written.get(name) for name in stored} == stored


def test_the_answers_to_a_run_do_not_reach_the_run_that_replaces_it():
    state = MemoryStore()
    Inbox(state, "old").add([record_of("first", Answer())])
    assert Inbox(state, "new").read_new() == []
    assert Inbox(state, "new").add([record_of("second", Answer())]) == 1
    assert [answer.id for answer in Inbox(state, "new").read_new()] == ["second"]


@pytest.mark.parametrize(
    ("status", "raised"), [(404, FencedError), (410, FencedError), (500, AirflowRuntimeError)]
)
def test_a_write_by_a_try_that_is_gone_stops_it(monkeypatch, status, raised):
    reply = compat.ErrorResponse(error=ErrorType.API_SERVER_ERROR, detail={"status_code": status})
    channel = SimpleNamespace(send=lambda _: reply)
    monkeypatch.setattr(compat.task_runner, "SUPERVISOR_COMMS", channel, raising=False)
    with pytest.raises(raised):
        OwnState(uuid4()).set("key", "value")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", True),
        ("/a", True),
        ("-other", False),
        ("/../a", False),
        ("/%2e%2e/a", False),
        ("/a?b", False),
    ],
)
def test_the_server_reads_only_under_a_trusted_prefix(monkeypatch, path, expected):
    monkeypatch.setenv("AIRFLOW__WF_AIRFLOW__TRUSTED_STORES", "file:///runs")
    assert is_trusted(f"file:///runs{path}") is expected
