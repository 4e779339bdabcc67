"""A field with `trace: false` stays out of everything that people see."""

from datetime import date
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, Field, field_validator

import wf_core as wf
from tests.support.bodies import execute
from tests.support.documents import APPEND, ask, call, document, echo, loop
from tests.support.files import save
from tests.support.sources import lines_of
from tests.support.stores import MemoryStore
from wf_core.runtime.api import Invocation, stores_in

SECRET = "made-up-id-123"
PEOPLE = {"items": [{"name": "A", "id": SECRET}]}
PERSON = {"type": "object", "properties": {"id": {"trace": False}}}
STATE = {"items": {"items": PERSON}, "errors": APPEND, "seen": APPEND, "copy": {}}


def shown_by(workflow, handlers=(echo,), given=PEOPLE, **options):
    """The trace, the stored questions, failures and summary, the error and its traceback."""
    store = MemoryStore()
    invocation = Invocation.to_execute(workflow, given, handlers, {"store": store, **options})
    session = invocation.open()
    session.run_sync()
    run, stored = session.run_state(), stores_in(store).open()
    parts = [
        stored.attachment(name)
        for name in stored.head.attachments
        if name.startswith(("questions", "failures", "summary"))
    ]
    parts += [stored.trace_lines(segment) for segment in stored.segments()]
    return repr([parts, stored.head, run.trace, run.error, session.traceback()]), run


def assign(step_id, read, to):
    return {
        "type": "assign",
        **{k: v for k, v in call(step_id, read=read, to=to).items() if k not in ("type", "node")},
    }


@pytest.mark.parametrize("on_error", ["collect", "fail", {"action": "skip", "max_failures": 0}])
@pytest.mark.parametrize("error", [ValueError, wf.StopRun])
@pytest.mark.parametrize("read", ["context.loop_item", None])
def test_a_failure_does_not_show_it(on_error, error, read, monkeypatch):
    monkeypatch.setattr("wf_core.runtime.attempts.FIRST_BACKOFF", 0)

    def work(_payload, ctx):
        raise error(f"cannot find {ctx.foreach['each'].item}")

    each = loop("each", [call("work", read=read, retry=1)], on_error=on_error, key="id")
    shown, run = shown_by(
        document(each, call("echo", read="state"), state=STATE),
        {"work": work, "echo": lambda *_: {}},
    )
    assert "cannot find {'name': 'A', 'id': '***'}" in shown.replace("\\", "")
    assert SECRET not in shown
    assert [record["item"] for record in run.state.get("errors", [])] in ([], PEOPLE["items"])


def test_a_question_shows_it_only_to_the_program():
    shown, run = shown_by(document(loop("each", [ask("review")]), state=STATE))
    assert '"payload":{"value":{"name":"A"}}' in shown
    assert (SECRET in shown, run.interrupt.payload) == (False, {"value": PEOPLE["items"][0]})


def test_it_stays_hidden_in_the_fields_that_it_is_copied_to():
    child = document(assign("inner", "input.value", "state.copy"), state={"copy": {}}, name="child")
    sub = assign("sub", "state.seen", "state.errors") | {"type": "subgraph", "workflow": "child"}
    sub["output"][0]["source"] = "copy"
    steps = [
        assign("first", "state.items.0", "state.copy"),
        assign("second", "state.copy", "state.seen"),
        sub,
    ]
    workflow = document(*steps, call("last", read="state.errors"), state=STATE)
    subgraphs = {"child": wf.PreparedSubgraph(child, [])}
    shown, run = shown_by(workflow, {"last": lambda *_: {}}, subgraphs=subgraphs)
    assert (SECRET in shown, run.output["errors"]) == (False, PEOPLE["items"])
    assert run.trace[0].state_changes == {"state.copy": {"name": "A"}}


@pytest.mark.parametrize(
    ("schema", "item"),
    [
        ({"anyOf": [PERSON, {"type": "null"}]}, {"id": SECRET}),
        ({"prefixItems": [{}, {"trace": False}]}, ["A", SECRET]),
        ({"patternProperties": {"^x-": {"trace": False}}}, {"x-id": SECRET}),
        (
            {"properties": {"id": {"trace": False}, "child": {"$ref": "#/properties/items/items"}}},
            {"child": {"child": {"child": {"id": SECRET}}}},
        ),
    ],
)
def test_it_is_found_under_any_keyword_and_at_any_depth(schema, item):
    workflow = document(loop("each", [ask("review")]), state={"items": {"items": schema}})
    shown, run = shown_by(workflow, given={"items": [item]})
    assert (SECRET in shown, run.status) == (False, "interrupted")


def refusing(_current, value):
    raise ValueError(f"cannot merge {value}")


@pytest.mark.parametrize(
    ("step", "field", "cause"),
    [
        ({"id": "pause", "type": "wait", "until": "input.items.0.id"}, {}, "a hidden value"),
        (assign("merge", "input.items.0.id", "state.copy"), {"reducer": "own"}, "cannot merge ***"),
        (assign("write", "input.items.0.id", "state.copy"), {"maxLength": 2}, "does not fit"),
    ],
)
def test_a_broken_rule_does_not_show_it(step, field, cause):
    reducers = {"own": wf.ReducerDefinition(wf.ReducerSpec(name="own"), refusing)}
    shown, run = shown_by(document(step, state=STATE | {"copy": field}), reducers=reducers)
    assert (SECRET in shown, cause in run.error) == (False, True)


def test_hiding_a_loops_key_between_tries_repeats_nothing(runtime):
    calls, each = [], loop("each", [call("work")], key="id")
    handlers = {"work": lambda payload, _ctx: calls.append(payload)}
    run = runtime.execute(document(each), PEOPLE, handlers)
    runtime.resume(document(each, state=STATE), run, handlers)
    assert len(calls) == 1


class Patient(BaseModel):
    id: int = 0
    phone: Annotated[str, Field(min_length=4, json_schema_extra={"trace": False})]
    born: date = Field(date(1971, 3, 4), json_schema_extra={"trace": False})
    details: dict[str, str] = Field({}, json_schema_extra={"trace": False})

    @field_validator("phone")
    @classmethod
    def is_known(cls, phone):
        if phone.startswith("0"):
            raise ValueError(f"{phone} is not known")
        return phone


@wf.node
async def phone_of(patient: Patient) -> Annotated[str, Field(json_schema_extra={"trace": False})]:
    return "5550199"


@wf.node
async def look_up(area: str) -> dict[str, Any]:
    return {"found": Patient(phone=f"{area}100"), "by": "phone"}


@wf.node
async def complain(patient: Patient) -> None:
    raise ValueError(f"no bed for {patient}")


def test_a_field_is_hidden_by_the_hints_around_it_and_by_the_model_under_a_loose_hint():
    async def job():
        await phone_of({"phone": "5550177"})
        found = await look_up("5550")
        await wf.ask("check", found["found"]["phone"])

    run = execute(job)
    assert run.status == "interrupted"
    assert "55501" not in repr(run.trace)


def test_a_hidden_date_is_masked_as_its_model_prints_it():
    async def job():
        await complain(Patient(phone="5550100"))

    assert "phone='***' born=*** " in execute(job).error


def test_the_names_in_a_hidden_dict_are_not_hidden_elsewhere():
    async def job(patient: Patient):
        await wf.call(dict, status="shipped")

    run = execute(job, {"patient": {"phone": "5550100", "details": {"status": "ill"}}})
    assert "'status': 'shipped'" in repr(run.trace)


@pytest.mark.parametrize("phone", ["555", "0555"])
def test_a_refused_input_or_answer_does_not_show_a_hidden_value(phone):
    @wf.workflow
    async def job(patient: Patient):
        await wf.ask("who", answer=Patient)

    with pytest.raises(wf.WorkflowExecutionError, match="phone does not fit") as of_input:
        wf.execute_workflow(job, {"patient": {"phone": phone}})
    run = wf.execute_workflow(job, {"patient": {"phone": "1234"}})
    with pytest.raises(wf.WorkflowExecutionError, match="phone does not fit") as of_answer:
        wf.resume_workflow(job, run, resume_payload={"phone": phone})
    assert "555" not in f"{of_input.value} {str(of_answer.value).partition('refused')[2]}"


def test_a_hidden_partition_is_not_in_the_error_of_a_bad_file(tmp_path):
    save(tmp_path / "ward=7/phone=5550100/a.csv", 'id\n"1')
    with pytest.raises(wf.PermanentError, match=r"ward=7/phone=\*\*\*/a\.csv cannot be read"):
        list(wf.read(tmp_path, Patient))


def test_the_failures_file_leaves_out_what_an_item_has_learned_to_be_hidden(tmp_path):
    async def each(row):
        await complain(Patient(**row))

    async def job():
        rows, into = wf.read(save(tmp_path / "a.csv", "id,phone\n1,5550100")), tmp_path / "o.csv"
        await wf.foreach(rows, each, on_error="collect", max_failures=1, into=into)

    execute(job)
    assert lines_of(tmp_path / "o.csv/_failures.jsonl")[0]["item"] == {"id": "1"}
