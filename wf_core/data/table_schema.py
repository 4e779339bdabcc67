"""The columns of a file, as the return hint of a loop's body gives them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Final

from pydantic_core import core_schema

from wf_core.values import Json
from wf_core.values.hints import Hint, SchemaWriter

_MAX_DIGITS: Final = 38
_DEFAULT_PLACES: Final = 18
_TEXT_FORMATS: Final = ("date-time", "naive", "date", "time", "duration", "binary", "decimal")
_SCALARS: Final = {bool: "boolean", int: "integer", float: "number", str: "string"}


@dataclass(frozen=True)
class ColumnType:
    """`kind` is a JSON Schema type or format, "map", or "json" for a value of no one type.

    `fields` are those of an object. An array and a map have the one field "item".
    """

    kind: str
    fields: dict[str, ColumnType] = field(default_factory=dict)
    places: int = _DEFAULT_PLACES


def type_of(hint: Hint | None) -> ColumnType:
    if hint is None:
        return ColumnType("json")
    schema = hint.schema_by(_ExactSchemaWriter)
    return _type_of(schema, schema.get("$defs", {}), ())


class _ExactSchemaWriter(SchemaWriter):
    """Marks the types that JSON has as mere text."""

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> Json:
        places = min(schema.get("decimal_places", _DEFAULT_PLACES), _MAX_DIGITS)
        return {"type": "string", "format": "decimal", "places": places}

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> Json:
        is_naive = schema.get("tz_constraint") == "naive"
        return {"type": "string", "format": "naive" if is_naive else "date-time"}

    def bytes_schema(self, schema: core_schema.BytesSchema) -> Json:
        return {"type": "string", "format": "binary"}


def _type_of(schema: Json | bool, definitions: Json, around: tuple[str, ...]) -> ColumnType:
    if isinstance(schema, bool):
        return ColumnType("json")
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        # A model that holds itself has no fixed columns.
        inner = True if name in around else definitions[name]
        return _type_of(inner, definitions, (*around, name))
    if "anyOf" in schema:
        choices = (choice for choice in schema["anyOf"] if choice.get("type") != "null")
        return _common_type([_type_of(choice, definitions, around) for choice in choices])
    if "enum" in schema:
        kinds = (_SCALARS.get(type(value), "json") for value in schema["enum"] if value is not None)
        return _common_type(list(map(ColumnType, kinds)))
    kind, others = schema.get("type", "json"), schema.get("additionalProperties")
    if kind == "object" and schema.get("properties") and not others:
        named = schema["properties"].items()
        return ColumnType(kind, {name: _type_of(each, definitions, around) for name, each in named})
    if kind == "object" and isinstance(others, dict) and "properties" not in schema:
        return ColumnType("map", {"item": _type_of(others, definitions, around)})
    if kind == "array" and schema.get("items") and "prefixItems" not in schema:
        return ColumnType(kind, {"item": _type_of(schema["items"], definitions, around)})
    if kind == "string" and schema.get("format") in _TEXT_FORMATS:
        return ColumnType(schema["format"], places=schema.get("places", _DEFAULT_PLACES))
    return ColumnType(kind if kind in _SCALARS.values() else "json")


def _common_type(types: list[ColumnType]) -> ColumnType:
    if {each.kind for each in types} == {"integer", "number"}:
        return ColumnType("number")
    return types[0] if types and all(each == types[0] for each in types) else ColumnType("json")
