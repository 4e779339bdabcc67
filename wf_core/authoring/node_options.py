"""Checks the options of `@node` that make a handler cost less."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from wf_core.bodies.body import Body
from wf_core.bodies.scope import current
from wf_core.errors import RuleError
from wf_core.handlers.cache_policy import (
    CachePolicy,
    cache_seconds,
    digest_of_code,
    require_name,
    version_label,
)


def cache_policy(
    function: Callable[..., Any], version: bytes, cache: object, name: str | None
) -> CachePolicy | None:
    if cache is None:
        if name is not None:
            raise RuleError("it has a cache_name, but no cache. Add cache=timedelta(…).")
        return None
    if name is not None:
        require_name("cache_name", name)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if isinstance(current.get(), Body) and code is not None and code.co_freevars:
        raise RuleError(
            f"it reads {code.co_freevars[0]} from the body around it, and the cache sees only its "
            "arguments. Define it outside the body, and pass that value to it."
        )
    return CachePolicy(cache_seconds(cache), name, version_label(version), digest_of_code(function))
