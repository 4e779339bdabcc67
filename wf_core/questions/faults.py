"""What is wrong with an answer, field by field, in words for the person who gave it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, Final

from msgspec import Struct

from wf_core.questions.answers import errors_in
from wf_core.questions.models import InterruptRequest
from wf_core.values import MISSING, Json, encode, look_up
from wf_core.values.paths import parse_path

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
