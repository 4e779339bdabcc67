"""A Hypothesis strategy for type hints, each with a value of that type."""

import dataclasses
import datetime
import enum
import ipaddress
import itertools
from collections import deque
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import numpy.typing as npt
import pendulum
import pydantic
from hypothesis import strategies as st
from typing_extensions import TypedDict

_numbers = itertools.count()


class Colour(enum.Enum):
    NONE = 0
    RED = "red"


ZONES = st.sampled_from(["Europe/Paris", "America/New_York", "Australia/Lord_Howe", "UTC"])
NAIVE = st.datetimes(
    datetime.datetime(1990, 1, 1), datetime.datetime(2100, 1, 1)
) | st.sampled_from(
    # In Paris the first never happens, and the others are the same hour, which happens twice.
    [
        datetime.datetime(2026, 3, 29, 2, 30),
        *(datetime.datetime(2026, 10, 25, 2, 30, fold=f) for f in (0, 1)),
    ]
)
OFFSETS = st.sampled_from([None, datetime.UTC, datetime.timezone(datetime.timedelta(hours=-3.5))])
SMALL = st.integers(-50, 50)
TEXT = st.text(st.characters(codec="utf-8"), max_size=4)
DURATIONS = st.timedeltas(datetime.timedelta(days=-900), datetime.timedelta(days=900))
DECIMALS = st.decimals(allow_nan=False, allow_infinity=False, min_value=-(10**9), max_value=10**9)

HASHABLE = [
    (int, st.integers()),
    (str, TEXT),
    (bytes, st.binary(max_size=4)),
    (Decimal, DECIMALS),
    (UUID, st.uuids()),
    (Colour, st.sampled_from(Colour)),
    (Path, st.sampled_from([Path("out/a.txt"), Path("/")])),
    (datetime.date, st.dates()),
    (datetime.timedelta, DURATIONS),
    (
        datetime.datetime,
        st.builds(lambda at, tz: at.replace(tzinfo=tz), NAIVE, OFFSETS | ZONES.map(ZoneInfo)),
    ),
    (tuple[int, str], st.tuples(SMALL, TEXT)),
]
SIMPLE = [
    *HASHABLE,
    (bool, st.booleans()),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (Literal["a", 1], st.sampled_from(["a", 1])),
    (datetime.time, st.times()),
    (ipaddress.IPv4Address, st.ip_addresses(v=4)),
    (pydantic.SecretStr, TEXT.map(pydantic.SecretStr)),
    (Annotated[int, pydantic.AfterValidator(lambda n: 2 * n)], SMALL),
    (Annotated[str, pydantic.BeforeValidator(lambda text: f"<{text}>")], TEXT),
    (str | Decimal | datetime.date, TEXT | DECIMALS | st.dates()),
    (
        pendulum.DateTime,
        st.builds(lambda at, zone: pendulum.instance(at, "UTC").in_tz(zone), NAIVE, ZONES),
    ),
    (pendulum.Date, st.dates().map(pendulum.instance)),
    (pendulum.Duration, st.builds(pendulum.duration, days=SMALL, seconds=SMALL, months=SMALL)),
    (np.float32, st.floats(-9, 9, width=32).map(np.float32)),
    (np.int64, SMALL.map(np.int64)),
    (npt.NDArray[np.float32], st.lists(SMALL, max_size=3).map(lambda n: np.array(n, "f4") / 3)),
    (
        np.ndarray,
        st.sampled_from([np.eye(2), np.zeros((0, 3), "u1"), np.array(["2026-01-31"], "M8[D]")]),
    ),
]


@st.composite
def models(draw, inner):
    """With aliases, defaults, hidden fields, and a validator that changes the model each time."""
    hint, values = draw(inner)
    options = draw(
        st.sampled_from(
            [
                {},
                {"alias": "theValue"},
                {"validation_alias": "given"},
                {"serialization_alias": "shown"},
                {"validation_alias": "given", "serialization_alias": "shown", "default": None},
                {"exclude": True},
            ]
        )
    )
    counts = draw(st.booleans())

    class Base(
        pydantic.BaseModel,
        arbitrary_types_allowed=True,
        extra=draw(st.sampled_from(["ignore", "forbid"])),
    ):
        validations: int = 0
        anything: Any = None
        _private: int = 0

        @pydantic.model_validator(mode="after")
        def _count(self):
            self.validations += counts
            return self

    fields = {"value": (hint, pydantic.Field(**options))}
    cls = pydantic.create_model(f"Model{next(_numbers)}", __base__=Base, **fields)

    def make(value, private, anything):
        model = cls.model_construct(value=value, validations=1, anything=anything)
        model._private = private
        return model

    return cls, st.builds(
        make, values, st.sampled_from([0, 0, 7]), st.sampled_from([None, None, (1, Decimal(2))])
    )


@st.composite
def dataclass_types(draw, inner):
    hint, values = draw(inner)
    fields = [("value", hint), ("later", int, dataclasses.field(init=False, default=0))]
    cls = dataclasses.make_dataclass(f"Data{next(_numbers)}", fields)

    def make(value, later):
        (made := cls(value)).later = later
        return made

    return cls, st.builds(make, values, st.sampled_from([0, 5]))


def _containers(pair, key):
    hint, values = pair
    some, number = st.lists(values, max_size=2), next(_numbers)
    row, point = (
        TypedDict(f"Row{number}", {"value": hint}),
        NamedTuple(f"Point{number}", [("value", hint)]),
    )
    return st.sampled_from(
        [
            (list[hint], some),
            (tuple[hint, ...], some.map(tuple)),
            (deque[hint], some.map(deque)),
            (dict[key[0], hint], st.dictionaries(key[1], values, max_size=2)),
            (set[key[0]], st.sets(key[1], max_size=3)),
            (frozenset[key[0]], st.frozensets(key[1], max_size=3)),
            (hint | None, st.none() | values),
            (row, values.map(lambda value: {"value": value})),
            (point, values.map(point)),
        ]
    )


def _around(inner):
    containers = st.tuples(inner, st.sampled_from(HASHABLE)).flatmap(
        lambda pair: _containers(*pair)
    )
    return st.one_of(containers, models(inner), dataclass_types(inner))


_simple = st.sampled_from(SIMPLE)
_hints = st.one_of(_simple, _around(_simple), _around(_around(_simple)))
typed_values = _hints.flatmap(lambda pair: st.tuples(st.just(pair[0]), pair[1]))


def described(value):
    """Equal exactly when two values are, with their types, zones and private attributes."""
    match value:
        case pydantic.BaseModel():
            return type(value), described(vars(value)), value._private
        case _ if dataclasses.is_dataclass(value):
            return type(value), value.later, described(value.value)
        case dict():
            return [(described(key), described(member)) for key, member in value.items()]
        case set() | frozenset():
            return type(value), sorted(repr(described(member)) for member in value)
        case list() | tuple() | deque():
            return type(value), list(map(described, value))
        case np.ndarray():
            return value.dtype, value.shape, value.tolist()
        case np.generic():
            return value.item()
        case datetime.datetime():
            zone = getattr(value.tzinfo, "key", "UTC")
            return type(value), value.isoformat(), zone
        case pendulum.Duration():
            return type(value), value.years * 12 + value.months, value.total_seconds()
        case float() | int() if not isinstance(value, bool):
            return value
    return type(value), value
