"""Finds the parts of a body's values that stay out of the trace.

A field is hidden if its model marks it `trace: false`. A body takes values apart with its own code,
so the text of such a field is also hidden wherever else it is passed whole.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from wf_core.compiler.redaction import Hidden, hidden_texts
from wf_core.errors.reading import causes_of, text_of
from wf_core.models.schemas import SchemaRef
from wf_core.state.fields import StateFields
from wf_core.values import Json, encode
from wf_core.values.annotations import cached_by_class, fields_of, is_record
from wf_core.values.members import members_of
from wf_core.values.notes import SCALARS
from wf_core.values.paths import Parts
from wf_core.values.schemas import EVERY


def hidden_by_schema(schema: Json) -> Hidden:
    if b'"trace":false' not in encode(schema):
        return ()
    return tuple(StateFields(SchemaRef.model_validate(schema)).hidden())


@cached_by_class
def _hidden_keys(cls: type) -> frozenset[str]:
    declared = getattr(cls, "__pydantic_fields__", {})
    marks = {name: info.json_schema_extra for name, info in declared.items()}
    return frozenset(
        key
        for field in fields_of(cls)
        if isinstance(mark := marks.get(field.name), dict) and mark.get("trace") is False
        for key in field.keys
    )


class Hiding:
    """Remembers the text of the hidden fields that a session has seen.

    An item of a source has one of its own, which ends with it. That also knows the `outer` texts.
    """

    def __init__(self, outer: Hiding | None = None) -> None:
        self._outer = outer
        self.texts: set[str] = set()
        self._lengths: set[int] = set()

    @property
    def has_texts(self) -> bool:
        return bool(self.texts) or (self._outer is not None and self._outer.has_texts)

    def texts_in(self, error: BaseException) -> list[str]:
        """The hidden texts that an exception's traceback would show."""
        return self._own_texts_in(error) + (self._outer.texts_in(error) if self._outer else [])

    def _own_texts_in(self, error: BaseException) -> list[str]:
        said = "\n".join(map(text_of, causes_of(error))) if self.texts else ""
        if len(self.texts) < len(self._lengths) * 100:
            return [text for text in self.texts if text in said]
        parts = (said[at : at + length] for length in self._lengths for at in range(len(said)))
        return list(self.texts.intersection(parts))

    def hidden_in(self, value: Any, converted: Any, marked: Hidden = ()) -> Hidden:
        """The hidden paths of a value. `converted` is its JSON form, which has `marked` hidden."""
        found = marked
        if value is not converted:
            found += tuple(dict.fromkeys(_by_model(value, converted)))
        if found:
            texts = hidden_texts(converted, found)
            self.texts.update(texts)
            self._lengths.update(map(len, texts))
        hiding: Hiding | None = self
        while hiding is not None:
            if hiding.texts:
                found += tuple(dict.fromkeys(hiding._by_text(converted)))
            hiding = hiding._outer
        return found

    def _by_text(self, converted: Any) -> Iterator[Parts]:
        if isinstance(converted, dict):
            for name, member in converted.items():
                yield from ((name, *path) for path in self._by_text(member))
        elif isinstance(converted, list):
            for member in converted:
                yield from ((EVERY, *path) for path in self._by_text(member))
        elif str(converted) in self.texts:
            yield ()


def _by_model(value: Any, converted: Any) -> Iterator[Parts]:
    hidden_keys = _hidden_keys(type(value)) if is_record(value) else ()
    for key, member in members_of(value, converted).items():
        if key in hidden_keys:
            yield (key,)
        elif type(member) not in SCALARS:
            part = EVERY if isinstance(key, int) else key
            yield from ((part, *path) for path in _by_model(member, converted[key]))
