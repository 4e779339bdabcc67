"""Makes JSON ready for validation where pydantic alone would not give the right value."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, WrapValidator
from typing_extensions import TypeAliasType

from wf_core.values import Json, as_plain, foreign
from wf_core.values.annotations import (
    alternatives,
    class_of,
    classes_in,
    field_named,
    fields_of,
    inner_hint,
    is_record,
    is_union,
    member_hint,
    outer_classes,
    union_of,
)
from wf_core.values.exact import UnknownClassError, rebuild
from wf_core.values.notes import Noted, NotedObject, notes_in, without_note
from wf_core.values.noting import UNSET

_NOT_REBUILT = object()


def honouring_notes(hint: Any, aliases: tuple[Any, ...] = ()) -> Any:
    """The same hint, but a value that its note rebuilds is taken as it is, unvalidated."""
    origin, arguments = get_origin(hint), get_args(hint)
    is_container = origin not in (None, Literal) and inner_hint(hint) is hint
    again = partial(honouring_notes, aliases=aliases)
    inner: Any
    if origin is None and inner_hint(hint) is not hint and hint not in aliases:
        return honouring_notes(inner_hint(hint), (*aliases, hint))
    if origin is Annotated:
        inner = Annotated[again(arguments[0]), *arguments[1:]]
    elif is_union(hint):
        inner = union_of(map(again, arguments))
    elif is_container and class_of(hint).__module__.startswith(("builtins", "collections")):
        inner = origin[tuple(a if a is ... else again(a) for a in arguments)]
    else:
        return Annotated[hint, WrapValidator(partial(_validate, hint, True))]
    return Annotated[inner, WrapValidator(partial(_validate, hint, False))]


def _validate(hint: Any, is_innermost: bool, value: Any, validate: Callable[[Any], Any]) -> Any:
    rebuilt = _NOT_REBUILT if _only_adds_zone(value) else _rebuilt(value, hint)
    if rebuilt is not _NOT_REBUILT and _is_instance(rebuilt, hint):
        return rebuilt
    if not is_innermost:
        return validate(value)
    validated = validate(prepared(value, hint))
    if isinstance(value, dict):
        _restore_fields(validated, value, hint)
    return validated


def _only_adds_zone(value: Any) -> bool:
    """Whether a note holds nothing but a time's zone.

    Such a time is validated as any other, as the hint that stored it would not change it.
    """
    return isinstance(value, Noted) and value.note["is"] == "datetime" and "final" not in value.note


def _restore_fields(validated: Any, given: Json, hint: Any) -> None:
    """Put a model's noted fields back as they were.

    Validating an object has validated its noted fields again, which may have changed them.
    """
    for key, member in given.items():
        if type(validated) is dict and notes_in(member):
            if object not in outer_classes(inner := member_hint(hint, key)):
                validated[key] = _restored(member, inner)
        elif is_record(validated) and isinstance(member, NotedObject):
            field = field_named(type(validated), key)
            if field and is_record(getattr(validated, field.name, None)):
                object.__setattr__(validated, field.name, _restored(member, field.hint))


def _restored(value: Any, hint: Any) -> Any:
    return adapter_with_any_class(honouring_notes(hint)).validate_python(value)


def _is_instance(value: object, hint: Any) -> bool:
    """Whether a rebuilt value already has the hinted type.

    `Any` takes the JSON form. A `TypedDict` is a class that nothing is an instance of.
    """
    classes = [cls for cls in outer_classes(hint) if not hasattr(cls, "__total__")]
    return any(isinstance(value, cls) for cls in classes if cls is not object)


def _rebuilt(value: Any, hint: Any) -> Any:
    if not isinstance(value, Noted) or value.note["is"] == UNSET:
        return _NOT_REBUILT
    try:
        rebuilt = rebuild({"data": as_plain(value), **value.note}, classes_in(hint))
    except UnknownClassError:
        return _NOT_REBUILT
    except (LookupError, TypeError, AttributeError, ImportError) as error:
        raise ValueError(f"its stored form cannot be read ({error!r})") from None
    # These members have been written to since the note was made.
    for key in value.note.get("changed", ()):
        if isinstance(value, dict) and (field := field_named(type(rebuilt), key)):
            object.__setattr__(rebuilt, field.name, _restored(value[key], field.hint))
    return rebuilt


def adapter_with_any_class(hint: Any) -> TypeAdapter[Any]:
    """A pydantic adapter that allows classes which pydantic does not know.

    Pydantic takes no settings beside a model or a dataclass, but it does beside an alias.
    """
    make_alias: Callable[[str, Any], Any] = TypeAliasType
    return TypeAdapter(make_alias("Hinted", hint), config=ConfigDict(arbitrary_types_allowed=True))


def prepared(value: Any, hint: Any) -> Any:
    """A copy with the noted and the foreign parts made, and fields under their input keys."""
    rebuilt = _rebuilt(value, hint)
    if rebuilt is not _NOT_REBUILT and _is_instance(rebuilt, hint):
        return rebuilt
    classes = outer_classes(hint)
    if isinstance(value, Noted) and value.note["is"] == "secret" and str in classes:
        raise ValueError(f"it is a secret, whose text is masked. Hint it as {value.note['class']}")
    for alternative in alternatives(hint) if value is not None else ():
        cls = class_of(alternative)
        if foreign.is_foreign(cls) and type(without_note(value)) not in classes:
            is_time = rebuilt is not _NOT_REBUILT and foreign.is_pendulum(cls)
            return foreign.from_json(alternative, cls, rebuilt if is_time else as_plain(value))
    if _only_adds_zone(value) and any(cls.__name__.endswith("Datetime") for cls in classes):
        return rebuilt  # For pydantic's own, such as AwareDatetime, which have no instances.
    if isinstance(value, list):
        return [prepared(member, member_hint(hint, index)) for index, member in enumerate(value)]
    if not isinstance(value, dict):
        return without_note(value)
    members = {key: prepared(member, member_hint(hint, key)) for key, member in value.items()}
    for field in (field for cls in classes for field in fields_of(cls)):
        if field.output_key in members and members.keys().isdisjoint(field.input_keys):
            members[field.input_keys[0]] = members.pop(field.output_key)
    return members
