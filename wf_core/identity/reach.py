"""Finds the values that a callable reads, in its own code and in the user's helpers.

A walk takes each path that a function reads, such as `self.client.model`, and follows it from the
variable to the value. No user's code is run for that. What is at the end of a path is taken whole:
a function is read in turn, and an object gives all its attributes.

The same paths show which places the code changes. A value in such a place, such as a tally, is
kept apart: it differs from one call to the next, so no call can be known by it.
"""

from __future__ import annotations

import builtins
import enum
import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, Final, NamedTuple, get_args, get_origin

from wf_core.errors import InvalidWorkflowError
from wf_core.handlers.jobs import BatchJob
from wf_core.handlers.marks import handler_of
from wf_core.handlers.signatures import hints_of
from wf_core.identity import libraries
from wf_core.identity.code import ANY_KEY, Path, PathStep, Reading, reading_of
from wf_core.identity.forms import (
    CHANGEABLE,
    COLLECTIONS,
    MAPPINGS,
    Place,
    digest_of_form,
    is_value,
    members_of,
)
from wf_core.values import MISSING
from wf_core.values.annotations import (
    cached_by_class,
    classes_in,
    fields_of,
    is_record,
    metadata_in,
    read_signature,
)
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.hints import Hint
from wf_core.values.notes import SCALARS

# The methods by which a list, a dict, a set or a deque is changed.
_CHANGING: Final = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert", "pop"}
    | {"popitem", "popleft", "remove", "setdefault", "subtract", "update", "move_to_end"}
)
# These run before an object is used, so what they set is no change.
_MAKING: Final = ("__init__", "__new__", "__post_init__", "__setattr__", "model_post_init")
_PROPERTIES: Final = (property, functools.cached_property)
# Python's own stack must hold a walk. Helpers and objects that are nested deeper are not read.
_MAX_DEPTH: Final = 50


class Role(enum.IntEnum):
    """How a callable has come by a value. `carried.py` says what follows from that."""

    # As good as an argument: a partial's, or an agent's deps, or what a lambda closes over.
    GIVEN = enum.auto()
    # Closed over, or held by its object.
    HELD = enum.auto()
    # A closed-over or held list, dict or set, or a part of one.
    IN_COLLECTION = enum.auto()
    # A name in a module, or an attribute of a class.
    CONSTANT = enum.auto()


class Purpose(enum.Enum):
    # What a callable carries. Constants, and what is inside a held collection, are passed by.
    CARRIED = enum.auto()
    # All that may decide its result, with its code.
    CACHE = enum.auto()
    # The variables around a loop's body. The code of handlers is not read.
    VARIABLES = enum.auto()


class Found(NamedTuple):
    """A value, with the name by which the code reaches it, and the places on the way."""

    name: str
    value: Any
    role: Role
    places: tuple[Place, ...] = ()


class Probe(NamedTuple):
    """One step of a walk. While `read` gives the same value, that step goes the same way."""

    found: Found
    read: Callable[[], Any]


class _Method(NamedTuple):
    function: Any
    owner: Found


_Arguments = Mapping[int | str, Found]
# The end of a path that leads to nothing, or to nothing more than has been taken on the way.
_NOTHING: Final = Found("", MISSING, Role.CONSTANT)


class Reach:
    """One walk. Add what it starts from, and then read its lists."""

    def __init__(self, purpose: Purpose) -> None:
        # Values, collections, and the objects that the walk does not go into.
        self.leaves: list[Found] = []
        # The name and the digest of each of the user's functions and classes that it has met.
        self.code: list[tuple[str, object]] = []
        self.changed: set[Place] = set()
        # The ids of the values at the ends of paths, but for a list that is only added to.
        self.looked_at: set[int] = set()
        self.probes: list[Probe] = []
        self._purpose = purpose
        self._root: object = None
        self._package = ""
        # What has been visited, by a key of ids. It is held so that no id is used again.
        self._seen: dict[object, object] = {}
        self._depth = 0
        # The objects and classes that are taken whole, and the names of methods that code calls.
        self._whole: list[Found] = []
        self._named: set[str] = set()
        # The classes of the arguments. Their values are in the call, but their methods are not.
        self._of_arguments: list[type] = []

    def is_changed(self, found: Found) -> bool:
        is_changed_inside = (id(found.value), None) in self.changed
        return is_changed_inside or not self.changed.isdisjoint(found.places)

    def add_callable(self, function: Callable[..., Any], result: Any = None) -> None:
        """`result` is the hint of what it returns."""
        self._root = root = innermost(function)
        if isinstance(root, FunctionType) and libraries.imports_us(root):
            self._package = libraries.package_of(root)
        self._call(Found("self", function, Role.HELD), {})
        if result is not None:
            self._take_hint(result)
        if self._purpose is Purpose.CACHE:
            with suppress(Exception):  # A hint may name what only a type checker imports.
                classes = {c for hint in hints_of(root).values() for c in classes_in(hint)}
                self._of_arguments = sorted(filter(self._is_users, classes), key=repr)
        self._visit_methods()
        if self._purpose is Purpose.CARRIED and isinstance(function, MethodType):
            self._note_writes_of_handlers(Found("self", function.__self__, Role.HELD))

    def _note_writes_of_handlers(self, owner: Found) -> None:
        """A replay skips the object's other handlers too, so what they change cannot count."""
        for _, method in self._methods_of(type(owner.value)):
            if isinstance(method, FunctionType) and handler_of(method).callee is not None:
                other = Reach(Purpose.CARRIED)
                other._package = self._package
                other._call(owner._replace(value=_Method(method, owner)), {})
                self.changed |= other.changed

    def add_value(self, name: str, value: object, role: Role) -> None:
        """Unknown code uses it, so any method of a service that it holds may be called."""
        self._take(Found(name, value, role))
        for found in self._whole:
            if found.value is not value and not libraries.is_plain_data(found.value):
                self._named.update(name for name, _ in self._methods_of(type(found.value)))
        self._visit_methods()

    def _is_users(self, value: FunctionType | type | ModuleType) -> bool:
        return libraries.is_users(value, self._package)

    def _is_new(self, key: object, value: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    # Functions.

    def _call(self, found: Found, arguments: _Arguments) -> None:
        """Visit something that is called with these arguments, and perhaps with others."""
        value = found.value
        if isinstance(value, _Method):
            self._call(found._replace(value=value.function), _after([value.owner], arguments))
        elif isinstance(value, MethodType):
            owner = found._replace(value=value.__self__)
            self._call(found._replace(value=value.__func__), _after([owner], arguments))
        elif isinstance(value, functools.partial):
            self._call_partial(found, arguments)
        elif isinstance(value, FunctionType) and self._reads_code_of(value):
            self._read_function(found, arguments)
        elif issubclass(type(value), BatchJob):
            self._call_job(found)
        elif (wrapped := _wrapped_by(value)) is not None:
            self._call_wrapper(found, wrapped, arguments)
        elif self._is_users(type(value)) and (method := self._step(found, "__call__")):
            self._call(method, arguments)
        else:
            self._take_library_callable(found)
            for argument in arguments.values():
                self._take(argument)

    def _call_job(self, found: Found) -> None:
        """What its other methods change, such as a count of cancelled jobs, does not count."""
        if not self._is_users(type(found.value)):
            for name, value in vars(found.value).items():
                if not name.startswith("_"):
                    self._take(Found(f"{found.name}.{name}", value, found.role))
            return
        for name in ("submit", "results", "find", "cancel"):
            reach = self if name in ("submit", "results") else Reach(Purpose.CARRIED)
            if found.value._has(name) and (method := reach._step(found, name)):
                reach._call(method, {})
                self.changed |= reach.changed

    def _reads_code_of(self, function: FunctionType) -> bool:
        if function is self._root and function.__closure__:  # It carries values, whoever wrote it.
            return libraries.package_of(function) not in libraries.OUR_PACKAGES
        return self._is_users(function)

    def _call_partial(self, found: Found, arguments: _Arguments) -> None:
        partial = found.value
        role = Role.GIVEN if innermost(partial) is self._root else found.role
        names: list[str] = []
        with suppress(TypeError, ValueError):  # Python does not know every builtin's parameters.
            names = list(read_signature(partial.func).parameters)
        names += [f"argument {number}" for number in range(len(names), len(partial.args))]
        first = [Found(*pair, role, found.places) for pair in zip(names, partial.args)]  # noqa: B905
        by_name = {name: Found(name, v, role, found.places) for name, v in partial.keywords.items()}
        self._call(found._replace(value=partial.func), {**by_name, **_after(first, arguments)})
        for given in (*first, *(by_name[name] for name in sorted(by_name))):
            if is_value(given.value) or isinstance(given.value, COLLECTIONS):
                self._take(given)

    def _call_wrapper(self, found: Found, wrapped: object, arguments: _Arguments) -> None:
        """A library's decorator, or `@node`."""
        wrapper, callee = found.value, handler_of(found.value).callee
        if callee is not None and self._purpose is Purpose.VARIABLES:
            return
        if libraries.is_generated(wrapped):  # Each version of Python wraps those in its own way.
            return
        is_ours = getattr(wrapper, "__globals__", {}).get("__name__", "").startswith("wf_core.")
        if self._purpose is Purpose.CACHE and not is_ours and isinstance(wrapper, FunctionType):
            for name, cell in _cells_of(wrapper).items():
                if is_value(value := _content_of(cell)) or libraries.is_plain_data(value):
                    self._take(Found(name, value, Role.CONSTANT))
            # The other functions of a `singledispatch`.
            for function in getattr(wrapper, "registry", {}).values():
                self._call(found._replace(value=function), {})
        elif self._purpose is Purpose.CACHE and callee and innermost(wrapper) is not self._root:
            self._take(Found(f"the version of {callee.name}()", callee.version, Role.CONSTANT))
        self._call(found._replace(value=wrapped), arguments)

    def _take_library_callable(self, found: Found) -> None:
        value = found.value
        owner = value.__self__ if isinstance(value, BuiltinMethodType) else None
        if isinstance(owner, CHANGEABLE) and value.__name__ in _CHANGING:
            self.changed.add((id(owner), None))
        elif owner is not None and not isinstance(owner, ModuleType):
            self._take(found._replace(value=owner))
        elif not inspect.isroutine(value):
            self._take(found)
        elif value is not self._root and found.name.rpartition(".")[2] != value.__name__:
            self._add_leaf(found)

    def _read_function(self, found: Found, arguments: _Arguments) -> None:
        function: FunctionType = found.value
        is_carried = any(each.role is not Role.CONSTANT for each in (found, *arguments.values()))
        if self._purpose is Purpose.CARRIED and not is_carried:
            return
        wrapped = _wrapped_by(function)
        if wrapped is not None:  # The user's decorator passes its arguments on.
            self._call(found._replace(value=wrapped), arguments)
            arguments = {}
        bound = self._bind(found, arguments)
        key = id(function), found.role, *((name, id(each.value)) for name, each in bound.items())
        if self._depth > _MAX_DEPTH or not self._is_new(key, (function, bound)):
            return
        reading = reading_of(function.__code__)
        if self._is_new(id(function), function):
            self.code.append((f"the code of {function.__name__}()", reading.digest))
        self._named |= reading.attributes
        self._depth += 1
        self._read_paths(reading, functools.partial(self._variable, found, reading, bound))
        self._depth -= 1

    def _bind(self, found: Found, arguments: _Arguments) -> dict[str, Found]:
        """The parameters whose values are known. Any other argument is taken whole."""
        function, code = found.value, found.value.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        by_position = names[: code.co_argcount]
        defaults = dict(zip(by_position[::-1], (function.__defaults__ or ())[::-1]))  # noqa: B905
        role = max(found.role, Role.IN_COLLECTION)
        bound = {
            name: Found(name, value, role, found.places)
            for name, value in (defaults | (function.__kwdefaults__ or {})).items()
        }
        for slot, argument in arguments.items():
            name = dict(enumerate(by_position)).get(slot) if isinstance(slot, int) else slot
            if name in names and not is_value(argument.value):
                bound[str(name)] = argument
            else:
                bound.pop(str(name), None)
                self._take(argument)
        return bound

    def _read_paths(self, reading: Reading, variable: Callable[[str], Found | None]) -> None:
        def follow(path: Path) -> Found | None:
            start = variable(path[0])
            return start and self._follow(start, path[1:], path[0] not in reading.rebound)

        for name, *steps in reading.writes:
            if name not in reading.rebound and (start := variable(name)) is not None:
                self._note_write(start, steps)
        for path, given in reading.calls:
            function = follow(path)
            arguments = {slot: end for slot, each in given.items() if (end := follow(each))}
            if function is not None:
                self._call(function, arguments)
            for argument in arguments.values() if function is None else ():
                self._take(argument)
        for path in reading.reads:
            if (end := follow(path)) is not None:
                self._take(end)

    def _variable(
        self, found: Found, reading: Reading, bound: dict[str, Found], name: str
    ) -> Found | None:
        """None for a local variable, or a builtin."""
        function: FunctionType = found.value
        if name in bound:
            return bound[name]
        if name in function.__code__.co_freevars:
            cell = _cells_of(function)[name]
            is_lambda = function is self._root and function.__name__ == "<lambda>"
            role = Role.GIVEN if is_lambda else max(found.role, Role.HELD)
            read = functools.partial(_content_of, cell)
            return self._probe(name, role, (*found.places, (id(cell), name)), read)
        if name in reading.globals:
            names = function.__globals__
            if name in names or not hasattr(builtins, name):
                read = functools.partial(names.get, name, MISSING)
                return self._probe(name, Role.CONSTANT, ((id(names), name),), read)
        elif name in reading.imports and self._purpose is not Purpose.CARRIED:
            return self._imported(function, *reading.imports[name])
        return None

    def _imported(self, function: FunctionType, module: str, steps: Path) -> Found | None:
        """The user's own module is imported now, as the function would do it anyway."""
        with suppress(Exception):  # The function then gets this error itself.
            module = importlib.util.resolve_name(module, function.__globals__.get("__package__"))
            if libraries.is_users_package(module.partition(".")[0], self._package):
                imported = __import__(module, fromlist=[*steps] or ["__name__"])
                return self._follow(Found(module, imported, Role.CONSTANT), steps, False)
        return None

    # Paths.

    def _probe(
        self, name: str, role: Role, places: tuple[Place, ...], read: Callable[[], Any]
    ) -> Found:
        found = Found(name, read(), role, places)
        self.probes.append(Probe(found, read))
        return found

    def _follow(self, found: Found, steps: Path, may_change: bool) -> Found | None:
        """The end of a path. Where it cannot be followed, the value so far is taken whole."""
        for at, step in enumerate(steps):
            inner = self._step(found, step)
            if inner is None:
                if not (type(found.value) is list and steps[at:] in (("append",), ("extend",))):
                    self.looked_at.add(id(found.value))
                if may_change and _changes(found.value, steps[at:]):
                    self.changed.add((id(found.value), None))
                self._take(found)
                return None
            found = inner
        self.looked_at.add(id(found.value))
        return None if found.value is MISSING else found

    def _note_write(self, found: Found, steps: list[PathStep]) -> None:
        for step in steps[:-1]:
            inner = self._step(found, step)
            if inner is None:
                steps = [ANY_KEY]
                break
            found = inner
        holder = found.value
        if not steps:
            self.changed.update(found.places[-1:])
        elif isinstance(steps[-1], str):
            namespace = vars(holder) if isinstance(holder, ModuleType) else holder
            self.changed.add((id(namespace), steps[-1]))
        elif isinstance(holder, CHANGEABLE):
            has_key = steps[-1] != ANY_KEY and isinstance(holder, MAPPINGS)
            self.changed.add((id(holder), steps[-1] if has_key else None))
        if steps and not self._is_open(holder):  # So that a loop's watch sees it change.
            self._add_leaf(found)

    def _is_open(self, value: object) -> bool:
        """Whether paths lead into this object."""
        is_whole = is_value(value) or isinstance(value, (*CHANGEABLE, frozenset))
        return not is_whole and (libraries.is_plain_data(value) or self._is_users(type(value)))

    def _step(self, found: Found, step: PathStep) -> Found | None:
        value = found.value
        if value is MISSING:
            return _NOTHING
        if not isinstance(step, str):
            if step == ANY_KEY or not isinstance(value, MAPPINGS):
                return None
            places = *found.places, (id(value), None), (id(value), step)
            read = functools.partial(value.get, step[0], MISSING)
            return self._probe(f"{found.name}[{step[0]!r}]", _inside(found.role), places, read)
        name = f"{found.name}.{step}"
        if isinstance(value, ModuleType):
            if not self._is_users(value) and not libraries.has_constant(value, step):
                return _NOTHING
            read = functools.partial(vars(value).get, step, MISSING)
            return self._probe(name, Role.CONSTANT, ((id(vars(value)), step),), read)
        if isinstance(value, type):
            return self._attribute_of_class(found, value, step) if self._is_users(value) else None
        if not self._is_open(value):
            return None
        if step == "__class__":
            return Found(type(value).__name__, type(value), Role.CONSTANT)
        read = functools.partial(libraries.attribute_of, value, step)
        held = self._probe(name, found.role, (*found.places, (id(value), step)), read)
        if held.value is not MISSING:
            return held
        inherited = self._attribute_of_class(found, type(value), step)
        return inherited and inherited._replace(places=held.places + inherited.places)

    def _attribute_of_class(self, found: Found, cls: type, name: str) -> Found | None:
        """`found` is the class, or one of its objects."""
        bases = [base for base in cls.__mro__ if name in vars(base)]
        if not bases:
            is_made_up = isinstance(found.value, type) or hasattr(cls, "__getattr__")
            return None if is_made_up else _NOTHING
        if not self._is_users(bases[0]) or issubclass(cls, enum.Enum):
            return None
        first, *overridden = (
            self._bound(found, cls, vars(base)[name]) for base in bases if self._is_users(base)
        )
        for method in filter(None, overridden):  # `super()` may lead to these.
            self._call(method, {})
        if first is None:
            places = tuple((id(base), name) for base in cls.__mro__)
            read = functools.partial(vars(bases[0]).get, name, MISSING)
            return self._probe(f"{bases[0].__name__}.{name}", Role.CONSTANT, places, read)
        if isinstance(vars(bases[0])[name], _PROPERTIES):
            self._call(first, {})
            return _NOTHING
        return first

    def _bound(self, found: Found, cls: type, attribute: Any) -> Found | None:
        """A method or a property as `found` has it. None for an attribute that is data."""
        if isinstance(attribute, staticmethod):
            return found._replace(value=attribute.__func__)
        if isinstance(attribute, classmethod):
            owner = Found(cls.__name__, cls, Role.CONSTANT)
            return found._replace(value=_Method(attribute.__func__, owner))
        function = _function_in(attribute)
        if function is None:
            return None
        is_class = isinstance(found.value, type)
        return found._replace(value=function if is_class else _Method(function, found))

    # Whole values.

    def _add_leaf(self, found: Found) -> None:
        if found.role is not Role.CONSTANT or self._purpose is not Purpose.CARRIED:
            key = "leaf", found.name, found.role, id(found.value), found.places[-1:]
            if self._is_new(key, found.value):
                self.leaves.append(found)

    def _take(self, found: Found) -> None:
        value = found.value
        if value is MISSING or (found.role is Role.CONSTANT and self._purpose is Purpose.CARRIED):
            return
        if is_value(value):
            self._add_leaf(found)
            if isinstance(value, enum.Enum):
                self._take_class(type(value))
        elif isinstance(value, _Method | functools.partial) or inspect.isroutine(value):
            self._call(found, {})
        elif isinstance(value, type):
            self._take_class(value)
            if found.name.rpartition(".")[2] != value.__name__:
                self._add_leaf(found)
        elif self._depth <= _MAX_DEPTH and self._is_new((id(value), found.role), value):
            self._depth += 1
            self._take_apart(found)
            self._depth -= 1

    def _take_apart(self, found: Found) -> None:
        value = found.value
        if isinstance(value, tuple) and not all(map(is_value, value)):
            for index, member in enumerate(value):
                self._take(found._replace(name=f"{found.name}[{index}]", value=member))
        elif isinstance(value, COLLECTIONS):
            role = _inside(found.role) if isinstance(value, CHANGEABLE) else found.role
            self._add_leaf(found := found._replace(role=role))
            if self._purpose is Purpose.CACHE or role is Role.GIVEN:
                self._take_members(found, {id(value)})
        elif isinstance(value, ModuleType):
            for name in list(vars(value)) if self._is_users(value) else ():
                if not name.startswith("__"):
                    self._take(self._step(found, name) or _NOTHING)
        elif get_origin(value) is not None:  # A hint, such as a `Literal` of labels.
            self._take(found._replace(value=get_args(value)))
        elif self._is_users(type(value)) or self._is_data(found):
            self._add_leaf(
                found._replace(name=f"{found.name}.__class__", value=type(value).__name__)
            )
            self._take_class(type(value))
            self._whole.append(found)
            count = functools.partial(len, getattr(value, "__dict__", ()))  # One may be added.
            self._probe(found.name, Role.CONSTANT, ((id(value), "__dict__"),), count)
            for name in libraries.attributes_of(value):
                self._take(self._step(found, name) or _NOTHING)
        elif (wrapped := _wrapped_by(value)) is not None:
            self._call_wrapper(found, wrapped, {})
        else:
            self._take_library_object(found)

    def _is_data(self, found: Found) -> bool:
        """Whether a library's object is taken apart. Airflow's task instance is a model too."""
        if not libraries.is_plain_data(found.value):
            return False
        if not is_record(found.value):
            return True
        with suppress(Exception):  # A model's own code may raise.
            is_given = self._purpose is Purpose.CARRIED and found.role is Role.GIVEN
            return is_given and to_json(found.value, "", ANY_STORABLE) is not None
        return False

    def _take_members(self, found: Found, around: set[int]) -> None:
        """Take the objects and the functions in a collection. Its form has all else."""
        if self.is_changed(found) or len(around) > _MAX_DEPTH:
            return
        for key, member in members_of(found.value):
            if type(member) in SCALARS or id(member) in around:
                continue
            label = repr(key) if is_value(key) else getattr(key, "__name__", "…")
            places = *found.places, (id(found.value), None), (id(found.value), (key,))
            inner = Found(f"{found.name}[{label}]", member, found.role, places)
            if isinstance(member, COLLECTIONS):
                self._take_members(inner, {*around, id(member)})
            elif not is_value(member):
                self._take(inner)

    def _take_library_object(self, found: Found) -> None:
        self._add_leaf(found)
        # Within a run, only the text of the object whose method is called counts. Its numbers are
        # timeouts and the like.
        is_owner = found.name == "self" and not is_record(found.value)
        if self._purpose is Purpose.CACHE or (self._purpose is Purpose.CARRIED and is_owner):
            for name, setting in libraries.settings_of(found.value).items():
                if self._purpose is Purpose.CACHE or isinstance(setting, str):
                    self._take(found._replace(name=f"{found.name}.{name}", value=setting))

    def _take_class(self, cls: type) -> None:
        if self._purpose is Purpose.CARRIED or not self._is_users(cls):
            return
        if not self._is_new(id(cls), cls):
            return
        found = Found(cls.__name__, cls, Role.CONSTANT)
        self._whole.append(found)
        if issubclass(cls, enum.Enum):
            self._add_leaf(found._replace(value=tuple(cls)))
            return
        for base in filter(self._is_users, cls.__mro__):
            for name, attribute in list(vars(base).items()):
                if not name.startswith(("__", "_abc_")) and not hasattr(attribute, "__get__"):
                    self._take(self._attribute_of_class(found, cls, name) or _NOTHING)
        if fields_of(cls) and self._purpose is Purpose.CACHE:
            self.code.append((f"the model {cls.__name__}", _schema_of(cls)))
            self._take_hint(cls)

    def _take_hint(self, hint: Any) -> None:
        """Take the classes that a hint names, and its validators."""
        for cls in sorted(classes_in(hint), key=lambda cls: cls.__qualname__):
            self._take_class(cls)
        for mark in metadata_in(hint):
            if isinstance(function := getattr(mark, "func", None), FunctionType):
                self._call(Found(function.__name__, function, Role.CONSTANT), {})

    # The methods of what is taken whole.

    def _visit_methods(self) -> None:
        """Read those that the code may call.

        For the cache the others are read too, as `getattr` may call any. But what only those
        change still counts, or a setter would hide its attribute.
        """
        self._visit_each(lambda name: name in self._named or name.startswith("__"))
        if self._purpose is Purpose.CACHE:
            read = {p for leaf in self.leaves for p in (*leaf.places, (id(leaf.value), None))}
            read -= self.changed
            self._visit_each(lambda _name: True)
            self.changed -= read

    def _visit_each(self, is_wanted: Callable[[str], bool]) -> None:
        count = -1
        while count < len(self._seen):  # A method may name others.
            count = len(self._seen)
            self._visit_arguments()
            for found in self._whole:
                cls = found.value if isinstance(found.value, type) else type(found.value)
                for name, attribute in self._methods_of(cls):
                    is_due = is_wanted(name) and (name not in _MAKING or found.value is cls)
                    if is_due and self._is_new((id(found.value), id(attribute)), attribute):
                        self._call(self._bound(found, cls, attribute) or _NOTHING, {})

    def _visit_arguments(self) -> None:
        """Take those methods and constants of the arguments' classes that the code names."""
        for cls in self._of_arguments:
            found = Found(cls.__name__, cls, Role.CONSTANT)
            for name in sorted({*self._named, "__str__", "__repr__", "__format__"}):
                is_own = any(name in vars(base) for base in filter(self._is_users, cls.__mro__))
                if is_own and self._is_new((id(cls), name), cls):
                    self._take(self._attribute_of_class(found, cls, name) or _NOTHING)

    def _methods_of(self, cls: type) -> Iterator[tuple[str, Any]]:
        for base in filter(self._is_users, cls.__mro__):
            for name, attribute in list(vars(base).items()):
                function = innermost(_function_in(attribute))
                is_own = isinstance(function, FunctionType) and self._is_users(function)
                if is_own and not name.startswith("__annotate"):
                    yield name, attribute


def innermost(function: Any) -> Any:
    """The function inside partials, methods and decorators."""
    for _ in range(_MAX_DEPTH):
        if isinstance(function, functools.partial):
            function = function.func
        elif isinstance(function, MethodType):
            function = function.__func__
        elif (wrapped := _wrapped_by(function)) is not None:
            function = wrapped
        else:
            break
    return function


def _wrapped_by(value: object) -> Any:
    wrapped = libraries.attribute_of(value, "__wrapped__") if callable(value) else MISSING
    return None if wrapped is MISSING else wrapped


def _function_in(attribute: Any) -> Any:
    """The function of a class's attribute that is a method or a property. Otherwise None."""
    if isinstance(attribute, staticmethod | classmethod):
        return attribute.__func__
    if isinstance(attribute, property):
        return attribute.fget
    if isinstance(attribute, functools.cached_property):
        return attribute.func
    is_method = isinstance(attribute, FunctionType) or _wrapped_by(attribute) is not None
    return attribute if is_method else None


def _after(first: list[Found], arguments: _Arguments) -> _Arguments:
    shifted = {
        slot + len(first) if isinstance(slot, int) else slot: argument
        for slot, argument in arguments.items()
    }
    return {**dict(enumerate(first)), **shifted}


def _inside(role: Role) -> Role:
    return Role.IN_COLLECTION if role is Role.HELD else role


def _changes(value: object, steps: Path) -> bool:
    """Whether these steps from a collection change it, as `.append` and `[key].append` do."""
    if not isinstance(value, CHANGEABLE) or steps[-1] not in _CHANGING:
        return False
    members = value.values() if isinstance(value, MAPPINGS) else value
    return len(steps) == 1 or isinstance(next(iter(members), []), CHANGEABLE)


def _cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The cell is empty until its variable is assigned.
        return MISSING


@cached_by_class
def _schema_of(cls: type) -> object:
    """A model's fields, with their descriptions and defaults."""
    with suppress(InvalidWorkflowError):
        return digest_of_form(Hint(cls, "").schema)
    return [field.name for field in fields_of(cls)]
