"""Which of the values that a callable reaches count within a run, and which for the cache.

| the value is | within a run | for the cache |
| --- | --- | --- |
| a partial's argument, an agent's deps, or closed over by a lambda | counts | counts |
| closed-over or held text, a number or the like | counts | counts |
| a closed-over or held list, dict or set | no | counts |
| a secret | no | counts |
| code, a constant or the result's model | no | counts, and a change is an edit |
| changed by the handler or its helpers | no | no |

What does not count within a run is still compared. If it is all that two callables of one item
differ in, a resume could not tell their calls apart, so the run stops before the second.
"""

from __future__ import annotations

import copy
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from inspect import isclass, isroutine
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, Final, Generic, NamedTuple, TypeVar

from wf_core.identity.findings import (
    CARRIED_NAMES,
    CONSTANT,
    NOTHING_CARRIED,
    Carried,
    Fingerprint,
    Other,
    Uncounted,
)
from wf_core.identity.forms import (
    CHANGEABLE,
    COLLECTIONS,
    LEFT_OUT_SECRET,
    Former,
    digest_of_form,
    is_value,
    members_of,
    secret_names,
)
from wf_core.identity.libraries import is_known_by_settings, package_of
from wf_core.identity.reach import Found, Probe, Purpose, Reach, Role
from wf_core.values import MISSING, Json
from wf_core.values.files import FileValue, found_in
from wf_core.values.hints import Hint
from wf_core.values.notes import SCALARS

T = TypeVar("T")

# A collection of up to so many values is checked for changes at each call. Checking larger ones
# takes at most this share of the time.
_FEW_VALUES: Final = 2000
_SHARE_OF_TIME: Final = 0.05
_MAX_REMEMBERED: Final = 256
# Two objects that differ only in their locks or their loggers give the same results.
_DECIDE_NO_RESULT: Final = ("asyncio", "anyio", "threading", "_thread", "logging", "structlog")


def is_bare(function: Any) -> bool:
    """Whether it is a function with a name, which can carry nothing."""
    return (
        type(function) is FunctionType
        and not (function.__closure__ or function.__dict__)
        and not (function.__defaults__ or function.__kwdefaults__)
        and function.__name__ != "<lambda>"
    )


class Inspector:
    """Looks at the callables of one session. A look stands until one of its values changes."""

    def __init__(self, secret_words: Iterable[str] = ()) -> None:
        self._is_secret = secret_names(secret_words)
        self._looks: dict[object, _Look[Any]] = {}

    def carried_by(self, function: Callable[..., Any]) -> Carried:
        if is_bare(function):
            return NOTHING_CARRIED
        return self._look(
            function, Purpose.CARRIED, lambda reach: reach.add_callable(function), self._carried
        )

    def carried_in(self, name: str, value: object) -> Carried:
        """For a value that is handed to code which is not known here, as an agent's deps are."""
        if value is None:
            return NOTHING_CARRIED
        return self._look(
            value, Purpose.CARRIED, lambda r: r.add_value(name, value, Role.GIVEN), self._carried
        )

    def fingerprint(self, function: Callable[..., Any], result: Hint | None) -> Fingerprint:
        def start(reach: Reach) -> None:
            reach.add_callable(function, result and result.hint)
            reach.code.append(("its result's model", result and result.schema))

        return self._look(function, Purpose.CACHE, start, _fingerprint)

    def _look(
        self,
        subject: Any,
        purpose: Purpose,
        start: Callable[[Reach], None],
        conclude: Callable[[Reach], T],
    ) -> T:
        is_method = type(subject) is MethodType
        key = (
            (purpose, id(subject.__func__), id(subject.__self__))
            if is_method
            else (purpose, id(subject))
        )
        look = self._looks.get(key)
        if look is None or not look.stands():
            start(reach := Reach(purpose))
            if len(self._looks) >= _MAX_REMEMBERED:
                del self._looks[next(iter(self._looks))]
            look = self._looks[key] = _Look(subject, reach, purpose, conclude(reach))
        result: T = look.result
        return result

    def _carried(self, reach: Reach) -> Carried:
        digests: dict[str, str] = {}
        given: Json = {}
        uncounted = _changed_in(reach)
        uncounted.update((name, Other(digest)) for name, digest in _numbered(reach.code))
        for name, leaf in _fixed_in(reach):
            former, value = Former(reach.changed, self._is_secret), leaf.value
            if package_of(type(value)) in _DECIDE_NO_RESULT:
                continue
            counts = leaf.role <= Role.HELD and _has_form(value)
            if counts and (form := former.form_of(value, name)) != LEFT_OUT_SECRET:
                digests[name] = digest_of_form(form)[:16]
            if not counts or former.has_met_secret:
                uncounted[name] = Other(value)
            elif leaf.role is Role.GIVEN or name == "self":
                given[name] = value
        identity = digest_of_form(sorted(digests.items())).encode() if digests else b""
        return Carried(identity, digests, given, uncounted)


def _fingerprint(reach: Reach) -> Fingerprint:
    former, carried, uncounted = Former(reach.changed), {}, _changed_in(reach)
    parts = {name: digest_of_form(form) for name, form in _numbered(reach.code)}
    for name, leaf in _fixed_in(reach):
        value = leaf.value
        digest = digest_of_form(
            value.__name__ if isroutine(value) or isclass(value) else former.form_of(value)
        )
        if leaf.role is Role.CONSTANT:
            parts[CONSTANT + name] = digest
            continue
        carried[name] = digest
        is_known = _has_form(value) or isclass(value) or is_known_by_settings(value)
        if not is_known and package_of(type(value)) not in _DECIDE_NO_RESULT:
            uncounted[name] = Other(value)
    variables = {p.found.name for p in reach.probes if _is_carried_variable(reach, p.found)}
    parts[CARRIED_NAMES] = digest_of_form(sorted(variables))
    code = digest_of_form(list(parts.values()))
    digest = digest_of_form(sorted(carried.items()))
    return Fingerprint(digest, code, parts, uncounted, _files_in(reach))


def _files_in(reach: Reach) -> tuple[object, ...]:
    leaves = [leaf for _, leaf in _fixed_in(reach)]
    paths = [
        each.value for each in leaves if each.role <= Role.HELD and isinstance(each.value, PurePath)
    ]
    return (*paths, *found_in([each.value for each in leaves if _has_form(each.value)], FileValue))


def _has_form(value: object) -> bool:
    return is_value(value) or isinstance(value, COLLECTIONS)


def _fixed_in(reach: Reach) -> Iterator[tuple[str, Found]]:
    return _numbered((leaf.name, leaf) for leaf in reach.leaves if not reach.is_changed(leaf))


def _changed_in(reach: Reach) -> Uncounted:
    changed = Uncounted()
    leaves = (Probe(leaf, partial(_itself, leaf.value)) for leaf in reach.leaves)
    for found, read in (*leaves, *reach.probes):
        if found.role is not Role.CONSTANT and reach.is_changed(found):
            value = found.value
            is_small = isinstance(value, list | dict | set | deque) and len(value) <= _FEW_VALUES
            # A place is made of ids. `read` holds the object, so that no other gets its id.
            place = id(value) if (id(value), None) in reach.changed else found.places[-1:]
            changed[found.name] = Other(copy.copy(value) if is_small else value, place, read)
    return changed


def _itself(value: T) -> T:
    return value


def _is_carried_variable(reach: Reach, found: Found) -> bool:
    """A closed-over name or an attribute of `self`, unless it is a helper or a tally."""
    is_variable = found.name.removeprefix("self.").isidentifier() and found.role <= Role.HELD
    is_data = found.value is not MISSING and not callable(found.value)
    return is_variable and is_data and not reach.is_changed(found)


def _numbered(pairs: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    """Two helpers may each have a variable of one name."""
    counts = Counter[str]()
    for name, value in pairs:
        counts[name] += 1
        yield name if counts[name] == 1 else f"{name} ({counts[name]})", value


class _Look(Generic[T]):
    """What one walk has given, and a quick check of whether another would give the same."""

    def __init__(self, subject: object, reach: Reach, purpose: Purpose, result: T) -> None:
        self.result = result
        self._subject = subject  # It is held so that no other object gets its id.
        probes = {p.found.places[-1:]: p for p in reach.probes if not reach.is_changed(p.found)}
        steps = [(probe.read, probe.found.value) for probe in probes.values()]
        # What is checked at each call, and what only now and then.
        self._few = _Checks(steps[:_FEW_VALUES], [])
        self._many = _Checks(steps[_FEW_VALUES:], [])
        self._next_full_check = 0.0
        for leaf in reach.leaves:
            is_counted = purpose is Purpose.CACHE or leaf.role is Role.GIVEN
            if isinstance(leaf.value, CHANGEABLE) and is_counted and not reach.is_changed(leaf):
                copies: dict[int, Any] = {}
                then = _copy_of(leaf.value, copies)
                is_small = sum(map(len, copies.values())) <= _FEW_VALUES
                (self._few if is_small else self._many).collections.append((leaf.value, then))
                if not is_small:
                    self._few.steps.append((partial(_has_length, leaf.value, len(then)), True))

    def stands(self) -> bool:
        if any(self._many) and (began := time.monotonic()) >= self._next_full_check:
            if not self._many.hold():
                return False
            self._next_full_check = began + (time.monotonic() - began) / _SHARE_OF_TIME
        return self._few.hold()


class _Checks(NamedTuple):
    """How to read each value and what it was, and each collection with a copy of it."""

    steps: list[tuple[Callable[[], object], object]]
    collections: list[tuple[object, object]]

    def hold(self) -> bool:
        for read, value in self.steps:
            if read() is not value:
                return False
        try:
            return not self.collections or all(now == then for now, then in self.collections)
        except Exception:  # A new member may be an array, which has no single answer.
            return False


def _has_length(collection: Sized, length: int) -> bool:
    return len(collection) == length


def _copy_of(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of the collections in a value, which shares all else with it."""
    if not isinstance(value, list | dict | set | deque | bytearray) or id(value) in copies:
        return value
    made: Any = dict(value) if isinstance(value, dict) else copy.copy(value)
    copies[id(value)] = made
    for key, member in members_of(value):
        if type(member) not in SCALARS:
            made[key] = _copy_of(member, copies)
    return made
