"""Prints the seconds that a new process takes to declare a DAG of workflow tasks of one kind."""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from airflow.sdk import DAG


def _yaml(name: str) -> str:
    """A document of 200 calls in a row."""
    steps = [f"step_{number}" for number in range(200)]
    text = f"name: {name}\nstate_schema:\n  type: object\n  properties:\n"
    text += "    count: {type: integer, default: 0}\nstart: step_0\nnodes:\n"
    for step in steps:
        text += f"  - id: {step}\n    type: node\n    node: work\n"
        text += "    input:\n      - {target: number, path: state.count}\n"
        text += "    output:\n      - {source: number, target: state.count}\n"
    text += "edges:\n"
    for step, following in zip(steps, [*steps[1:], "__end__"], strict=True):
        text += f"  - {{from: {step}, outcome: ok, to: {following}}}\n"
    return text


def _echo(payload: object, _ctx: object) -> object:
    return payload


async def _add_one(number: int) -> int:
    return number + 1


def _options(kind: str, folder: Path, work: Any) -> dict[str, Any]:
    import wf_core as wf

    if kind == "shared-yaml":
        return {"workflow": folder / "job.yaml", "handlers": {"work": _echo}}

    async def body(count: int) -> int:
        return await work(count)

    return {"workflow": wf.workflow(body)}


def declare(kind: str, tasks: int, folder: Path) -> None:
    import wf_core as wf
    from wf_airflow import WorkflowOperator

    work = wf.node(_add_one, name="work")
    with DAG("parsing"):
        for number in range(tasks):
            WorkflowOperator(task_id=f"task_{number}", **_options(kind, folder, work))


if __name__ == "__main__":
    kind, tasks = sys.argv[1], int(sys.argv[2])
    with tempfile.TemporaryDirectory(prefix="wf-bench-") as temporary:
        Path(temporary, "job.yaml").write_text(_yaml("job"))
        began = time.perf_counter()
        declare(kind, tasks, Path(temporary))
        print(time.perf_counter() - began)
