"""A workflow as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import chain
from typing import Any, Final

from wf_core.handlers.discovery import functions_in
from wf_core.models.steps import ForeachNode, InterruptNode, Node, NodeUse, SubgraphNode
from wf_core.models.workflow import END, Workflow
from wf_core.values.annotations import name_of

_SHAPES: Final = {
    "condition": "{%s}",
    "foreach": "{{%s}}",
    "interrupt": "[/%s/]",
    "subgraph": "[[%s]]",
    "end": "([%s])",
    "wait": "(%s)",
}


def flowchart(workflow: Workflow) -> str:
    """Draw a workflow in Mermaid's syntax.

    Steps go by number, as an id may be anything, even a keyword of Mermaid's.
    """
    if workflow._origin.body is not None:
        return _flowchart_of_body(workflow._origin.body)
    names = {step.id: f"s{number}" for number, step in enumerate(workflow.nodes)} | {END: "done"}
    lines = ["flowchart TD", f"  start(( )) --> {names[workflow.start]}"]
    for step in workflow.nodes:
        detail = _detail_of(step)
        label = _text(step.id) + (f"<br>{_text(detail)}" if detail not in ("", step.id) else "")
        lines.append(f"  {names[step.id]}" + _SHAPES.get(step.type, "[%s]") % f'"{label}"')
    if any(edge.to == END for edge in workflow.edges):
        lines.append('  done(["end"])')
    lines += [f'  {names[e.from_]} -->|"{_text(e.outcome)}"| {names[e.to]}' for e in workflow.edges]
    return "\n".join(lines)


def _flowchart_of_body(body: Callable[..., Any]) -> str:
    """A body's order is known only from a run, so this shows which function uses which."""
    used_by = functions_in(body)
    functions = dict.fromkeys([body, *chain.from_iterable(used_by.values())])
    names = {function: f"s{number}" for number, function in enumerate(functions)}
    lines = ["flowchart TD", "  start(( )) --> s0"]
    for function, name in names.items():
        shape = "[[%s]]" if function in used_by else "[%s]"
        lines.append(f"  {name}" + shape % f'"{_text(name_of(function))}"')
    for function, used in used_by.items():
        lines += (f"  {names[function]} --> {names[each]}" for each in used)
    return "\n".join(lines)


def _text(words: str) -> str:
    return re.sub(r"[^\w .,-]", lambda match: f"#{ord(match[0])};", words)


def _detail_of(step: Node) -> str:
    match step:
        case NodeUse():
            return step.node
        case ForeachNode():
            return f"{step.concurrent.max_active} at a time" if step.concurrent else "serial"
        case InterruptNode():
            return step.kind
        case SubgraphNode():
            return step.workflow.name
        case _:
            return ""
