"""Prints a workflow of version 0.1's builder as a document. Run it while that version is installed.

    python save_built_workflow.py my_dag.py orders > orders.json

It refuses a workflow whose document would give other results.
"""

from __future__ import annotations

import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from wf_core import Workflow
from wf_core.values.notes import notes_in

# A handler's hint makes these again from their JSON.
KEPT = {"date", "datetime", "time", "timedelta", "enum", "tuple", "set", "frozenset", "pairs"}


def losses_in(workflow: Workflow) -> Iterator[str]:
    for step in (*workflow.nodes, *workflow.output):
        lost = {note["is"] for _, note in notes_in(plain(step))} - KEPT
        if lost:
            where = f'the step "{step.id}"' if hasattr(step, "id") else "the output"
            yield f"{where} has a fixed value that JSON cannot hold ({', '.join(sorted(lost))})"
    origin: Any = workflow._origin
    answers = {f'the answer to "{step}"': hint for step, hint in origin.answers.items()}
    for name, hint in {"the input": origin.input, **answers}.items():
        if has_validator(hint.hint):
            yield f"{name} has a validator, which a document cannot run"


def plain(part: Any) -> Any:
    """A part of a document as dicts and lists, with its fixed values as they are."""
    if hasattr(part, "model_fields_set"):
        return [plain(value) for value in vars(part).values()]
    if type(part) in (list, dict):
        return [plain(each) for each in (part.values() if type(part) is dict else part)]
    return part


def has_validator(hint: Any) -> bool:
    adapter = TypeAdapter(list[hint], config={"arbitrary_types_allowed": True})
    return any(
        f"'function-{mode}'" in str(adapter.core_schema)
        for mode in ("before", "after", "wrap", "plain")
    )


if __name__ == "__main__":
    file, name = sys.argv[1:]
    sys.path.insert(0, str(Path(file).resolve().parent))
    found = runpy.run_path(file)[name]
    workflow = getattr(found, "workflow", found)
    if losses := list(losses_in(workflow)):
        sys.exit(
            f"{name} cannot be saved: {'; '.join(losses)}. Let its runs end before you upgrade, "
            "and rewrite it as an `async def`."
        )
    print(workflow.model_dump_json(indent=2))
