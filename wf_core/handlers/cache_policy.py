"""How long a handler's results are kept across runs, and under which name."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from types import CodeType
from typing import Any, Final

from wf_core.errors import RuleError
from wf_core.values import decode, seconds_of

MAX_NAME: Final = 200
_MAX_VERSION_SHOWN: Final = 40


@dataclass(frozen=True)
class CachePolicy:
    """The `cache=` of a handler or of a question.

    :param name: Shares the entries between DAGs. Without it, each DAG has its own.
    :param version: The handler's version, as `wf cache` shows it.
    :param bound_in_schema_1: What the handler added to the keys of that schema's entries.
    """

    seconds: float
    name: str | None = None
    version: str = ""
    bound_in_schema_1: bytes = b""


def cache_seconds(given: object) -> float:
    """Raises `RuleError` unless this is a duration."""
    seconds = seconds_of(given)
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not is_number or not 0 < seconds < math.inf:
        raise RuleError(f"cache is {given!r}. Say for how long, such as timedelta(days=30).")
    return float(seconds)


def require_name(option: str, name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise RuleError(f"{option} is {name!r:.80}. Give a text of 1 to {MAX_NAME} characters.")


def version_label(version: bytes) -> str:
    """A short version as it is, and a long one, such as a prompt, as a digest."""
    value = decode(version) if version else ""
    text = value if isinstance(value, str) else version.decode()
    is_short = len(text) <= _MAX_VERSION_SHOWN and text.isprintable()
    return text if is_short else _digest(version)


def digest_of_code(function: Callable[..., Any]) -> str:
    """Changes with the function's own code, but not with its comments, layout or decorators."""
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    code = getattr(inspect.unwrap(function), "__code__", None)
    return "" if code is None else _digest_of_source(code)


def _digest_of_source(code: CodeType) -> str:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):  # It was typed at a prompt, or is a part of a longer line.
        constants = [value for value in code.co_consts if isinstance(value, str | int | float)]
        return _digest(code.co_code + repr((code.co_names, constants)).encode())
    if isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef):
        definition.decorator_list = []
    return _digest(ast.unparse(definition).encode())


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=6).hexdigest()
