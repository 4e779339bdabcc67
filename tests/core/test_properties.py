"""The engine's promise: a run's result never depends on timing."""

import asyncio
import copy
import itertools
import re
import threading
from collections import Counter, defaultdict
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import wf_core as wf
from tests.support.documents import (
    ASYNC,
    SYNC,
    Calls,
    Gauge,
    ask,
    call,
    document,
    echo,
    loop,
    through_json,
)
from tests.support.generated import INPUT, World, examples, result_of, workflows
from wf_core.errors import DamagedError, InvalidWorkflowError, StoreError

orders = st.integers(0, 1000)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=6,
)


@examples(120)
@given(workflows(), orders)
@pytest.mark.slow
def test_every_runtime_and_completion_order_gives_one_result(generated, order):
    expected = result_of(World(generated).play(SYNC))
    assert result_of(World(generated, order).play(ASYNC)) == expected
    one_at_a_time = wf.RunLimits(max_active_calls=1)
    assert result_of(World(generated, order + 1).play(ASYNC, limits=one_at_a_time)) == expected


@examples(100)
@given(workflows(), orders, st.sets(st.integers(0, 30), max_size=4))
def test_a_run_stopped_at_any_call_resumes_to_the_same_result(generated, order, stops):
    world, started = World(generated, order), itertools.count()

    def maybe_stop(_ctx):
        if next(started) in stops:
            raise wf.StopRun("pause")

    world.on_start = maybe_stop
    run = world.play(ASYNC, between=through_json)

    assert result_of(run) == result_of(World(generated).play(SYNC))
    assert len(world.finished) == len(set(world.finished))
    if run.status == "completed":
        steps = Counter((e.frame_id, e.node_id) for e in run.trace if e.attempts and not e.error)
        assert set(steps.values()) <= {1}


def windows_of(generated):
    documents = [generated.document, *generated.subgraphs.values()]
    return {s["id"]: s["concurrent"] for d in documents for s in d["nodes"] if "concurrent" in s}


def items_under_way(frame_ids, windows):
    """For each entry into a concurrent loop, its items that these frames lie in."""
    items = defaultdict(set)
    for parts in (frame_id.split(":") for frame_id in frame_ids):
        for position, part in enumerate(parts[:-1]):
            if part in windows:
                items[part, *parts[:position]].add(parts[position + 1])
    return [(windows[key[0]], len(found)) for key, found in items.items()]


@examples(100)
@given(workflows(), orders, st.integers(1, 5))
@pytest.mark.slow
def test_the_budget_and_the_windows_are_never_exceeded(generated, order, budget):
    world, windows, breaches = World(generated, order), windows_of(generated), []

    def watch(_ctx):
        active = items_under_way(world.in_flight, windows)
        if len(world.in_flight) > budget or any(n > w["max_active"] for w, n in active):
            breaches.append(list(world.in_flight))

    def inspect(run):
        unfinished = [f.id for f in run.frames.values() if f.status not in ("completed", "failed")]
        assert all(n <= w["max_outstanding"] for w, n in items_under_way(unfinished, windows))
        return run

    world.on_start = watch
    world.play(ASYNC, between=inspect, limits=wf.RunLimits(max_active_calls=budget))
    assert breaches == []


@examples(40)
@given(st.integers(1, 6), st.integers(0, 6), st.integers(1, 8))
def test_the_budget_and_the_windows_are_reached(active, spare, budget):
    gauge = Gauge()

    async def work(payload, _ctx):
        with gauge:
            await asyncio.sleep(0)
        return payload

    window = {"max_outstanding": active + spare, "interrupt": "park"}
    workflow = document(loop("each", [call("work"), ask("review")], active=active, **window))
    limits = wf.RunLimits(max_active_calls=budget)
    run = ASYNC.execute(workflow, {"items": list(range(20))}, {"work": work}, limits=limits)

    assert gauge.peak == min(active, budget)
    assert len(run.interrupts) == active + spare


@examples(60)
@given(workflows(), orders, st.integers(0, 40))
def test_nothing_is_left_running_however_a_run_ends(generated, order, patience):
    world, threads = World(generated, order), threading.active_count()

    async def scenario():
        running = asyncio.create_task(
            wf.execute_workflow_async(generated.document, INPUT, world.registry, **world.options)
        )
        for _ in range(patience):
            await asyncio.sleep(0)
        if patience % 2:
            running.cancel()
        with suppress(wf.WorkflowExecutionError, asyncio.CancelledError):
            await running
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert asyncio.run(scenario()) == set()
    assert (world.in_flight, threading.active_count()) == ({}, threads)


@st.composite
def spoilt(draw, data):
    """The data, with one part of it replaced, removed or copied from elsewhere."""
    data = copy.deepcopy(data)
    places, pending = [], [data]
    for holder in pending:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                pending.append(holder[key])
    (holder, key), (other, other_key) = draw(st.sampled_from(places)), draw(st.sampled_from(places))
    holder[key] = draw(json_values | st.just(copy.deepcopy(other[other_key])))
    if draw(st.integers(0, 3)) == 0:
        del holder[key]
    return data


def error_of(attempt):
    """The engine's own error, if there is one. Any other exception fails the test."""
    try:
        attempt()
    except wf.WorkflowExecutionError as error:
        return error
    return None


@examples(250)
@given(workflows(), st.data())
def test_any_json_offered_as_a_document_gives_a_result_or_a_clear_error(generated, data):
    offered = data.draw(spoilt(generated.document) | json_values)
    world, limits = World(generated), wf.RunLimits(max_steps=20)
    waits = (
        [s for s in offered.get("nodes") or () if isinstance(s, dict) and s.get("seconds")]
        if isinstance(offered, dict) and isinstance(offered.get("nodes"), list)
        else []
    )
    for step in waits:
        step["seconds"] = 0

    faults = wf.validate_workflow(offered, world.registry).errors
    error = error_of(
        lambda: wf.execute_workflow(offered, INPUT, world.registry, limits=limits, **world.options)
    )
    if faults:
        assert (type(error), world.finished) == (InvalidWorkflowError, [])
        assert faults[0].message in str(error)
    elif error is not None and error.run is not None:
        assert error.run.status == "failed"
        assert re.match(r'Workflow ".*" failed at step ".+: .', str(error), re.DOTALL)
    elif error is not None:
        # Only a run knows its input, its reducers and its subgraphs.
        assert re.search(r"(input|state)\S* does not fit|no reducer|no subgraph", str(error))
        assert world.finished == []


REVIEWED = document(loop("each", [call("echo", to="state.seen"), ask("review")], active=2))
DUMP = wf.dump_run_state(wf.execute_workflow(REVIEWED, {"items": [1, 2]}, [echo]))


NEEDED_TO_RESUME = ("workflow_name", "workflow_input", "input_notes", "interrupts", "journal")


@examples(300)
@given(spoilt(DUMP) | json_values)
def test_any_json_offered_as_a_stored_run_gives_a_result_or_a_clear_error(offered):
    error = error_of(lambda: wf.load_run_state(offered))
    if error is not None:
        assert type(error) in (StoreError, DamagedError)
        assert re.search("is not a dumped run|is damaged: .|has format version", str(error))
        return
    run, calls = wf.load_run_state(offered), Calls()
    assert len(run.trace) == len(offered["trace"])
    error = error_of(lambda: wf.resume_workflow(REVIEWED, run, {"echo": calls}, resume_payload={}))
    if all(offered.get(part) == DUMP[part] for part in NEEDED_TO_RESUME):
        assert (error, calls) == (None, [])
    elif error is not None:
        causes = 'is a run of "|is damaged: .|is refused: .|no open question|failed at step "'
        assert re.search(causes, str(error))
