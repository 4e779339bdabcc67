"""Checking values against JSON Schema, and finding one's way inside a schema."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final, NoReturn
from urllib.parse import quote, unquote, urldefrag, urljoin

import jsonschema_rs

from wf_core.errors import RuleError
from wf_core.values import MISSING, Json, as_plain, copy_json, kind_of, look_up, shorten
from wf_core.values.notes import Noted
from wf_core.values.paths import Parts, format_path

# In a path through a schema: every element of a list, or every undeclared key of an object.
EVERY: Final = "\0*"

_MAX_REFS: Final = 32


class Schema:
    """A compiled schema, or the part of one that `pointer` leads to.

    `hidden` has the paths in a value that messages must not show. Many parts of one document
    should share its `registry`.
    """

    __slots__ = ("_hidden", "_validator")

    def __init__(
        self,
        document: Json,
        pointer: Parts = (),
        hidden: tuple[Parts, ...] = (),
        registry: jsonschema_rs.Registry | None = None,
    ) -> None:
        self._hidden = hidden
        if pointer:
            # The part is used where it is, so it has the whole schema's dialect and addresses.
            registry = registry or registry_of(document)
            document = {"$ref": BASE_URI + fragment_of(pointer)}
        self._validator = jsonschema_rs.validator_for(
            document, registry=registry, offline=True, mask="the value" if hidden else None
        )

    def errors(self, value: Any) -> Iterator[jsonschema_rs.ValidationError]:
        return self._validator.iter_errors(value)

    def check(self, value: Any, name: str) -> None:
        """Refuse a value that does not fit. `name` starts the path in the message."""
        if Noted.any_exists:
            value = as_plain(value)
        if self._validator.is_valid(value):
            return
        raise refusal_of(next(self._validator.iter_errors(value)), name, self._hidden)


@dataclass(frozen=True, slots=True)
class Contract:
    """An object that passes into or out of a step. An open one has no schema to check.

    `is_left_to_hint` says of a value that a type hint will judge it, whatever the schema says.
    """

    name: str
    schema: Schema | None
    is_left_to_hint: Callable[[Json], bool] | None = None

    @classmethod
    def of(
        cls,
        name: str,
        schema: Json,
        hidden: tuple[Parts, ...],
        judge: Callable[[Json], bool] | None,
    ) -> Contract:
        is_open = schema in ({}, {"type": "object"})
        return cls(name, None if is_open else Schema(schema, (), hidden), judge)

    def check(self, value: Any) -> None:
        if not isinstance(value, dict):
            raise RuleError(f"{self.name} is {kind_of(value)}. It must be an object with fields.")
        if self.schema is None:
            return
        try:
            self.schema.check(value, self.name)
        except RuleError:
            if self.is_left_to_hint is None or not self.is_left_to_hint(value):
                raise


def refusal_of(
    error: jsonschema_rs.ValidationError, name: str, hidden: tuple[Parts, ...] = ()
) -> RuleError:
    inner = [str(part) for part in error.instance_path]
    for secret in hidden:  # The keys inside a hidden value may be secret too.
        if all(key in (found, EVERY) for key, found in zip(secret, inner, strict=False)):
            del inner[len(secret) :]
    where = f"{name}.{format_path(inner)}" if inner else name
    cause = error.message
    if len(cause) > 400:
        # The message opens with the whole value, and only its end says what is wrong.
        cause = f"{shorten(cause, 200)}{cause[-200:]}"
    return RuleError(f"{where} does not fit its schema: {cause}. Fix the value or the schema.")


def registry_of(document: Json) -> jsonschema_rs.Registry:
    return jsonschema_rs.Registry([(BASE_URI, document)], retriever=_refuse_to_fetch)


def _refuse_to_fetch(uri: str) -> NoReturn:
    raise ValueError(f"{uri} is remote, and is never fetched")


def fault_in(document: Json) -> str | None:
    """Why a schema cannot be used, if it cannot."""
    for pointer, schema in subschemas(document):
        reference = schema.get("$ref")
        if not isinstance(reference, str) or reference.startswith("#"):
            continue
        if resolve(document, pointer, reference) is None:
            return f'$ref "{reference}" is remote, and is never fetched. Copy it into $defs.'
    try:
        Schema(document)
    except ValueError as error:
        where = format_path(map(str, getattr(error, "instance_path", ())))
        cause = shorten(str(error).partition("\n")[0], 300)
        return f"this is not valid JSON Schema at {where}: {cause}. Fix that keyword."
    return None


def layers(document: Json, pointer: Parts) -> list[tuple[Parts, Json]]:
    """The schema at `pointer`, then each that it refers to, with their pointers."""
    found: list[tuple[Parts, Json]] = []
    while len(found) < _MAX_REFS and isinstance(schema := look_up(document, pointer), dict):
        found.append((pointer, schema))
        reference = schema.get("$ref")
        target = resolve(document, pointer, reference) if isinstance(reference, str) else None
        if target is None:
            break
        pointer = target
    return found


def keyword(document: Json, pointer: Parts, name: str) -> Any:
    """A keyword of the schema at `pointer`, following references, or `MISSING`."""
    return next((s[name] for _, s in layers(document, pointer) if name in s), MISSING)


def members(document: Json, pointer: Parts = ()) -> dict[str, Parts]:
    """The pointer of each declared property, and under `EVERY` that of the other members."""
    found: dict[str, Parts] = {}
    for at, schema in reversed(layers(document, pointer)):
        properties = schema.get("properties")
        if isinstance(properties, dict):
            found |= {name: (*at, "properties", name) for name in properties}
        for rest in ("additionalProperties", "items"):
            if isinstance(schema.get(rest), dict | bool):
                found[EVERY] = (*at, rest)
    return found


def declared_fields(document: Json) -> list[str] | None:
    """The fields of an object's schema, or None where it leaves room for others."""
    fields = members(document)
    rest = look_up(document, fields.pop(EVERY)) if EVERY in fields else MISSING
    composed = any(word in document for word in ("allOf", "anyOf", "oneOf", "patternProperties"))
    if composed or (rest is not False and (rest is not MISSING or not fields)):
        return None
    return list(fields)


def allows(document: Json, pointer: Parts, kind: str) -> bool:
    """Whether the `type` at `pointer` admits this kind of value."""
    types = keyword(document, pointer, "type")
    return types is MISSING or kind in (types if isinstance(types, list) else [types])


# Following `$ref` inside one JSON Schema: by pointer, by anchor, or by a part's own `$id`.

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


def as_field(schema: Json, name: str) -> Json:
    """The schema of an object whose one field has this schema."""
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    outer: Json = {"type": "object", "properties": {name: inner}, "required": [name]}
    return outer | ({"$defs": schema["$defs"]} if "$defs" in schema else {})
