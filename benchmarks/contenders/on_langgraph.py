"""LangGraph: map-reduce with `Send`, in memory or with its SQLite checkpointer."""

import operator
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Annotated, TypedDict

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

from benchmarks.work import WIDTH, Measure, Trial


class FanOut(TypedDict):
    numbers: list[int]
    results: Annotated[list[int], operator.add]


class Count(TypedDict):
    count: int


async def fan_out(trial: Trial) -> Measure:
    async def work(item: Count) -> dict[str, list[int]]:
        return {"results": [await trial.work(item["count"])]}

    async def spread(state: FanOut) -> list[Send]:
        return [Send("work", {"count": number}) for number in state["numbers"]]

    graph = StateGraph(FanOut).add_node(work).add_conditional_edges(START, spread, ["work"])
    return await _run(trial, graph)


async def three_calls(trial: Trial) -> Measure:
    """Each call is a node, which sends its item on to the next."""

    def sending_to(following: str) -> Callable[[Count], Awaitable[Command]]:
        async def work(item: Count) -> Command:
            return Command(goto=Send(following, {"count": await trial.work(item["count"])}))

        return work

    async def third(item: Count) -> dict[str, list[int]]:
        return {"results": [await trial.work(item["count"]) - 2]}

    async def spread(state: FanOut) -> list[Send]:
        return [Send("first", {"count": number}) for number in state["numbers"]]

    graph = StateGraph(FanOut).add_node(third).add_conditional_edges(START, spread, ["first"])
    graph.add_node("first", sending_to("second")).add_node("second", sending_to("third"))
    return await _run(trial, graph)


async def _run(trial: Trial, graph: StateGraph) -> Measure:
    async with AsyncExitStack() as stack:
        saver = None
        if trial.folder:
            opening = AsyncSqliteSaver.from_conn_string(str(trial.folder / "runs.sqlite"))
            await (saver := await stack.enter_async_context(opening)).setup()
        compiled = graph.compile(checkpointer=saver)
        config = {"max_concurrency": WIDTH, "configurable": {"thread_id": "benchmark"}}
        with trial:
            state = await compiled.ainvoke({"numbers": trial.numbers}, config)
    return trial.measure(state["results"])


async def loop(trial: Trial) -> Measure:
    async def work(state: Count) -> Count:
        return {"count": await trial.work(state["count"])}

    async def more(state: Count) -> str:
        return "work" if state["count"] < trial.size else END

    graph = StateGraph(Count).add_node(work).add_edge(START, "work")
    compiled = graph.add_conditional_edges("work", more).compile()
    with trial:
        state = await compiled.ainvoke({"count": 0}, {"recursion_limit": trial.size + 10})
    return trial.measure(state["count"])
