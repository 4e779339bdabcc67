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
from tests.support.documents import call, document, through_json
from tests.support.generated import examples
from tests.support.typed_values import described, typed_values
from wf_core import flow, node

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

    @flow.workflow
    def job():
        take(made := make(), "live")
        with flow.foreach([made]) as each:
            take(each.item, "in a loop")
            each.keep(each.item)
        flow.ask("go on")
        take_all(each.results)

    wf.resume_workflow(job, through_json(wf.execute_workflow(job, {})), resume_payload={})
    return seen


@examples(400)
@given(typed_values)
def test_any_typed_value_survives_the_round_trip(typed):
    hint, value = typed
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


def test_a_models_fields_are_read_by_name_and_keep_their_zone(runtime):
    @flow.workflow
    def job():
        invoice = fetch_invoice()
        return {"currency": invoice.currency, "due": next_day(invoice.due), "whole": invoice}

    assert runtime.execute(job, {}).output == {
        "currency": "EUR",
        "due": "2026-03-29T12:00:00+02:00",
        "whole": {"total": 42, "currencyCode": "EUR", "due": "2026-03-28T12:00:00+01:00"},
    }


def test_assigning_to_one_field_leaves_the_others_as_they_were():
    @flow.workflow
    def job():
        flow.assign((invoice := fetch_invoice()).currency, "CHF")
        return {"text": describe(invoice)}

    assert wf.execute_workflow(job, {}).output == {"text": "42 CHF Europe/Paris"}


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

    @flow.workflow
    def job():
        return {"text": describe(raw())}

    assert wf.execute_workflow(job, {}).output == {"text": "10 USD Europe/Paris"}


def output_of(hint, value):
    def make():
        return value

    make.__annotations__ = {} if hint is None else {"return": hint}

    @flow.workflow
    def job():
        return {"made": node(make)()}

    run = wf.execute_workflow(job, {})
    assert type(run.state["make"]) is type(run.output["made"])
    return run.output["made"]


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

    @flow.workflow
    def job():
        use(log_in().token)

    run = runtime.execute(job, {})
    assert "it is a secret, whose text is masked. Hint it as SecretStr" in run.error
    assert "made-up-token" not in repr((run.trace, run.state))


def test_fixed_arguments_and_inputs_keep_their_types_when_the_run_is_reopened(tmp_path):
    Cents = Annotated[int, AfterValidator(lambda amount: amount * 100)]  # noqa: N806

    @node
    def show(at: datetime.datetime, other: datetime.datetime, tags: set[str], price: Cents) -> str:
        return f"{at.tzinfo} {other.tzinfo} {tags} {price}"

    @flow.workflow
    def job(at: datetime.datetime, price: Cents, other: datetime.datetime = PARIS_NOON):
        flow.ask("go on")
        return {"text": show(at, other, {"a"}, price), "fixed": next_day(PARIS_NOON)}

    run = wf.execute_workflow(job, {"at": pendulum.now("Asia/Tokyo"), "price": 2}, store=tmp_path)
    assert wf.resume_workflow(job, through_json(run), resume_payload={}).output == {
        "text": "Asia/Tokyo Europe/Paris {'a'} 200",
        "fixed": "2026-03-29T12:00:00+02:00",
    }


def test_the_same_instant_in_another_zone_is_another_argument():
    @flow.workflow
    def job(at: datetime.datetime):
        return {"next": next_day(at)}

    run = wf.execute_workflow(job, {"at": PARIS_NOON})
    in_lagos = {"at": PARIS_NOON.astimezone(ZoneInfo("Africa/Lagos"))}
    assert wf.resume_workflow(job, run, workflow_input=in_lagos).output == {
        "next": "2026-03-29T12:00:00+01:00"
    }


SEEDED = """
import sys, pydantic, wf_core as wf
WORDS = set("a quick brown fox jumps over the lazy dog".split())
class Inner(pydantic.BaseModel):
    words: frozenset[str] = frozenset(WORDS)
class Options(pydantic.BaseModel):
    inner: Inner = Inner()
    nested: dict[str, list[set[str]]] = {"a": [WORDS]}
@wf.node
def work(options: Options, words: set[str]) -> set[str]:
    print("paid")
    return words
@wf.flow.workflow
def job(given: Options):
    work(given, work(Options(), WORDS))
    wf.flow.ask("go on", Options(), answer=Options)
print(wf.execute_workflow(job, {"given": Options()}, store=sys.argv[1]).interrupt.id)
"""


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
    def make() -> list[Patch]:
        return [Patch(name="made"), Patch(pageSize=3)]

    @node
    def apply(patches: list[Patch]) -> list[dict]:
        return [patch.model_dump(exclude_unset=True) for patch in patches]

    @flow.workflow
    def job(given: Patch):
        made, answered = make(), flow.ask("patch", answer=Patch).payload
        return {"made": apply(made), "others": apply([given, answered])}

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

    @flow.workflow
    def job():
        take(make())

    wf.execute_workflow(job, {})
    assert repr(seen) == repr([expected])
