"""A type hint, as a JSON Schema and as the way to store and restore its values."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any, Final, Literal, get_origin

from pydantic import BaseModel, PydanticUserError, RootModel, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import PydanticSerializationError, core_schema

from wf_core.errors import InvalidWorkflowError, RuleError, type_and_text
from wf_core.values import MISSING, Json, copy_json, encode, foreign
from wf_core.values.annotations import (
    Classes,
    classes_in,
    fields_of,
    is_record,
    metadata_in,
    outer_classes,
    parts_of,
)
from wf_core.values.conversion import ANY_STORABLE, Conversion, with_sets_sorted
from wf_core.values.exact import is_same
from wf_core.values.notes import SCALARS, Noted, Notes, notes_in, with_notes
from wf_core.values.noting import FAILED, UNCHECKED, UNSET, add_notes, restore_unset
from wf_core.values.paths import format_path
from wf_core.values.restoring import adapter_with_any_class, honouring_notes
from wf_core.values.schemas import keyword

JSON_CLASSES: Final = SCALARS | {list, dict, object}


class SchemaWriter(GenerateJsonSchema):
    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> Json:
        if foreign.is_foreign(schema["cls"]):
            return foreign.schema_of(schema["cls"])
        return super().is_instance_schema(schema)

    def generate_inner(self, schema: Any) -> Json:
        """A `SecretStr` is marked as a password, but a `Secret[int]` only by its serialiser."""
        written = super().generate_inner(schema)
        serialiser = schema.get("serialization", {}).get("function")
        is_secret = getattr(serialiser, "__name__", "") == "_serialize_secret"
        return {**written, "trace": False} if is_secret else written

    def is_subclass_schema(self, schema: core_schema.IsSubclassSchema) -> Json:
        if self.mode == "validation" and issubclass(schema["cls"], BaseModel):
            return {"type": "string"}  # A body may pass it, and the trace then shows its name.
        return self.handle_invalid_for_json_schema(schema, "a class")

    def dict_schema(self, schema: core_schema.DictSchema) -> Json:
        """The schema of a dict.

        Keys are text in JSON, so none would fit an enum of numbers.
        """
        written = super().dict_schema(schema)
        keys = self.resolve_ref_schema(written.get("propertyNames", {}))
        if not all(isinstance(choice, str) for choice in keys.get("enum", ())):
            del written["propertyNames"]
        return written

    def encode_default(self, default: Any) -> Any:
        """The JSON form of a field's default.

        A question's schema is part of its digest, so it must not vary with the hash seed.
        """
        return with_sets_sorted(default, super().encode_default(default))


class Hint:
    """Checks, stores and restores the values of one type hint.

    `owner` says whose hint it is, for the error that refuses it.
    """

    def __init__(self, hint: Any, owner: str, mode: JsonSchemaMode = "validation") -> None:
        self.hint = hint
        try:
            self._has_foreign = any(map(foreign.is_foreign, classes_in(hint)))
            make_adapter = adapter_with_any_class if self._has_foreign else TypeAdapter
            self._adapter: TypeAdapter[Any] = make_adapter(hint)
            self.schema: Json = self._adapter.json_schema(mode=mode, schema_generator=SchemaWriter)
        except PydanticUserError as error:
            cause = error.message.partition("\n")[0].partition(" Set `arbitrary")[0].rstrip(".")
            raise InvalidWorkflowError(
                f"A type hint of {owner} cannot be stored: {cause}. Use plain types, models or "
                "dataclasses. Write a table to a file and pass its path, and pass clients through "
                "ctx.resources."
            ) from None
        self.classes, metadata = classes_in(hint), metadata_in(hint)
        self._has_serialiser = any("Serializer" in type(item).__name__ for item in metadata)
        # Whether validation gives any JSON that fits the schema back as it is.
        self.is_plain = self.classes <= JSON_CLASSES and not metadata
        configs = (getattr(cls, "model_config", {}) for cls in self.classes)
        self._is_strict = any(config.get("strict") for config in configs) or any(
            getattr(item, "strict", False) for item in metadata
        )
        fields = (field for cls in self.classes for field in fields_of(cls))
        self._has_two_spellings = any(f.output_key not in f.input_keys for f in fields)

    @property
    def is_object(self) -> bool:
        return bool(keyword(self.schema, (), "type") == "object")

    def schema_by(self, writer: type[SchemaWriter]) -> Json:
        """The schema of its values' JSON form, as another writer has it."""
        return self._adapter.json_schema(mode="serialization", schema_generator=writer)

    def as_fields(self, value: object) -> Any:
        """The value with each model as a dict. Times, bytes and the like stay as they are."""
        return self._adapter.dump_python(value, by_alias=True)

    def with_fields_checked(self, value: Any, name: str) -> Any:
        """An instance of the hint, validated again if a field was given a value of another type."""
        if type(value) in SCALARS or (self._flat and is_flat(value, self._flat)):
            return value
        try:
            self._adapter.dump_python(value, warnings="error")
        except PydanticSerializationError:
            fields = self._adapter.dump_python(value, by_alias=True, warnings=False)
            return self.restore(Conversion(self.classes | ANY_STORABLE).run(fields, name), name)
        return value

    def store(self, value: object, name: str, conversion: Conversion | None = None) -> Any:
        """The JSON form of a value, with the notes that `restore` needs to give it back."""
        conversion = conversion or Conversion(self.classes)
        if type(value) is self.hint and self.hint in SCALARS:
            return conversion.run(value, name)
        if type(value) is self.hint and self._flat and is_flat(value, self._flat):
            return conversion.run(vars(value), name)
        converted = conversion.run(self._serialised(value) if self._has_serialiser else value, name)
        if self.is_plain:
            return converted if conversion.was_json else add_notes(value, converted, UNCHECKED)
        try:
            validated = self._validated_copy(converted)
        except Exception:  # Whatever the validators raise, the notes are then used instead.
            validated = FAILED
        return add_notes(value, converted, validated)

    def restore(self, value: Any, name: str) -> Any:
        """The Python value that JSON stands for. The JSON may be changed on the way."""
        notes = notes_in(value)
        try:
            validated = self._validated(value, notes)
        except ValidationError as error:
            raise _refusal(name, error) from None
        if any("unset" in note for _, note in notes):
            restore_unset(validated, value)
        return validated

    def check(self, value: Any, name: str) -> Any:
        """JSON from outside, as its model has it: with defaults and the validators' changes."""
        try:
            if self._has_foreign or self.needs_more_than_schema(value):
                validated = self._validated_copy(value)
            else:
                validated = self._adapter.validate_json(encode(value))
        except ValidationError as error:
            raise _refusal(name, error) from None
        except Exception as error:
            cause = ": ".join(type_and_text(error))
            raise RuleError(f"{name} cannot be checked, as its model raised {cause}.") from error
        converted = checked_form(value, validated, self.classes | ANY_STORABLE)
        if converted == value:
            return value
        try:
            again = self._validated(copy_json(converted), [])
        except Exception:
            again = FAILED
        return add_notes(validated, converted, again, filled=True)

    def needs_more_than_schema(self, value: Any) -> bool:
        """Whether the JSON Schema may wrongly refuse this JSON, which only the hint can judge."""
        return self._is_beyond_schema(notes_in(value))

    def overrules_schema(self, value: Any) -> bool:
        """Whether JSON that the hint's own schema has refused should go on all the same."""
        return self.needs_more_than_schema(value) or self.takes(value)

    def takes(self, value: Any) -> bool:
        try:
            self.check(value, "it")
        except RuleError:
            return False
        return True

    def _is_beyond_schema(self, notes: Notes) -> bool:
        return self._has_two_spellings or any(note["is"] != UNSET for _, note in notes)

    def _validated(self, value: Any, notes: Notes) -> Any:
        if self._has_foreign or self._is_beyond_schema(notes):
            return self._exact_adapter.validate_python(value)
        if self._is_strict:  # Only as JSON may a strict model's date be text, or its tuple a list.
            with suppress(TypeError, ValidationError):
                return self._adapter.validate_json(encode(value))
        return self._adapter.validate_python(copy_json(value) if notes else value)

    def _validated_copy(self, value: Any) -> Any:
        notes = notes_in(value)
        return self._validated(with_notes(copy_json(value), notes), notes)

    @functools.cached_property
    def _flat(self) -> FlatFields | None:
        return flat_fields(self.hint)

    @functools.cached_property
    def _exact_adapter(self) -> TypeAdapter[Any]:
        return adapter_with_any_class(self._exact_hint())

    def _exact_hint(self) -> Any:
        return honouring_notes(self.hint)

    def _serialised(self, value: object) -> object:
        try:
            dumped = self._adapter.dump_python(value, mode="json", by_alias=True)
        except PydanticSerializationError as error:
            raise RuleError(f"the value cannot be turned into JSON: {error}") from None
        return with_sets_sorted(value, dumped)


def _refusal(name: str, error: ValidationError) -> RuleError:
    fault = error.errors()[0]
    keys = [str(key) for key in fault["loc"] if not str(key).startswith("function-")]
    cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return RuleError(f"{format_path([name, *keys])} does not fit its type hint: {cause}.")


# Finds models whose JSON form is just their fields, so that storing one needs no check.

# The types that each field's value may have.
FlatFields = dict[str, tuple[type, ...]]


def flat_fields(hint: Any) -> FlatFields | None:
    """None unless the hint is a model of text, numbers and booleans, with no rules of its own."""
    if get_origin(hint) or not isinstance(hint, type) or not issubclass(hint, BaseModel):
        return None
    decorators = hint.__pydantic_decorators__
    has_code = any(getattr(decorators, name) for name in decorators.__dataclass_fields__)
    has_hooks = hint.__pydantic_post_init__ or hint.__pydantic_custom_init__
    if has_code or has_hooks or hint.model_config or hint.__pydantic_root_model__:
        return None
    if metadata_in(hint) or any(get_origin(part) is Literal for part in parts_of(hint)):
        return None
    if hint.model_dump is not BaseModel.model_dump:
        return None
    fields = {field.name: outer_classes(field.hint) for field in fields_of(hint)}
    has_own_keys = all(f.keys == (f.name,) and not f.is_excluded for f in fields_of(hint))
    return fields if has_own_keys and all(map(SCALARS.issuperset, fields.values())) else None


def is_flat(model: Any, fields: FlatFields) -> bool:
    """Whether each field was set, to a value of its own type."""
    values = vars(model)
    if len(values) != len(fields) or len(model.__pydantic_fields_set__) != len(fields):
        return False
    return all(type(values.get(name)) in classes for name, classes in fields.items())


# The JSON form of an input or an answer that its model has validated.


def checked_form(given: Any, validated: Any, named: Classes) -> Any:
    """It stays as it was given, keys and spelling, wherever validation changed no meaning."""
    if isinstance(given, Noted):
        return given
    if isinstance(validated, RootModel):
        validated = validated.root
    if type(validated) in SCALARS and given == validated:
        return given
    if is_record(validated) and (isinstance(given, dict) or given is MISSING):
        return _record({} if given is MISSING else given, validated, named)
    if isinstance(given, list) and isinstance(validated, list | tuple | deque):
        if len(given) == len(validated):
            return [checked_form(*pair, named) for pair in zip(given, validated, strict=True)]
    elif isinstance(given, dict) and isinstance(validated, Mapping):
        if validated.keys() <= given.keys():
            return given | {
                key: checked_form(given[key], validated[key], named) for key in validated
            }
        if len(given) == len(validated) and not any(isinstance(key, str) for key in validated):
            pairs = zip(given, validated.values(), strict=True)
            return {key: checked_form(given[key], member, named) for key, member in pairs}
    elif given is not MISSING and _means(given, validated):
        return given
    return Conversion(named).run(validated, "the value")


def _record(given: Json, record: object, named: Classes) -> Json:
    fields = dict(given)
    for field in fields_of(type(record)):
        key = next((key for key in (*field.input_keys, *field.keys) if key in given), None)
        if key is not None:
            fields[key] = checked_form(given[key], getattr(record, field.name), named)
        elif not field.is_excluded:
            # A default that cannot be stored, such as a client, is made again where it is needed.
            with suppress(RuleError):
                default = getattr(record, field.name, None)
                fields[field.input_keys[0]] = checked_form(MISSING, default, named)
    return fields


def _means(given: Any, validated: object) -> bool:
    """Whether the value's class alone makes it from the given JSON, as a date from its text."""
    cls = type(validated)
    if cls in SCALARS or (isinstance(validated, Set) and len(validated) != len(given)):
        return False
    try:
        if foreign.is_foreign(cls):
            return is_same(foreign.from_json(cls, cls, given), validated)
        adapter = foreign.adapter_for(cls)
        # Without an adapter, only the user's own validator knows the class.
        return adapter is None or is_same(adapter.validate_python(given), validated)
    except ValueError:
        return False
