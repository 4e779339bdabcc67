"""A DAG that the first release and today's code can both run."""

from airflow.sdk import DAG
from probe import PARK, operator, reviewed

from tests.support.documents import call, document, loop
from wf_airflow import WorkflowResumeSensor

with DAG("upgraded"):
    operator(reviewed())
    source = operator(reviewed(), "source", on_interrupt="stop")
    WorkflowResumeSensor(task_id="resume", source=source, deferrable=True)
    pause = {"id": "pause", "type": "wait", "seconds": 35}
    steps = [call("submit", "work"), pause, call("poll", "work")]
    operator(document(loop("each", steps, active=16, **PARK)), "polling")
