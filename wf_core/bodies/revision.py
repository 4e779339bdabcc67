"""Finds out whether the ended items of a loop over a source would still give what they gave.

Such items are not replayed. That is right only while the loop's body, and all that it uses, is as
it was. So this follows the names in the body's code, and makes a digest of the code, the values and
the handlers' versions that it finds. It does not go into handlers or libraries.
"""

from __future__ import annotations

import functools
import inspect
import operator
import re
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Final

from wf_core.bodies.loop_result import LoopResult
from wf_core.bodies.sequences import StoredSequence
from wf_core.bodies.variables import WatchedVariables
from wf_core.errors import RuleError
from wf_core.handlers.cache_policy import digest_of_code
from wf_core.handlers.callees import Callee
from wf_core.handlers.discovery import names_in
from wf_core.handlers.marks import handler_of, is_users_wrapper
from wf_core.values import MISSING, encode_sorted
from wf_core.values.annotations import classes_in, fields_of
from wf_core.values.conversion import ANY_STORABLE, Conversion
from wf_core.values.hints import Hint
from wf_core.values.notes import SCALARS

_LIBRARIES: Final = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Python or pydantic calls these, so no code names them.
_CALLED_BY_PYTHON: Final = ("__init__", "__post_init__", "__call__", "model_post_init")
# For classes of libraries: the values that decide what an object does.
DESCRIBERS: Final[dict[type, Callable[[Any], list[Any]]]] = {
    re.Pattern: lambda pattern: [pattern.pattern, pattern.flags],
    BuiltinMethodType: lambda method: [method.__name__, method.__self__],
    SimpleNamespace: lambda namespace: [vars(namespace)],
    operator.itemgetter: lambda getter: [repr(getter)],
    operator.attrgetter: lambda getter: [repr(getter)],
}


class Revision:
    """`hints` are those of the loop's items and results."""

    def __init__(self, body: Callable[..., Any], hints: list[Hint | None]) -> None:
        self._hash = blake2b(digest_size=12)
        self._package = _package_of(body.func if isinstance(body, functools.partial) else body)
        self._seen: dict[int, object] = {}
        self._names: set[str] = set(_CALLED_BY_PYTHON)
        # The attributes of modules, classes and objects, and those of them that were visited.
        self._namespaces: list[tuple[Mapping[str, Any], set[str]]] = []
        self.variables = WatchedVariables(self._is_users)
        self._pending: list[Any] = [body]
        for hint in filter(None, hints):
            self._add_hint(hint)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for namespace, visited in self._namespaces:
                for name in sorted(self._names.intersection(namespace) - visited):
                    visited.add(name)
                    self._add_variable(name, functools.partial(namespace.get, name))
        self.digest = self._hash.hexdigest()

    def _add(self, *facts: object) -> None:
        self._hash.update(encode_sorted(facts))

    def _add_variable(self, name: str, read: Callable[[], Any]) -> None:
        self._add(name)
        self.variables.add(name, read)
        self._pending.append(read())

    def _add_hint(self, hint: Hint) -> None:
        self._add(hint.schema)
        self._pending += sorted(classes_in(hint.hint), key=lambda cls: cls.__qualname__)

    def _visit(self, value: Any) -> None:
        if type(value) in SCALARS:
            self._add(ascii(value))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._visit_new(value)

    def _visit_new(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, staticmethod | classmethod | property):
            self._pending.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, StoredSequence):
            self._add(value.items.digest)
        elif inspect.ismodule(value):
            if self._is_users(value):
                self._namespaces.append((vars(value), set()))
        elif inspect.isclass(value):
            self._visit_class(value)
        else:
            self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        callee = handler_of(function).callee
        if callee is not None:
            self._visit_handler(callee)
            if not is_users_wrapper(function):
                return
        if hasattr(function, "__wrapped__"):
            self._pending.append(function.__wrapped__)
        code = function.__code__
        if not self._is_users_file(code.co_filename, function):
            self._add(function.__qualname__)
            return
        self._add(digest_of_code(function))
        self._pending += [function.__defaults__, function.__kwdefaults__]
        self._names.update(names_in(code))
        for name in sorted(function.__globals__.keys() & set(names_in(code))):
            self._add_variable(name, functools.partial(function.__globals__.get, name))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add_variable(name, functools.partial(_content_of, cell))

    def _visit_handler(self, callee: Callee) -> None:
        self._add(callee.name, callee.version.decode(), callee.defaults)
        for hint in filter(None, (callee.result, callee.item)):
            self._add_hint(hint)

    def _visit_class(self, cls: type) -> None:
        self._add(cls.__qualname__, [field.name for field in fields_of(cls)])
        for base in filter(self._is_users, cls.__mro__):
            self._namespaces.append((vars(base), set()))
            self._names.update(_validators_of(base))

    def _visit_object(self, value: Any) -> None:
        self._pending.append(type(value))
        members = list(_members_of(value))
        if not members and not self._is_users(type(value)):
            members = _settings_of(value)
        if not any(isinstance(member, StoredSequence) for member in members):
            with suppress(RuleError):  # Then it is known by its members.
                self._add(Conversion(ANY_STORABLE).run(value, ""))
                members = []
        if self._is_users(type(value)):
            self._namespaces.append((_attributes_of(value), set()))
        else:
            self._pending += members

    def _is_users(self, value: Any) -> bool:
        module = value if inspect.ismodule(value) else inspect.getmodule(value)
        if module is None:  # It was loaded from a file, as a DAG is.
            return True
        return self._is_users_file(getattr(module, "__file__", None) or _LIBRARIES[0], value)

    def _is_users_file(self, path: str, value: Any) -> bool:
        package = _package_of(value)
        if package in ("wf_core", "wf_airflow"):
            return False
        return package == self._package or not path.startswith((*_LIBRARIES, "<"))


def _package_of(value: Any) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    return (name or "").partition(".")[0]


def _content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The cell is empty until its variable is assigned.
        return MISSING


def _validators_of(cls: type) -> Iterator[str]:
    decorators = vars(cls).get("__pydantic_decorators__")
    for kind in ("field_validators", "model_validators", "field_serializers", "computed_fields"):
        yield from getattr(decorators, kind, ())


def _members_of(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, LoopResult):
        yield from (value.results, value.failures)


def _attributes_of(value: Any) -> Mapping[str, Any]:
    """A view of an object's attributes, which follows later changes."""
    return vars(value) if hasattr(value, "__dict__") else _Slots(value)


class _Slots(Mapping[str, Any]):
    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._names = [
            name for name, _ in inspect.getmembers(type(owner), inspect.ismemberdescriptor)
        ]

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name, MISSING)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _settings_of(value: Any) -> list[Any]:
    """What a library's object was made from, as far as that can be seen."""
    for cls, describe in DESCRIBERS.items():
        if isinstance(value, cls):
            return describe(value)
    attributes = getattr(value, "__dict__", {})
    return [
        each
        for name, each in attributes.items()
        if isinstance(each, FunctionType) or (not name.startswith("_") and type(each) in SCALARS)
    ]
