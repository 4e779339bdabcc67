"""DAGs whose items fail, for what Airflow's users then expect."""

from airflow.sdk import DAG, Asset, Connection, task
from airflow.sdk.exceptions import AirflowFailException
from probe import fan_out, note, operator, single
from pydantic import BaseModel, Field

from tests.support.documents import call, document, echo
from wf_airflow import WorkflowOperator
from wf_core import node


def charge(payload, _ctx):
    if payload["value"] == 0:
        raise ValueError(f"{Connection.get('billing').password} was refused")
    return {"value": payload["amount"]}


causes = single("causes", fan_out(on_error="collect"), handlers={"work": charge})


def give_up(_payload, ctx):
    note(ctx.platform, step="work")
    raise AirflowFailException("the account is closed")


final = single(
    "final",
    document(call("work", read=None, retry=3)),
    handlers={"work": give_up},
    retries=2,
)

final_items = single(
    "final_items",
    fan_out(on_error="collect"),
    handlers={"work": give_up},
    fail_if_items_failed=True,
    retries=2,
)
counted = single("counted", fan_out(on_error="collect"), outlets=[Asset("companies")])
alerting = single("alerting", fan_out(on_error="collect"), fail_if_items_failed=True, retries=1)

with DAG("rendering"):
    state = {"diagnosis": {"trace": False}, "seen": {"reducer": "wf.std.append"}}
    hiding = document(call("echo", to="state.seen", read="input.diagnosis"), state=state)
    given = {"diagnosis": "hidden-{{ 6 * 7 }}", "shown": "{{ 6 * 7 }}"}
    operator(hiding, handlers=[echo], workflow_input=given)
    WorkflowOperator.partial(task_id="mapped", workflow=hiding, handlers=[echo]).expand(
        workflow_input=[{"diagnosis": "hidden-42", "shown": "42"}]
    )

    class Patient(BaseModel):
        shown: str
        diagnosis: str = Field(json_schema_extra={"trace": False})

    @node
    async def same(text: str) -> str:
        return text

    @task.workflow
    async def decorated(patient: Patient):
        return {"seen": [await same(patient.diagnosis)]}

    decorated(given)
    decorated.override(task_id="decorated_each").expand(
        patient=[{"diagnosis": "hidden-42", "shown": "42"}]
    )
