"""A question's form: the fields that a person fills in, and what is wrong with each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Final

from msgspec import Struct

from wf_core.questions.answers import InterruptRequest, errors_in
from wf_core.values import MISSING, Json, encode, look_up, schemas
from wf_core.values.paths import Parts, parse_path


@dataclass(frozen=True)
class Field:
    """`kind` is text, integer, number, boolean, choice or json. With no name, it is the payload."""

    name: str
    label: str
    kind: str
    required: bool = False
    hint: str = ""
    default: Any = None
    choices: tuple[Any, ...] = ()


def fields_of(question: InterruptRequest) -> list[Field]:
    schema = question.resume_schema
    declared = {n: p for n, p in schemas.members(schema).items() if n != schemas.EVERY}
    listed = schemas.keyword(schema, (), "required")
    needed = [parts[0] for parts in map(parse_path, question.needs) if parts]
    required = {*needed, *(listed if isinstance(listed, list) else ())}
    if question.draft is not None:
        required = set()
    fields = [_field(schema, name, pointer, name in required) for name, pointer in declared.items()]
    fields += [
        Field(name, name, "json", True, "JSON, or plain text")
        for name in dict.fromkeys(needed)
        if name not in declared
    ]
    fields += [_field_like(n, v) for n, v in (question.draft or {}).items() if n not in declared]
    if (
        not fields
        and "." in question.needs
        and schemas.declared_fields(schema) is None
        and schemas.keyword(schema, (), "additionalProperties") is not False
    ):
        return [Field("", "Details", "json", hint="Optional: a JSON object")]
    return fields


def _field_like(name: str, value: Any) -> Field:
    """The field for a part of a draft that has no schema."""
    if isinstance(value, str):
        return Field(name, name, "text")
    return Field(name, name, "boolean" if isinstance(value, bool) else "json")


def _field(schema: Json, name: str, pointer: Parts, required: bool) -> Field:
    def word(keyword: str, at: Parts = pointer) -> Any:
        return None if (found := schemas.keyword(schema, at, keyword)) is MISSING else found

    # An optional value is `anyOf` it and null.
    options = [(*pointer, "anyOf", str(n)) for n in range(len(word("anyOf") or ()))]
    options = [option for option in options if look_up(schema, option) != {"type": "null"}]
    inner = options[0] if len(options) == 1 else pointer
    kinds = word("type", inner)
    kinds = [kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if kind != "null"]
    kind = _KINDS.get(kinds[0], "json") if len(kinds) == 1 else "json"
    choices = tuple(word("enum", inner) or ())
    hint = word("description") or ("JSON, or plain text" if kind == "json" and not choices else "")
    own = look_up(schema, (*pointer, "title"))
    label = own if isinstance(own, str) else name
    return Field(
        name, label, "choice" if choices else kind, required, hint, word("default"), choices
    )


_KINDS: Final = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}


# What is wrong with an answer, field by field, in words for the person who gave it.

_MAX_FAULTS: Final = 50
_REQUIRED: Final = "Fill this in."
_OTHER: Final = "This value is not allowed here."
_OF_VALIDATOR: Final = re.compile(
    r"(payload(?:\.[\w-]+){,50}) does not fit its type hint: (.*)", re.S
)
_TYPES: Final = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "yes or no",
    "array": "a list",
    "object": "named fields",
}
_LIMITS: Final = {
    "minimum": "Enter {} or more.",
    "maximum": "Enter {} or less.",
    "exclusiveMinimum": "Enter more than {}.",
    "exclusiveMaximum": "Enter less than {}.",
    "minLength": "Too short. The least number of characters is {}.",
    "maxLength": "Too long. The greatest number of characters is {}.",
    "minItems": "Too few entries. The least number is {}.",
    "maxItems": "Too many entries. The greatest number is {}.",
}


class Fault(Struct, frozen=True):
    """`path` leads to the field. It is empty for a fault of the whole answer."""

    path: tuple[str | int, ...]
    message: str


def faults_in(question: InterruptRequest, payload: Json) -> list[Fault]:
    errors = islice(errors_in(question, payload), _MAX_FAULTS)
    faults = [fault for error in errors for fault in _faults_of(error)]
    needed = (tuple(parse_path(path)) for path in question.needs)
    faults += [Fault(path, _REQUIRED) for path in needed if look_up(payload, path) is MISSING]
    return list(dict.fromkeys(faults))


def fault_in_refusal(refusal: str) -> Fault | None:
    """What a model's own validator has said of a field. Only the run can try those."""
    found = _OF_VALIDATOR.fullmatch(refusal)
    return found and Fault(parse_path(found[1])[1:], found[2][:1].upper() + found[2][1:])


def _faults_of(error: Any) -> Iterator[Fault]:
    path, keyword, facts = tuple(error.instance_path), error.kind.name, error.kind.as_dict()
    if keyword == "required":
        yield Fault((*path, facts["property"]), _REQUIRED)
    elif keyword == "additionalProperties":
        yield from (Fault(path, f'There is no field "{name}".') for name in facts["unexpected"])
    elif keyword == "anyOf":
        yield from _faults_of_choices(path, facts["context"])
    else:
        yield Fault(path, _sentence(keyword, facts))


def _faults_of_choices(path: tuple[str | int, ...], choices: list[list[Any]]) -> Iterator[Fault]:
    """A value may have one of several forms. The one that has its type says the most."""
    types = []
    for errors in choices:
        own = [e for e in errors if e.kind.name == "type" and tuple(e.instance_path) == path]
        if not own:
            yield from (fault for error in errors for fault in _faults_of(error))
            return
        types += own[0].kind.as_dict()["types"]
    yield Fault(path, _sentence("type", {"types": types}))


def _sentence(keyword: str, facts: Json) -> str:
    if keyword in _LIMITS:
        return _LIMITS[keyword].format(facts["limit"])
    match keyword:
        case "type":
            words = dict.fromkeys(_TYPES[name] for name in facts["types"] if name in _TYPES)
            return f"Enter {' or '.join(words)}." if words else "Leave this with no value."
        case "enum":
            return f"Choose one of: {', '.join(map(_shown, facts['options'][:20]))}."
        case "const":
            return f"This must be {_shown(facts['expected_value'])}."
        case "multipleOf":
            return f"Enter a multiple of {facts['multiple_of']}."
        case "uniqueItems":
            return "Two entries are the same. Remove one."
        case "pattern" | "format":
            return "This is not written in the form that is needed."
    return _OTHER


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else encode(value).decode()
