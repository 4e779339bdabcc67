"""Documents of unusual shapes, whose cost must grow no faster than their size."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

import wf_core as wf
from benchmarks.contenders.documents import call_step, document, fan_out_workflow
from benchmarks.work import Measure, Trial


async def _add_one(payload: dict[str, int], _ctx: object) -> dict[str, int]:
    return {"number": payload["number"] + 1}


async def resume_after_failures(trial: Trial) -> Measure:
    """All calls are in flight when they fail, the last first. Only the resume is timed."""
    made = fan_out_workflow().model_dump(by_alias=True)
    made["nodes"][0]["concurrent"] = {"max_active": trial.size, "max_outstanding": trial.size}
    made["nodes"][0]["item_error"] = {"action": "skip", "max_failures": 1}
    made["edges"].append({"from": "each", "outcome": "completed_with_errors", "to": wf.END})
    given, turns = {"numbers": trial.numbers}, [asyncio.Event() for _ in range(trial.size + 1)]

    async def fail(payload: dict[str, int], _ctx: object) -> None:
        if payload["number"] < trial.size - 1:
            await turns[payload["number"] + 1].wait()
        turns[payload["number"]].set()
        raise ConnectionError

    with suppress(wf.WorkflowExecutionError):
        await wf.execute_workflow_async(made, given, {"work": fail}, store=trial.folder)
    with trial:
        run = await wf.execute_workflow_async(made, given, {"work": _add_one}, store=trial.folder)
    return trial.measure(run.output["results"])


async def many_fields(trial: Trial) -> Measure:
    """One call writes so many fields of the state, in a loop's item, and the next reads them."""
    names = [f"field_{number}" for number in trial.numbers]
    write = {"id": "write", "type": "node", "node": "write"}
    write["output"] = [{"source": name, "target": f"state.{name}"} for name in names]
    read = call_step("state.total", "state.total") | {"node": "read"}
    read["input"] = [{"target": name, "path": f"state.{name}"} for name in names]
    each = fan_out_workflow().nodes[0].model_dump(by_alias=True)
    edges = ("each loop write", "write ok work", "work ok each", f"each done {wf.END}")
    made = document("total", {}, [each, write, read], *edges).model_dump(by_alias=True)
    made["state_schema"]["properties"] |= {name: {"type": "integer"} for name in names}
    handlers: dict[str, Any] = {
        "write": lambda _payload, _ctx: dict.fromkeys(names, 1),
        "read": lambda payload, _ctx: {"number": sum(payload.values())},
    }
    with trial:
        run = await wf.execute_workflow_async(made, {"numbers": [0]}, handlers)
    return trial.measure(run.output["total"])


async def read_set(trial: Trial) -> Measure:
    """Each item of a serial loop adds to a `set_union` field, and then tests that field."""
    each = fan_out_workflow("serial").nodes[0].model_dump(by_alias=True)
    check = {"id": "any", "type": "condition", "check": {"op": "exists", "path": "state.results"}}
    made = document(
        "results",
        {"type": "array", "reducer": "wf.std.set_union"},
        [each, call_step("context.number", "state.results"), check],
        *("each loop work", "work ok any", "any true each", "any false each"),
        f"each done {wf.END}",
    )
    with trial:
        run = await wf.execute_workflow_async(made, {"numbers": trial.numbers}, {"work": _add_one})
    return trial.measure(run.output["results"])
