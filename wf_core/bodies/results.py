"""What a body's call has given, as the journal holds it. `exceptions.py` has its failures.

A result is stored as `{"value": …}`.
Its hint restores it. With no hint, the exact form is stored too, with the names of its classes.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any, Final

from pydantic import BaseModel

from wf_core.errors import RuleError
from wf_core.values import Json
from wf_core.values.conversion import ANY_STORABLE, Conversion, are_simple
from wf_core.values.exact import MADE_UP, UnknownClassError, exact_form, rebuild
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


# Finds a class by its stored name. Only classes that exist already count: nothing is imported.

# A module, and a qualified name in it.
ClassName = tuple[str, str]

# Marks the classes that `exceptions.py` makes, which have the name of another.
STAND_IN: Final = "__wf_stand_in__"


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
        c for c in named if module.startswith(MADE_UP) or c.__module__.startswith(MADE_UP)
    ]
