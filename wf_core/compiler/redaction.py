"""The parts of a payload that stay out of traces: those from or for `trace: false` fields."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Final

from wf_core.compiler.reads import ItemPath
from wf_core.models.bindings import InputBinding, OutputBinding, paths_read
from wf_core.models.steps import ForeachNode
from wf_core.validation.dataflow import FRAME_CONTEXT
from wf_core.values import encode
from wf_core.values.paths import Parts, parse_path
from wf_core.values.schemas import EVERY

# Paths into one value. The empty path hides all of it.
Hidden = tuple[Parts, ...]

_MIN_MASKED_LENGTH: Final = 3


def below(hidden: Iterable[Parts], path: Parts) -> Hidden:
    """What is hidden of the value at `path`."""
    return tuple(
        secret[len(path) :]
        for secret in hidden
        if all(a == b or EVERY in (a, b) for a, b in zip(secret, path, strict=False))
    )


def without(value: Any, hidden: Hidden) -> Any:
    """The value less its hidden parts. One that is hidden whole becomes None."""
    if not hidden:
        return value
    if () in hidden:
        return None
    if isinstance(value, list):
        return [without(member, below(hidden, (str(i),))) for i, member in enumerate(value)]
    if not isinstance(value, dict):
        return value
    inner = ((name, below(hidden, (name,))) for name in value)
    return {name: without(value[name], parts) for name, parts in inner if () not in parts}


def hidden_texts(value: Any, hidden: Hidden) -> list[str]:
    """How the value's hidden parts would read in a message. A very short one could be any word."""
    if not hidden:
        return []
    if isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        return [t for key, m in members for t in hidden_texts(m, below(hidden, (str(key),)))]
    if () not in hidden or value is None or isinstance(value, bool):
        return []
    spellings = (str(value), repr(str(value))[1:-1], encode(str(value)).decode()[1:-1])
    return [text for text in dict.fromkeys(spellings) if len(text) >= _MIN_MASKED_LENGTH]


def masked(message: str, texts: Iterable[str]) -> str:
    for text in sorted((text for text in texts if text in message), key=len, reverse=True):
        message = message.replace(text, "***")
    return message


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
