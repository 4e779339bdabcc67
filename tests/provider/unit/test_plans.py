"""Tasks share a plan only while nothing that it was made from differs."""

import json

import pytest

import wf_core as wf
from tests.support.documents import call, document
from wf_airflow import WorkflowOperator


def work(payload, _ctx):
    return payload


@pytest.mark.parametrize("is_file", [True, False])
def test_tasks_share_a_plan_until_the_document_or_a_handler_changes(tmp_path, is_file):
    path = tmp_path / "job.json"
    path.write_text(json.dumps(document(call("work", read="input.items"))))
    given = path if is_file else wf.load_workflow(path)

    def plan(handler=work):
        return WorkflowOperator(task_id="run", workflow=given, handlers={"work": handler}).job.plan

    first = plan()
    assert (plan() is first, plan(lambda payload, _ctx: payload) is first) == (True, False)
    if is_file:
        path.write_text(json.dumps(document(call("work", read="input.items")) | {"name": "other"}))
    else:
        given.nodes[0].input.clear()
    assert plan() is not first
