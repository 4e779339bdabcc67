"""What a body needs to know of a function in order to call it and to record that."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from wf_core.errors import RuleError
from wf_core.handlers.jobs import Service
from wf_core.handlers.policies import CachePolicy, RateLimit
from wf_core.values import Json
from wf_core.values.annotations import Classes
from wf_core.values.conversion import ANY_ARGUMENT, to_json
from wf_core.values.hints import Hint


@dataclass(eq=False, kw_only=True)
class Callee:
    """A handler, or any function that is given to `wf.call`.

    :param signature: The parameters that a caller fills. None if Python does not know them.
    :param result: The hint of its result. None if it has none.
    :param classes: The types that its arguments may have, besides those of JSON.
    :param function: For a handler, the function under `@node`.
    :param contexts: The parameters that get the `RuntimeContext`.
    """

    name: str
    signature: inspect.Signature | None
    result: Hint | None
    classes: Classes = ANY_ARGUMENT
    function: Callable[..., Any] | None = None
    contexts: tuple[str, ...] = ()
    input_schema: Json = field(default_factory=dict)
    version: bytes = b""
    retries: int = 0
    timeout: float | None = None
    undoes: Callee | None = None
    can_be_undone: bool = False
    cache: CachePolicy | None = None
    # How many calls may go together. The signature and the hints here are those of one.
    batch: int | None = None
    limit: RateLimit | None = None
    # Estimates a call's tokens from its arguments, by parameter name.
    tokens: Callable[[Json], object] | None = None
    # For a `BatchJob`, its service.
    job: Service | None = None
    # A generator, and the hint of what it yields.
    is_source: bool = False
    item: Hint | None = None

    def by_name(self, args: tuple[Any, ...], kwargs: Json) -> Json:
        """The arguments by parameter name. Raises `TypeError` if they do not fit."""
        if self.signature is None:
            return {"args": list(args), **kwargs}
        if not kwargs and len(args) == self._usual_count:
            return dict(zip(self.signature.parameters, args))  # noqa: B905 - the lengths are equal
        return dict(self.signature.bind(*args, **kwargs).arguments)

    @cached_property
    def step_key(self) -> str:
        """The same for a handler that a body defines anew for each item."""
        schemas = self.input_schema, self.result and self.result.schema
        return repr(
            (self.name, self.version, self.retries, self.timeout, self.limit, self.batch, schemas)
        )

    @cached_property
    def defaults(self) -> Json:
        """The defaults that can be stored. Others, such as a sentinel, are no part of a call."""
        found: Json = {}
        for name, parameter in self.signature.parameters.items() if self.signature else ():
            if parameter.default is not parameter.empty:
                with suppress(RuleError):
                    found[name] = to_json(parameter.default, name, self.classes)
        return found

    @cached_property
    def _usual_count(self) -> int | None:
        """How many parameters it has, if all can be given by position. `bind` is slow."""
        parameters = list(self.signature.parameters.values()) if self.signature else []
        is_positional = all(
            p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters
        )
        return len(parameters) if is_positional else None
