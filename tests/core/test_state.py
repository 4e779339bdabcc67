import pytest

import wf_core as wf
from tests.support.documents import APPEND, SYNC, ask, call, document, echo, loop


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


DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))
POSITIVE = {"type": "integer", "minimum": 1}
ABOVE_ZERO = {"type": "integer", "minimum": 0, "exclusiveMinimum": True}


@pytest.mark.parametrize(
    ("around", "field"),
    [
        ({"$schema": DRAFT_4}, ABOVE_ZERO),
        ({}, {"$schema": DRAFT_4, **ABOVE_ZERO}),
        ({"$defs": {"n": {"$anchor": "count", **POSITIVE}}}, {"$ref": "#count"}),
        (
            {"$schema": DRAFT_7, "definitions": {"n": {"$id": "#count", **POSITIVE}}},
            {"$ref": "#count"},
        ),
        ({"$id": "https://example.com/a", "$defs": {"n": {"$id": "b", **POSITIVE}}}, {"$ref": "b"}),
        ({"$defs": {"n": {"$id": "count", **POSITIVE}}}, {"$ref": "count"}),
        ({}, {"$defs": {"a/b": POSITIVE}, "$ref": "#/$defs/a~1b"}),
        ({}, {"$id": "urn:own", "$defs": {"n": POSITIVE}, "$ref": "#/$defs/n"}),
        ({}, {"examples": [{"$ref": "only data"}], "properties": {"$ref": {}}, **POSITIVE}),
    ],
)
def test_a_schema_means_the_same_in_a_state_field_as_on_its_own(around, field):
    workflow = document(writes(n="n"), state={"n": field})
    workflow["state_schema"] |= around
    assert SYNC.execute(workflow, {}, returning(n=1)).output == {"n": 1}
    assert "state.n does not fit its schema" in SYNC.execute(workflow, {}, returning(n=0)).error


def test_a_fields_reducer_and_default_are_found_behind_an_anchor():
    workflow = document(writes(n="n"), state={"n": {"$ref": "#sum"}})
    total = {"$anchor": "sum", "reducer": "wf.std.add", "default": 5, "maximum": 7}
    workflow["state_schema"]["$defs"] = {"total": total}
    assert SYNC.execute(workflow, {}, returning(n=2)).output == {"n": 7}
    assert "does not fit" in SYNC.execute(workflow, {}, returning(n=3)).error


def test_a_list_with_a_schema_for_each_position_is_checked_whole():
    pair = {**APPEND, "default": ["a"], "items": [{"type": "string"}, {"type": "integer"}]}
    workflow = document(writes(n="pair"), state={"pair": pair})
    workflow["state_schema"]["$schema"] = DRAFT_7
    assert SYNC.execute(workflow, {}, returning(n=1)).output == {"pair": ["a", 1]}
    assert "does not fit" in SYNC.execute(workflow, {}, returning(n="b")).error
