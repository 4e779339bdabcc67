"""Documents on wf_core, with only the names that its first release had."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from benchmarks.work import WIDTH, Measure, Trial
from wf_core import END, Workflow, execute_workflow_async


def document(
    field: str, schema: dict[str, Any], nodes: list[Any], *edges: str, per_item: Sequence[str] = ()
) -> Workflow:
    fields = {field: schema} | {name: {"scope": "item"} for name in per_item}
    return Workflow.model_validate(
        {
            "name": "benchmark",
            "state_schema": {"type": "object", "properties": fields},
            "output_schema": {"type": "object", "properties": {field: {}}},
            "start": nodes[0]["id"],
            "nodes": nodes,
            "edges": [dict(zip(("from", "outcome", "to"), e.split(), strict=True)) for e in edges],
        }
    )


def call_step(source: str, target: str) -> dict[str, Any]:
    return {
        "id": "work",
        "type": "node",
        "node": "work",
        "input": [{"target": "number", "path": source}],
        "output": [{"source": "number", "target": target}],
    }


def fan_out_workflow(mode: str = "concurrent") -> Workflow:
    each = {"id": "each", "type": "foreach", "over": "input.numbers", "as": "number", "mode": mode}
    if mode == "concurrent":
        each["concurrent"] = {"max_active": WIDTH, "max_outstanding": WIDTH}
    return document(
        "results",
        {"type": "array", "reducer": "wf.std.append"},
        [each, call_step("context.number", "state.results")],
        *("each loop work", "work ok each", f"each done {END}"),
    )


async def _run(trial: Trial, made: Workflow, **options: Any) -> Any:
    async def work(payload: dict[str, int], _ctx: object) -> dict[str, int]:
        return {"number": await trial.work(payload["number"])}

    with trial:
        run = await execute_workflow_async(
            made, {"numbers": trial.numbers}, {"work": work}, store=trial.folder, **options
        )
    return run.output


async def fan_out(trial: Trial) -> Measure:
    return trial.measure((await _run(trial, fan_out_workflow()))["results"])


async def serial(trial: Trial) -> Measure:
    return trial.measure((await _run(trial, fan_out_workflow("serial")))["results"])


async def resume(trial: Trial) -> Measure:
    """Opens a stored run and replays all of it. A call would give a wrong result."""
    await fan_out(trial)
    trial.forbid_calls()
    return await fan_out(trial)


async def loop(trial: Trial) -> Measure:
    """A step is a call and the test of whether to go round again, as it is for LangGraph."""
    check = {"op": "lt", "left": {"path": "state.count"}, "right": {"value": trial.size}}
    made = document(
        "count",
        {"type": "integer", "default": 0},
        [
            call_step("state.count", "state.count"),
            {"id": "more", "type": "condition", "check": check},
        ],
        *("work ok more", "more true work", f"more false {END}"),
    )
    return trial.measure((await _run(trial, made))["count"])
