"""What all parts of a document share: how fields, names, paths and values are read."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from wf_core.errors import RuleError, suggest
from wf_core.values.conversion import to_json
from wf_core.values.paths import format_path, parse_path


class DocumentModel(BaseModel):
    """Takes `null` for an absent field, and answers an unknown field with the nearest right one."""

    model_config = ConfigDict(
        extra="forbid", populate_by_name=True, serialize_by_alias=True, allow_inf_nan=False
    )

    @model_validator(mode="wrap")
    @classmethod
    def _read_fields(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict):
            return handler(data)
        required = _fields_of(cls)
        given = {
            name: value
            for name, value in data.items()
            if name in required and (value is not None or required[name])
        }
        faults = [
            _fault("unknown_field", (str(name),), _unknown(str(name), cls), value)
            for name, value in data.items()
            if name not in required
        ]
        if not faults:
            return handler(given)
        try:
            handler(given)
        except ValidationError as error:
            faults += [_fault(e["type"], e["loc"], e["msg"], e["input"]) for e in error.errors()]
        raise ValidationError.from_exception_data(cls.__name__, faults)


@functools.cache
def _fields_of(model: type[BaseModel]) -> dict[str, bool]:
    """Each spelling of each field, and whether the field is required."""
    return {
        spelling: field.is_required()
        for name, field in model.model_fields.items()
        for spelling in (field.alias or name, name)
    }


def _unknown(name: str, model: type[BaseModel]) -> str:
    known = (field.alias or key for key, field in model.model_fields.items())
    return f'there is no field "{name}". {suggest(name, known)}'


def _fault(kind: str, at: tuple[int | str, ...], text: str, value: Any) -> InitErrorDetails:
    error = PydanticCustomError(kind, "{text}", {"text": text})
    return InitErrorDetails(type=error, loc=at, input=value)


class StructuralPath(DocumentModel):
    """A path given as its root and its keys."""

    root: str
    parts: list[str] = []


def _dotted(value: Any, *, local: bool) -> Any:
    if isinstance(value, dict):
        path = StructuralPath.model_validate(value)
        if (path.root == "local") != local:
            wanted = '"local"' if local else '"input", "state" or "context"'
            raise ValueError(f'this path needs the root {wanted}, not "{path.root}".')
        value = format_path(path.parts if local else [path.root, *path.parts])
    if isinstance(value, str):
        parse_path(value)
    return value


def json_form(value: Any) -> Any:
    try:
        return to_json(value, "the value")
    except RuleError as error:
        raise ValueError(str(error)) from None


Value = Annotated[Any, BeforeValidator(json_form)]
GraphPath = Annotated[
    str,
    BeforeValidator(
        lambda value: _dotted(value, local=False), json_schema_input_type=str | StructuralPath
    ),
]
LocalPath = Annotated[
    str,
    BeforeValidator(
        lambda value: _dotted(value, local=True), json_schema_input_type=str | StructuralPath
    ),
]
