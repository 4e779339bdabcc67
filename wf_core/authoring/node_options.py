"""Checks the options of `@node` that make a handler cost less."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers.cache_policy import (
    CachePolicy,
    cache_seconds,
    require_name,
    version_label,
)
from wf_core.handlers.rate_limit import RateLimit
from wf_core.identity import format_2
from wf_core.values import Json
from wf_core.values.annotations import read_signature


@contextmanager
def naming_handler(name: str) -> Iterator[None]:
    try:
        yield
    except RuleError as error:
        raise InvalidWorkflowError(f"The handler {name}: {error}") from None


def require_batch_size(batch: object) -> None:
    if type(batch) is not int or batch < 1:
        raise RuleError(f"batch is {batch!r}. Give a whole number of at least 1.")


def cache_policy(
    function: Callable[..., Any], version: bytes, cache: object, name: str | None
) -> CachePolicy | None:
    if cache is None:
        if name is not None:
            raise RuleError("it has a cache_name, but no cache. Add cache=timedelta(…).")
        return None
    if name is not None:
        require_name("cache_name", name)
    bound = format_2.bound_values(function)
    return CachePolicy(cache_seconds(cache), name, version_label(version), bound)


def checked_limit(limit: object) -> RateLimit | None:
    if limit is not None and not isinstance(limit, RateLimit):
        raise RuleError(f"limit is {limit!r:.80}. Give a wf.RateLimit(name, requests=, per=).")
    return limit


def token_estimator(
    estimate: Any, limit: RateLimit | None, handler: inspect.Signature
) -> Callable[[Json], object] | None:
    """Fit `tokens=` to a handler. It takes some of the arguments by name, or else all in order."""
    if estimate is None:
        return None
    if limit is None:
        raise RuleError("tokens is an estimate for a rate limit. Give it a limit too.")
    if not callable(estimate):
        raise RuleError(f"tokens is {estimate!r:.80}. Give a function, such as `lambda text: 500`.")
    names = list(handler.parameters)
    defaults = {p.name: p.default for p in handler.parameters.values() if p.default is not p.empty}
    own = read_signature(estimate)
    named = [p.name for p in own.parameters.values() if p.name in names]
    if any(p.kind is p.VAR_KEYWORD for p in own.parameters.values()):
        named = names
    if _fits(own, [], named):
        return lambda given: estimate(**{name: (defaults | given)[name] for name in named})
    if _fits(own, names, []):
        return lambda given: estimate(*((defaults | given)[name] for name in names))
    raise RuleError(
        f"tokens takes ({', '.join(own.parameters)}). Give it the handler's parameters "
        f"({', '.join(names)}), or some of them by the same names."
    )


def _fits(signature: inspect.Signature, in_order: list[str], by_name: list[str]) -> bool:
    takes_any_number = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    try:
        signature.bind(*in_order, **dict.fromkeys(by_name))
    except TypeError:
        return False
    return bool(in_order or by_name) or not takes_any_number
