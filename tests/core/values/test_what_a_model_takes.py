"""An input or an answer that its model takes is not refused by the check of its schema."""

import re
from datetime import date, datetime
from enum import StrEnum
from http import HTTPStatus
from typing import Annotated

import pytest
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    OnErrorOmit,
    Strict,
    StringConstraints,
    create_model,
)

import wf_core as wf
from tests.support.bodies import execute, value_of
from tests.support.documents import call, document
from wf_core.questions.forms import faults_in

Word = Annotated[str, Field(pattern=r"^\w+$")]


class Size(StrEnum):
    BIG = "big"

    @classmethod
    def _missing_(cls, value):
        return cls.BIG if value == "BIG" else None


class Inner(BaseModel):
    name: Word


TAKEN = [
    (Word, {"x": "Zoë"}),
    (list[Inner | None], {"x": [{"name": "Zoë"}]}),
    (Annotated[str, Field(pattern=re.compile("^a$", re.IGNORECASE))], {"x": "A"}),
    (Annotated[str, StringConstraints(strip_whitespace=True, max_length=1)], {"x": " a "}),
    (Annotated[list[str], BeforeValidator(lambda v: v.split() if "a b" in v else v)], {"x": "a b"}),
    (Annotated[int, Field(validation_alias=AliasChoices("x", "y"))], {"y": 1}),
    (int | None, {"x": "5"}),
    (set[int], {"x": [1, 1]}),
    (datetime, {"x": 1772620200}),
    (Size, {"x": "BIG"}),
    (HTTPStatus, {"x": "200"}),
    (list[OnErrorOmit[int]], {"x": [1, "x"]}),
]


def model_of(hint):
    return create_model("Given", x=(hint, ...))


@pytest.mark.parametrize(("hint", "given"), TAKEN)
def test_an_input_that_its_model_takes_is_taken(hint, given):
    model = model_of(hint)

    async def job(given: model):
        return given == model(**given_json)

    given_json = given
    assert value_of(execute(job, {"given": given})) is True


def test_a_strict_model_takes_its_own_values_as_an_input():
    model = model_of(Annotated[date, Strict()])

    async def job(given: model):
        return given.x.day

    assert value_of(execute(job, {"given": model(x=date(2026, 3, 4))})) == 4


def asked(model):
    @wf.workflow
    async def job():
        return {"answer": (await wf.ask("it", answer=model)).payload}

    return job, wf.execute_workflow(job, {})


@pytest.mark.parametrize(("hint", "given"), TAKEN)
def test_an_answer_that_its_model_takes_is_taken_also_where_only_its_schema_is_known(hint, given):
    job, run = asked(model := model_of(hint))
    assert faults_in(run.interrupt, given) == []
    run = wf.resume_workflow(job, run, resume_payload=given)
    assert run.output["answer"] == model(**given).model_dump(mode="json")


@pytest.mark.parametrize(
    ("hint", "given"), [(Word, "a b"), (int | None, "five"), (Inner, {}), (str, 5)]
)
def test_an_answer_that_its_model_would_refuse_is_still_refused_by_its_schema(hint, given):
    job, run = asked(model_of(hint))
    assert [fault.path[0] for fault in faults_in(run.interrupt, {"x": given})] == ["x"]
    with pytest.raises(wf.WorkflowExecutionError, match="does not fit its schema"):
        wf.resume_workflow(job, run, resume_payload={"x": given})


def test_a_documents_step_takes_and_gives_what_its_handlers_hints_do():
    @wf.node
    def greet(value: Word) -> Word:
        return value

    workflow = document(call("greet", read="input.name", to="state.seen"))
    assert wf.execute_workflow(workflow, {"name": "Zoë"}, [greet]).state["seen"] == ["Zoë"]


def test_a_documents_own_schema_holds_whatever_its_handlers_hints_take():
    @wf.node
    def greet(value: str) -> str:
        return value

    schema = {"type": "object", "properties": {"value": {"maxLength": 1}}}
    own = [{"name": "greet", "input_schema": schema}]
    workflow = document(call("greet", read="input.name"), node_defs=own)
    with pytest.raises(wf.WorkflowExecutionError, match="does not fit its schema"):
        wf.execute_workflow(workflow, {"name": "Zoë"}, [greet])
