"""Reading type hints: which classes one names, and the hints of its fields and elements.

A hint may name what only a type checker imports. From Python 3.14 on, even `inspect.signature` and
`__annotations__` then raise, as they evaluate the hints. So use `read_signature` for parameters.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import inspect
import sys
import types
import typing
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from typing import Annotated, Any, Final, Literal, TypeVar, Union, get_args, get_origin

from pydantic import AliasChoices, BaseModel, RootModel
from pydantic.fields import FieldInfo

if sys.version_info >= (3, 14):
    import annotationlib

T = TypeVar("T")
Classes = frozenset[type]

# What evaluating a hint raises if a name in it, or a submodule, is not imported at run time.
UNDEFINED_NAME: Final = (NameError, AttributeError)

_EMPTY: Final = (dict, list, tuple, set, frozenset)
_WRAPPERS: Final = ("Annotated", "Required", "NotRequired", "ReadOnly", "Final")


def cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(function)


def read_signature(
    function: Callable[..., Any], *, follow_wrapped: bool = True
) -> inspect.Signature:
    """`inspect.signature`, with no hint evaluated."""
    options: dict[str, Any] = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        options["annotation_format"] = annotationlib.Format.STRING
    return inspect.signature(function, **options)


class OtherKeys:
    """Among a hint's classes, it says that a mapping there has keys that are not text."""


class ModelClasses:
    """Among the classes of some arguments, it says that a model's class may be one of them."""


@dataclasses.dataclass(frozen=True)
class Field:
    """A field of a model, a dataclass or a `TypedDict`.

    Validation looks for it under `input_keys`, and its JSON form has it under `output_key`.
    """

    name: str
    hint: Any
    input_keys: tuple[str, ...]
    output_key: str
    make_default: Callable[[], Any] | None = None
    # Whether the default is the same whenever it is made, as a new id or the time is not.
    has_fixed_default: bool = False
    is_excluded: bool = False

    @functools.cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.output_key, *self.input_keys, self.name)))


def is_record(value: object) -> bool:
    """Whether it is an instance of a model or a dataclass."""
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))


@cached_by_class
def fields_of(cls: type) -> tuple[Field, ...]:
    """A class that declares no fields has none."""
    declared = getattr(cls, "__pydantic_fields__", None)
    if declared is not None:
        return tuple(_model_field(name, info) for name, info in declared.items())
    if dataclasses.is_dataclass(cls):
        hints = _hints_of(cls)
        return tuple(_dataclass_field(f, hints.get(f.name, Any)) for f in dataclasses.fields(cls))
    if issubclass(cls, dict | tuple):
        return tuple(Field(name, hint, (name,), name) for name, hint in _hints_of(cls).items())
    return ()


def _hints_of(cls: type) -> dict[str, Any]:
    names = {cls.__name__: cls}
    try:
        return typing.get_type_hints(cls, localns=names, include_extras=True)
    except UNDEFINED_NAME:  # Such as a class that is local to a function.
        return {
            name: hint
            for base in reversed(cls.__mro__)
            for name, hint in readable_hints(base, _globals_of(base), names).items()
        }


def _globals_of(cls: type) -> dict[str, Any]:
    return dict(getattr(sys.modules.get(cls.__module__), "__dict__", {}))


def readable_hints(
    owner: Any, global_names: dict[str, Any], local_names: dict[str, Any] | None = None
) -> dict[str, Any]:
    """A function's or a class's own hints. One that names something undefined is `Any`.

    The others still count: a model among them may have hidden fields.
    """
    if sys.version_info >= (3, 14):
        written = annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    else:
        written = inspect.get_annotations(owner)
    hints = dict.fromkeys(written, Any)
    for name, hint in written.items():
        alone = type("Alone", (), {"__annotations__": {name: hint}})
        with suppress(*UNDEFINED_NAME, TypeError):
            hints |= typing.get_type_hints(alone, global_names, local_names, include_extras=True)
    return hints


def _model_field(name: str, info: FieldInfo) -> Field:
    alias = info.validation_alias or name
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    input_keys = tuple(choice for choice in choices if isinstance(choice, str)) or (name,)
    has_default = not info.is_required() and not info.default_factory_takes_validated_data
    default = (
        functools.partial(info.get_default, call_default_factory=True) if has_default else None
    )
    hint = Annotated[info.annotation, *info.metadata] if info.metadata else info.annotation
    output_key = info.serialization_alias or name
    is_fixed = has_default and info.default_factory in (None, *_EMPTY)
    return Field(name, hint, input_keys, output_key, default, is_fixed, info.exclude is True)


def _dataclass_field(field: dataclasses.Field[Any], hint: Any) -> Field:
    plain = Field(field.name, hint, (field.name,), field.name)
    factory = field.default_factory
    if factory is not dataclasses.MISSING:
        return dataclasses.replace(plain, make_default=factory, has_fixed_default=factory in _EMPTY)
    if field.default is not dataclasses.MISSING:
        return dataclasses.replace(
            plain, make_default=lambda: field.default, has_fixed_default=True
        )
    return plain


def field_named(cls: type, key: str) -> Field | None:
    """The field that has this key in JSON, or else this name."""
    fields = fields_of(cls)
    by_alias = (f for f in fields if key == f.output_key or key in f.input_keys)
    return next(by_alias, None) or next((f for f in fields if f.name == key), None)


def inner_hint(hint: Any) -> Any:
    """What a wrapper, such as `Annotated` or an alias, stands for. Any other hint is itself."""
    origin = get_origin(hint)
    if getattr(origin, "_name", getattr(origin, "__name__", "")) in _WRAPPERS:
        return get_args(hint)[0]
    if type(origin or hint).__name__ == "TypeAliasType":
        try:
            return (origin or hint).__value__
        except UNDEFINED_NAME:  # The value of a `type` statement is evaluated only now.
            return Any
    return hint.__supertype__ if isinstance(hint, typing.NewType) else hint


def is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, types.UnionType)


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, without wrappers. Any other hint is its own only member."""
    inner = inner_hint(hint)
    if inner is not hint:
        return alternatives(inner)
    if is_union(hint):
        return [found for member in get_args(hint) for found in alternatives(member)]
    if get_origin(hint) is Literal:
        return [type(value) for value in get_args(hint)]
    return [type(None) if hint is None else hint]


def class_of(alternative: Any) -> type:
    """`object` stands for anything that names no class, such as `Any`."""
    cls = get_origin(alternative) or getattr(alternative, "__bound__", None) or alternative
    return cls if isinstance(cls, type) and cls is not Any else object


def outer_classes(hint: Any) -> tuple[type, ...]:
    """The classes that a value of this hint may itself be an instance of."""
    return tuple(dict.fromkeys(map(class_of, alternatives(hint))))


def union_of(hints: Iterable[Any]) -> Any:
    members = tuple(hints)
    return Union[members] if members else Any  # noqa: UP007 - the members are not known here


def member_hint(hint: Any, key: str | int | None) -> Any:
    """The hint of a field or an element. With the key None, it is that of any element."""
    found = []
    for alternative in alternatives(hint):
        cls, arguments = class_of(alternative), get_args(alternative)
        if issubclass(cls, RootModel):
            found.append(member_hint(fields_of(cls)[0].hint, key))
        elif issubclass(cls, tuple) and ... not in arguments:
            elements = [field.hint for field in fields_of(cls)] or list(arguments)
            found += elements[key : key + 1] if isinstance(key, int) else elements
        elif fields_of(cls) or issubclass(cls, BaseModel):
            field = field_named(cls, str(key))
            found += [field.hint] if field else _computed_hints(cls, str(key))
        elif issubclass(cls, Mapping):
            found.append(arguments[1] if len(arguments) == 2 else Any)
        elif cls is object or (issubclass(cls, Iterable) and cls not in (str, bytes)):
            found.append(arguments[0] if arguments and cls.__module__ != "numpy" else Any)
    return union_of(found)


def _computed_hints(cls: type, key: str) -> list[Any]:
    """The hint of a model's computed field, if it has one by this name."""
    computed = getattr(cls, "__pydantic_computed_fields__", {})
    getters = (c.wrapped_property for name, c in computed.items() if key in (name, c.alias))
    functions = (getattr(getter, "fget", None) or getter.func for getter in getters)
    try:
        return [typing.get_type_hints(function).get("return", Any) for function in functions]
    except UNDEFINED_NAME:
        return [Any]


def parts_of(hint: Any) -> list[Any]:
    """The hint and every hint inside it, at any depth, with their wrappers."""
    parts, seen = [hint], set()
    for part in parts:
        if id(part) in seen:
            continue
        seen.add(id(part))
        inner = inner_hint(part)
        if inner is not part:
            parts.append(inner)
        elif get_origin(part) is Literal:
            parts += alternatives(part)
        else:
            cls = class_of(part)
            parts += [argument for argument in get_args(part) if argument is not ...]
            parts += [field.hint for field in fields_of(cls)]
            if cls in _EMPTY and not get_args(part):
                parts.append(Any)
    return parts


def classes_in(hint: Any) -> Classes:
    """Every class that the hint names, at any depth. `object` stands for a part that is open."""
    found: set[type] = set()
    for part in parts_of(hint):
        if inner_hint(part) is part and not is_union(part) and get_origin(part) is not Literal:
            found.add(cls := type(None) if part is None else class_of(part))
            if isinstance(part, TypeVar):  # Its caller chooses it, as for `message.parsed`.
                found.add(BaseModel)
            keys = get_args(part)[:1] if issubclass(cls, Mapping) else ()
            if keys and not set(outer_classes(keys[0])) <= {str, object}:
                found.add(OtherKeys)
    return frozenset(found)


@cached_by_class
def classes_in_record(cls: type) -> Classes:
    return classes_in(cls)


def metadata_in(hint: Any) -> list[Any]:
    """What `Annotated` adds to the hint, at any depth: validators, serialisers, constraints."""
    return [item for part in parts_of(hint) for item in getattr(part, "__metadata__", ())]


# Pairs the members of a Python value with those of its JSON form.


def members_of(value: Any, converted: Any) -> dict[Any, Any]:
    """The members of a value, by their keys or indices in its JSON form, where those are clear."""
    if isinstance(value, RootModel):
        return members_of(value.root, converted)
    if isinstance(converted, list) and isinstance(value, list | tuple | deque):
        return dict(enumerate(value)) if len(value) == len(converted) else {}
    if isinstance(converted, list) and isinstance(value, Set):
        return _times_in_set(value, converted)
    if not isinstance(converted, dict):
        return {}
    if is_record(value):
        found = dict(getattr(value, "__pydantic_extra__", None) or {})
        for field in fields_of(type(value)):
            key = field.output_key if field.output_key in converted else None
            key = key or next((key for key in field.keys if key in converted), field.name)
            found[key] = getattr(value, field.name, None)
    elif isinstance(value, Mapping) and all(type(key) is str for key in value):
        found = dict(value)
    elif isinstance(value, Mapping) and len(value) == len(converted):
        found = dict(zip(converted, value.values(), strict=True))
    else:
        return {}
    return {key: member for key, member in found.items() if key in converted}


def _times_in_set(value: Set[Any], converted: list[Any]) -> dict[int, Any]:
    """The times in a set, by their indices in its JSON form.

    A set's JSON form is sorted, so its members are found by their text.
    """
    by_text = {}
    for member in value:
        if isinstance(member, datetime.datetime):
            by_text[member.isoformat()] = by_text[member.isoformat().replace("+00:00", "Z")] = (
                member
            )
    texts = ((index, text) for index, text in enumerate(converted) if isinstance(text, str))
    return {index: by_text[text] for index, text in texts if text in by_text}


def name_of(function: Callable[..., Any]) -> str:
    """A function's name, that of a partial's function, or that of a callable object's class."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
