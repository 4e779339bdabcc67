"""Following `$ref` inside one JSON Schema: by pointer, by anchor, or by a part's own `$id`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final
from urllib.parse import quote, unquote, urldefrag, urljoin

from wf_core.values import MISSING, Json, copy_json, look_up
from wf_core.values.paths import Parts

# The address of a schema that gives itself none. Nothing is ever fetched from it.
BASE_URI: Final = "file:///wf/schema"

_NAMED_SCHEMAS: Final = frozenset(
    {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
)
_DATA: Final = frozenset({"default", "const", "enum", "examples", "reducer"})


def fragment_of(pointer: Parts) -> str:
    escaped = (quote(key.replace("~", "~0").replace("/", "~1"), safe="$") for key in pointer)
    return "#" + "".join(f"/{key}" for key in escaped)


def _pointer_of(fragment: str) -> Parts:
    keys = unquote(fragment).split("/")[1:]
    return tuple(key.replace("~1", "/").replace("~0", "~") for key in keys)


def subschemas(document: Json, pointer: Parts = ()) -> Iterator[tuple[Parts, Json]]:
    """The schema at `pointer` and each one inside it, outermost first."""
    pending: list[tuple[Parts, Any]] = [(pointer, look_up(document, pointer))]
    for at, value in pending:
        if isinstance(value, list):
            pending += [((*at, str(index)), member) for index, member in enumerate(value)]
        elif isinstance(value, dict):
            yield at, value
            for word, member in value.items():
                if word in _NAMED_SCHEMAS and isinstance(member, dict):
                    pending += [((*at, word, name), inner) for name, inner in member.items()]
                elif word not in _DATA and isinstance(member, dict | list):
                    pending.append(((*at, word), member))


def resolve(document: Json, pointer: Parts, reference: str) -> Parts | None:
    """Where a reference in the schema at `pointer` leads. None if that is not in the document."""
    root, base = _resource_around(document, pointer)
    address, fragment = urldefrag(reference)
    if address:
        wanted = urljoin(base, address)
        pointers = (at for at, schema in subschemas(document) if not at or _id_of(schema))
        found = next((p for p in pointers if _resource_around(document, p) == (p, wanted)), None)
        if found is None:
            return None
        root = found
    if not fragment or fragment.startswith("/"):
        target = (*root, *_pointer_of(fragment))
        return None if look_up(document, target) is MISSING else target
    for at, schema in subschemas(document, root):
        is_named = fragment in (schema.get("$anchor"), schema.get("$dynamicAnchor"))
        if is_named or _id_of(schema) == f"#{fragment}":
            return at
    return None


def _id_of(schema: Any) -> str:
    """A schema's own `$id`.

    Draft 4 spells it `id`.
    """
    given = schema.get("$id", schema.get("id")) if isinstance(schema, dict) else None
    return given if isinstance(given, str) else ""


def _resource_around(document: Json, pointer: Parts) -> tuple[Parts, str]:
    """The nearest schema that has an address of its own, and that address."""
    root: Parts = ()
    base, schema = BASE_URI, document
    for depth in range(len(pointer) + 1):
        address = urldefrag(_id_of(schema)).url
        if address:
            root, base = pointer[:depth], urljoin(base, address)
        schema = look_up(schema, pointer[depth : depth + 1])
    return root, base


def with_fields_anchored(document: Json) -> Json:
    """A copy in which a field that was a schema of its own still finds its own `$defs`."""
    document = dict(copy_json(document))
    for at, schema in subschemas(document):
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#/"):
            continue
        if resolve(document, at, reference) is not None:
            continue
        inner = _pointer_of(reference[1:])
        for depth in range(len(at), 0, -1):
            if look_up(document, target := (*at[:depth], *inner)) is not MISSING:
                schema["$ref"] = fragment_of(target)
                break
    return document
