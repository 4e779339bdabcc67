"""A loop that is sharded, and then merged, gives what it would have in one process."""

from hypothesis import assume, given
from hypothesis import strategies as st

import wf_core as wf
from tests.support.documents import SYNC, Calls, call, document, loop
from tests.support.generated import INPUT, World, examples, workflows
from wf_core.compiler.compiler import compile_plan
from wf_core.journal.lookup import Journal
from wf_core.journal.trace import Row
from wf_core.machine.sharding import Shard, obstacle_to_sharding
from wf_core.runtime.event_loop import OwnLoop
from wf_core.runtime.execution import Execution, Past


def execute(plan, shard, *logs, is_verdict=False, given=INPUT):
    entries = [entry for log in logs for entry in log]
    journal = Journal((e for e in entries if type(e) is not Row), failures_stand=is_verdict)
    past = Past("run", journal, {e.key: e.mark for e in entries if type(e) is Row and e.mark})
    execution = Execution(plan, given, past, wf.RunLimits())
    execution.machine.shard = shard
    if is_verdict:
        execution.machine.stop()
    execution.replay()
    execution.run_sync(OwnLoop())
    return execution


@examples(150)
@given(workflows(questions=False), st.integers(1, 7), st.data())
def test_any_number_of_shards_gives_the_unsharded_output_and_errors(generated, count, data):
    world = World(generated)
    plan = compile_plan(generated.document, world.registry, None, world.options["subgraphs"])
    loops = [step_id for step_id in plan.steps if not obstacle_to_sharding(plan, step_id)]
    assume(loops)
    loop_id, expected = data.draw(st.sampled_from(loops)), World(generated).play(SYNC)

    last = planned = execute(plan, Shard(loop_id))
    if planned.status == "completed":
        shards = [
            execute(plan, Shard(loop_id, n, count), planned.machine.log) for n in range(count)
        ]
        logs = [execution.machine.log for execution in (planned, *shards)]
        last = execute(plan, None, *logs, is_verdict=any(s.status == "failed" for s in shards))

    assert (last.status, last.machine.result.output or {}) == (expected.status, expected.output)
    assert len(world.finished) == len(set(world.finished))


def test_keyed_items_stay_with_their_shard_when_the_list_changes():
    calls, logs = Calls(), {0: (), 1: (), 2: ()}
    workflow = document(loop("each", [call("work", to="state.seen")], active=2, key="."))
    plan = compile_plan(workflow, {"work": calls}, None, None)
    for items in (list(range(20)), list(range(20, -1, -1))):
        for number, log in logs.items():
            shard = execute(plan, Shard("each", number, 3), log, given={"items": items})
            logs[number] = [*log, *shard.machine.log]

    merge = execute(plan, None, *logs.values(), given={"items": items})
    assert (merge.machine.result.output["seen"], sorted(calls)) == (items, list(range(21)))
    assert (all(logs.values()), merge.machine.tally.calls_made) == (True, 0)
