import pytest

import wf_core as wf
from tests.support.documents import APPEND, ask, call, document, echo, loop


def writes(**targets):
    step = call("work", read=None)
    step["output"] = [{"source": name, "target": f"state.{path}"} for name, path in targets.items()]
    return step


def returning(**output):
    return {"work": lambda _payload, _ctx: output}


def test_a_steps_writes_land_all_or_none(runtime):
    state = {"seen": {**APPEND, "default": [0]}, "few": {**APPEND, "maxItems": 1, "default": [0]}}
    run = runtime.execute(document(writes(a="seen", b="few"), state=state), {}, returning(a=1, b=2))
    assert "state.few does not fit its schema" in run.error
    assert run.state == {"seen": [0], "few": [0]}


def test_a_nested_field_has_its_own_reducer(runtime):
    fields = {
        "stats.total": wf.StateField(type="integer", reducer=wf.ReducerRef(name="wf.std.add"))
    }
    workflow = document(loop("each", [call("echo", to="state.stats.total")], active=3))
    workflow["state_schema"] = wf.StateSchema.from_field_map(fields)
    assert runtime.execute(workflow, {"items": [1, 2, 3]}, [echo]).state["stats"] == {"total": 6}


@pytest.mark.parametrize(("policy", "state"), [("mergeable", {"text": "a-b"}), ("exclusive", {})])
def test_a_custom_reducer_merges_siblings_only_if_it_says_so(runtime, policy, state):
    def join(current, incoming, config):
        return config["by"].join(filter(None, [current, incoming]))

    spec = wf.ReducerSpec(name="join", sibling_write_policy=wf.SiblingWritePolicy(policy))
    reducers = {"join": wf.ReducerDefinition(spec=spec, fn=join, accepts_config=True)}
    fields = {"text": {"reducer": {"name": "join", "config": {"by": "-"}}}}
    workflow = document(loop("each", [call("echo", to="state.text")], active=2), state=fields)
    run = runtime.execute(workflow, {"items": ["a", "b"]}, [echo], reducers=reducers)
    assert run.state == {"items": ["a", "b"], **state}


def test_untraced_fields_stay_out_of_the_trace_wherever_their_values_go(runtime):
    child = document(
        call("echo", to="state.copy", read="input.value"), state={"copy": {}}, name="child"
    )
    sub = call("sub", read="context.each") | {"type": "subgraph", "workflow": "child", "node": None}
    del sub["node"]
    sub["output"] = [{"source": "copy", "target": "state.seen"}]
    state = {"items": {"trace": False}, "seen": {**APPEND, "trace": False}}
    body = [call("echo", to="state.seen"), sub, ask("review")]
    workflow = document(loop("each", body, active=2, key="."), state=state)
    options = {"subgraphs": {"child": wf.PreparedSubgraph(child, [echo])}}

    run = runtime.execute(workflow, {"items": ["hunter2"]}, [echo], **options)
    run = runtime.resume(workflow, run, [echo], resume_payload={}, **options)

    assert run.output["seen"] == ["hunter2", "hunter2"]
    assert "hunter2" not in repr(run.trace)


def test_an_assign_step_writes_without_a_call(runtime):
    step = {"id": "note", "type": "assign", "input": [{"target": "n", "value": 7}]}
    step["output"] = [{"source": "n", "target": "state.seen"}]
    run = runtime.execute(document(step), {})
    assert (run.output, run.trace[0].state_changes) == ({"seen": [7]}, {"state.seen": [7]})


def test_a_workflow_that_calls_itself_for_ever_is_stopped(runtime):
    workflow = document({"id": "again", "type": "subgraph", "workflow": "test"})
    run = runtime.execute(workflow, {}, subgraphs={"test": wf.PreparedSubgraph(workflow, [])})
    assert "subgraphs may nest 100 deep" in run.error
