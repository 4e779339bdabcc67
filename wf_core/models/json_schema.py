"""The JSON Schema of the document, generated from its models."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from wf_core.models.schemas import StateField
from wf_core.models.workflow import Workflow
from wf_core.values import Json


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def document_schema() -> Json:
    schema = Workflow.model_json_schema(schema_generator=_ForEditors)
    field = StateField.model_json_schema(schema_generator=_ForEditors)
    schema["$defs"] |= {**field.pop("$defs"), "StateField": field}
    # The models take a state's fields as plain JSON, but an editor should offer their keywords.
    fields = {
        "additionalProperties": {"anyOf": [{"$ref": "#/$defs/StateField"}, {"type": "boolean"}]}
    }
    for name in ("StateSchema", "StateField"):
        schema["$defs"][name]["properties"]["properties"] = {"type": "object", **fields}
    for definition in schema["$defs"].values():
        if "const" in definition.get("properties", {}).get("type", {}):
            definition["required"].append("type")
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": _ForEditors.schema_dialect, **schema}
