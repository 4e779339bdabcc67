"""wf_core, through its public API, with its trace and all its checks on."""

from __future__ import annotations

from typing import Any

from benchmarks.work import WIDTH, Measure, Trial
from wf_core import END, Workflow, execute_workflow_async, flow, node


def _document(field: str, schema: dict[str, Any], nodes: list[Any], *edges: str) -> Workflow:
    return Workflow.model_validate(
        {
            "name": "benchmark",
            "state_schema": {"type": "object", "properties": {field: schema}},
            "output_schema": {"type": "object", "properties": {field: {}}},
            "start": nodes[0]["id"],
            "nodes": nodes,
            "edges": [dict(zip(("from", "outcome", "to"), e.split(), strict=True)) for e in edges],
        }
    )


def _call(source: str, target: str) -> dict[str, Any]:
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
    return _document(
        "results",
        {"type": "array", "reducer": "wf.std.append"},
        [each, _call("context.number", "state.results")],
        *("each loop work", "work ok each", f"each done {END}"),
    )


async def _run(trial: Trial, workflow: Workflow, **options: Any) -> Any:
    async def work(payload: dict[str, int], _ctx: object) -> dict[str, int]:
        return {"number": await trial.work(payload["number"])}

    with trial:
        run = await execute_workflow_async(
            workflow, {"numbers": trial.numbers}, {"work": work}, store=trial.folder, **options
        )
    return run.output


async def fan_out(trial: Trial) -> Measure:
    return trial.measure((await _run(trial, fan_out_workflow()))["results"])


async def strict(trial: Trial) -> Measure:
    return trial.measure((await _run(trial, fan_out_workflow(), strict=True))["results"])


async def serial(trial: Trial) -> Measure:
    return trial.measure((await _run(trial, fan_out_workflow("serial")))["results"])


async def resume(trial: Trial) -> Measure:
    """Opens a stored run and replays all of it. A call would give a wrong result."""
    await fan_out(trial)
    trial.work = None  # type: ignore[assignment]
    return await fan_out(trial)


async def built(trial: Trial) -> Measure:
    """The builder's form, in which type hints check each payload and result."""

    @node
    async def work(number: int) -> int:
        return await trial.work(number)

    @flow.workflow
    def benchmark(numbers: list[int]) -> dict[str, Any]:
        with flow.foreach(numbers, max_active=WIDTH) as each:
            each.keep(work(each.item))
        return {"results": each.results}

    with trial:
        run = await execute_workflow_async(benchmark, {"numbers": trial.numbers})
    return trial.measure(run.output["results"])


async def loop(trial: Trial) -> Measure:
    """A step is a call and the test of whether to go round again, as it is for LangGraph."""
    check = {"op": "lt", "left": {"path": "state.count"}, "right": {"value": trial.size}}
    workflow = _document(
        "count",
        {"type": "integer", "default": 0},
        [_call("state.count", "state.count"), {"id": "more", "type": "condition", "check": check}],
        *("work ok more", "more true work", f"more false {END}"),
    )
    return trial.measure((await _run(trial, workflow))["count"])
