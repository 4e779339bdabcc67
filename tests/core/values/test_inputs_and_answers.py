"""Inputs and answers are checked by their models, whose defaults then hold."""

import datetime
import uuid

import pendulum
import pytest
from pydantic import BaseModel, Field, field_validator

import wf_core as wf
from tests.support.documents import through_json
from tests.support.stores import MemoryStore
from wf_core import flow, node


class Plan(BaseModel):
    due: datetime.date
    owner: str = Field("nobody", alias="ownerName")
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    note: str | None = None

    @field_validator("owner")
    @classmethod
    def _titled(cls, owner):
        if owner == "root":
            raise ValueError("root owns no plans")
        return f"Dr {owner}"


booked = []


@node
def book(plan: Plan) -> str:
    booked.append(plan)
    return plan.owner


@flow.workflow
def from_input(plans: list[Plan]):
    with flow.foreach(plans, key="due") as each:
        each.keep([book(each.item), each.item.owner, each.item.id])
    flow.ask("go on")
    return {"booked": each.results}


@flow.workflow
def from_answer():
    plan = flow.ask("plan", answer=Plan).payload
    owner = book(plan)
    flow.ask("go on")
    return {"owner": owner, "plan": plan}


@pytest.fixture(autouse=True)
def _no_bookings():
    booked.clear()


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"due": "28/02/2027"}, "due does not fit"),
        ({"due": "2027-02-28", "ownerName": "root"}, "root owns no plans"),
    ],
)
def test_what_its_model_refuses_is_refused_before_it_is_used_or_stored(runtime, plan, cause):
    store, good = MemoryStore(), {"due": "2027-03-01"}
    with pytest.raises(wf.WorkflowExecutionError, match=rf"input\.plans\.1\..*{cause}"):
        runtime.execute(from_input, {"plans": [good, plan]}, store=store)
    assert (booked, store.blobs) == ([], {})

    run = runtime.execute(from_answer, {}, store=store)
    with pytest.raises(wf.WorkflowExecutionError, match=rf"refused: payload\..*{cause}"):
        runtime.resume(from_answer, run, resume_payload=plan)
    assert runtime.resume(from_answer, run, resume_payload=good).interrupt.kind == "go on"


def test_an_input_is_validated_once_and_its_new_ids_stand_even_when_the_list_grows(runtime):
    first, second = {"due": "2027-02-28", "ownerName": "A"}, {"due": "2027-03-01"}
    run = runtime.execute(from_input, {"plans": [first]})
    run = runtime.resume(from_input, through_json(run), workflow_input={"plans": [second, first]})
    run = runtime.resume(from_input, through_json(run), resume_payload={})

    assert [plan.owner for plan in booked] == ["Dr A", "nobody"]
    assert run.output["booked"] == [[p.owner, p.owner, str(p.id)] for p in reversed(booked)]
    assert run.workflow_input == {"plans": [second, first]}


def test_an_answer_is_validated_once_and_keeps_the_spelling_that_it_came_in(runtime):
    answer = {"due": "2027-02-28", "ownerName": "A", "remark": "kept"}
    run = runtime.resume(from_answer, runtime.execute(from_answer, {}), resume_payload=answer)
    run = runtime.resume(from_answer, through_json(run), resume_payload={})

    (plan,) = booked
    filled = {"ownerName": "Dr A", "id": str(plan.id), "note": None}
    assert run.output == {"owner": "Dr A", "plan": answer | filled}


@pytest.mark.parametrize(
    ("answer", "has_note"), [({}, False), ({"note": "late"}, True), ({"note": None}, True)]
)
def test_a_default_that_was_filled_in_does_not_count_as_given(answer, has_note):
    @flow.workflow
    def job():
        found = flow.variable(False)
        with flow.when(flow.exists(flow.ask("plan", answer=Plan).payload.note)):
            flow.assign(found, True)
        return {"found": found}

    run = wf.resume_workflow(
        job, wf.execute_workflow(job, {}), resume_payload={"due": "2027-02-28"} | answer
    )
    assert run.output == {"found": has_note}


class Options(BaseModel):
    model: str = "large"


def test_a_parameters_default_differs_from_an_empty_model():
    @node
    def choose(options: Options = Options(model="small")) -> str:  # noqa: B008
        return options.model

    @flow.workflow
    def job():
        return {"left out": choose(), "empty": choose({})}

    assert wf.execute_workflow(job, {}).output == {"left out": "small", "empty": "large"}


def test_pendulums_types_go_wherever_a_time_or_a_duration_does():
    minute, past = pendulum.duration(minutes=1), pendulum.datetime(2001, 1, 1, tz="Europe/Paris")

    @node(timeout_seconds=minute)
    def end_of(start: pendulum.DateTime, length: pendulum.Duration) -> pendulum.DateTime:
        return start + length

    @flow.workflow
    def job(start: pendulum.DateTime, length: pendulum.Duration):
        flow.wait(pendulum.duration(milliseconds=1))
        flow.wait(until=past)
        flow.wait(until=(end := end_of(start, length)))
        return {"end": end, "at": flow.ask("done").answered_at}

    limits = wf.RunLimits(max_retry_wait=minute)
    for given in ({"start": past, "length": minute}, {"start": past.isoformat(), "length": "PT1M"}):
        run = wf.execute_workflow(job, given, limits=limits)
        run = wf.resume_workflow(job, run, answers={run.interrupt.id: wf.Answer(answered_at=past)})
        assert run.output == {"end": "2001-01-01T00:01:00+01:00", "at": past.isoformat()}
    assert (job.node_defs[0].timeout_seconds, limits.max_retry_wait) == (60, 60)
