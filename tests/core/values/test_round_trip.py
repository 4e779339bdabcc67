"""A value reaches the next step equal to what was returned, live and resumed."""

import dataclasses
import datetime
import os
import subprocess
import sys
from decimal import Decimal
from typing import Annotated
from zoneinfo import ZoneInfo

import numpy as np
import pendulum
import pytest
from hypothesis import given
from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    Field,
    PlainSerializer,
    SecretStr,
    field_validator,
)

import wf_core as wf
from tests.support.documents import (
    ask,
    call,
    document,
    loop,
    through_json,
    typed,
    typed_document,
)
from tests.support.generated import examples
from tests.support.typed_values import described, typed_values
from wf_core import node
from wf_core.handlers.marks import handler_of

PARIS_NOON = datetime.datetime(2026, 3, 28, 12, tzinfo=ZoneInfo("Europe/Paris"))


def passed_on(hint, value):
    """What later steps are given: live, as a loop's item, and in a list after a resume."""
    seen = []

    @node
    def make() -> hint:
        return value

    @node
    def take(value: hint, when: str) -> None:
        seen.append(value)

    @node
    def take_all(values: list[hint]) -> None:
        seen.extend(values)

    def assign(step_id, value, target):
        given = [{"target": "value", "expression": {"kind": "array", "items": [value]}}]
        return {
            "id": step_id,
            "type": "assign",
            "input": given,
            "output": [{"source": "value", "target": target}],
        }

    made, item = ({"kind": "path", "path": path} for path in ("state.make", "context.loop_item"))
    in_loop = typed("again", "take", True, value="context.loop_item", when={"value": "in a loop"})
    job = typed_document(
        typed("make", whole=not handler_of(make).typed.wraps_result),
        typed("take", whole=True, value="state.make", when={"value": "live"}),
        assign("listed", made, "state.listed"),
        loop("each", [in_loop, assign("keep", item, "state.seen")], over="state.listed"),
        ask("go_on", read=None),
        typed("take_all", whole=True, values="state.seen"),
    )
    handlers = [make, take, take_all]
    run = through_json(wf.execute_workflow(job, {}, handlers))
    wf.resume_workflow(job, run, handlers, resume_payload={})
    return seen


@examples(400)
@given(typed_values)
@pytest.mark.slow
def test_any_typed_value_survives_the_round_trip(example):
    hint, value = example
    assert list(map(described, passed_on(hint, value))) == [described(value)] * 3


class Invoice(BaseModel):
    total: int = Field(0, validation_alias="totalCents")
    currency: str = Field("USD", serialization_alias="currencyCode")
    due: datetime.datetime = PARIS_NOON

    @field_validator("total")
    @classmethod
    def _with_tax(cls, total):
        return total * 2


@node
def fetch_invoice() -> Invoice:
    return Invoice(totalCents=21, currency="EUR")


@node
def describe(invoice: Invoice) -> str:
    return f"{invoice.total} {invoice.currency} {invoice.due.tzinfo}"


@node
def next_day(at: pendulum.DateTime) -> str:
    return at.add(days=1).isoformat()


FETCH = typed("invoice", "fetch_invoice", whole=True)


def test_a_models_fields_keep_their_zone(runtime):
    job = typed_document(FETCH, typed("next_day", at="state.invoice.due"))
    output = runtime.execute(job, {}, [fetch_invoice, next_day]).output
    assert output["next_day"] == "2026-03-29T12:00:00+02:00"
    assert output["invoice"] == {
        "total": 42,
        "currencyCode": "EUR",
        "due": "2026-03-28T12:00:00+01:00",
    }


def test_assigning_to_one_field_leaves_the_others_as_they_were():
    assign = {"id": "swiss", "type": "assign", "input": [{"target": "value", "value": "CHF"}]}
    assign["output"] = [{"source": "value", "target": "state.invoice.currencyCode"}]
    job = typed_document(FETCH, assign, typed("describe", payload="state.invoice"))
    run = wf.execute_workflow(job, {}, [fetch_invoice, describe])
    assert run.output["describe"] == "42 CHF Europe/Paris"


def test_values_keep_their_types_between_the_nodes_of_a_document_and_through_a_subgraph():
    steps = [call("fetch_invoice", read=None), call("sub", read="state.value", to="state.value")]
    steps[0]["output"] = [{"source": ".", "target": "state.value"}]
    steps[1] |= {"type": "subgraph", "workflow": "child"}
    del steps[1]["node"]
    steps.append(call("describe", to="state.value", input=[{"target": ".", "path": "state.value"}]))
    child = document({"id": "nothing", "type": "join"}, state={"value": {}}, name="child")
    subgraphs = {"child": wf.PreparedSubgraph(child, [])}
    workflow = document(*steps, state={"value": {"type": ["object", "string"]}})
    run = wf.execute_workflow(workflow, {}, [fetch_invoice, describe], subgraphs=subgraphs)
    assert run.output == {"value": "42 EUR Europe/Paris"}


def test_a_dict_that_becomes_a_model_is_still_validated():
    @node
    def raw() -> dict:
        return {"totalCents": 5, "due": PARIS_NOON}

    job = typed_document(typed("raw", whole=True), typed("describe", payload="state.raw"))
    assert wf.execute_workflow(job, {}, [raw, describe]).output["describe"] == "10 USD Europe/Paris"


def output_of(hint, value):
    """The step is as the builder saved it, so a result with no hint is not wrapped."""

    def make():
        return value

    make.__annotations__ = {} if hint is None else {"return": hint}

    handler = handler_of(marked := node(make))
    step = typed("make", whole=not handler.typed.wraps_result)
    run = wf.execute_workflow(typed_document(step, node_defs=[handler.definition]), {}, [marked])
    assert type(run.state["make"]) is type(run.output["make"])
    return run.output["make"]


def test_in_a_document_a_result_with_no_hint_that_is_no_object_is_wrapped():
    job = typed_document(typed("make", whole=True))
    run = wf.execute_workflow(job, {}, {"make": node(lambda: "text")})
    assert run.output["make"] == {"value": "text"}


@dataclasses.dataclass
class Tagged:
    tags: set[int]


class Session(BaseModel):
    token: SecretStr


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (datetime.datetime, PARIS_NOON, "2026-03-28T12:00:00+01:00"),
        (datetime.datetime, PARIS_NOON.astimezone(datetime.UTC), "2026-03-28T11:00:00+00:00"),
        (tuple[Decimal, ...], (Decimal("1.50"),), ["1.50"]),
        (Tagged, Tagged({8, 1, 10}), {"tags": [1, 8, 10]}),
        (dict[int, bytes], {1: b"hi"}, {"1": "aGk="}),
        (datetime.timedelta, datetime.timedelta(seconds=90), "PT1M30S"),
        (Annotated[int, PlainSerializer(hex, return_type=str)], 255, "0xff"),
        (Session, Session(token="made-up"), {"token": "**********"}),
        (dict, {"best": np.int64(1), "row": np.array([0.5], "f4")}, {"best": 1, "row": [0.5]}),
        (dict[str, str], {"outcome": "upheld"}, {"outcome": "upheld"}),
        (dict[str, str], {"outcome": "ok"}, {"outcome": "ok"}),
        (None, {"outcome": "upheld", "output": 1}, {"outcome": "upheld", "output": 1}),
        (None, {"outcome": "ok", "output": {"n": 1}}, {"n": 1}),
        (None, "text", "text"),
        (None, None, None),
        (None, [1], [1]),
        (None, {"value": 1}, {"value": 1}),
    ],
)
def test_an_output_is_plain_json(hint, value, expected):
    assert output_of(hint, value) == expected


def test_a_dict_routes_only_by_an_outcome_that_is_declared(runtime):
    def judge(payload, _ctx):
        return {"outcome": payload["value"]}

    step = call("judge", read="input.verdict", output=[{"source": ".", "target": "state.seen"}])
    workflow = document(step)
    workflow["edges"].append({"from": "judge", "outcome": "appeal", "to": wf.END})
    for verdict, outcome, output in [
        ("appeal", "appeal", {}),
        ("upheld", "ok", {"outcome": "upheld"}),
    ]:
        (entry,) = runtime.execute(workflow, {"verdict": verdict}, [judge]).trace
        assert (entry.outcome, entry.output) == (outcome, output)


@pytest.mark.parametrize(("hint", "value"), [(dict, {"tags": {1}}), (dict, {1: 2}), (None, b"a")])
def test_a_type_that_json_would_change_is_refused_unless_a_hint_names_it(hint, value):
    with pytest.raises(wf.WorkflowExecutionError, match="hint"):
        output_of(hint, value)


class Table:
    pass


@pytest.mark.parametrize("hint", [Table, list[Table], tuple[pendulum.DateTime, Table], type[Table]])
def test_a_hint_that_cannot_be_stored_is_refused_as_the_handler_is_declared(hint):
    def load() -> hint: ...

    with pytest.raises(wf.WorkflowExecutionError, match=r"load cannot be stored.*pass its path"):
        node(load)


def test_a_secret_stays_masked_in_the_trace_and_is_not_passed_as_its_mask(runtime):
    @node
    def log_in() -> Session:
        return Session(token="made-up-token")

    @node
    def use(token: str) -> None: ...

    job = typed_document(
        typed("log_in", whole=True), typed("use", whole=True, token="state.log_in.token")
    )
    run = runtime.execute(job, {}, [log_in, use])
    assert "it is a secret, whose text is masked. Hint it as SecretStr" in run.error
    assert "made-up-token" not in repr((run.trace, run.state))


def test_fixed_arguments_and_inputs_keep_their_types_when_the_run_is_reopened(tmp_path):
    Cents = Annotated[int, AfterValidator(lambda amount: amount * 100)]  # noqa: N806

    @node
    async def show(
        at: datetime.datetime, other: datetime.datetime, tags: set[str], price: Cents
    ) -> str:
        return f"{at.tzinfo} {other.tzinfo} {tags} {price}"

    @wf.workflow
    async def job(at: datetime.datetime, price: Cents, other: datetime.datetime = PARIS_NOON):
        await wf.ask("go on")
        fixed = await wf.call(next_day, pendulum.instance(PARIS_NOON))
        return {"text": await show(at, other, {"a"}, price), "fixed": fixed}

    run = wf.execute_workflow(job, {"at": pendulum.now("Asia/Tokyo"), "price": 2}, store=tmp_path)
    assert wf.resume_workflow(job, through_json(run), resume_payload={}).output == {
        "text": "Asia/Tokyo Europe/Paris {'a'} 200",
        "fixed": "2026-03-29T12:00:00+02:00",
    }


def test_the_same_instant_in_another_zone_is_another_argument():
    job = typed_document(typed("next_day", at="input.at"))
    run = wf.execute_workflow(job, {"at": PARIS_NOON}, [next_day])
    in_lagos = {"at": PARIS_NOON.astimezone(ZoneInfo("Africa/Lagos"))}
    run = wf.resume_workflow(job, run, [next_day], workflow_input=in_lagos)
    assert run.output["next_day"] == "2026-03-29T12:00:00+01:00"


SEEDED = """
import sys, pydantic, wf_core as wf
WORDS = set("a quick brown fox jumps over the lazy dog".split())
class Inner(pydantic.BaseModel):
    words: frozenset[str] = frozenset(WORDS)
class Options(pydantic.BaseModel):
    inner: Inner = Inner()
    nested: dict[str, list[set[str]]] = {"a": [WORDS]}
@wf.node
async def work(options: Options, words: set[str]) -> set[str]:
    print("paid")
    return words
@wf.workflow
async def job(given: Options):
    await work(given, await work(Options(), WORDS))
    await wf.ask("go on", Options(), answer=Options)
print(wf.execute_workflow(job, {"given": Options()}, store=sys.argv[1]).interrupt.id)
"""


@pytest.mark.slow
def test_equal_arguments_and_questions_match_whatever_the_hash_seed(tmp_path):
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", SEEDED, tmp_path],
            env=os.environ | {"PYTHONHASHSEED": seed},
            text=True,
        ).split()
        for seed in ("1", "2")
    )
    assert first == ["paid", "paid", *second]


class Patch(BaseModel):
    name: str | None = None
    page_size: int = Field(3, alias="pageSize")


def test_a_field_that_was_never_set_stays_unset(runtime):
    @node
    async def make() -> list[Patch]:
        return [Patch(name="made"), Patch(pageSize=3)]

    @node
    async def apply(patches: list[Patch]) -> list[dict]:
        return [patch.model_dump(exclude_unset=True) for patch in patches]

    @wf.workflow
    async def job(given: Patch):
        made, answered = await make(), (await wf.ask("patch", answer=Patch)).payload
        return {"made": await apply(made), "others": await apply([given, answered])}

    run = through_json(runtime.execute(job, {"given": {"name": None}}))
    assert runtime.resume(job, run, resume_payload={}).output == {
        "made": [{"name": "made"}, {"page_size": 3}],
        "others": [{"name": None}, {}],
    }


PARIS = datetime.datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))
Later = Annotated[datetime.datetime, AfterValidator(lambda at: at + datetime.timedelta(hours=1))]


@pytest.mark.parametrize(
    ("returned", "taken", "expected"),
    [
        (datetime.datetime, Later, PARIS.replace(hour=1)),
        (datetime.datetime, datetime.date, PARIS.date()),
        (datetime.datetime, AwareDatetime, PARIS),
        (Later, Later, PARIS),
    ],
)
def test_a_time_with_a_zone_meets_the_hint_of_the_step_that_takes_it(returned, taken, expected):
    seen = []

    @node
    def make() -> returned:
        return PARIS

    @node
    def take(at: taken) -> None:
        seen.append(at)

    job = typed_document(typed("make"), typed("take", whole=True, at="state.make"))
    wf.execute_workflow(job, {}, [make, take])
    assert repr(seen) == repr([expected])
