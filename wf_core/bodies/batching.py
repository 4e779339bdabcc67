"""A body's call of a batch handler. It is recorded alone, and made together with others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

from wf_core.bodies.calls import BodyCall
from wf_core.handlers.callees import Callee
from wf_core.values import Json, encode_sorted, in_own_order
from wf_core.values.exact import exact_identity


class BatchedCall(BodyCall):
    """One element. It is the machine's `BatchElement` too."""

    __slots__ = ()

    def batch_key(self) -> Hashable:
        first, owner = self._first(), id(getattr(self._function, "__self__", None))
        others = {name: value for name, value in self._arguments.items() if name != first}
        if not others:
            return self._callee, owner
        exact = {name: value for name, value in self._exact_arguments().items() if name != first}
        identity = encode_sorted(others) + exact_identity(exact) + in_own_order(others)
        return self._callee, owner, identity

    def invoke_batch(self, elements: Sequence[BatchedCall], context: Any) -> Any:
        function, callee = self._replacement()
        if function is self._function:
            function = self._function_of_lists(callee)
        return function(**self._arguments_of(elements), **dict.fromkeys(callee.contexts, context))

    def estimate_batch(self, elements: Sequence[BatchedCall]) -> object:
        estimate = self._callee.tokens
        return 0 if estimate is None else estimate(self._arguments_of(elements))

    def _function_of_lists(self, callee: Callee) -> Callable[..., Any]:
        assert callee.function is not None
        if isinstance(self._function, MethodType) and self._function != callee.function:
            return MethodType(callee.function, self._function.__self__)
        return callee.function

    def _arguments_of(self, elements: Sequence[BatchedCall]) -> Json:
        first = self._first()
        return self._by_name() | {first: [element._by_name()[first] for element in elements]}

    def _first(self) -> str:
        assert self._callee.signature is not None
        return next(iter(self._callee.signature.parameters))
