"""wf_core, through its public API, with its trace and all its checks on."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from itertools import pairwise
from typing import Any

from benchmarks.work import WIDTH, Measure, Trial
from wf_core import END, Workflow, context, execute_workflow_async, foreach, node, workflow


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


def _three_handlers(trial: Trial) -> list[Callable[[int], Awaitable[int]]]:
    @node
    async def first(number: int) -> int:
        return await trial.work(number)

    @node
    async def second(number: int) -> int:
        return await trial.work(number)

    @node
    async def third(number: int) -> int:
        return await trial.work(number) - 2

    return [first, second, third]


async def _run_three(trial: Trial, made: Workflow, handlers: list[Any], **options: Any) -> Measure:
    with trial:
        run = await execute_workflow_async(
            made, {"numbers": trial.numbers}, handlers, store=trial.folder, **options
        )
    return trial.measure(run.output["results"])


async def one_call_in_body(trial: Trial, cache: float | None = None) -> Measure:
    @node(cache=cache)
    async def work(number: int) -> int:
        # The cache does not see a resource, so `cache_hits` can take it away.
        result: int = await context().resources["trial"].work(number)
        return result

    @workflow
    async def benchmark(numbers: list[int]) -> dict[str, Any]:
        return {"results": (await foreach(numbers, work, max_active=WIDTH)).results}

    with trial:
        run = await execute_workflow_async(
            benchmark,
            {"numbers": trial.numbers},
            store=trial.folder,
            database=trial.server,
            resources={"trial": trial},
        )
    return trial.measure(run.output["results"])


async def cache_misses(trial: Trial) -> Measure:
    return await one_call_in_body(trial, cache=3600)


async def cache_hits(trial: Trial) -> Measure:
    """After `cache_misses` on the same database. A call would fail."""
    trial.forbid_calls()
    return await one_call_in_body(trial, cache=3600)


def three_calls_workflow(trial: Trial) -> Workflow:
    first, second, third = _three_handlers(trial)

    async def each(number: int) -> int:
        return await third(await second(await first(number)))

    @workflow
    async def benchmark(numbers: list[int]) -> dict[str, Any]:
        return {"results": (await foreach(numbers, each, max_active=WIDTH)).results}

    return benchmark


async def three_calls_in_body(trial: Trial) -> Measure:
    return await _run_three(trial, three_calls_workflow(trial), [])


async def three_calls_strictly(trial: Trial) -> Measure:
    return await _run_three(trial, three_calls_workflow(trial), [], strict=True)


async def three_calls_in_document(trial: Trial) -> Measure:
    """The same handlers in the shortest document: its last call appends to the results."""
    each = fan_out_workflow().nodes[0]
    chain = ["context.number", "state.one", "state.two", "state.results"]
    calls = [
        call_step(source, target)
        | {"id": name, "node": name, "output": [{"source": "value", "target": target}]}
        for name, (source, target) in zip(
            ("first", "second", "third"), pairwise(chain), strict=True
        )
    ]
    made = document(
        "results",
        {"type": "array", "reducer": "wf.std.append"},
        [each.model_dump(by_alias=True), *calls],
        *("each loop first", "first ok second", "second ok third", "third ok each"),
        f"each done {END}",
        per_item=("one", "two"),
    )
    return await _run_three(trial, made, _three_handlers(trial))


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
