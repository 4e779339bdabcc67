"""Keeps hidden values out of all that people see: trace rows, failures, questions and messages.

A field is hidden if its model marks it `trace: false`, or if it is a secret such as a `SecretStr`.
A body takes values apart with its own code. So the engine learns the text of each hidden field that
it sees, and hides that text wherever else it turns up.

Each frame has a `Hiding`. A value reaches people only through its `shown`, and an exception's text
only after its `texts_in` have been masked.
"""

from __future__ import annotations

import dataclasses
import re
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, Final

from msgspec import Raw
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from wf_core.errors import causes_of, text_of
from wf_core.values import decode, encode
from wf_core.values.annotations import (
    cached_by_class,
    classes_in_record,
    fields_of,
    is_record,
    members_of,
)
from wf_core.values.exact import SECRETS
from wf_core.values.files import MARK
from wf_core.values.hidden import (
    KEY,
    Hidden,
    below,
    credentials_in,
    hidden_by_schema,
    hidden_texts,
    spellings_of,
    without,
)
from wf_core.values.hints import Hint
from wf_core.values.notes import SCALARS
from wf_core.values.paths import Parts
from wf_core.values.schemas import EVERY, as_field

_REFUSED_INPUT: Final = re.compile(r"input_value=(.*), input_type=")


@cached_by_class
def hidden_keys(cls: type) -> frozenset[str]:
    """The keys of a model's own fields that are marked."""
    declared = getattr(cls, "__pydantic_fields__", {})
    keys: set[str] = set()
    for field in fields_of(cls):
        infos = [declared.get(field.name), *getattr(field.hint, "__metadata__", ())]
        marks = (info.json_schema_extra for info in infos if isinstance(info, FieldInfo))
        if any(isinstance(mark, dict) and mark.get("trace") is False for mark in marks):
            keys.update(field.keys)
    return frozenset(keys)


def hidden_by_hint(hint: Hint | None) -> Hidden:
    """The paths that a hint marks in its values. It may mark such a value as a whole."""
    return () if hint is None else below(hidden_by_schema(as_field(hint.schema, "it")), ("it",))


def may_hide(classes: Iterable[type]) -> bool:
    """Whether a value of these classes may have a hidden field."""
    return any(issubclass(cls, SECRETS) or hidden_keys(cls) for cls in classes)


class Hiding:
    """The text of the hidden fields that a session has seen.

    An item of a source has one of its own, which ends with it. That also knows the `outer` texts.
    Other threads may call the methods that learn nothing, except for `texts_in`.
    """

    __slots__ = ("_lengths", "_outer", "_texts")

    def __init__(self, outer: Hiding | None = None) -> None:
        self._outer = outer
        self._texts: set[str] = set()
        self._lengths: set[int] = set()

    @property
    def has_texts(self) -> bool:
        return bool(self._texts) or (self._outer is not None and self._outer.has_texts)

    def texts_of_items(self) -> set[str]:
        """Those that only this item, or one around it, knows."""
        return set() if self._outer is None else self._texts | self._outer.texts_of_items()

    # Learning.

    def add(self, texts: Iterable[str]) -> None:
        for text in texts:
            self._texts.add(text)
            self._lengths.add(len(text))

    def learn(self, value: Any, converted: Any, marked: Hidden = ()) -> Hidden:
        """Gives a value's hidden paths. `converted` is its JSON form, which has `marked` hidden."""
        if value is not converted:
            marked = tuple(dict.fromkeys((*marked, *self._by_model(value, converted))))
        if marked:
            self.add(hidden_texts(converted, marked))
        return marked

    def _by_model(self, value: Any, converted: Any) -> Iterator[Parts]:
        if isinstance(value, SECRETS):
            self.add(_texts_of(value))
            return
        marked = hidden_keys(type(value)) if is_record(value) else ()
        for key, member in members_of(value, converted).items():
            if key in marked:
                self.add(() if type(member) in SCALARS else _texts_of(member))
                yield (key,)
            elif type(member) not in SCALARS:
                part = EVERY if isinstance(key, int) else key
                yield from ((part, *path) for path in self._by_model(member, converted[key]))

    # Values.

    def shown(self, value: Any, hidden: Hidden = ()) -> Any:
        """JSON without its `hidden` paths, and without each key or value that is a hidden text."""
        value = without(value, hidden)
        return self._without_texts(value) if self.has_texts else value

    def shown_object(self, encoded: Raw) -> Raw:
        return encoded if len(encoded) <= len(b"null") else Raw(encode(self.shown(decode(encoded))))

    def _without_texts(self, value: Any) -> Any:
        if isinstance(value, dict) and not self._knows(value):
            kept = (key for key in value if not self._knows(key) and not self._knows(value[key]))
            return {key: self._without_texts(value[key]) for key in kept}
        if isinstance(value, list):
            return list(map(self._without_texts, value))
        return None if self._knows(value) else value

    def paths_of_texts(self, value: Any) -> Iterator[Parts]:
        """Where JSON has a hidden text. A value that outlives this object must keep these."""
        if isinstance(value, dict | list) and not self._knows(value):
            for key, member in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(key, str) and self._knows(key):
                    yield key, KEY
                yield from ((str(key), *path) for path in self.paths_of_texts(member))
        elif self._knows(value):
            yield ()

    def _knows(self, value: Any) -> bool:
        if isinstance(value, dict) and MARK in value:
            return self._knows(value.get("url"))
        if isinstance(value, dict | list | bool | None):
            return False
        return str(value) in self._texts or (self._outer is not None and self._outer._knows(value))

    # Messages.

    def texts_in(self, error: BaseException) -> list[str]:
        """The hidden texts that an exception's message or traceback would show.

        The code that raised it may hold a hidden field that the engine has never been given. So its
        variables are searched too. The credentials in a URL count as hidden, as clients quote URLs.
        """
        causes, held = causes_of(error), Hiding(self)
        said = "\n".join(map(_said_by, causes))
        is_refusal, has_model = any(isinstance(each, ValidationError) for each in causes), False
        for value in held_by(causes):
            with suppress(Exception):  # It may be half made, or have hints that cannot be read.
                held.add(_texts_of(_hidden_fields(value)))
                cls = value if issubclass(type(value), type) else type(value)
                has_model |= is_refusal and is_model(cls) and may_hide(classes_in_record(cls))
        for cause in causes:
            held.add(getattr(cause, "hidden_texts", ()))
        found = [*held.texts_within(said), *credentials_in(said)]
        # Pydantic quotes what it refuses, and may cut a hidden text in the middle.
        if is_refusal and (has_model or held.has_texts):
            found += [f"input_value={text}" for text in _REFUSED_INPUT.findall(said)]
        return found

    def texts_within(self, said: str) -> list[str]:
        outer = [] if self._outer is None else self._outer.texts_within(said)
        if len(self._texts) < len(self._lengths) * 100:
            return [*(text for text in self._texts if text in said), *outer]
        parts = (said[at : at + length] for length in self._lengths for at in range(len(said)))
        return [*self._texts.intersection(parts), *outer]


def _said_by(error: BaseException) -> str:
    return "\n".join([text_of(error), *map(str, getattr(error, "__notes__", ()))])


def _hidden_fields(value: Any) -> list[Any]:
    cls = type(value)
    if not is_model(cls):
        return [value] if issubclass(cls, SECRETS) else []
    return [getattr(value, f.name, None) for f in fields_of(cls) if f.name in hidden_keys(cls)]


def _texts_of(value: Any) -> Iterator[str]:
    """How each part of a hidden Python value would read.

    The keys of a dict count too, unless they look like the names of fields.
    """
    pending, seen = [value], set()
    for each in pending:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, SECRETS):
            pending.append(each.get_secret_value())
        elif isinstance(each, Mapping):
            pending += [*(key for key in each if not str(key).isidentifier()), *each.values()]
        elif isinstance(each, COLLECTIONS):
            pending += each
        elif is_record(each):
            pending += [getattr(each, field.name, None) for field in fields_of(type(each))]
        else:
            yield from spellings_of(each.decode(errors="replace") if type(each) is bytes else each)
            yield from () if type(each) in SCALARS else spellings_of(repr(each))


# Finds the values that failing code holds, as its error may quote their hidden fields.
#
# Those values may be anything, such as a lazy proxy. So only their types are asked what they are.

COLLECTIONS: Final = (list, tuple, set, frozenset, deque)
# The search must stay quick, as it is made for every failure.
_MAX_OPENED: Final = 500
_MAX_MEMBERS: Final = 100


def held_by(errors: list[BaseException]) -> list[Any]:
    """The variables of the code that these exceptions have passed through, and what those hold."""
    pending: list[Any] = [argument for error in errors for argument in error.args]
    for error in errors:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if not str(frame.f_globals.get("__name__")).startswith(("wf_core.", "asyncio.")):
                pending += frame.f_locals.values()
                pending += map(frame.f_globals.get, frame.f_code.co_names)
    found: dict[int, Any] = {}
    for value in pending:
        if type(value) not in SCALARS and id(value) not in found:
            found[id(value)] = value
            if len(found) < _MAX_OPENED:
                with suppress(Exception):  # Most objects have no attributes to list.
                    pending += islice(_members(value), _MAX_MEMBERS)
    return list(found.values())


def is_model(cls: type) -> bool:
    return issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls)


def _members(value: Any) -> Iterable[Any]:
    cls = type(value)
    members: Iterable[Any] = ()
    if cls is dict or cls in COLLECTIONS:
        members = value.values() if cls is dict else value
    elif is_model(cls):
        members = (getattr(value, field.name, None) for field in fields_of(cls))
    elif cls.__module__ != "builtins" and not issubclass(cls, type):
        members = object.__getattribute__(value, "__dict__").values()
    return members
