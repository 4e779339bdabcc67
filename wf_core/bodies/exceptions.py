"""A call's exception as JSON, and back. A body is given the same one live and replayed."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Final, cast

from msgspec import Raw, Struct
from pydantic import ValidationError
from pydantic_core import PydanticCustomError

from wf_core.bodies.results import (
    STAND_IN,
    ClassName,
    find_classes,
    name_of_class,
    restore_result,
    store_result,
)
from wf_core.errors import RuleError, text_of
from wf_core.services.recorded import (
    MAX_TEXT,
    Headers,
    StoredRequest,
    StoredResponse,
    masked_headers,
    store_request,
    store_response,
)
from wf_core.values import MISSING, Json, pack, shorten, unpack
from wf_core.values.annotations import is_record
from wf_core.values.conversion import Conversion

_MAX_NESTING: Final = 20
_MAX_NAMESAKES: Final = 50
_REQUESTS: Final = ("request", "request_info")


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
    # The same for its `request`, or aiohttp's `request_info`, and for its own `headers`.
    request: Json | None = None
    headers: dict[str, str] | None = None
    # The attributes that are models, each as a call's result is stored.
    models: dict[str, Raw] = {}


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
                _store_attribute(stored, name, getattr(error, name))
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


def _store_attribute(stored: StoredException, name: str, given: Any) -> None:
    if name == "headers" and isinstance(given, Mapping):
        stored.headers = masked_headers(given)
    elif (value := _if_json(given)) is not MISSING:
        about = value.get("ResponseMetadata") if isinstance(value, dict) else None
        if isinstance(about, dict) and "HTTPHeaders" in about:  # This is botocore's response.
            about["HTTPHeaders"] = masked_headers(about["HTTPHeaders"])
        stored.attributes[name] = value
    elif name == "response":
        stored.response = store_response(given)
    elif name in _REQUESTS and hasattr(given, "url"):
        stored.request = store_request(given)
    elif is_record(given) and not name.startswith("_"):
        stored.models[name] = Raw(pack(store_result(None, given)))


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
    objects = tuple(_objects_of(stored, cls))
    is_whole &= not any(isinstance(getattr(cls, name, None), property) for name in objects)
    if is_whole and len(classes) == 1:
        return error
    # Its message or its properties were made from what is not JSON, such as an HTTP response.
    error = _filled(_stand_in(tuple(classes), (*stored.attributes, *objects)), stored)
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
    vars(error).update(_objects_of(stored, cls))
    return cast("Exception", error)


def _objects_of(stored: StoredException, cls: type) -> Json:
    """The attributes that are not JSON."""
    found: Json = {}
    for name, model in stored.models.items():
        with suppress(RuleError):  # Its class is gone, and so no code asks for it.
            found[name] = restore_result(None, unpack(model))
    if stored.response is not None:
        found["response"] = StoredResponse.of(stored.response)
    if stored.request is not None:
        is_aiohttps = any(base.__module__.startswith("aiohttp") for base in cls.__mro__)
        found[_REQUESTS[is_aiohttps]] = StoredRequest.of(stored.request)
    if stored.headers is not None:
        found["headers"] = Headers(stored.headers)
    return found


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
