"""The steps of a body. Each is made when the body first takes it, and named after its function."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Final, TypeVar

from wf_core.compiler.plan import Contract, Inputs, Plan, Step, escape
from wf_core.compiler.redaction import Hidden
from wf_core.compiler.writes import Outputs
from wf_core.values import Json

T = TypeVar("T")

_ANY: Final = Contract("payload", None)
_WORDS: Final = {"node": "call", "foreach": "loop", "interrupt": "question"}


class StepTable:
    """The steps that the bodies of one workflow have taken in this session."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.start = plan.steps[plan.workflow.start]
        self._types = {self.start.id: self.start.type}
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
            "subgraph": self.plan.subgraph,
        }

    def plain(self, name: str, step_type: str) -> Step:
        return self.cached((step_type, name), lambda: Step(**self.fields(name, step_type)))


def unbound(given: Hidden = (), returned: Hidden = (), result: Contract = _ANY) -> Json:
    """The bindings of a body's step. It has none, but parts of its values may be hidden."""
    return {
        "inputs": Inputs(read_nothing, _ANY, given),
        "outputs": Outputs((), returned, ()),
        "result": result,
    }


def read_nothing(_view: object) -> None:
    """A body passes its values itself, so its steps read none from a state."""
