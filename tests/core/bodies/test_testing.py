"""`wf_core.testing`."""

import datetime
import uuid

import pytest

import wf_core as wf
from tests.support.bodies import Service, value_of
from tests.support.documents import ask, typed, typed_document
from wf_core import testing


@wf.node(retry=8)
async def classify(text: str, model: str = "large") -> str:
    raise AssertionError("The real handler was called.")


@wf.workflow
async def triage(texts: list[str]):
    async def handle(text):
        topic = await classify(text)
        await wf.wait(datetime.timedelta(days=3))
        reply = await wf.ask("label", text, draft=topic, outcomes=["yes", "no"])
        return f"{reply.payload} {reply.outcome} {await wf.call(uuid.uuid4)}"

    return (await wf.foreach(texts, handle, max_active=2)).results


def test_fakes_answers_waits_and_back_off_take_no_real_time():
    attempts = []

    def flaky(text, model):
        attempts.append(text)
        if len(attempts) == 1:
            raise wf.RetryAfter(3000)
        if attempts.count(text) < 8:
            raise ConnectionError
        return f"{text}/{model}"

    answers = {"label": [wf.Answer("yes"), wf.Answer("no", {"value": "other"})]}
    fakes = {classify: flaky, uuid.uuid4: lambda: "id"}
    run = testing.run(
        triage, {"texts": ["a", "a"]}, fakes=fakes, answers=answers, check_resume=True
    )
    assert sorted(value_of(run)) == ["a/large yes id", "other no id"]
    assert len(attempts) == 9


def test_an_answer_may_be_a_function_and_an_unanswered_question_stays_open():
    async def fake(text, model):
        return text

    def answer(question):
        return wf.Answer("yes", {"value": question.draft["value"] * 2})

    run = testing.run(triage, {"texts": ["a"]}, fakes={classify: fake}, answers={"label": answer})
    assert value_of(run)[0].startswith("aa yes")
    run = testing.run(triage, {"texts": ["a"]}, fakes={classify: fake}, check_resume=True)
    assert run.interrupt.kind == "label"


@pytest.mark.parametrize(
    ("fakes", "cause"),
    [
        ({classify: lambda text: ""}, r"Give it the parameters \(text, model\)"),
        ({classify: lambda body, model: ""}, "The fake of classify does not fit"),
        ({"classify": lambda text, model: ""}, "Give the handler itself"),
    ],
)
def test_a_fake_is_checked_against_its_handler(fakes, cause):
    with pytest.raises(TypeError, match=cause):
        testing.run(triage, {"texts": []}, fakes=fakes)


def test_a_document_is_tested_alike():
    by = {"id": "by", "type": "assign", "output": [{"source": "value", "target": "state.by"}]}
    by["input"] = [{"target": "value", "path": "context.answered_by"}]
    steps = [
        {"id": "pause", "type": "wait", "seconds": 3600},
        typed("classify", text="input.text"),
        ask("check", read=None, kind="check"),
        by,
    ]
    fakes, answers = {classify: lambda text, model: model}, {"check": wf.Answer(answered_by="me")}
    options = {"fakes": fakes, "answers": answers, "check_resume": True}
    run = testing.run(typed_document(*steps), {"text": "a"}, **options)
    assert run.output["classify"] == "large"
    assert run.output["by"] == "me"


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("argument", "the first run did not make"),
        ("output", "when resumed it is completed"),
        ("question", "value was"),
    ],
)
def test_the_resume_check_finds_a_body_that_is_not_repeatable(where, cause):
    service = Service()

    @wf.workflow
    async def job():
        changing = str(uuid.uuid4())
        await wf.ask("check", changing if where == "question" else "")
        await service.work(changing if where == "argument" else "")
        return changing if where == "output" else ""

    with pytest.raises(AssertionError, match=cause):
        testing.run(job, answers={"check": wf.Answer()}, check_resume=True)
    assert len(service.calls) == 1
