"""From an exact form back to the Python value. No validator runs, as the value has passed them.

A stored name never leads to an import. It only chooses among the classes that the hint names, and
their subclasses.
"""

from __future__ import annotations

import base64
import datetime
import enum
from decimal import Decimal
from importlib import import_module
from itertools import chain
from pathlib import PurePath
from typing import Any, Final
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from wf_core.values import Json, foreign
from wf_core.values.annotations import Classes, classes_in_record, fields_of
from wf_core.values.exact import COLLECTIONS, SECRETS

# A field of any type may hold these.
_ALWAYS_KNOWN: Final = frozenset({Decimal, UUID, PurePath, *SECRETS})


class UnknownClassError(Exception):
    """The value is of a class that the hint does not name, or that has changed too much."""


def rebuild(form: Any, classes: Classes) -> Any:
    if isinstance(form, list):
        return [rebuild(member, classes) for member in form]
    if not isinstance(form, dict):
        return form
    data = form.get("data")
    match kind := form["is"]:
        case "plain" | "wrapped":
            return data
        case "float":
            return float(form["data"])
        case "bytes":
            return base64.b64decode(form["data"])
        case "dict":
            return {key: rebuild(member, classes) for key, member in form["data"].items()}
        case "pairs":
            return dict(rebuild(data, classes))
        case "datetime" | "date" | "time" | "timedelta":
            return _time(form)
        case "numpy":
            array = import_module("numpy").array(rebuild(data, classes), dtype=form["dtype"])
            return array[()] if form["shape"] is None else array.reshape(form["shape"])
        case _ if kind in COLLECTIONS:
            return COLLECTIONS[kind](rebuild(data, classes))
    return _instance(form, classes)


def _instance(form: Json, classes: Classes) -> Any:
    kind, data = form["is"], form.get("data")
    cls = _class_named(form, classes)
    if cls is None:
        raise UnknownClassError
    if kind == "record":
        return _record(form, cls)
    if kind == "namedtuple" and issubclass(cls, tuple):
        return cls(*rebuild(data, classes))
    if kind in ("enum", "secret") and issubclass(cls, (enum.Enum, *SECRETS)):
        return cls(rebuild(data, classes))
    if kind == "other" and (adapter := foreign.adapter_for(cls)) is not None:
        return adapter.validate_python(data)
    raise UnknownClassError


def _class_named(form: Json, classes: Classes) -> type | None:
    """Find a stored class among those that the hint names.

    A DAG file's module has another name in each deployment, so the module only breaks ties.
    """
    candidates = [cls for cls in (*classes, *_ALWAYS_KNOWN) if cls.__module__ != "builtins"]
    while candidates:
        named = [cls for cls in reversed(candidates) if cls.__name__ == form["class"]]
        if named:
            return max(named, key=lambda cls: cls.__module__ == form["module"])
        candidates = list(chain.from_iterable(map(type.__subclasses__, candidates)))
    return None


def _record(form: Json, cls: type) -> Any:
    def attributes(group: str) -> Json:
        forms = form.get(group, {})
        return {name: _attribute(forms[name], classes_in_record(cls)) for name in forms}

    stored, values = attributes("fields"), {}
    validated = _validated(form, cls) if "json" in form else None
    for field in fields_of(cls):
        if field.name in stored:
            values[field.name] = stored[field.name]
        elif validated is not None:
            values[field.name] = getattr(validated, field.name)
        elif field.make_default is not None:
            values[field.name] = field.make_default()
        else:
            raise UnknownClassError
    if issubclass(cls, BaseModel):
        # `model_post_init` runs here, and may change what it is given, so it is given copies.
        copies = values | {n: v for n, v in attributes("fields").items() if n in values}
        model = cls.model_construct(**copies, **attributes("extra"))
        model.__dict__.update(values)
        if model.__pydantic_private__ is not None:
            model.__pydantic_private__.update(attributes("private"))
        return model
    instance: Any = object.__new__(cls) if validated is None else validated
    for name, value in (values | attributes("private")).items():
        object.__setattr__(instance, name, value)
    return instance


def _validated(form: Json, cls: type) -> Any:
    adapter = foreign.adapter_for(cls)
    if adapter is None or form["json"] is None:
        return None
    return adapter.validate_python(form["json"])


def _attribute(form: Any, classes: Classes) -> Any:
    try:
        return rebuild(form, classes)
    except UnknownClassError:
        if object not in classes:
            raise
        return _as_data(form)


def _as_data(form: Any) -> Any:
    """Rebuild a value as plain data.

    A field of any type names no class, so what it held comes back as plain data.
    """
    if isinstance(form, list):
        return list(map(_as_data, form))
    if not isinstance(form, dict):
        return form
    if form["is"] in ("record", "dict"):
        members = form["fields"] if form["is"] == "record" else form["data"]
        return {name: _as_data(member) for name, member in members.items()}
    return form["data"] if form["is"] == "other" else _as_data(form["data"])


def _time(form: Json) -> Any:
    if form["is"] == "timedelta":
        days, seconds, microseconds = form["data"]
        if not form.get("pendulum"):
            return datetime.timedelta(days, seconds, microseconds)
        years, months = form.get("years", 0), form.get("months", 0)
        days -= years * 365 + months * 30
        return import_module("pendulum").duration(
            days, seconds, microseconds, years=years, months=months
        )
    value = getattr(datetime, form["is"]).fromisoformat(form["data"])
    if "zone" in form:
        value = _in_zone(value, ZoneInfo(form["zone"]))
    return foreign.as_pendulum(value) if form.get("pendulum") else value


def _in_zone(value: Any, zone: ZoneInfo) -> Any:
    """Put a time back into its named zone.

    When clocks go back an hour happens twice, and the offset says which of the two this is.
    """
    for fold in (0, 1):
        if (local := value.replace(tzinfo=zone, fold=fold)).utcoffset() == value.utcoffset():
            return local
    return value.astimezone(zone)
