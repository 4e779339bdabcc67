"""What keeps a run quick when its results, its state or its number of calls are large."""

import asyncio
import gc

import pytest

import wf_core as wf
from tests.support.bodies import execute, value_of
from wf_core.documents.reducers import SET_UNION
from wf_core.documents.state import Overlay, State
from wf_core.documents.writes import Target


def test_a_large_result_is_taken_as_it_was_returned():
    buffer = []

    @wf.node
    async def fill(number: int) -> list[int]:
        buffer[:] = [number] * 30_000
        return buffer

    async def job():
        return [found[-1] for found in (await wf.foreach(range(8), fill, max_active=8)).results]

    assert value_of(execute(job)) == list(range(8))


@pytest.mark.parametrize(("in_flight", "is_slowed"), [(10, False), (600, True)])
def test_the_collector_is_slowed_only_for_many_calls_and_only_meanwhile(in_flight, is_slowed):
    before, seen = gc.get_threshold(), []

    @wf.node
    async def work(number: int) -> None:
        await asyncio.sleep(0.01)
        seen.append(gc.get_threshold())

    async def job():
        await wf.foreach(range(in_flight), work, max_active=in_flight)

    execute(job)
    assert (gc.get_threshold(), max(seen) > before) == (before, is_slowed)


@pytest.mark.parametrize("start", [[1, True], [1, 1.0, True]])
def test_items_that_inherit_a_set_see_its_elements_and_not_each_others(start):
    target = Target("state.seen", "seen", ("seen",), SET_UNION, None, (), None, None)
    state = State({"seen": start})

    def read_after(outer, *values):
        item = Overlay(outer)
        item.apply([(target, list(values))])
        return item, item.read("seen")

    first, seen = read_after(state, 1, 2)
    assert (seen, read_after(state, 3, 2)[1]) == ([1, True, 2], [1, True, 3, 2])
    assert read_after(first, 2, 4)[1] == [1, True, 2, 4]
    for value in (5, 6):
        state.apply([(target, [value])])
        assert read_after(state, value, 2)[1] == [*state.read("seen"), 2]
