"""The steps of a body. Each is made when the body first takes it, and named after its function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Final, TypeVar

from wf_core.bodies import functions
from wf_core.bodies.results import VALUE
from wf_core.calls.call import CallStep
from wf_core.handlers.callees import Callee
from wf_core.handlers.marks import Handler
from wf_core.journal.keys import escape
from wf_core.machine.frames import Step
from wf_core.old_formats import Rules
from wf_core.values import Json, encode_sorted
from wf_core.values.hidden import hidden_by_schema
from wf_core.values.hiding import hidden_by_hint

T = TypeVar("T")

_WORDS: Final = {"node": "call", "foreach": "loop", "interrupt": "question"}


class StepTable:
    """The steps that the bodies of one workflow have taken in this session.

    `overrides` are the handlers that replace the workflow's own of the same name.
    """

    def __init__(self, name: str, subgraph: str | None, overrides: Mapping[str, Handler]) -> None:
        self.overrides = overrides
        self.start = Step(id=name, type="body", label=escape(name), subgraph=subgraph)
        self._types = {name: self.start.type}
        self._made: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, make: Callable[..., T], *arguments: object) -> T:
        found: T | None = self._made.get(key)
        if found is None:
            found = self._made[key] = make(*arguments)
        return found

    def fields(self, name: str, step_type: str) -> Json:
        """What every step has. Steps of one name and type are one step of the graph."""
        is_free = self._types.setdefault(name, step_type) == step_type
        return {
            "id": name if is_free else f"{name} ({_WORDS.get(step_type, step_type)})",
            "type": step_type,
            "label": escape(name),
            "subgraph": self.start.subgraph,
        }

    def plain(self, name: str, step_type: str) -> Step:
        return self.cached((step_type, name), lambda: Step(**self.fields(name, step_type)))

    def of_call(self, callee: Callee, is_threaded: bool = False) -> CallStep:
        key = (callee.step_key, "threaded") if is_threaded else callee.step_key
        step: CallStep | None = self._made.get(key)
        if step is None:
            step = self._made[key] = CallStep(
                **self.fields(callee.name, "node"),
                handler_name=callee.name,
                signature=encode_sorted(callee.name) + callee.version,
                is_threaded=is_threaded,
                retries=callee.retries,
                timeout=callee.timeout,
                limit=callee.limit,
                batch=callee.batch,
                hidden_in_payload=hidden_by_schema(callee.input_schema),
                hidden_in_output=tuple((VALUE, *path) for path in hidden_by_hint(callee.result)),
            )
        return step

    def callee_of(self, function: Callable[..., Any], rules: Rules) -> Callee:
        """A function that is no handler. Raises `InvalidWorkflowError` for a bad return hint."""
        return self.cached(functions.cache_key(function), functions.describe, function, rules)
