"""What a body's call has given, as the journal holds it: a result, or an exception.

A result is stored as `{"value": …}`.
Its hint restores it. With no hint, the exact form is stored too, with the names of its classes.
"""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from types import SimpleNamespace
from typing import Any, Final, cast

from msgspec import Struct
from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError

from wf_core.errors import RuleError, text_of
from wf_core.values import MISSING, Json, shorten
from wf_core.values.conversion import ANY_STORABLE, Conversion, are_simple
from wf_core.values.exact import UnknownClassError, exact_form, rebuild
from wf_core.values.hidden import Hidden
from wf_core.values.hiding import Hiding
from wf_core.values.hints import Hint
from wf_core.values.notes import SCALARS

# The field that holds a result which is not an object itself.
VALUE: Final = "value"
_EXACT: Final = "exact"
_CLASSES: Final = "classes"
_HIDDEN: Final = "hidden"
_LOOSE: Final = (object, BaseModel)


def store_result(hint: Hint | None, returned: object) -> Json:
    if (hint is None or type(returned) is hint.hint) and are_simple((returned,)):
        return {VALUE: returned}
    if hint is not None:
        return _by_hint(hint, returned)
    conversion = Conversion(ANY_STORABLE)
    converted = conversion.run(returned, "result")
    if conversion.was_json:
        return {VALUE: converted}
    classes = sorted(set(map(name_of_class, _classes_of(returned))))
    return {VALUE: converted, _EXACT: exact_form(returned), _CLASSES: list(map(list, classes))}


def _by_hint(hint: Hint, returned: object) -> Json:
    """A model under a loose hint comes back as plain data, so its hidden paths are stored too."""
    conversion = Conversion(hint.classes)
    converted = hint.store(returned, "result", conversion)
    if conversion.was_json or (type(returned) in hint.classes and hint.classes.isdisjoint(_LOOSE)):
        return {VALUE: converted}
    hidden = Hiding().learn(returned, converted)
    return {VALUE: converted, _HIDDEN: list(map(list, hidden))} if hidden else {VALUE: converted}


def hidden_in(output: Json) -> Hidden:
    """The hidden paths in an output's value that its hint does not show."""
    return tuple(map(tuple, output[_HIDDEN])) if _HIDDEN in output else ()


def restore_result(hint: Hint | None, output: Json) -> Any:
    """Raises `RuleError` if the output does not fit. It may be changed on the way."""
    if hint is not None:
        value = output[VALUE]
        is_as_hinted = type(value) is hint.hint and type(value) in SCALARS
        return value if is_as_hinted else hint.restore(value, "result")
    if _EXACT not in output:
        return output[VALUE]
    try:
        classes = (find_classes(tuple(name), object)[-1:] for name in output[_CLASSES])
        return rebuild(output[_EXACT], frozenset(chain.from_iterable(classes)))
    except UnknownClassError:
        raise RuleError(
            "the result has a class that is not imported, or that has changed. Give its function "
            "a return hint."
        ) from None


def _classes_of(value: object) -> Iterator[type]:
    """The classes in a value that are not built in. A model's own hints name those inside it."""
    if type(value).__module__ != "builtins":
        yield type(value)
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple | set | frozenset | deque):
        for member in value:
            yield from _classes_of(member)


# An exception as JSON, and back. A body is given the same one live and replayed.

MAX_TEXT: Final = 100_000
_MAX_NESTING: Final = 20
_MAX_NAMESAKES: Final = 50
_OF_RESPONSE: Final = ("status_code", "status", "reason", "reason_phrase", "text")


class StoredException(Struct, omit_defaults=True):
    """`classes` has the module and name of its class, and then of each base."""

    classes: list[ClassName]
    text: str
    args: list[Any] | None = None
    attributes: Json = {}
    # Those of an exception group.
    members: list[StoredException] = []
    # Those of pydantic's `ValidationError`, which cannot be made without them.
    faults: list[Json] = []
    # What is kept of the attribute `response`, which the errors of HTTP clients have.
    response: Json | None = None
    # The hidden texts that its message has.
    hidden: list[str] = []


class StoredResponse(SimpleNamespace):
    """Stands in for the HTTP response of a recorded failure."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the response of a recorded failure has only {', '.join(vars(self))}. "
            f"Read its {name} inside the handler."
        )


def store_exception(
    error: BaseException, hidden: Iterable[str] = (), room: int = _MAX_NESTING
) -> StoredException:
    classes = [name_of_class(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)]
    stored = StoredException(classes, shorten(text_of(error), MAX_TEXT), hidden=sorted(hidden))
    args = _if_json(list(error.args))
    stored.args = None if args is MISSING else args
    for name in dir(error):
        if not name.startswith("__") and name not in ("args", "hidden_texts"):
            with suppress(Exception):  # A property may raise. It is then not kept.
                if (value := _if_json(getattr(error, name))) is not MISSING:
                    stored.attributes[name] = value
    response = _attribute(error, "response")
    if response is not MISSING and "response" not in stored.attributes:
        kept = {name: _if_json(_attribute(response, name)) for name in _OF_RESPONSE}
        stored.response = {
            name: value[:MAX_TEXT] if isinstance(value, str) else value
            for name, value in kept.items()
            if value is not MISSING
        }
    if isinstance(error, BaseExceptionGroup) and room:
        stored.members = [store_exception(member, (), room - 1) for member in error.exceptions]
    if isinstance(error, ValidationError):
        stored.faults = [
            {
                "type": f["type"],
                "loc": list(f["loc"]),
                "msg": f["msg"],
                "input": _if_json(f["input"]) or None,
            }
            for f in error.errors()
        ]
    return stored


def _if_json(value: object) -> Any:
    conversion = Conversion(frozenset())
    try:
        converted = conversion.run(value, "")
    except RuleError:
        return MISSING
    is_alike = conversion.was_json or isinstance(value, str | int | float)
    return converted if is_alike else MISSING


def restore_exception(stored: StoredException) -> Exception:
    """An instance of the stored class, or of its nearest base that exists. No `__init__` runs.

    One that is no `Exception`, such as `SystemExit`, would end the event loop. It is a
    `RuntimeError` instead.
    """
    for name in stored.classes:
        classes = find_classes(name, Exception)[-_MAX_NAMESAKES:]
        if stored.classes.count(name) > 1:  # A class may take the name of its base.
            classes = _subclasses_named(name, classes) or classes
        if classes:
            with suppress(Exception):  # Not every class can be made without its own arguments.
                return _instance(classes, stored)
    return RuntimeError(stored.text)


def _subclasses_named(name: ClassName, bases: list[Any]) -> list[type]:
    subclasses = [each for base in bases for each in base.__subclasses__()]
    return [cls for cls in subclasses if name_of_class(cls) == name and STAND_IN not in vars(cls)]


def _instance(classes: list[type], stored: StoredException) -> Exception:
    """Nothing tells classes of one name apart, so the exception is an instance of them all."""
    cls = classes[-1]
    if cls is ValidationError:
        faults: Any = [
            {
                "type": PydanticCustomError(f["type"], f["msg"]),
                "loc": tuple(f["loc"]),
                "input": f["input"],
            }
            for f in stored.faults
        ]
        return ValidationError.from_exception_data(stored.attributes["title"], faults)
    error = _filled(cls, stored)
    is_whole = text_of(error) == stored.text and all(
        _attribute(error, name) == value for name, value in stored.attributes.items()
    )
    if is_whole and len(classes) == 1:
        return error
    # Its message or its properties were made from what is not JSON, such as an HTTP response.
    error = _filled(_stand_in(tuple(classes), tuple(stored.attributes)), stored)
    vars(error)["_stored_text"] = stored.text
    return error


def _filled(cls: Any, stored: StoredException) -> Exception:
    error: Any
    if issubclass(cls, BaseExceptionGroup):
        members = list(map(restore_exception, stored.members))
        error = BaseExceptionGroup.__new__(cls, stored.attributes["message"], members)
    else:
        built_in: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        error = built_in.__new__(cls)
        object.__setattr__(error, "args", (stored.text,) if stored.args is None else stored.args)
    for name, value in stored.attributes.items():
        if _attribute(error, name) != value:
            with suppress(Exception):  # It is read-only, which the caller finds out.
                object.__setattr__(error, name, value)
    if stored.response is not None:
        vars(error)["response"] = StoredResponse(**stored.response)
    return cast("Exception", error)


def _attribute(error: object, name: str) -> Any:
    try:
        return getattr(error, name)
    except Exception:
        return MISSING


@functools.lru_cache(maxsize=256)
def _stand_in(classes: tuple[type, ...], attributes: tuple[str, ...]) -> type:
    """A subclass of the same name, with a fixed message and plain attributes for properties."""
    cls = classes[-1]
    properties = [name for name in attributes if isinstance(getattr(cls, name, None), property)]
    namespace = {
        STAND_IN: True,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__str__": lambda self: self._stored_text,
        "__repr__": lambda self: f"{cls.__name__}({self._stored_text!r})",
        **dict.fromkeys(properties),
    }
    return type(cls.__name__, classes[::-1], namespace)


# Finds a class by its stored name. Only classes that exist already count: nothing is imported.

# A module, and a qualified name in it.
ClassName = tuple[str, str]

# Marks the classes that `exceptions.py` makes, which have the name of another.
STAND_IN: Final = "__wf_stand_in__"
# Airflow and `wf` make up a name for a file that they run, and Python calls it `__main__`.
_MADE_UP: Final = ("unusual_prefix_", "_wf_", "__main__")


def name_of_class(cls: type) -> ClassName:
    return cls.__module__, cls.__qualname__


def find_classes(name: ClassName, base: type) -> list[type]:
    """The subclasses of `base` with this name, oldest first.

    There are several if a function makes them, as botocore does for each client.
    """
    module, qualified = name
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return [found]
    classes: dict[type, None] = {base: None}
    for cls in (pending := [base]):
        subclasses: list[type] = type.__subclasses__(cls)
        new = [subclass for subclass in subclasses if subclass not in classes]
        classes.update(dict.fromkeys(new))
        pending += new
    named = [c for c in classes if c.__qualname__ == qualified and STAND_IN not in vars(c)]
    # Our own classes may move from one module to another between releases.
    ours = module.startswith("wf_core.") and "wf_core."
    same = [c for c in named if (c.__module__.startswith(ours) if ours else c.__module__ == module)]
    return same or [
        c for c in named if module.startswith(_MADE_UP) or c.__module__.startswith(_MADE_UP)
    ]
