"""Workflow tasks in a task group that repeats, which Airflow has from 3.4 on."""

from airflow.sdk import DAG, task_group
from probe import FILES, mapped, operator, reviewed

from wf_airflow import WorkflowResumeSensor


@task_group
def rounds():
    """All iterations have the same input, so only their addresses tell them apart."""
    source = operator(reviewed(), "source", on_interrupt="stop", store=FILES)
    resume = WorkflowResumeSensor(task_id="resume", source=source, deferrable=True)
    resume >> mapped(reviewed(on_error="collect"), inputs=[{"items": [10, 11]}])


with DAG("repeating", default_args={"retention": 0.001}):
    if hasattr(rounds, "loop"):
        rounds.loop(max_iterations=2)
