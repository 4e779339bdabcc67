"""The builder's conditions give what Python's would."""

import enum
import itertools
import operator
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

import numpy as np
import pytest
from pydantic import BaseModel, SecretStr, computed_field

import wf_core as wf
from wf_core import flow, node


def holds(test, hint, *values):
    @node
    def make(index: int) -> hint:
        return values[index]

    @flow.workflow
    def job():
        verdict = flow.variable(False)
        with flow.when(test(*map(make, range(len(values))))):
            flow.assign(verdict, True)
        return {"verdict": verdict}

    return wf.execute_workflow(job, {}).output["verdict"]


class Empty(BaseModel):
    pass


class Level(enum.Enum):
    LOW = 0


class Count(enum.IntEnum):
    NONE = 0
    SOME = 1


@pytest.mark.parametrize(
    ("hint", "values"),
    [
        (Any, [None, False, True, 0, 0.0, 2, "", "0", [], [0], {}, {"a": None}]),
        (list[str] | None, [None, [], [""]]),
        (Decimal | None, [None, Decimal("0.00"), Decimal("0.01")]),
        (timedelta, [timedelta(), timedelta(microseconds=1)]),
        (Empty | Level | None, [None, Empty(), Level.LOW]),
        (Count, list(Count)),
        (bytes, [b"", b"\0"]),
        (set[int], [set(), {0}]),
    ],
)
def test_a_value_is_true_when_it_is_in_python(hint, values):
    assert [holds(lambda v: v, hint, value) for value in values] == list(map(bool, values))
    assert [holds(operator.invert, hint, value) for value in values] == [not v for v in values]


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
EAST = timezone(timedelta(hours=5))


@pytest.mark.parametrize(
    ("hint", "values"),
    [
        (Decimal, [Decimal("9.5"), Decimal("10"), Decimal("10.00")]),
        (datetime, [NOON, NOON.astimezone(EAST), NOON.replace(tzinfo=EAST, hour=13)]),
        (timedelta, [timedelta(seconds=9), timedelta(seconds=10), timedelta(days=-1)]),
        (set[int], [{1}, {2, 1}, {3}]),
    ],
)
@pytest.mark.parametrize("compare", [operator.eq, operator.lt, operator.ge])
def test_values_are_compared_by_what_they_stand_for(hint, values, compare):
    for one, other in itertools.product(values, repeat=2):
        assert holds(compare, hint, one, other) == compare(one, other)
        assert holds(lambda v, other=other: compare(v, other), hint, one) == compare(one, other)


def test_the_type_follows_a_value_through_fields_loops_and_variables():
    class Order(BaseModel):
        prices: list[Decimal]

    @flow.workflow
    def job(order: Order):
        highest = flow.variable(0)
        with flow.foreach(order.prices) as each, flow.when(each.item > highest):
            flow.assign(highest, each.item)
        with flow.when(highest == 10):
            flow.assign(highest, "ten")
        return {"highest": highest}

    run = wf.execute_workflow(job, {"order": {"prices": ["9.5", "10.0", 2]}})
    assert run.output == {"highest": "ten"}


def test_times_with_and_without_a_zone_cannot_be_ordered():
    with pytest.raises(wf.WorkflowExecutionError, match="Give both a zone"):
        holds(operator.lt, datetime, NOON, NOON.replace(tzinfo=None))


class Basket(BaseModel):
    def __len__(self):
        return 0


@pytest.mark.parametrize("hint", [Basket, SecretStr, np.ndarray])
def test_a_truth_that_only_python_code_knows_is_refused(hint):
    with pytest.raises(wf.WorkflowExecutionError, match=rf"{__file__}:\d+: .*@node function"):
        holds(lambda value: value, hint, None)


def test_a_computed_field_has_its_types_truth():
    class Bill(BaseModel):
        @computed_field
        @property
        def due(self) -> Decimal:
            return Decimal("0.00")

    assert not holds(lambda bill: bill.due, Bill, Bill())
