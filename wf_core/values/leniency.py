"""Where a model takes more than its JSON Schema says.

The API server checks an answer with the schema alone, as it runs none of the user's code. It must
not refuse what the model would take, so it leaves these cases to the run.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Set
from contextlib import suppress
from enum import Enum
from typing import Any, Final

from pydantic import TypeAdapter, ValidationError

from wf_core.values.annotations import Field, cached_by_class, classes_in, fields_of, metadata_in

_EARLY_VALIDATORS: Final = ("BeforeValidator", "WrapValidator", "PlainValidator")
_LENIENT_SETTINGS: Final = (
    *("str_strip_whitespace", "str_to_lower", "str_to_upper", "coerce_numbers_to_str"),
    *("populate_by_name", "validate_by_name"),
)
_LENIENT_CLASSES: Final = (Set, datetime.date, datetime.time, datetime.timedelta)
_SCALAR_TYPES: Final[dict[str, type]] = {"integer": int, "number": float, "boolean": bool}


def makes_own_fields(model: type) -> bool:
    """Whether the model may make its fields from keys of other names."""
    decorators = getattr(model, "__pydantic_decorators__", None)
    validators = decorators.model_validators.values() if decorators else ()
    aliases = (f.validation_alias for f in getattr(model, "__pydantic_fields__", {}).values())
    has_path = any(hasattr(alias, "path") for alias in aliases)
    return has_path or any(validator.info.mode != "after" for validator in validators)


def checks_first(model: type) -> set[str]:
    """The names of the fields whose value a validator of the model's own sees before pydantic."""
    decorators = getattr(model, "__pydantic_decorators__", None)
    kinds = (decorators.field_validators, decorators.validators) if decorators else ()
    early = (each.info for kind in kinds for each in kind.values() if each.info.mode != "after")
    named = {name for info in early for name in info.fields}
    has_all = "*" in named or makes_own_fields(model)
    return {
        field.name
        for field in fields_of(model)
        if has_all
        or field.name in named
        or any(type(item).__name__ in _EARLY_VALIDATORS for item in metadata_in(field.hint))
    }


@cached_by_class
def lenient_keys(model: type) -> list[str]:
    """The keys of the fields that only the model can judge. `*` stands for the whole object."""
    if makes_own_fields(model):
        return ["*"]
    config, own = getattr(model, "model_config", {}), checks_first(model)
    is_lenient = any(map(config.get, _LENIENT_SETTINGS))
    fields = (f for f in fields_of(model) if is_lenient or f.name in own or _is_lenient(f))
    return [key for field in fields for key in field.keys]


def _is_lenient(field: Field) -> bool:
    return (
        len(field.input_keys) > 1
        or any(map(_is_lenient_class, classes_in(field.hint)))
        or any(map(_takes_more, metadata_in(field.hint)))
    )


def _is_lenient_class(cls: type) -> bool:
    if issubclass(cls, Enum):
        return any("_missing_" in vars(base) for base in cls.__mro__ if base.__module__ != "enum")
    config = getattr(cls, "model_config", {})
    has_choices = any(len(field.input_keys) > 1 for field in fields_of(cls))
    is_own = has_choices or checks_first(cls) or any(map(config.get, _LENIENT_SETTINGS))
    return bool(is_own) or issubclass(cls, _LENIENT_CLASSES)


def _takes_more(constraint: object) -> bool:
    """A compiled pattern may have flags, which a schema cannot hold."""
    is_compiled = isinstance(getattr(constraint, "pattern", None), re.Pattern)
    omits = getattr(constraint, "__name__", "") == "_OnErrorOmit"
    return (
        is_compiled
        or omits
        or any(getattr(constraint, name.removeprefix("str_"), None) for name in _LENIENT_SETTINGS)
    )


def is_taken_by_pydantic(error: Any) -> bool:
    """Whether pydantic takes the value that a schema refuses with this error.

    In a schema's pattern, `\\w` and `\\d` stand only for ASCII. To pydantic, "5" is a number.
    """
    keyword, facts = error.kind.name, error.kind.as_dict()
    if keyword == "pattern":
        with suppress(re.error):
            return re.search(facts["pattern"], error.instance) is not None
        return True
    if keyword == "type":
        return any(_fits(_SCALAR_TYPES.get(name), error.instance) for name in facts["types"])
    if keyword in ("enum", "const"):
        choices = facts.get("options", [facts.get("expected_value")])
        return any(
            error.instance in (choice, str(choice)) for choice in choices if type(choice) is int
        )
    if keyword in ("anyOf", "oneOf"):
        return any(all(map(is_taken_by_pydantic, each)) for each in facts.get("context", ()))
    return False


def _fits(cls: type | None, value: object) -> bool:
    with suppress(ValidationError):
        return cls is not None and TypeAdapter(cls).validate_python(value) is not None
    return False
