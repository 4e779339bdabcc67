"""Each file in `cases/` is a document with its input, its answers and the result it must give."""

import asyncio
import json
import random
from pathlib import Path

import pytest

import wf_core as wf
from tests.support.documents import through_json

CASES = sorted((Path(__file__).parent / "cases").glob("*.json"))


def check(payload):
    value = payload["value"]
    if str(value).startswith(("bad", "-")):
        raise ValueError(f"refused {value}")
    return payload


BEHAVIOURS = {
    "echo": lambda payload: {"outcome": "ok", "output": payload},
    "check": check,
    "route": lambda payload: wf.NodeResult(outcome=payload["value"], output=payload),
    "scribble": lambda payload: payload["value"].append("scribbled"),
}


def registry_for(runtime):
    dice = random.Random(0)

    def plain(behaviour):
        return lambda payload, _ctx: behaviour(payload)

    def unhurried(behaviour):
        async def handler(payload, _ctx):
            for _ in range(dice.randrange(12)):
                await asyncio.sleep(0)
            return behaviour(payload)

        return handler

    wrap = unhurried if runtime.name == "async" else plain
    return {name: wrap(behaviour) for name, behaviour in BEHAVIOURS.items()}


def play(case, runtime):
    registry = registry_for(runtime)
    subgraphs = {
        name: wf.PreparedSubgraph(wf.Workflow.model_validate(child), registry)
        for name, child in case.get("subgraphs", {}).items()
    }
    run = runtime.execute(case["workflow"], case["input"], registry, subgraphs=subgraphs)
    while run.status == "interrupted":
        (answer,) = [a for a in case["answers"] if a["request"] == run.interrupt.payload]
        given = {"resume_payload": answer["payload"], "resume_outcome": answer["outcome"]}
        run = runtime.resume(
            case["workflow"], through_json(run), registry, subgraphs=subgraphs, **given
        )
    if run.error:
        raise wf.WorkflowExecutionError(run.error)
    return run


def without_frame_ids(fields):
    return {name: value for name, value in fields.items() if name != "frame_id"}


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case_gives_its_result(path, runtime):
    case = json.loads(path.read_text(encoding="utf-8"))
    expected = case["expect"]
    if "invalid" in expected:
        assert expected["invalid"] in {
            e.code for e in wf.validate_workflow(case["workflow"]).errors
        }
    elif "error" in expected:
        with pytest.raises(wf.WorkflowExecutionError) as raised:
            play(case, runtime)
        assert expected["error"] in str(raised.value)
    else:
        run = play(case, runtime)
        output = json.loads(json.dumps(run.output), object_hook=without_frame_ids)
        assert {"output": output, "outcome": run.outcome} == expected
