"""Describes a function that is given to `wf.call` and is no handler, such as a method."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from wf_core.errors import InvalidWorkflowError
from wf_core.handlers.callees import Callee
from wf_core.handlers.signatures import hints_of
from wf_core.identity.code import digest_of_bytecode, reading_of
from wf_core.identity.forms import digest_of_form
from wf_core.journal.records import LoopFact
from wf_core.machine.context import StepContext
from wf_core.old_formats import Rules, words_of
from wf_core.values import Json
from wf_core.values.annotations import UNDEFINED_NAME, classes_in, is_union, name_of, read_signature
from wf_core.values.conversion import ANY_ARGUMENT
from wf_core.values.hints import Hint


def cache_key(function: Callable[..., Any]) -> Any:
    """The same for the closures of one function that have the same return hint."""
    plain = getattr(function, "__func__", function)
    if not isinstance(plain, FunctionType):
        return plain if inspect.isclass(plain) else (type(plain), code_of(function))
    try:
        returned = plain.__annotations__.get("return")
    except (*UNDEFINED_NAME, TypeError):  # Python 3.14 evaluates them now.
        returned = hints_of(plain, only_readable=True).get("return")
    hint = returned if isinstance(returned, type) else repr(returned)
    return plain.__code__, code_of(function), plain.__qualname__, plain is function, hint


def code_of(function: Callable[..., Any]) -> Hashable:
    """What makes two functions the same function."""
    plain = inspect.unwrap(getattr(function, "__func__", function))
    name = getattr(plain, "__qualname__", type(plain).__qualname__)
    if name.endswith("<lambda>"):  # Its code is a part of the call already.
        return "<lambda>"
    return getattr(plain, "__code__", None) or (getattr(plain, "__module__", None), name)


def describe(function: Callable[..., Any], rules: Rules) -> Callee:
    """Raises `InvalidWorkflowError` if its return hint names a type that cannot be stored.

    The parameters of Python's own functions differ between its versions. So their arguments are
    taken as they are given, and an upgrade changes no call.
    """
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    is_pythons = package in sys.stdlib_module_names or getattr(function, "__text_signature__", None)
    hints: Json = {}
    # A library often imports the names in its hints for type checkers alone.
    with suppress(TypeError):
        hints = hints_of(function, only_readable=True)
    returned = hints.pop("return", Any)
    is_open = returned is Any or _gives_awaitable(returned)
    # The closures that one factory makes may differ in their return hints alone.
    is_closure = "<locals>" in getattr(function, "__qualname__", "") and inspect.isclass(returned)
    if rules.reads_signatures_strictly:
        is_pythons, is_closure = False, is_closure and _has_readable_hints(function)
    name = name_of(function).strip("<>")
    try:
        result = None if is_open else Hint(returned, name, "serialization")
    except InvalidWorkflowError:
        # Its result may still be one that can be stored, as with `ChatCompletion | Stream`.
        if not is_union(returned):
            raise
        result = None
    return Callee(
        name=name,
        signature=None if is_pythons else signature_of(function),
        result=result,
        classes=ANY_ARGUMENT.union(*map(classes_in, hints.values())),
        version=returned.__name__.encode() if is_closure and not is_open else b"",
    )


def _has_readable_hints(function: Callable[..., Any]) -> bool:
    try:
        hints_of(function)
    except InvalidWorkflowError:
        return False
    return True


def _gives_awaitable(hint: Any) -> bool:
    return hasattr(getattr(hint, "__origin__", hint), "__await__")


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return read_signature(function)
    except (TypeError, ValueError):  # Python does not know the signature of every builtin.
        return None


def class_of_owner(function: Callable[..., Any]) -> str:
    """For a method: the name of its object's class, or of its class."""
    owner = getattr(function, "__self__", None)
    if owner is None or inspect.ismodule(owner):
        return ""
    return (owner if inspect.isclass(owner) else type(owner)).__name__


def name_of_lambda(context: StepContext, code: CodeType) -> str:
    """What a lambda is known by, as it has no name: a digest of its source.

    That is recorded, so it stays the same if a later try cannot read the source, or only then can.
    """
    fact = f"lambda {_digest_of_bytecode(code)}"
    if fact not in context.journal.facts:
        reading = reading_of(code)
        name = reading.digest if reading.has_source else words_of(code, True)
        context.record(LoopFact(fact, name))
    return context.journal.facts[fact]


@functools.lru_cache(maxsize=1024)
def _digest_of_bytecode(code: CodeType) -> str:
    return digest_of_form([digest_of_bytecode(code), code.co_varnames, code.co_freevars])
