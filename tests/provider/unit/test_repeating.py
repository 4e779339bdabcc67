"""A task group that repeats, as a DAG file is parsed. It is collected only on Airflow 3.4."""

import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task_group

from tests.support.documents import call, document, echo
from wf_airflow import WorkflowOperator, WorkflowResumeSensor

JOB = {"task_id": "run", "workflow": document(call("echo", read=None)), "handlers": [echo]}


def source():
    return WorkflowOperator(on_interrupt="stop", **JOB)


def sensor(run):
    return WorkflowResumeSensor(task_id="resume", source=run)


def mapped_source():
    return WorkflowOperator.partial(on_interrupt="stop", **JOB).expand(workflow_input=[{}])


def mapped_sensor(run):
    return WorkflowResumeSensor.partial(task_id="resume", source=run).expand(run=run.output)


def holder():
    return EmptyOperator(task_id="holder")


def held(by):
    return WorkflowOperator(store="xcom", xcom_holder=by, **JOB)


def repeated(add):
    added = []
    task_group(group_id="rounds")(lambda: added.append(add())).loop(max_iterations=2)
    return added[0]


PAIRS = pytest.mark.parametrize(
    ("first", "second"), [(source, sensor), (mapped_source, mapped_sensor), (holder, held)]
)


@PAIRS
def test_two_tasks_that_share_a_run_may_repeat_together(first, second):
    with DAG("together") as dag:
        repeated(lambda: second(first()))
    assert "rounds.run" in dag.task_ids


@PAIRS
def test_only_one_of_them_may_not_repeat(first, second):
    with DAG("second_repeats"):
        outside = first()
        with pytest.raises(ValueError, match="not in the same repeating task group"):
            repeated(lambda: second(outside))
    with DAG("first_repeats"):
        inside = repeated(first)
        with pytest.raises(ValueError, match="not in the same repeating task group"):
            second(inside)
