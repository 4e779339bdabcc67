"""JSON Schemas in a document, and the state's schema with its extra keywords."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from wf_core.models.base import DocumentModel, json_form
from wf_core.models.reducers import ReducerRef
from wf_core.values import Json
from wf_core.values.names import Name
from wf_core.values.paths import parse_path


class SchemaRef(BaseModel):
    """A JSON Schema. Keywords beyond those listed here pass through."""

    model_config = ConfigDict(extra="allow")

    type: str | list[str] | None = None
    properties: dict[str, Any] | None = None
    required: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_json(cls, data: Any) -> Any:
        return json_form(data)

    @model_serializer(mode="wrap")
    def _without_absent(self, handler: SerializerFunctionWrapHandler) -> Json:
        """`"default": null` and `"const": null` mean something; any other null is absent."""
        return {
            keyword: value
            for keyword, value in handler(self).items()
            if value is not None or keyword in ("default", "const")
        }


class LoopScope(DocumentModel):
    """Keeps a field until the item of the named foreach returns."""

    foreach: Name


class FieldRules(BaseModel):
    """The keywords that a state field may carry beside JSON Schema's."""

    reducer: ReducerRef | Name | None = None
    trace: bool | None = None
    scope: Literal["item"] | LoopScope | None = None


class StateField(SchemaRef, FieldRules):
    """One field of the state, for `StateSchema.from_field_map`."""


class StateSchema(SchemaRef):
    """The state's JSON Schema, whose fields may carry `reducer`, `trace` and `scope`."""

    @classmethod
    def from_field_map(cls, fields: Mapping[str, StateField]) -> Self:
        """Build the schema from fields by path. A dotted path declares a nested field."""
        root: Json = {"type": "object", "properties": {}}
        for path, field in fields.items():
            schema = root
            for part in parse_path(path):
                schema.setdefault("type", "object")
                schema = schema.setdefault("properties", {}).setdefault(part, {})
            schema.update(field.model_dump(mode="json"))
        return cls.model_validate(root)
