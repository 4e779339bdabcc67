"""What an agent's call is known by: what it sends, without what pydantic-ai makes up for it."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any, Final

from pydantic import Secret, SecretBytes, SecretStr
from pydantic_ai import ModelRequest, ModelResponse, RunContext, ToolDefinition
from pydantic_core import to_jsonable_python

from wf_core.values import Json, encode_sorted
from wf_core.values.files import FileValue, by_content

# These differ from one replay to the next, or only say how a request went.
_MADE_UP: Final = frozenset(
    {
        "timestamp",
        "request_timestamp",
        "duration",
        "run_id",
        "origin_run_id",
        "conversation_id",
        "record_id",
        "history_digest",
        "failed_attempts",
        "answered_by",
        "usage",
        "provider_url",
    }
)
# pydantic-ai gives a capability that has no id a random one, anew in each run.
_RANDOM_ID: Final = re.compile(r"(<[^<>]*):[0-9a-f]{6}>")
# What a model is told of a tool. Its timeout, or its need of approval, is no part of a request.
_OF_TOOL: Final = {"name", "description", "parameters_json_schema", "strict", "defer_loading"}
# These name the class, so they count although they have their defaults.
_KINDS: Final = ("kind", "part_kind")


def identity_of(*values: object) -> bytes:
    return by_content(encode_sorted(plain_form(*values)))


def plain_form(*values: object) -> object:
    """The values as JSON, with each dict in its own order."""
    return _PlainForm().of(values)


class _PlainForm:
    """A field that has its default is left out, so a new one in pydantic-ai changes nothing."""

    def __init__(self) -> None:
        self._call_numbers: dict[str, int] = {}

    def of(self, value: Any) -> Any:
        if value is None or type(value) in (str, int, bool):
            return value
        if isinstance(value, list | tuple):
            return [self.of(member) for member in value]
        if isinstance(value, Mapping):
            return {str(key): self.of(member) for key, member in value.items()}
        if isinstance(value, set | frozenset):
            return sorted((self.of(member) for member in value), key=encode_sorted)
        if isinstance(value, bytes):
            return blake2b(value).hexdigest()
        if isinstance(value, Secret | SecretStr | SecretBytes):
            return self.of(value.get_secret_value())
        if isinstance(value, FileValue):
            return value._as_json()
        if isinstance(value, RunContext):
            return None
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._of_dataclass(value)
        if hasattr(type(value), "model_dump") and not isinstance(value, type):
            return self.of(value.model_dump())
        return to_jsonable_python(value, inf_nan_mode="strings", fallback=_name_of)

    def _of_dataclass(self, value: Any) -> Json:
        found: Json = {}
        cls: Any = type(value)
        if not any(base.__module__.startswith("pydantic_ai") for base in cls.__mro__):
            return {f.name: self.of(getattr(value, f.name)) for f in dataclasses.fields(cls)}
        for name, default in _fields_that_count(cls):
            member = getattr(value, name, default)
            if name == "tool_call_id" and isinstance(member, str):
                found[name] = self._call_numbers.setdefault(member, len(self._call_numbers))
            elif name.endswith(("id", "ids")) and member:
                found[name] = _RANDOM_ID.sub(r"\1>", encode_sorted(self.of(member)).decode())
            elif name in _KINDS or type(member) is not type(default) or member != default:
                found[name] = self.of(member)
        if isinstance(value, ToolDefinition) and value.include_return_schema:
            found["return_schema"] = value.return_schema
        return found


@functools.cache
def _fields_that_count(cls: Any) -> list[tuple[str, object]]:
    """Their names and defaults, for one of pydantic-ai's classes."""
    fields = dataclasses.fields(cls)
    if issubclass(cls, ToolDefinition):
        fields = tuple(field for field in fields if field.name in _OF_TOOL)
    # A message's metadata is not sent to the model.
    left_out = _MADE_UP | {"metadata"} if cls in (ModelRequest, ModelResponse) else _MADE_UP
    counted = (f for f in fields if f.name not in left_out and not f.name.startswith("_"))
    return [(field.name, _default_of(field)) for field in counted]


def _default_of(field: dataclasses.Field[Any]) -> object:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    made = field.default_factory()
    return made if isinstance(made, list | dict | set | frozenset) else dataclasses.MISSING


def _name_of(value: object) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))
