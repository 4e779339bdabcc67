"""DAGs whose Airflow tasks ask questions, or wait."""

import datetime
import time

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseNotifier
from probe import (
    AT_ONCE,
    FILES,
    PARK,
    OwnStore,
    fan_out,
    folder_of,
    note,
    operator,
    reviewed,
    single,
    work,
)
from pydantic import BaseModel

import wf_core as wf
from tests.support.documents import ask, call, document, loop
from wf_airflow import WorkflowOperator, WorkflowResumeSensor
from wf_core import Answer

NUMBER = {"resume_schema": {"type": "object", "properties": {"value": {"type": "integer"}}}}


class Notifier(BaseNotifier):
    template_fields = ("link", "count")
    link, count = "{{ wf_link }}", "{{ wf_questions | length }}"

    def notify(self, context):
        note(context, step="notified", value=[self.link, int(self.count)])


asking = single(
    "asking",
    reviewed(review=NUMBER),
    on_question=Notifier(),
    pool="small",
    call_budget=2,
    retries=1,
)
busy = single("busy", reviewed(4))
at_max_outstanding = single("at_max_outstanding", reviewed(2, max_outstanding=2))
assigned = single("assigned", reviewed(review={"assignees": ["editor"], **NUMBER}))


class Booking(BaseModel):
    due: datetime.date


@wf.workflow
async def book():
    return {"due": (await wf.ask("booking", answer=Booking)).payload.due}


booking = single("booking", book, handlers=[], workflow_input={})
forgotten = single("forgotten", reviewed(), store=FILES, retention=0.001)

with DAG("deadlines"):
    operator(
        reviewed(),
        "default",
        answer_timeout=0.3,
        default_answer=Answer(payload={"value": "default"}),
    )
    operator(reviewed(on_error="collect"), "expired", answer_timeout=0.3)

with DAG("immediate"):
    WorkflowOperator.partial(task_id="run", workflow=reviewed(), handlers=[work], retries=0).expand(
        workflow_input=[{"items": [number]} for number in range(12)]
    )


def from_file(interrupt, context):
    if (folder_of(context) / "answer").exists():
        return Answer(payload={"value": [interrupt.node_id]}, answered_by="tickets")
    return None


TWO_ROUNDS = document(
    call("before", "work", read=None),
    ask("first", "state.seen", None),
    ask("second", "state.seen", None),
    call("after", "work", read=None),
)

with DAG("sensing"):
    holder = EmptyOperator(task_id="holder")
    for name, store, mode in [
        ("task_state", {}, {"deferrable": True}),
        ("xcom", {"store": "xcom", "xcom_holder": holder}, {"mode": "reschedule"}),
        ("file", {"store": FILES}, {"mode": "poke"}),
        ("own", {"store": OwnStore()}, {"deferrable": True}),
    ]:
        source = operator(TWO_ROUNDS, name, on_interrupt="stop", **store)
        WorkflowResumeSensor(
            task_id=f"{name}_resume", source=source, answer=from_file, poke_interval=2, **mode
        )

with DAG("sensing_routes"):
    source = operator(reviewed(), on_interrupt="stop")
    WorkflowResumeSensor(task_id="resume", source=source, deferrable=True, retries=1, **AT_ONCE)
    unasked = operator(fan_out(), "unasked", on_interrupt="stop")
    WorkflowResumeSensor(task_id="unasked_resume", source=unasked)

with DAG("sensing_poking"):
    source = operator(reviewed(), on_interrupt="stop")
    WorkflowResumeSensor(task_id="resume", source=source, poke_interval=1)

with DAG("sensing_late"):
    late = {"answer_timeout": 0.05, "default_answer": Answer(payload={"value": "default"})}
    source = operator(reviewed(1), on_interrupt="stop", on_question=Notifier(), **late)
    WorkflowResumeSensor(task_id="resume", source=source, poke_interval=1)


def hold(context):
    """The second try of a source starts only once there is an answer."""
    while context["ti"].try_number > 1 and not (folder_of(context) / "answer").exists():
        time.sleep(0.1)


with DAG("sensing_shifted"):
    sources = WorkflowOperator.partial(
        task_id="run", workflow=reviewed(), handlers=[work], on_interrupt="stop", pre_execute=hold
    ).expand(workflow_input=[{"items": [10]}, {"items": [11]}])
    WorkflowResumeSensor.partial(
        task_id="resume", source=sources, answer=from_file, deferrable=True, poke_interval=1
    ).expand(run=sources.output)


def all_but_the_first(interrupt, context):
    note(context, step="asked")
    return None if interrupt.payload["value"] == 0 else Answer(payload=interrupt.payload)


with DAG("sensing_idle"):
    steps = [ask("review", "state.seen"), {"id": "pause", "type": "wait", "seconds": 28}]
    workflow = document(loop("each", steps, active=2, **PARK))
    source = operator(workflow, on_interrupt="stop", pool="small")
    WorkflowResumeSensor(task_id="resume", source=source, answer=all_but_the_first, poke_interval=1)

with DAG("sensing_mapped"):
    sources = WorkflowOperator.partial(
        task_id="run", workflow=reviewed(), handlers=[work], on_interrupt="stop"
    ).expand(workflow_input=[{"items": [1]}, {"items": []}, {"items": [3]}])
    WorkflowResumeSensor.partial(
        task_id="resume",
        source=sources,
        answer=lambda interrupt, _context: Answer(payload=interrupt.payload),
    ).expand(run=sources.output)
