"""From a function's type hints to JSON Schemas, and from a payload back to its arguments."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import (
    ConfigDict,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.json_schema import JsonSchemaMode

from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers import name_of
from wf_core.paths import format_path
from wf_core.schemas import keyword
from wf_core.values import Json


def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    hinted = inspect.unwrap(function)
    while isinstance(hinted, functools.partial):
        hinted = inspect.unwrap(hinted.func)
    if not inspect.isroutine(hinted) and not inspect.isclass(hinted):
        hinted = type(hinted).__call__
    try:
        return typing.get_type_hints(hinted, include_extras=True)
    except NameError as error:
        raise InvalidWorkflowError(
            f"The type hints of {name_of(function)} cannot be read: {error}. "
            "Define or import that name at the top level of the module, before the function."
        ) from None


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those that a caller fills: not the ones that a partial has filled already."""
    filled = function.keywords if isinstance(function, functools.partial) else {}
    parameters = [
        p for p in inspect.signature(function).parameters.values() if p.name not in filled
    ]
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InvalidWorkflowError(
                f"{name_of(function)} has the parameter {parameter}, which no field can fill. "
                "Give it only parameters that can be passed by name."
            )
    return parameters


class Hint:
    """A type, as a JSON Schema and as a way to make it from JSON."""

    def __init__(self, hint: Any, owner: str, mode: JsonSchemaMode = "validation") -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(hint)
            self.schema: Json = self._adapter.json_schema(mode=mode)
        except PydanticUserError as error:
            cause = error.message.partition("\n")[0].partition(" Set `arbitrary")[0]
            raise InvalidWorkflowError(
                f"A type hint of {owner} has no JSON form: {cause} Use plain types, models or "
                "dataclasses, and pass clients through ctx.resources."
            ) from None

    @classmethod
    def of_fields(cls, parameters: Sequence[inspect.Parameter], hints: Json, owner: str) -> Hint:
        """An object with a field for each parameter. Its model's attributes are `f0`, `f1`, …."""
        fields: Json = {
            f"f{position}": (
                typing.Annotated[hints.get(p.name, Any), Field(alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for position, p in enumerate(parameters)
        }
        model = create_model(owner, __config__=ConfigDict(defer_build=True), **fields)
        hint = cls(model, owner)
        hint.schema["additionalProperties"] = False
        return hint

    @property
    def is_object(self) -> bool:
        return bool(keyword(self.schema, (), "type") == "object")

    def make(self, payload: Json) -> Any:
        try:
            return self._adapter.validate_python(payload)
        except ValidationError as error:
            fault = error.errors()[0]
            place = format_path(["payload", *map(str, fault["loc"])])
            raise RuleError(
                f"{place} does not fit the handler's type hint: {fault['msg']}."
            ) from None


def as_field(schema: Json, name: str) -> Json:
    """The schema of an object whose one field has this schema."""
    inner = {key: value for key, value in schema.items() if key != "$defs"}
    outer: Json = {"type": "object", "properties": {name: inner}, "required": [name]}
    return outer | ({"$defs": schema["$defs"]} if "$defs" in schema else {})
