"""A workflow as a Mermaid flowchart."""

from __future__ import annotations

import re
from typing import Final

from wf_core.models.workflow import END, Workflow
from wf_core.storage.summary import detail_of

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
    names = {step.id: f"s{number}" for number, step in enumerate(workflow.nodes)} | {END: "done"}
    lines = ["flowchart TD", f"  start(( )) --> {names[workflow.start]}"]
    for step in workflow.nodes:
        detail = detail_of(step)
        label = _text(step.id) + (f"<br>{_text(detail)}" if detail not in ("", step.id) else "")
        lines.append(f"  {names[step.id]}" + _SHAPES.get(step.type, "[%s]") % f'"{label}"')
    if any(edge.to == END for edge in workflow.edges):
        lines.append('  done(["end"])')
    lines += [f'  {names[e.from_]} -->|"{_text(e.outcome)}"| {names[e.to]}' for e in workflow.edges]
    return "\n".join(lines)


def _text(words: str) -> str:
    return re.sub(r"[^\w .,-]", lambda match: f"#{ord(match[0])};", words)
