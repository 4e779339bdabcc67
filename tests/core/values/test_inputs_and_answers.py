"""Inputs and answers are checked by their models, whose defaults then hold."""

import datetime
import uuid

import pendulum
import pytest
from pydantic import BaseModel, Field, field_validator

import wf_core as wf
from tests.support.documents import (
    through_json,
    typed,
    typed_document,
)
from tests.support.stores import MemoryStore
from wf_core import node
from wf_core.handlers.marks import handler_of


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
async def book(plan: Plan) -> str:
    booked.append(plan)
    return plan.owner


@wf.workflow
async def from_input(plans: list[Plan]):
    async def each(plan):
        return [await book(plan), plan.owner, str(plan.id)]

    done = await wf.foreach(plans, each, key="due")
    await wf.ask("go on")
    return {"booked": done.results}


@wf.workflow
async def from_answer():
    plan = (await wf.ask("plan", answer=Plan)).payload
    owner = await book(plan)
    await wf.ask("go on")
    return {"owner": owner, "id": str(plan.id)}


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


def test_an_answer_is_validated_once_and_its_new_id_stands(runtime):
    answer = {"due": "2027-02-28", "ownerName": "A", "remark": "kept"}
    run = runtime.resume(from_answer, runtime.execute(from_answer, {}), resume_payload=answer)
    run = runtime.resume(from_answer, through_json(run), resume_payload={})

    (plan,) = booked
    assert run.output == {"owner": "Dr A", "id": str(plan.id)}


@pytest.mark.parametrize(
    ("answer", "has_note"), [({}, False), ({"note": "late"}, True), ({"note": None}, True)]
)
def test_a_default_that_was_filled_in_does_not_count_as_given(answer, has_note):
    @wf.workflow
    async def job():
        plan = (await wf.ask("plan", answer=Plan)).payload
        return {"found": "note" in plan.model_fields_set}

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

    job = typed_document(
        typed("left_out", "choose"), typed("empty", "choose", payload={"value": {}})
    )
    output = wf.execute_workflow(job, {}, [choose]).output
    assert output["left_out"] == "small"
    assert output["empty"] == "large"


def test_pendulums_types_go_wherever_a_time_or_a_duration_does():
    minute, past = pendulum.duration(minutes=1), pendulum.datetime(2001, 1, 1, tz="Europe/Paris")

    @node(timeout_seconds=minute)
    async def end_of(start: pendulum.DateTime, length: pendulum.Duration) -> pendulum.DateTime:
        return start + length

    @wf.workflow
    async def job(start: pendulum.DateTime, length: pendulum.Duration):
        await wf.wait(pendulum.duration(milliseconds=1))
        await wf.wait(until=past)
        await wf.wait(until=(end := await end_of(start, length)))
        return {"end": end.isoformat(), "at": (await wf.ask("done")).answered_at}

    limits = wf.RunLimits(max_retry_wait=minute)
    for given in ({"start": past, "length": minute}, {"start": past.isoformat(), "length": "PT1M"}):
        run = wf.execute_workflow(job, given, limits=limits)
        run = wf.resume_workflow(job, run, answers={run.interrupt.id: wf.Answer(answered_at=past)})
        assert run.output == {"end": "2001-01-01T00:01:00+01:00", "at": past.isoformat()}
    assert handler_of(end_of).definition.timeout_seconds == 60
    assert limits.max_retry_wait == 60
