"""The fields of a question's form, from its `resume_schema`. The pages' script draws them."""

from __future__ import annotations

from typing import Any, Final

from msgspec import UNSET, Struct, UnsetType

from wf_core import InterruptRequest
from wf_core.platform import MISSING, Json, Parts, fields_of, look_up, schemas

# Past these, a value is edited as JSON. A schema may refer to itself.
_MAX_DEPTH: Final = 6
_MAX_FIELDS: Final = 2000
_KINDS: Final = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}
_FORMATS: Final = {"date": "date", "date-time": "datetime"}


class FormField(Struct, omit_defaults=True):
    """`kind` is one of `Kind` in `static/types.d.ts`. With "any", the draft's value decides."""

    name: str
    label: str
    kind: str
    hint: str = ""
    required: bool = False
    nullable: bool = False
    default: Any | UnsetType = UNSET
    choices: list[Any] = []
    fields: list[FormField] = []
    entry: FormField | None = None


def form_of(question: InterruptRequest) -> list[FormField]:
    """A single field with no name stands for the whole answer."""
    builder, declared = _Builder(question.resume_schema), schemas.members(question.resume_schema)
    form = []
    for each in fields_of(question):
        if each.name in declared:
            form.append(builder.field(each.name, declared[each.name], 0))
        else:
            form.append(FormField(each.name, each.label, "any"))
        form[-1].required = each.required
    return form


class _Builder:
    def __init__(self, schema: Json) -> None:
        self._schema = schema
        self._room = _MAX_FIELDS

    def field(self, name: str, pointer: Parts, depth: int) -> FormField:
        self._room -= 1
        title, hint = look_up(self._schema, (*pointer, "title")), self._word(pointer, "description")
        field = FormField(name, title if isinstance(title, str) else name, "json", hint or "")
        default = schemas.keyword(self._schema, pointer, "default")
        field.default = UNSET if default is MISSING else default
        choices = self._choices(pointer)
        types = {each: at for at in choices for each in self._types(at)}
        field.nullable = types.pop("null", None) is not None
        values = [at for at in choices if self._types(at) != ["null"]]
        listed = [self._values(at) for at in values]
        if listed and all(listed):
            every = [value for each in listed for value in each]
            field.kind, field.nullable = "choice", field.nullable or None in every
            field.choices = [value for value in every if value is not None]
        elif types.keys() == {"number", "string"}:  # A `Decimal` is sent as text.
            field.kind = "decimal"
        elif not types and len(choices) == 1:
            field.kind = "any"
        elif len(types) == len(values) == 1 and depth < _MAX_DEPTH and self._room > 0:
            self._fill(field, *types.popitem(), depth)
        return field

    def _fill(self, field: FormField, kind: str, pointer: Parts, depth: int) -> None:
        members = schemas.members(self._schema, pointer)
        others = members.pop(schemas.EVERY, None)
        if kind == "array" and not self._word(pointer, "prefixItems"):
            field.kind = "list"
            field.entry = self.field("", others, depth + 1) if others else None
        elif kind == "object" and members:
            required = self._word(pointer, "required") or ()
            field.kind = "object"
            field.fields = [self.field(name, at, depth + 1) for name, at in members.items()]
            for inner in field.fields:
                inner.required = inner.name in required
        elif kind == "string":
            field.kind = _FORMATS.get(self._word(pointer, "format"), "text")
        else:
            field.kind = _KINDS.get(kind, "json")

    def _choices(self, pointer: Parts) -> list[Parts]:
        for at, schema in schemas.layers(self._schema, pointer):
            for word in ("anyOf", "oneOf"):
                if word in schema:
                    return [(*at, word, str(number)) for number in range(len(schema[word]))]
        return [pointer]

    def _types(self, pointer: Parts) -> list[str]:
        given = self._word(pointer, "type") or []
        return given if isinstance(given, list) else [given]

    def _values(self, pointer: Parts) -> list[Any]:
        constant = schemas.keyword(self._schema, pointer, "const")
        return list(self._word(pointer, "enum") or ()) if constant is MISSING else [constant]

    def _word(self, pointer: Parts, keyword: str) -> Any:
        found = schemas.keyword(self._schema, pointer, keyword)
        return None if found is MISSING else found
