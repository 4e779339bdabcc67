"""A function's parameters, as the fields of one object."""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from pydantic import ConfigDict, Field, create_model
from pydantic.fields import FieldInfo

from wf_core.errors import InvalidWorkflowError
from wf_core.values import Json, foreign
from wf_core.values.annotations import (
    UNDEFINED_NAME,
    classes_in,
    metadata_in,
    name_of,
    read_signature,
    readable_hints,
)
from wf_core.values.hints import JSON_CLASSES, Hint
from wf_core.values.restoring import honouring_notes


def hints_of(function: Callable[..., Any], *, only_readable: bool = False) -> dict[str, Any]:
    """A hint that names something undefined is refused, or with `only_readable` taken as `Any`."""
    hinted = inspect.unwrap(function)
    while isinstance(hinted, functools.partial):
        hinted = inspect.unwrap(hinted.func)
    if not inspect.isroutine(hinted) and not inspect.isclass(hinted):
        hinted = type(hinted).__call__
    try:
        return typing.get_type_hints(hinted, include_extras=True)
    except UNDEFINED_NAME as error:
        if only_readable:
            return readable_hints(hinted, getattr(hinted, "__globals__", {}))
        raise InvalidWorkflowError(
            f"The type hints of {name_of(function)} cannot be read: {error}. "
            "Define or import that name at the top level of the module, before the function."
        ) from None


def yielded_by(function: Callable[..., Any], returned: Any) -> Any:
    """The hint of what a generator yields, given its return hint. None for any other function."""
    plain = inspect.unwrap(function)
    if not inspect.isgeneratorfunction(plain) and not inspect.isasyncgenfunction(plain):
        return None
    return next(iter(typing.get_args(returned)), Any) or Any


def as_iterable(returned: Any, yielded: Any) -> Any:
    """A generator's return hint as one that pydantic knows, for a document that calls it."""
    is_known = (typing.get_origin(returned) or returned) in (Iterable, Generator)
    return returned if is_known else types.GenericAlias(Iterable, yielded)


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters of a function that become fields.

    Those that a caller fills: not the ones that a partial has filled already.
    """
    filled = function.keywords if isinstance(function, functools.partial) else {}
    parameters = [p for p in read_signature(function).parameters.values() if p.name not in filled]
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InvalidWorkflowError(
                f"{name_of(function)} has the parameter {parameter}, which no field can fill. "
                "Give it only parameters that can be passed by name."
            )
    return parameters


class Parameters(Hint):
    """An object with a field for each parameter. Its model's attributes are `f0`, `f1`, …."""

    def __init__(self, parameters: Sequence[inspect.Parameter], hints: Json, owner: str) -> None:
        self.hints = {p.name: hints.get(p.name, Any) for p in parameters}
        self._parameters, self._owner = parameters, owner
        named = (cls for hint in self.hints.values() for cls in classes_in(hint))
        super().__init__(
            self._model(self.hints, any_class=any(map(foreign.is_foreign, named))), owner
        )
        self.schema["additionalProperties"] = False
        has_factory = any(isinstance(p.default, FieldInfo) for p in parameters)
        is_json = self.classes - {self.hint} <= JSON_CLASSES
        self.is_plain = is_json and not has_factory and not metadata_in(self.hint)

    def _exact_hint(self) -> Any:
        hints = {name: honouring_notes(hint) for name, hint in self.hints.items()}
        return self._model(hints, any_class=True)

    def _model(self, hints: Json, *, any_class: bool) -> Any:
        fields: Json = {
            f"f{position}": (
                typing.Annotated[hints[p.name], Field(alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for position, p in enumerate(self._parameters)
        }
        config = ConfigDict(defer_build=True, arbitrary_types_allowed=any_class)
        return create_model(self._owner, __config__=config, **fields)
