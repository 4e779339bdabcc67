"""From a Python value to its JSON form."""

from __future__ import annotations

import base64
import dataclasses
import datetime
import enum
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from decimal import Decimal
from hashlib import blake2b
from pathlib import PurePath
from typing import Any, Final
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, RootModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from wf_core.errors import RuleError
from wf_core.values import MAX_DEPTH, encode_sorted, foreign
from wf_core.values.annotations import (
    Classes,
    ModelClasses,
    OtherKeys,
    cached_by_class,
    classes_in_record,
    fields_of,
    members_of,
)
from wf_core.values.exact import SECRETS
from wf_core.values.files import FileValue
from wf_core.values.notes import SCALARS, Noted, noted, without_note
from wf_core.values.noting import UNCHECKED, add_notes
from wf_core.values.paths import format_path

# For a value that a hint will check later: it may be of any type that can be stored.
ANY_STORABLE: Final[Classes] = frozenset(
    {set, bytes, datetime.timedelta, PurePath, OtherKeys, *SECRETS}
)

# The same for the arguments of a body's call. They are copied, and never restored from JSON.
ANY_ARGUMENT: Final[Classes] = ANY_STORABLE | {ModelClasses}

# Python refuses to print an integer of more than 4,300 digits.
_MAX_INTEGER: Final = 10**4000
_MIN_INTEGER: Final = -_MAX_INTEGER
_SHORT_LIST: Final = 16


class _NotJsonError(Exception):
    def __init__(self, cause: str, refused_class: type | None = None) -> None:
        self.cause = cause
        self.refused_class = refused_class
        self.parts: list[str] = []


def to_json(value: object, name: str, named: Classes = frozenset()) -> Any:
    """A copy of `value` in its JSON form, with notes. `name` starts the path in a refusal.

    A type that plain JSON would turn into another, such as a set, must be among the `named`.
    """
    conversion = Conversion(named)
    converted = conversion.run(value, name)
    return converted if conversion.was_json else add_notes(value, converted, UNCHECKED)


def are_simple(values: Iterable[Any]) -> bool:
    """A quick test for scalars that are their own JSON form. It may miss some."""
    for value in values:
        kind = type(value)
        if kind is str:
            if not value.isascii():
                return False
        elif kind is int:
            if not _MIN_INTEGER < value < _MAX_INTEGER:
                return False
        elif not (value is None or kind is bool or (kind is float and math.isfinite(value))):
            return False
    return True


class Conversion:
    """Makes the JSON form alone. `was_json` says whether the value was in that form already."""

    __slots__ = ("_named", "was_json")

    def __init__(self, named: Classes) -> None:
        self._named = named
        self.was_json = True

    def run(self, value: object, name: str) -> Any:
        try:
            return self._convert(value, MAX_DEPTH)
        except _NotJsonError as refusal:
            path = format_path(refusal.parts[::-1][:12]) if refusal.parts else ""
            error = RuleError(f"{name}{'.' if path else ''}{path} {refusal.cause}")
            error.refused_class = refusal.refused_class
            raise error from None

    def _convert(self, value: Any, room: int) -> Any:
        kind = type(value)
        if kind is str:
            return value if value.isascii() else _text(value)
        if kind is int:
            if _MIN_INTEGER < value < _MAX_INTEGER:
                return value
            raise _NotJsonError("is an integer of over 4,000 digits. Pass it as text.")
        if value is None or kind is bool:
            return value
        if kind is float:
            if math.isfinite(value):
                return value
            raise _NotJsonError(f"is {value}, which JSON cannot hold. Use None or a finite number.")
        if room == 0:
            raise _NotJsonError(f"is nested over {MAX_DEPTH} deep, or holds itself. Flatten it.")
        if kind is not dict and kind is not list:
            return self._convert_rich(value, room)
        key: Any = None
        try:
            if kind is dict:
                fields = {}
                for key, member in value.items():
                    name = key if type(key) is str and key.isascii() else self._key(key, room)
                    is_ready = type(member) is str and member.isascii()
                    fields[name] = member if is_ready else self._convert(member, room - 1)
                if len(fields) < len(value):
                    raise _NotJsonError("is in a dict with two keys that are the same as text.")
                return fields
            if len(value) > _SHORT_LIST and _is_json_already(value):
                return value.copy()
            elements = []
            for key, member in enumerate(value):  # noqa: B007 - a refusal names the key
                elements.append(self._convert(member, room - 1))
            return elements
        except _NotJsonError as refusal:
            refusal.parts.append(str(key).encode(errors="backslashreplace").decode())
            raise

    def _convert_rich(self, value: Any, room: int) -> Any:
        if isinstance(value, Noted):
            return noted(self._convert(without_note(value), room), value.note)
        self.was_json = False
        if isinstance(value, FileValue):
            return self._convert(value._as_json(), room)
        if ModelClasses in self._named and isinstance(value, type) and issubclass(value, BaseModel):
            return _name_of_model(value)
        if isinstance(value, BaseModel):
            return with_sets_sorted(value, self._within(value, _dump_model(value), room))
        if dataclasses.is_dataclass(type(value)):
            by_alias = type(value) in self._named
            fields = {
                field.output_key if by_alias else field.name: getattr(value, field.name)
                for field in fields_of(type(value))
                if hasattr(value, field.name)
            }
            return self._within(value, fields, room)
        if isinstance(value, Set) and self._is_named(set(), frozenset()):
            return _in_order(self._convert(list(value), room))
        return self._convert(self._simpler(value), room)

    def _within(self, record: object, fields: object, room: int) -> Any:
        """A model's or a dataclass's own hints name types too."""
        return Conversion(self._named | classes_in_record(type(record)))._convert(fields, room)

    def _is_named(self, *examples: object) -> bool:
        classes = [cls for cls in self._named if cls is not object and not issubclass(cls, dict)]
        return any(isinstance(example, tuple(classes)) for example in examples)

    def _key(self, key: object, room: int) -> str:
        if isinstance(key, str):
            return _text(str.__str__(key))
        if OtherKeys not in self._named:
            raise _NotJsonError(
                f"has a key of type {type(key).__name__}. JSON keys are text: use str(), or give "
                "the handler a hint such as dict[int, str]."
            )
        self.was_json = False
        converted = self._convert(key, room - 1)
        return str(converted) if isinstance(converted, str) else encode_sorted(converted).decode()

    def _simpler(self, value: Any) -> object:
        """One step from a richer type towards JSON."""
        match value:
            case enum.Enum():
                return value.value
            case datetime.date() | datetime.time():
                return value.isoformat()
            case Decimal() if not value.is_finite():
                return math.nan
            case Decimal() | UUID():
                return str(value)
            case str():
                return str.__str__(value)
            case int():
                return int(value)
            case float():
                return float(value)
            case Mapping():
                return dict(value)
            case Sequence() if not isinstance(value, bytes | bytearray):
                return list(value)
        if foreign.is_array(type(value)) or foreign.is_numpy_scalar(type(value)):
            return foreign.numpy_to_python(value)
        simpler = self._simpler_if_named(value)
        if simpler is not None:
            return simpler
        raise _NotJsonError(
            f"is a {type(value).__name__}, which has no JSON form. Name its type in a hint, or "
            "turn it into text, a number, a list or a dict.",
            type(value),
        )

    def _simpler_if_named(self, value: Any) -> object:
        if isinstance(value, datetime.timedelta):
            is_named = any(issubclass(cls, datetime.timedelta) for cls in self._named)
            return to_jsonable_python(foreign.standard_duration(value)) if is_named else None
        if isinstance(value, bytes | bytearray):
            return base64.b64encode(value).decode() if self._is_named(b"") else None
        if not self._is_named(value):
            return None
        if isinstance(value, Iterator):
            return list(value)
        adapter = foreign.adapter_for(type(value))
        return None if adapter is None else adapter.dump_python(value, mode="json")


def _is_json_already(elements: list[Any]) -> bool:
    """A quick test for a list of one simple type, such as a vector. It may miss some."""
    kinds = set(map(type, elements))
    if kinds == {float}:
        return math.isfinite(sum(elements))
    if kinds == {int}:
        return bool(min(elements) > _MIN_INTEGER and max(elements) < _MAX_INTEGER)
    return kinds == {str} and all(map(str.isascii, elements))


def _text(value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise _NotJsonError("holds half of a surrogate pair. Decode the text properly.") from None
    return value


@cached_by_class
def _name_of_model(cls: Any) -> str:
    """Its name, and a digest of its schema: what a language model is told about it."""
    try:
        schema = encode_sorted(cls.model_json_schema())
    except PydanticUserError as error:
        raise _NotJsonError(f"is a model with no JSON Schema: {error.message}", type) from None
    return f"{cls.__name__} {blake2b(schema, digest_size=8).hexdigest()}"


def _dump_model(model: BaseModel) -> object:
    try:
        return model.model_dump(mode="json", by_alias=True, warnings=False)
    except (PydanticSerializationError, UnicodeDecodeError):
        # It may hold what only this module can convert: an array, or bytes that are not text.
        pass
    try:
        return model.model_dump(by_alias=True)
    except ValueError as error:
        raise _NotJsonError(f"cannot be turned into JSON: {error}") from None


def _in_order(members: list[Any]) -> list[Any]:
    """A set's own order depends on the process's hash seed."""
    is_comparable = any(all(isinstance(m, kind) for m in members) for kind in (str, int | float))
    return sorted(members, key=None if is_comparable else encode_sorted)


def with_sets_sorted(value: object, dumped: Any) -> Any:
    """Pydantic lists a set in its own order. One that a user's serialiser has ordered stays so."""
    if isinstance(value, RootModel):
        value = value.root
    if not isinstance(dumped, dict | list):
        return dumped
    if isinstance(value, Set):
        if not isinstance(dumped, list) or _has_other_order(value, dumped):
            return dumped
        return _in_order([with_sets_sorted(*pair) for pair in zip(value, dumped, strict=True)])
    for key, member in members_of(value, dumped).items():
        if type(member) not in SCALARS:
            dumped[key] = with_sets_sorted(member, dumped[key])
    return dumped


def _has_other_order(value: Set[Any], dumped: list[Any]) -> bool:
    is_simple = SCALARS.issuperset(map(type, value))
    return len(value) != len(dumped) or (is_simple and list(value) != dumped)
