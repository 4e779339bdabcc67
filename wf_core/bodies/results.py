"""A call's result as the journal holds it: `{"value": …}`.

Its hint restores it. With no hint, the exact form is stored too, with the names of its classes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any, Final

from pydantic import BaseModel

from wf_core.bodies.classes import find_classes, name_of_class
from wf_core.compiler.redaction import Hidden
from wf_core.errors import RuleError
from wf_core.machine.hiding import Hiding
from wf_core.values import Json
from wf_core.values.conversion import ANY_STORABLE, Conversion
from wf_core.values.exact import exact_form
from wf_core.values.hints import Hint
from wf_core.values.notes import SCALARS
from wf_core.values.rebuilding import UnknownClassError, rebuild

# The field that holds a result which is not an object itself.
VALUE: Final = "value"
_EXACT: Final = "exact"
_CLASSES: Final = "classes"
_HIDDEN: Final = "hidden"
_LOOSE: Final = (object, BaseModel)


def store_result(hint: Hint | None, returned: object) -> Json:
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
