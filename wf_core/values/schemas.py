"""Checking values against JSON Schema, and finding one's way inside a schema."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final, NoReturn

import jsonschema_rs

from wf_core.errors import RuleError
from wf_core.values import MISSING, Json, as_plain, look_up, shorten
from wf_core.values.notes import Noted
from wf_core.values.paths import Parts, format_path
from wf_core.values.references import BASE_URI, fragment_of, resolve, subschemas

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
