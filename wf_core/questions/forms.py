"""The fields that a person fills in to answer a question, from its `resume_schema`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final

from wf_core.questions.models import InterruptRequest
from wf_core.values import MISSING, Json, look_up, schemas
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
