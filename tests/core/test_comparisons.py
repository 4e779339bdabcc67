"""With `as`, a document's condition compares values as Python would."""

import itertools
import operator
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pytest

import wf_core as wf
from tests.support.documents import typed, typed_document

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
EAST = timezone(timedelta(hours=5))


def holds(op, kind, hint, *values):
    @wf.node
    def make(index: int) -> hint:
        return values[index]

    sides = {side: {"path": f"state.{side}"} for side in ("left", "right")}
    steps = [typed(side, "make", index={"value": n}) for n, side in enumerate(sides)]
    test = {"id": "test", "type": "condition", "check": {"op": op, "as": kind, **sides}}
    job = typed_document(*steps, test)
    job["edges"][-1:] = [{"from": "test", "outcome": o, "to": wf.END} for o in ("true", "false")]
    return wf.execute_workflow(job, {}, [make]).trace[-1].outcome == "true"


@pytest.mark.parametrize(
    ("kind", "hint", "values"),
    [
        ("decimal", Decimal, [Decimal("9.5"), Decimal("10"), Decimal("10.00")]),
        ("datetime", datetime, [NOON, NOON.astimezone(EAST), NOON.replace(tzinfo=EAST, hour=13)]),
        ("duration", timedelta, [timedelta(seconds=9), timedelta(seconds=10), timedelta(days=-1)]),
        ("set", set[int], [{1}, {2, 1}, {3}]),
    ],
)
@pytest.mark.parametrize("op", ["eq", "lt", "ge"])
def test_values_are_compared_by_what_they_stand_for(kind, hint, values, op):
    for one, other in itertools.product(values, repeat=2):
        assert holds(op, kind, hint, one, other) == getattr(operator, op)(one, other)


def test_times_with_and_without_a_zone_cannot_be_ordered():
    with pytest.raises(wf.WorkflowExecutionError, match="Give both a zone"):
        holds("lt", "datetime", datetime, NOON, NOON.replace(tzinfo=None))
