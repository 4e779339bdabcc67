"""A YAML workflow stops at its question, and a sensor carries it on.

Answer on the sensor's Workflow tab, or set the Variable `licence_signer` to a name.
"""

from airflow.sdk import DAG, Variable
from licences import read_metadata

from wf_airflow import WorkflowOperator, WorkflowResumeSensor
from wf_core import Answer


def from_variable(interrupt, context):
    name = Variable.get("licence_signer", default=None)
    return Answer("signed", {"name": name}, answered_by=name) if name else None


with DAG(
    "licence_signoff",
    doc_md=__doc__,
    params={"package": "apache-airflow-core"},
    default_args={"retries": 2},
):
    read = WorkflowOperator(
        task_id="read",
        workflow="licence_signoff.yaml",
        handlers=[read_metadata],
        workflow_input={"packages": ["{{ params.package }}", "pydantic", "msgspec"]},
        on_interrupt="stop",
    )
    WorkflowResumeSensor(task_id="resume", source=read, answer=from_variable, deferrable=True)
