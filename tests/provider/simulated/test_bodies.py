"""Each of the provider's features, for a workflow in plain Python."""

import re

import pytest
from airflow.sdk import DAG

from tests.support.simulated import Run
from wf_airflow import NodeLimit, WorkflowOperator
from wf_core import testing


def test_an_async_function_is_a_task_that_can_be_mapped(airflow):
    run = Run(airflow, "body_tasks").succeed()
    assert (run.output("scaled"), run.output("mapped", index=1)) == (
        {"all": [2, 4]},
        {"all": [6, 9]},
    )


def test_a_body_defers_for_answers_and_its_graph_has_the_users_names(airflow):
    run = Run(airflow, "body", count=4, doubtful=[1, 2]).reach("deferred")
    one, two = run.questions(2)
    assert one["draft"] == {"value": 1, "note": "a draft"}
    waiting = run.get("/items", status="waiting").json()["items"]
    assert [item["frame_id"] for item in waiting] == ["root:handle:1", "root:handle:2"]
    assert run.answer([one], lambda _: "ten").status_code == 422
    run.answer([one], lambda _: 10).raise_for_status()
    run.post("/answers", {"answers": [{"interrupt_id": two["id"]}]}).raise_for_status()
    assert (run.succeed().output()["seen"], run.repeats()) == ([0, 10, 2, 3], 0)

    page = airflow.client().get(f"/wf{run.path()}").text
    steps = re.findall(r'<text class="name"[^>]*>(\w+)<', page)
    assert sorted(steps) == sorted(
        ["labelled", "opening", "handle", "first", "second", "label", "wait", "third", "closing"]
    )


def test_failed_items_of_a_body_are_retried_and_one_is_restarted(airflow):
    run = Run(airflow, "body", refuse=[1], on_error="collect").succeed()
    assert run.output() == {"seen": [0, 2], "failed": [1]}
    (failed,) = run.get("/items", status="failed").json()["items"]
    assert (failed["node_id"], failed["message"], failed["item"]) == ("first", "refused 1", 1)
    assert 'raise ValueError(f"refused {value}")' in run.log()
    run.order(refuse=[])
    run.command("retry-failed")
    assert (run.succeed().output()["seen"], run.repeats()) == ([0, 1, 2], 1)
    run.command("restart", "--item", "2")
    assert [call["step"] for call in run.succeed().calls(**{"try": 3})] == [
        "first",
        "second",
        "third",
    ]
    assert len({call["key"] for call in run.calls(value=2)}) == 6


def test_a_missed_deadline_fails_a_bodys_item_until_it_is_retried(airflow):
    run = Run(airflow, "body_deadline", doubtful=[1], on_error="collect").succeed()
    (failed,) = run.get("/items", status="failed").json()["items"]
    assert (failed["node_id"], failed["error_type"]) == ("label", "AnswerTimeout")
    run.command("retry-failed")
    assert run.reach("deferred").questions()[0]["payload"] == {"value": 1}


def test_a_sensor_carries_a_body_on(airflow):
    run = Run(airflow, "body_sensed", doubtful=[1]).succeed()
    assert (run.output("resume")["seen"], len(run.calls())) == ([0, 100, 2], 11)


@pytest.mark.parametrize(
    ("dag_id", "orders"), [("body_sliced", {"delay": 0.05}), ("body_pooled", {"wait": 1})]
)
def test_a_body_gives_its_worker_back_after_a_time_slice_and_while_it_waits(
    airflow, dag_id, orders
):
    run = Run(airflow, dag_id, **orders).reach("deferred")
    assert 0 < len(run.calls()) < 11
    assert (run.succeed().output()["seen"], len(run.calls())) == ([0, 1, 2], 11)


def test_a_sharded_body_asks_fails_and_is_retried_with_only_the_failure_repeated(airflow):
    run = Run(airflow, "body_sharded", count=6, doubtful=[0], refuse=[4])
    run.reach("deferred", "big.shard", 0)
    asked = run.questions(task="big.shard", index=0)
    run.answer(asked, lambda _: 100, task="big.shard", index=0).raise_for_status()
    assert run.wait() == "failed"
    assert 'item 4 of "handle"' in run.log("big.merge")
    run.order(refuse=[])
    run.post("/retry-failed", task="big.merge").raise_for_status()
    assert run.succeed().output("big.merge")["seen"] == [100, 1, 2, 3, 4, 5]
    assert len(run.calls()) == 2 + 6 * 3 + 1
    assert [call["step"] for call in run.calls(task="big.merge")] == ["closing"]


def test_calls_beside_a_sharded_loop_are_made_once(airflow):
    run = Run(airflow, "body_beside_shards", count=4, delay=0.01).succeed()
    assert (run.output("big.merge"), len(run.calls())) == ({"seen": [0, 1, 2, 3, -2]}, 6)


def test_a_task_function_can_be_unit_tested(airflow):
    from bodies import first, scaled

    run = testing.run(scaled, {"numbers": [1]}, fakes={first: lambda value: value + 1})
    assert run.output == {"all": [4]}


def test_a_misspelt_node_limit_of_a_body_is_refused(airflow):
    workflow = airflow.dags["body"].get_task("run").job.workflow
    with DAG("limited"), pytest.raises(ValueError, match='Did you mean "second"'):
        WorkflowOperator(task_id="run", workflow=workflow, node_limits={"secnd": NodeLimit()})
