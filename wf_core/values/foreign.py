"""The types of pendulum and numpy, which pydantic does not know.

Neither library is imported until a hint or a value shows that it is in use.
"""

from __future__ import annotations

import datetime
from importlib import import_module
from typing import Any, Final, get_args

from pydantic import PydanticUserError, TypeAdapter

from wf_core.values import Json
from wf_core.values.annotations import cached_by_class

_TIME_TYPES: Final = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
_NUMPY_KINDS: Final = {"b": "boolean", "i": "integer", "u": "integer", "f": "number", "U": "string"}


@cached_by_class
def adapter_for(cls: type) -> TypeAdapter[Any] | None:
    """None for a class that pydantic cannot validate."""
    try:
        return TypeAdapter(cls)
    except (PydanticUserError, TypeError):  # The second is for a `Secret` with no inner type.
        return None


def _library_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def is_pendulum(cls: type) -> bool:
    return _library_of(cls) == "pendulum" and issubclass(cls, _TIME_TYPES)


def is_array(cls: type) -> bool:
    return any(_library_of(base) == "numpy" and base.__name__ == "ndarray" for base in cls.__mro__)


def is_numpy_scalar(cls: type) -> bool:
    return _library_of(cls) == "numpy" and issubclass(cls, import_module("numpy").generic)


def is_foreign(cls: type) -> bool:
    return is_pendulum(cls) or is_array(cls) or is_numpy_scalar(cls)


def standard_class(cls: type) -> type:
    """The class of the standard library that a pendulum class extends."""
    return next(base for base in _TIME_TYPES if issubclass(cls, base))


def standard_duration(duration: datetime.timedelta) -> datetime.timedelta:
    """A month counts as 30 days, as it does when pendulum compares."""
    return datetime.timedelta.__add__(duration, datetime.timedelta())


def as_pendulum(value: Any) -> Any:
    pendulum = import_module("pendulum")
    if isinstance(value, datetime.timedelta):
        value = standard_duration(value)
        return pendulum.duration(value.days, value.seconds, value.microseconds)
    if isinstance(value, datetime.datetime) and not value.utcoffset() and not zone_of(value):
        return pendulum.instance(value.replace(tzinfo=None), tz=value.tzinfo and "UTC")
    return pendulum.instance(value, tz=None)


def zone_of(value: datetime.datetime | datetime.time) -> str | None:
    """The name of the time's zone. UTC needs none, as its offset says all."""
    name = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    return name if isinstance(name, str) and name != "UTC" else None


def numpy_to_python(value: Any) -> Any:
    """An array as nested lists, or a scalar as Python's own. Its times become text."""
    if value.dtype.kind == "M":
        return value.astype(str).tolist()
    if value.dtype.kind == "m":
        return value.astype("int64").tolist()
    # A long double has no Python type, and would be given back as it is.
    return (value.astype("float64") if value.dtype.kind == "f" else value).tolist()


def schema_of(cls: type) -> Json:
    if is_array(cls):
        return {"type": "array"}
    if is_pendulum(cls):
        return TypeAdapter(standard_class(cls)).json_schema()
    numpy = import_module("numpy")
    is_concrete = cls in numpy.sctypeDict.values()
    kind = _NUMPY_KINDS.get(numpy.dtype(cls).kind) if is_concrete else None
    return {"type": kind} if kind else {}


def from_json(hint: Any, cls: type, value: Any) -> Any:
    """The value as an instance of a foreign class. Raises `ValueError` if it is none."""
    if is_pendulum(cls):
        adapter = adapter_for(standard_class(cls))
        assert adapter is not None
        return as_pendulum(adapter.validate_python(value))
    numpy = import_module("numpy")
    try:
        if not is_array(cls):
            if value is None or isinstance(value, list | dict):
                raise ValueError("it is no single value")
            return cls(value) if cls in numpy.sctypeDict.values() else numpy.array(value)[()]
        if not isinstance(value, list):
            raise ValueError("it is no list")
        # The hint is `ndarray[shape, dtype[scalar]]`, or `NDArray[scalar]`.
        named = [*get_args(hint)[-1:], *(get_args(get_args(hint)[-1]) if get_args(hint) else ())]
        dtype = next((scalar for scalar in named if scalar in numpy.sctypeDict.values()), None)
        return numpy.array(value, dtype=dtype)
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None
