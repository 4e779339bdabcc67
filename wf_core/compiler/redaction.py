"""The parts of a payload that stay out of traces: those from or for `trace: false` fields."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final
from urllib.parse import quote, quote_plus

from wf_core.compiler.reads import ItemPath
from wf_core.models.bindings import InputBinding, OutputBinding, paths_read
from wf_core.models.schemas import SchemaRef
from wf_core.models.steps import ForeachNode
from wf_core.state.fields import StateFields
from wf_core.validation.dataflow import FRAME_CONTEXT
from wf_core.values import Json, encode
from wf_core.values.paths import Parts, parse_path
from wf_core.values.schemas import EVERY

# Paths into one value. The empty path hides all of it.
Hidden = tuple[Parts, ...]

# At the end of a path, this says that the key before it is hidden, and not only its value.
KEY: Final = "\0key"

_Tree = dict[str, "_Tree"]
_WHOLE: Final = "\0whole"
_MIN_MASKED_LENGTH: Final = 3
# How pydantic shows a secret. That may stay.
_STARS: Final = "**********"


def hidden_by_schema(schema: Json) -> Hidden:
    encoded = encode(schema)
    if b'"trace":false' not in encoded and b'"password"' not in encoded:
        return ()
    return tuple(StateFields(SchemaRef.model_validate(schema)).hidden())


def below(hidden: Iterable[Parts], path: Parts) -> Hidden:
    """What is hidden of the value at `path`."""
    return tuple(
        secret[len(path) :]
        for secret in hidden
        if all(a == b or EVERY in (a, b) for a, b in zip(secret, path, strict=False))
    )


def without(value: Any, hidden: Hidden) -> Any:
    """The value less its hidden parts. One that is hidden whole becomes None."""
    return _without(value, [_tree_of(hidden)]) if hidden else value


def _without(value: Any, trees: list[_Tree]) -> Any:
    if not trees:
        return value
    if _hides(trees, value):
        return None
    if isinstance(value, list):
        return [_without(member, _at(trees, str(i))) for i, member in enumerate(value)]
    if not isinstance(value, dict):
        return value
    inner = ((name, _at(trees, name)) for name in value)
    return {name: _without(value[name], at) for name, at in inner if not _hides(at, value[name])}


def hidden_texts(value: Any, hidden: Hidden) -> list[str]:
    """How the value's hidden parts would read in a message."""
    return list(_texts(value, [_tree_of(hidden)])) if hidden else []


def _texts(value: Any, trees: list[_Tree]) -> Iterator[str]:
    is_whole = any(_WHOLE in tree for tree in trees)
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if inner := trees if is_whole else _at(trees, str(key)):
                yield from spellings_of(key) if any(KEY in tree for tree in inner) else ()
                yield from _texts(member, inner)
    elif is_whole and value != _STARS:
        yield from spellings_of(value)


def spellings_of(value: object) -> list[str]:
    """A value as it is, in quotes and in a URL. A very short one could be any word."""
    if value is None or isinstance(value, bool) or len(text := str(value)) < _MIN_MASKED_LENGTH:
        return []
    if text.isascii() and text.isalnum():
        return [text]
    quoted = _in_quotes(text)
    # An error may print JSON, or another error, in quotes once more.
    twice = (again for each in quoted - {text} for again in _in_quotes(each))
    data = text.encode(errors="replace")
    return list({text, *quoted, *twice, quote(data), quote_plus(data)})


def _in_quotes(text: str) -> set[str]:
    """Python escapes a `'` only in text that has a `"` too."""
    as_json = (json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False))
    as_bytes = repr(text.encode(errors="replace"))[2:-1]
    return {repr(text)[1:-1], repr(f'{text}"')[1:-2], as_bytes, *as_json}


def _tree_of(hidden: Hidden) -> _Tree:
    """With a tree, the work does not grow with the number of paths times that of members."""
    root: _Tree = {}
    for path in hidden:
        tree = root
        for part in path:
            tree = tree.setdefault(part, {})
        if path[-1:] != (KEY,):
            tree[_WHOLE] = {}
    return root


def _at(trees: list[_Tree], key: str) -> list[_Tree]:
    return [tree[part] for tree in trees for part in (key, EVERY) if part in tree]


def _hides(trees: list[_Tree], value: Any) -> bool:
    """Text where an object should be may be that object's JSON, with its hidden fields."""
    if trees and isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        return True
    return any(KEY in tree or (_WHOLE in tree and value != _STARS) for tree in trees)


def masked(message: str, texts: Iterable[str]) -> str:
    for text in sorted({text for text in texts if text in message}, key=lambda t: (-len(t), t)):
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
