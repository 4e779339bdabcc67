"""wf_core, through its public API, with its trace and all its checks on."""

from __future__ import annotations

from contextvars import ContextVar
from itertools import pairwise
from typing import Any

from benchmarks.contenders.documents import call_step, document, fan_out_workflow
from benchmarks.work import WIDTH, Measure, Trial
from wf_core import END, Workflow, context, execute_workflow_async, foreach, node, workflow

_TRIAL = ContextVar[Trial]("trial")


@node
async def first(number: int) -> int:
    return await _TRIAL.get().work(number)


@node
async def second(number: int) -> int:
    return await _TRIAL.get().work(number)


@node
async def third(number: int) -> int:
    return await _TRIAL.get().work(number) - 2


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
    _TRIAL.set(trial)

    async def each(number: int) -> int:
        return await third(await second(await first(number)))

    @workflow
    async def benchmark(numbers: list[int]) -> dict[str, Any]:
        return {"results": (await foreach(numbers, each, max_active=WIDTH)).results}

    return benchmark


async def three_calls_in_body(trial: Trial) -> Measure:
    return await _run_three(trial, three_calls_workflow(trial), [])


async def three_calls_replayed(trial: Trial) -> Measure:
    await three_calls_in_body(trial)
    trial.forbid_calls()
    return await three_calls_in_body(trial)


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
    _TRIAL.set(trial)
    return await _run_three(trial, made, [first, second, third])
