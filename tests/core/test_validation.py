import pytest

import wf_core as wf
from tests.support.documents import Calls, call, document, echo, fork, loop


def faults(workflow, registry=None):
    return {issue.code: issue for issue in wf.validate_workflow(workflow, registry).errors}


def test_every_fault_is_reported_at_once_with_the_nearest_right_name():
    workflow = document(
        call("one", "ecko", to="state.sen", read=None, retyr=1), call("two", "echo", read=None)
    )
    workflow["edges"][0]["to"] = "twoo"
    workflow["edges"][1]["outcome"] = "okay"
    workflow["node_defs"] = [{"name": "echo"}]

    found = faults(workflow, [echo])

    for code, path, remedy in [
        ("unknown_field", "nodes[0].retyr", "retry"),
        ("unknown_node_def", "nodes[0].node", "echo"),
        ("invalid_destination_path", "nodes[0].output[0].target", "seen"),
        ("unknown_edge_destination", "edges[0].to", "two"),
        ("undeclared_edge_outcome", "edges[1].outcome", "ok"),
    ]:
        assert found[code].path == path
        assert f'Did you mean "{remedy}"?' in found[code].message


def forked(**edits):
    workflow = document(fork("split", a=[call("a", read=None)], b=[call("b", read=None)]))
    next(edge for edge in workflow["edges"] if edge["from"] == "b").update(edits)
    return workflow


@pytest.mark.parametrize(
    ("edits", "code"),
    [
        ({"to": wf.END, "slot": None}, "invalid_fork_exit"),
        ({"to": "split", "slot": None}, "invalid_fork_exit"),
        ({"slot": "a"}, "gather_slot_filled_twice"),
        ({"slot": None}, "invalid_gather_slot"),
        ({"to": "a", "slot": None}, "fork_region_conflict"),
    ],
)
def test_a_branch_must_reach_a_slot_of_its_own(edits, code):
    assert faults(forked()) == {}
    assert code in faults(forked(**edits))


def test_a_remote_ref_is_refused():
    workflow = document(call("echo", read=None), input_schema={"$ref": "https://schemas.invalid/a"})
    assert "never fetched" in faults(workflow)["invalid_schema"].message


def test_documents_past_the_limits_are_refused_without_recursion():
    check = {"op": "exists", "path": "input.a"}
    for _ in range(50_000):
        check = {"op": "not", "arg": check}
    assert (
        "nested over 200"
        in faults(document({"id": "c", "type": "condition", "check": check}))[
            "invalid_document"
        ].message
    )

    body = [call("echo")]
    for depth in range(40):
        body = [loop(f"loop{depth}", body)]
    assert "nesting_too_deep" in faults(document(*body))


@pytest.mark.slow
def test_a_chain_of_thousands_of_steps_runs():
    workflow = document(*({"id": f"s{n}", "type": "join"} for n in range(5000)))
    assert len(wf.execute_workflow(workflow, {}).trace) == 5000


@pytest.mark.parametrize(
    ("given", "registry", "cause"),
    [({"n": "one"}, ["first", "second"], "input.n does not fit"), ({"n": 1}, ["first"], "second")],
)
def test_a_bad_input_or_missing_handler_is_refused_before_any_call(given, registry, cause):
    schema, calls = {"type": "object", "properties": {"n": {"type": "integer"}}}, Calls()
    workflow = document(call("first", read=None), call("second", read=None), input_schema=schema)
    with pytest.raises(wf.WorkflowExecutionError, match=cause):
        wf.execute_workflow(workflow, given, dict.fromkeys(registry, calls))
    assert calls == []


def test_models_build_a_workflow_that_survives_a_round_trip():
    workflow = wf.Workflow(
        name="by_hand",
        start="work",
        nodes=[
            wf.NodeUse(id="work", node="echo", input=[wf.InputValueBinding(target="n", value=None)])
        ],
        edges=[wf.Edge.model_validate({"from": "work", "outcome": "ok", "to": wf.END})],
        input_schema=wf.SchemaRef(type="object", properties={}),
    )
    assert workflow.validate_structure().ok
    assert wf.Workflow.model_validate_json(workflow.model_dump_json()) == workflow
    assert wf.execute_workflow(workflow, {}, [echo]).trace[0].resolved_input == {"n": None}
