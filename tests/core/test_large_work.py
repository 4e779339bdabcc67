"""What keeps a run quick when its results, its state or its number of calls are large."""

import asyncio
import gc
import threading
from collections import UserDict

import pytest

import wf_core as wf
from tests.support.bodies import execute, value_of
from wf_core.compiler.writes import Target
from wf_core.graph.state import Overlay, State
from wf_core.state.reducers import SET_UNION


@pytest.mark.parametrize(("count", "is_on_loop"), [(10, True), (30_000, False)])
def test_only_a_large_result_is_converted_off_the_event_loop(count, is_on_loop):
    threads = []

    class Row(UserDict):
        def keys(self):
            threads.append(threading.current_thread())
            return super().keys()

    @wf.node
    async def fetch() -> list[dict]:
        threads.append(threading.current_thread())
        return [*({"id": number} for number in range(count)), Row(id=count)]

    async def job():
        return sum(row["id"] for row in await fetch())

    assert value_of(execute(job)) == sum(range(count + 1))
    assert (threads[0] is threads[1]) == is_on_loop


def test_the_collector_is_as_it_was_after_runs_that_overlap():
    before, seen = gc.get_threshold(), []

    @wf.workflow
    async def job(seconds: float):
        seen.append(gc.get_threshold())
        await wf.call(asyncio.sleep, seconds)

    async def both():
        await asyncio.gather(*(wf.execute_workflow_async(job, {"seconds": s}) for s in (0, 0.02)))

    asyncio.run(both())
    assert (gc.get_threshold(), min(seen) > before) == (before, True)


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
