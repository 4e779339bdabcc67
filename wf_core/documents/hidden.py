"""Follows hidden values through a document: into payloads, outputs and the state's fields."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Final

from wf_core.documents.reads import ItemPath
from wf_core.documents.validation import FRAME_CONTEXT, Analysis
from wf_core.models import steps
from wf_core.models.bindings import InputBinding, OutputBinding, paths_read
from wf_core.models.steps import ForeachNode
from wf_core.values.hidden import Hidden, below
from wf_core.values.paths import Parts, parse_path
from wf_core.values.schemas import EVERY

# A cycle can wrap a value again and again. From this depth on, all that is deeper is hidden.
_MAX_DEPTH: Final = 8

# Gives what is hidden of a subgraph's output, from its name and what is hidden of its input.
SubgraphOutput = Callable[[str, Hidden], Hidden]


def spread(hidden: Hidden, analysis: Analysis, subgraph_output: SubgraphOutput) -> Hidden:
    """The hidden paths of the state, with those that assigns, subgraphs and failures fill."""
    while True:
        count = len(hidden)
        for step in analysis.graph.steps.values():
            for path in _filled_by(step, hidden, analysis, subgraph_output):
                path = path[:_MAX_DEPTH]
                if not _is_covered(path, hidden):
                    hidden = (*hidden, path)
        if len(hidden) == count:
            return hidden


def _is_covered(path: Parts, hidden: Hidden) -> bool:
    return any(
        len(secret) <= len(path)
        and all(a in (b, EVERY) for a, b in zip(secret, path, strict=False))
        for secret in hidden
    )


def _filled_by(
    step: steps.Node, hidden: Hidden, analysis: Analysis, subgraph_output: SubgraphOutput
) -> Iterator[Parts]:
    if isinstance(step, steps.ForeachNode) and step.item_error.collect_to:
        listed = hidden_at(step.over, hidden, analysis.regions.loops_around(step.id))
        target = parse_path(step.item_error.collect_to)[1:]
        yield from ((*target, EVERY, "item", *path) for path in below(listed, (EVERY,)))
    elif isinstance(step, steps.AssignNode | steps.SubgraphNode):
        passed = hidden_in_payload(step.input, hidden, analysis.regions.loops_around(step.id))
        if isinstance(step, steps.SubgraphNode):
            passed = subgraph_output(step.workflow.name, passed)
        yield from _written(step.output, passed)


def _written(bindings: Sequence[OutputBinding], hidden_output: Hidden) -> Iterator[Parts]:
    for binding in bindings:
        target = parse_path(binding.target)[1:]
        for path in below(hidden_output, parse_path(binding.source)):
            yield (*target, *path)
            # A reducer may add the value to a list, or a list's elements at other indices.
            yield (*target, EVERY, *path)
            if path and path[0].isdecimal():
                yield (*target, EVERY, *path[1:])


def hidden_at(path: str, state: Hidden, loops: Sequence[ForeachNode]) -> Hidden:
    """What is hidden of the value at a path. The input seeds the state, so it is treated alike."""
    root, *keys = parse_path(path)
    if root != "context":
        return below(state, tuple(keys))
    if keys[0] in FRAME_CONTEXT or (inner := ItemPath.parse(keys, loops)).member == "index":
        return ()
    listed = hidden_at(loops[inner.hops].over, state, loops[inner.hops + 1 :])
    return below(listed, (EVERY, *inner.rest))


def hidden_in_payload(
    bindings: Sequence[InputBinding], state: Hidden, loops: Sequence[ForeachNode]
) -> Hidden:
    return tuple(
        (*parse_path(binding.target), *keys, *secret)
        for binding in bindings
        for keys, path in paths_read(binding)
        for secret in hidden_at(path, state, loops)
    )


def hidden_in_output(bindings: Sequence[OutputBinding], state: Hidden) -> Hidden:
    return tuple(
        (*parse_path(binding.source), *secret)
        for binding in bindings
        for secret in hidden_at(binding.target, state, ())
    )
