"""A loop that is sharded, and then merged, gives what it would have in one process."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.documents import SYNC, Calls, call, document, loop
from tests.support.generated import INPUT, World, examples, workflows
from tests.support.stores import MemoryStore
from wf_core.machine.limits import Shard
from wf_core.runtime.api import stores_in
from wf_core.runtime.plans import compile_plan
from wf_core.runtime.session import Session, SessionOptions


def execute(plan, shard, *upstream, store=None, replays_only=False, given=INPUT):
    """A session on a store of its own, and its stored run."""
    stores = stores_in(store or MemoryStore())
    run = stores.open() or stores.new_run(plan.name, "run")
    options = SessionOptions(shard=shard, replays_only=replays_only)
    session = Session(plan, given, options, run, upstream_runs=upstream)
    session.run_sync()
    return session.run_state(), stores.open()


@examples(150)
@given(workflows(questions=False), st.integers(1, 7), st.data())
@pytest.mark.slow
def test_any_number_of_shards_gives_the_unsharded_output_and_errors(generated, count, data):
    world = World(generated)
    plan = compile_plan(generated.document, world.registry, None, world.options["subgraphs"])
    loops = [step_id for step_id in plan.steps if not plan.obstacle_to_sharding(step_id)]
    assume(loops)
    loop_id, expected = data.draw(st.sampled_from(loops)), World(generated).play(SYNC)

    last, planned = execute(plan, Shard(loop_id))
    if last.status == "completed":
        shards = [execute(plan, Shard(loop_id, n, count), planned)[1] for n in range(count)]
        has_failed = any(shard.head.status == "failed" for shard in shards)
        last, _ = execute(plan, None, planned, *shards, replays_only=has_failed)

    assert (last.status, last.output) == (expected.status, expected.output)
    assert len(world.finished) == len(set(world.finished))


def test_keyed_items_stay_with_their_shard_when_the_list_changes():
    calls, stores = Calls(), [MemoryStore() for _ in range(3)]
    workflow = document(loop("each", [call("work", to="state.seen")], active=2, key="."))
    plan = compile_plan(workflow, {"work": calls}, None, None)
    for items in (list(range(20)), list(range(20, -1, -1))):
        shards = [
            execute(plan, Shard("each", number, 3), store=store, given={"items": items})[1]
            for number, store in enumerate(stores)
        ]

    merged, merge = execute(plan, None, *shards, given={"items": items})
    assert (merged.output["seen"], sorted(calls)) == (items, list(range(21)))
    assert min(shard.head.progress.items for shard in shards) > 0
    assert merge.head.progress.calls_made == 0
