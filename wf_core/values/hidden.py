"""Hidden paths: the parts of a value that its schema marks `trace: false`, or as a password."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Final
from urllib.parse import quote, quote_plus

from wf_core.values import Json, encode
from wf_core.values.files import MARK
from wf_core.values.paths import Parts
from wf_core.values.schemas import EVERY, keyword, layers, with_fields_anchored

# Paths into one value. The empty path hides all of it.
Hidden = tuple[Parts, ...]

# At the end of a path, this says that the key before it is hidden, and not only its value.
KEY: Final = "\0key"

_Tree = dict[str, "_Tree"]
_WHOLE: Final = "\0whole"
_MIN_MASKED_LENGTH: Final = 3
# A value with more hidden paths than this is hidden whole.
_MAX_PATHS: Final = 20_000
# How pydantic shows a secret. That may stay.
_STARS: Final = "**********"


def hidden_by_schema(schema: Json) -> Hidden:
    """The paths marked `trace: false`, under any keyword that can apply a schema to them.

    Those of passwords count too, which is how pydantic describes a `SecretStr`.
    """
    encoded = encode(schema)
    if b'"trace":false' not in encoded and b'"password"' not in encoded:
        return ()
    return tuple(_hidden_under(with_fields_anchored(schema), (), {}))


def _hidden_under(
    schema: Json, pointer: Parts, known: dict[Parts, list[Parts] | None]
) -> list[Parts]:
    """`known` has None for a schema that is being searched, which recursion comes back to."""
    if pointer in known:
        found = known[pointer]
        return [()] * _has_hidden(schema, pointer) if found is None else found
    known[pointer] = None
    paths: dict[Parts, None] = {}
    if pointer and _is_marked(schema, pointer):
        paths[()] = None
    for keys, inner in () if paths else _applied(schema, pointer):
        paths.update(dict.fromkeys((*keys, *p) for p in _hidden_under(schema, inner, known)))
    known[pointer] = found = [()] if len(paths) > _MAX_PATHS else list(paths)
    return found


def _is_marked(schema: Json, pointer: Parts) -> bool:
    trace, form, is_write_only = (
        keyword(schema, pointer, name) for name in ("trace", "format", "writeOnly")
    )
    return trace is False or (form == "password" and is_write_only is True)


def _has_hidden(schema: Json, pointer: Parts) -> bool:
    reached = {pointer}
    for at in (pending := [pointer]):
        if _is_marked(schema, at):
            return True
        new = {inner for _, inner in _applied(schema, at)} - reached
        reached |= new
        pending += new
    return False


def _applied(schema: Json, pointer: Parts) -> Iterator[tuple[Parts, Parts]]:
    """Each schema that this one applies to the value or a member, with the path to that."""
    for at, layer in layers(schema, pointer):
        for word, given in layer.items():
            if word in ("properties", "patternProperties") and isinstance(given, dict):
                for name in given:
                    yield (name if word == "properties" else EVERY,), (*at, word, name)
            elif word in ("allOf", "anyOf", "oneOf") and isinstance(given, list):
                yield from (((), (*at, word, str(n))) for n in range(len(given)))
            elif word in ("prefixItems", "items") and isinstance(given, list):
                yield from (((str(n),), (*at, word, str(n))) for n in range(len(given)))
            elif word in ("items", "additionalProperties", "then", "else"):
                yield () if word in ("then", "else") else (EVERY,), (*at, word)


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
    if is_whole and isinstance(value, dict) and MARK in value:  # Many files share a type or a size.
        for name in (MARK, "url", "path", "name"):
            yield from spellings_of(value.get(name))
    elif isinstance(value, dict | list):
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


_PASSWORD_IN_URL: Final = re.compile(r"(?<=://)[^/?#:@\s'\"]{0,200}:[^/?#\s'\"]{1,500}(?=@)")
_PARAMETER: Final = re.compile(r"(?<=[?&#])([\w.-]{1,60})=[^&#\s'\"]+")
_SECRET_NAME: Final = re.compile(
    r"key|token|secret|passw|signature|credential|session|cookie|authorization|^(sig|auth)$", re.I
)


def is_credential(name: str) -> bool:
    """For the name of a header or a query's parameter. `x-ratelimit-limit-tokens` is none."""
    return bool(_SECRET_NAME.search(name)) and "ratelimit" not in name.lower()


def credentials_in(text: str) -> list[str]:
    """The parts of a text's URLs that hold credentials: `user:password`, or `name=value`."""
    parameters = (found[0] for found in _PARAMETER.finditer(text) if is_credential(found[1]))
    return [*_PASSWORD_IN_URL.findall(text), *parameters]
