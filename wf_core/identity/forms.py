"""Turns a value into plain data that is the same in every process, so that it has a digest."""

from __future__ import annotations

import datetime
import enum
import functools
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from hashlib import blake2b
from pathlib import PurePath
from types import MappingProxyType
from typing import Any, Final
from uuid import UUID

from wf_core.values import MAX_DEPTH, foreign
from wf_core.values.exact import SECRETS, exact_form, without_modules
from wf_core.values.files import FileValue
from wf_core.values.notes import SCALARS

# Where a value is: the id of what holds it, and its attribute or key there. None stands for all
# that a collection holds.
Place = tuple[int, object]

MAPPINGS: Final = (dict, MappingProxyType)
CHANGEABLE: Final = (*MAPPINGS, list, set, deque, bytearray)
COLLECTIONS: Final = (*CHANGEABLE, tuple, frozenset)

_WITH_OWN_TEXT: Final = (Decimal, Fraction, UUID, PurePath, complex, range, datetime.tzinfo)
_TIMES: Final = (datetime.date, datetime.time, datetime.timedelta)
_SIMPLE: Final = (str, int, float, bytes, enum.Enum, re.Pattern, FileValue)
_VALUES: Final = (*_SIMPLE, *_WITH_OWN_TEXT, *_TIMES, *SECRETS)

LEFT_OUT_SECRET: Final = ("secret",)
# Airflow masks the value of any name that holds one of these.
SECRET_WORDS: Final = (
    *("access_key", "api_key", "apikey", "auth_header", "authorization", "bearer"),
    *("connection_string", "dsn", "keyfile_dict", "passphrase", "passwd", "password"),
    *("private_key", "proxies", "proxy", "secret", "service_account", "service_key"),
    *("token", "webhook_url"),
)


def digest_of_form(form: object) -> str:
    return blake2b(ascii(form).encode(), digest_size=12).hexdigest()


def secret_names(more_words: Iterable[str] = ()) -> Callable[[str], bool]:
    """Gives a function that says whether a name is that of a secret, by Airflow's rule."""
    words = re.compile("|".join(map(re.escape, {*SECRET_WORDS, *more_words})))
    return functools.lru_cache(4096)(lambda n: bool(words.search(re.sub(r"\W+", "_", n.lower()))))


def is_value(value: object) -> bool:
    """Whether it is text, a number or the like: it cannot change, and holds no other object."""
    return value is None or isinstance(value, _VALUES) or foreign.is_numpy_scalar(type(value))


def members_of(collection: Any) -> Iterable[tuple[Any, Any]]:
    """Each member with its key or index. Those of a set have none, and are left out."""
    if isinstance(collection, MAPPINGS):
        return list(collection.items())
    return () if isinstance(collection, set | frozenset | bytearray) else enumerate(collection)


@dataclass
class Former:
    """Makes the forms of values and collections. Any other member stands as its class.

    :param changed: The places to leave out, as the code changes what is there.
    :param is_secret: With this, the form is for use within a run. It then leaves out the text of
        secrets, and the order of a dict.
    """

    changed: Collection[Place] = ()
    is_secret: Callable[[str], bool] | None = None
    # Whether it has left out a secret.
    has_met_secret: bool = False

    def form_of(self, value: Any, name: str = "") -> object:
        return self._form(value, bool(self.is_secret and self.is_secret(name)), ())

    def _form(self, value: Any, is_secret: bool, around: tuple[int, ...]) -> object:
        if (is_secret and isinstance(value, str | bytes)) or (
            self.is_secret and isinstance(value, SECRETS)
        ):
            self.has_met_secret = True
            return LEFT_OUT_SECRET
        if type(value) in SCALARS:
            return value
        if not isinstance(value, COLLECTIONS):
            return _form_of_value(value) if is_value(value) else (type(value).__name__,)
        if (id(value), None) in self.changed or id(value) in around or len(around) > MAX_DEPTH:
            return ("left out",)
        return type(value).__name__, self._members(value, is_secret, (*around, id(value)))

    def _members(self, value: Any, is_secret: bool, around: tuple[int, ...]) -> object:
        if isinstance(value, bytearray):
            return bytes(value)
        if isinstance(value, set | frozenset):
            return sorted(ascii(self._unordered(member, is_secret, around)) for member in value)
        pairs = [
            (
                self._unordered(key, False, around),
                self._form(member, is_secret or self._names_secret(key), around),
            )
            for key, member in members_of(value)
            if not self.changed or (id(value), (key,)) not in self.changed
        ]
        return sorted(pairs, key=ascii) if self.is_secret and isinstance(value, MAPPINGS) else pairs

    def _unordered(self, value: Any, is_secret: bool, around: tuple[int, ...]) -> object:
        """A key, or a set's member. No walk goes into those, so a frozen record is taken whole."""
        if is_value(value) or isinstance(value, COLLECTIONS):
            return self._form(value, is_secret, around)
        return getattr(value, "__name__", None) or without_modules(exact_form(value))

    def _names_secret(self, key: object) -> bool:
        return self.is_secret is not None and isinstance(key, str) and self.is_secret(key)


def _form_of_value(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.name, Former().form_of(value.value)
    if isinstance(value, re.Pattern):
        return "pattern", value.pattern, int(value.flags)
    if isinstance(value, _WITH_OWN_TEXT):
        return type(value).__name__, str(value)
    return without_modules(exact_form(value))
