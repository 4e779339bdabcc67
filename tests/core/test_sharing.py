"""A loop that is shared out, and then merged, gives what it would have in one process."""

from hypothesis import assume, given
from hypothesis import strategies as st

import wf_core as wf
from tests.support.documents import SYNC
from tests.support.generated import INPUT, World, examples, workflows
from wf_core.machine.journal import Journal
from wf_core.machine.sharing import Share, obstacle_to_sharing
from wf_core.machine.trace import Row
from wf_core.plan.compiler import compile_plan
from wf_core.runtime.execution import Execution, Past


def execute(plan, share, *logs, is_verdict=False):
    entries = [entry for log in logs for entry in log]
    journal = Journal((e for e in entries if type(e) is not Row), failures_stand=is_verdict)
    past = Past("run", journal, {e.key: e.mark for e in entries if type(e) is Row and e.mark})
    execution = Execution(plan, INPUT, past, wf.RunLimits())
    execution.machine.share = share
    if is_verdict:
        execution.machine.stop()
    execution.replay()
    execution.run_sync()
    return execution


@examples(150)
@given(workflows(questions=False), st.integers(1, 7), st.data())
def test_any_number_of_shards_gives_the_unsharded_output_and_errors(generated, count, data):
    world = World(generated)
    plan = compile_plan(generated.document, world.registry, None, world.options["subgraphs"])
    loops = [step_id for step_id in plan.steps if not obstacle_to_sharing(plan, step_id)]
    assume(loops)
    loop_id, expected = data.draw(st.sampled_from(loops)), World(generated).play(SYNC)

    last = planned = execute(plan, Share(loop_id))
    if planned.status == "completed":
        shards = [
            execute(plan, Share(loop_id, n, count), planned.machine.log) for n in range(count)
        ]
        logs = [execution.machine.log for execution in (planned, *shards)]
        last = execute(plan, None, *logs, is_verdict=any(s.status == "failed" for s in shards))

    assert (last.status, last.machine.result.output or {}) == (expected.status, expected.output)
    assert len(world.finished) == len(set(world.finished))
