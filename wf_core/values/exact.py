"""The exact form of a Python value: JSON that says what type each part has.

It is what a note holds, and two values count as the same when their exact forms are equal.
`docs/storage-format.md` lists its kinds.
"""

from __future__ import annotations

import base64
import datetime
import enum
import math
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from hashlib import blake2b
from importlib import import_module
from itertools import chain
from pathlib import PurePath
from typing import Any, Final
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, PydanticUserError, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError

from wf_core.values import Json, encode_sorted, foreign
from wf_core.values.annotations import (
    Classes,
    cached_by_class,
    classes_in_record,
    fields_of,
    is_record,
)
from wf_core.values.files import FileValue
from wf_core.values.notes import SCALARS

SECRETS: Final = (SecretStr, SecretBytes, Secret)
COLLECTIONS: Final[dict[str, type]] = {
    kind.__name__: kind for kind in (tuple, set, frozenset, deque)
}


def exact_form(value: object) -> Any:
    return _Describer().describe(value)


def is_same(one: object, other: object) -> bool:
    return bool(exact_form(one) == exact_form(other))


def exact_identity(values: Json) -> bytes:
    """What tells these values from others that have the same JSON, such as their classes."""
    forms = {name: exact_form(v) for name, v in values.items() if type(v) not in SCALARS}
    return encode_sorted(without_modules(forms)) if forms else b""


def without_modules(form: Any) -> Any:
    """A form that stays the same when its classes' file moves, as a DAG file's module name does."""
    if isinstance(form, list | tuple):
        return [part if type(part) in SCALARS else without_modules(part) for part in form]
    if not isinstance(form, dict):
        return form
    left_out = ("module", "variant") if "is" in form else ()
    return {key: without_modules(part) for key, part in form.items() if key not in left_out}


class _Describer:
    def __init__(self) -> None:
        self._open_records: set[int] = set()
        # How many parts have been met that cannot be described, such as a client.
        self._opaque = 0

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return {"is": "float", "data": repr(value)}
        if kind in SCALARS:
            return value
        if isinstance(value, enum.Enum):
            return {"is": "enum", **_class(value), "data": self.describe(value.value)}
        if isinstance(value, list):
            return list(map(self.describe, value))
        if is_record(value):
            return self._record(value)
        if isinstance(value, Mapping):
            return self._mapping(value)
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            return _time(value)
        for name, collection in COLLECTIONS.items():
            if isinstance(value, collection):
                return self._collection(name, value)
        return self._other(value)

    def _mapping(self, value: Mapping[Any, Any]) -> Json:
        if all(type(key) is str for key in value):
            return {"is": "dict", "data": {key: self.describe(v) for key, v in value.items()}}
        return {"is": "pairs", "data": [self.describe(list(pair)) for pair in value.items()]}

    def _collection(self, name: str, value: Any) -> Json:
        members = list(map(self.describe, value))
        if isinstance(value, set | frozenset):
            members.sort(key=encode_sorted)
        if hasattr(value, "_fields"):
            return {"is": "namedtuple", **_class(value), "data": members}
        return {"is": name, "data": members}

    def _record(self, value: Any) -> Json:
        if id(value) in self._open_records:
            return self._opaque_part(value)
        self._open_records.add(id(value))
        names = [field.name for field in fields_of(type(value)) if hasattr(value, field.name)]
        if isinstance(value, BaseModel):
            extra, private = value.__pydantic_extra__, value.__pydantic_private__
        else:
            own = getattr(value, "__dict__", {})
            extra, private = None, {name: own[name] for name in own if name not in names}
        fields = self._storable({name: getattr(value, name) for name in names})
        form = {"is": "record", **_class(value), "fields": fields}
        if isinstance(value, BaseModel) and (variant := _variant_of(type(value))):
            form["variant"] = variant
        if extra:
            form["extra"] = self._storable(extra)
        private = self._storable(private or {})
        if private:
            form["private"] = private
        if len(fields) < len(names):
            # Only the class's own validation can make what is left out.
            form["json"] = _own_json(value)
        self._open_records.remove(id(value))
        return form

    def _storable(self, attributes: Mapping[str, Any]) -> Json:
        forms = {}
        for name, attribute in attributes.items():
            before = self._opaque
            form = self.describe(attribute)
            if self._opaque == before:
                forms[name] = form
            self._opaque = before
        return forms

    def _other(self, value: Any) -> Any:
        kind = type(value)
        if foreign.is_array(kind) or foreign.is_numpy_scalar(kind):
            data = self.describe(foreign.numpy_to_python(value))
            if not foreign.is_array(kind) and value.dtype.kind not in "Mm":
                return data
            shape = list(value.shape) if foreign.is_array(kind) else None
            return {"is": "numpy", "dtype": value.dtype.str, "shape": shape, "data": data}
        if isinstance(value, bytes | bytearray):
            return {"is": "bytes", "data": base64.b64encode(value).decode()}
        if isinstance(value, SECRETS):
            return {
                "is": "secret",
                **_class(value),
                "data": self.describe(value.get_secret_value()),
            }
        data = _own_json(value)
        if data is not None:
            return {"is": "other", **_class(value), "data": data}
        for base in (str, int, float):
            if isinstance(value, base):
                return self.describe(str.__str__(value) if isinstance(value, str) else base(value))
        return self._opaque_part(value)

    def _opaque_part(self, value: object) -> Json:
        self._opaque += 1
        return {"is": "opaque", **_class(value)}


def _class(value: object) -> Json:
    return {"class": type(value).__name__, "module": type(value).__module__}


@cached_by_class
def _variant_of(cls: Any) -> str:
    """For a model that a function has made: what tells it from others of its name and module."""
    is_generic = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") is not None
    if (
        is_generic
        or getattr(sys.modules.get(cls.__module__), "__dict__", {}).get(cls.__name__) is cls
    ):
        return ""
    with suppress(PydanticUserError):
        return blake2b(encode_sorted(cls.model_json_schema()), digest_size=8).hexdigest()
    return ""


def _own_json(value: object) -> Any:
    """What pydantic makes of it by its class, or None if it cannot."""
    adapter = foreign.adapter_for(type(value))
    if adapter is None:
        return None
    try:
        return adapter.dump_python(value, mode="json", by_alias=True, round_trip=True)
    except (PydanticSerializationError, UnicodeDecodeError):
        return None


def _time(value: Any) -> Json:
    kind = foreign.standard_class(type(value))
    form: Json = {"is": kind.__name__}
    if kind is datetime.timedelta:
        length = foreign.standard_duration(value)
        form["data"] = [length.days, length.seconds, length.microseconds]
        # A pendulum duration of a month is not one of 30 days. An interval has a fixed length.
        if foreign.is_pendulum(type(value)) and not hasattr(value, "start"):
            form |= {unit: count for unit in ("years", "months") if (count := getattr(value, unit))}
    else:
        form["data"] = value.isoformat()
    if kind in (datetime.datetime, datetime.time) and (zone := foreign.zone_of(value)):
        form["zone"] = zone
    if foreign.is_pendulum(type(value)):
        form["pendulum"] = True
    return form


# From an exact form back to the Python value. No validator runs, as the value has passed them.
#
# A stored name never leads to an import. It only chooses among the classes that the hint names, and
# their subclasses.

# Airflow and `wf` make up a name for a file that they run, and Python calls it `__main__`.
MADE_UP: Final = ("unusual_prefix_", "_wf_", "__main__")
# A field of any type may hold these.
_ALWAYS_KNOWN: Final = frozenset({Decimal, UUID, PurePath, FileValue, *SECRETS})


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
            return _rebuilt_time(form)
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
    candidates = [cls for cls in candidates if cls is not BaseModel]
    while candidates:
        named = [cls for cls in reversed(candidates) if cls.__name__ == form["class"]]
        if named:
            return max(named, key=lambda cls: cls.__module__ == form["module"])
        candidates = list(chain.from_iterable(map(type.__subclasses__, candidates)))
    return _model_named(form) if BaseModel in classes and form["is"] == "record" else None


def _model_named(form: Json) -> type | None:
    """Among all models, many have one name. So the module and the fields must fit too."""
    name, module = form["class"], form["module"]

    def fits(cls: Any) -> bool:
        is_model = isinstance(cls, type) and issubclass(cls, BaseModel) and cls.__name__ == name
        is_same_variant = is_model and _variant_of(cls) in ("", form.get("variant"))
        return is_same_variant and form["fields"].keys() <= cls.model_fields.keys()

    found: type | None = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if fits(found) and "variant" not in form:
        return found
    models: list[type] = [BaseModel]
    for cls in models:
        models += type.__subclasses__(cls)
    named = [cls for cls in reversed(models) if cls.__name__ == name and fits(cls)]
    named = [cls for cls in named if _variant_of(cls)] or named if "variant" in form else named
    moved = [c for c in named if module.startswith(MADE_UP) or c.__module__.startswith(MADE_UP)]
    return next(iter([cls for cls in named if cls.__module__ == module] or moved), None)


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


def _rebuilt_time(form: Json) -> Any:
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
