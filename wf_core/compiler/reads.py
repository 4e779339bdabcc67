"""Reading paths, and building payloads from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

from msgspec import Struct

from wf_core.errors import RuleError
from wf_core.models import bindings
from wf_core.models.bindings import Expression, InputBinding
from wf_core.models.steps import ForeachNode
from wf_core.validation.dataflow import FRAME_CONTEXT
from wf_core.values import MISSING, Json, look_up
from wf_core.values.paths import Parts, parse_path


class Item(Struct, gc=False):
    """One element of a loop's list, and the item of the loop around it."""

    loop_id: str
    index: int
    value: Any
    outer: Item | None
    # The paths in the value that people are not shown.
    hidden: tuple[Parts, ...] = ()


class Fields(Protocol):
    def read(self, field: str) -> Any: ...


class View(Protocol):
    """What a frame can read."""

    input: Json
    item: Item | None
    prior_outcome: str | None
    answered_by: str | None
    answered_at: str | None

    @property
    def state(self) -> Fields: ...


Read = Callable[[View], Any]


@dataclass(frozen=True, slots=True)
class ItemPath:
    """A context path into the item or the index of the loop that is `hops` loops further out."""

    hops: int
    member: str
    rest: Parts

    @classmethod
    def parse(cls, keys: Sequence[str], loops: Sequence[ForeachNode]) -> ItemPath:
        match keys:
            case ["loop_item" | "loop_index" as name, *rest]:
                return cls(0, name.removeprefix("loop_"), tuple(rest))
            case ["foreach", loop_id, member, *rest]:
                return cls([loop.id for loop in loops].index(loop_id), member, tuple(rest))
        return cls([loop.as_ for loop in loops].index(keys[0]), "item", tuple(keys[1:]))


class Reads:
    """Compiles the reads of one step. `loops` are those around it, innermost first."""

    def __init__(self, loops: Sequence[ForeachNode], fields: Sequence[str]) -> None:
        self._loops = loops
        self._fields = fields

    def find(self, path: str) -> Read:
        """Gives what is at a path, or `MISSING`."""
        root, *keys = parse_path(path)
        rest = keys[1:]
        if root == "input":
            return lambda view: look_up(view.input, keys)
        if not keys:
            return lambda view: fields_set(view, [*self._fields, *view.input])
        if root == "state":
            return lambda view: look_up(view.state.read(keys[0]), rest)
        if keys[0] in FRAME_CONTEXT:
            get = attrgetter(keys[0])
            # An answer may come from nobody in particular, but always at some time.
            sign = attrgetter("prior_outcome" if keys[0] == "prior_outcome" else "answered_at")
            return lambda view: MISSING if sign(view) is None else look_up(get(view), rest)
        inner = ItemPath.parse(keys, self._loops)
        member = "value" if inner.member == "item" else "index"
        get = attrgetter(f"item.{'outer.' * inner.hops}{member}")
        return (lambda view: look_up(get(view), inner.rest)) if inner.rest else get

    def path(self, path: str) -> Read:
        find = self.find(path)
        if isinstance(find, attrgetter):  # A whole item, or its index, is always there.
            return find

        def read(view: View) -> Any:
            value = find(view)
            if value is MISSING:
                raise RuleError(
                    f"{path} is not there. Give it a value or a default before this step, "
                    'or check first that it "exists".'
                )
            return value

        return read

    def payload(self, given: Sequence[InputBinding]) -> Read:
        """Compile bindings into a function that builds a step's payload.

        The payload shares parts with the state, so it must be encoded or copied at once.
        """
        tree: Json = {}
        for binding in given:
            *outer, last = "", *parse_path(binding.target)
            branch = tree
            for key in outer:
                branch = branch.setdefault(key, {})
            branch[last] = self._source(binding)
        return _object(tree.get("", {}))

    def _source(self, source: InputBinding | Expression) -> Read:
        match source:
            case bindings.InputPathBinding() | bindings.PathExpression():
                return self.path(source.path)
            case bindings.InputExpressionBinding():
                return self._source(source.expression)
            case bindings.ArrayExpression():
                items = [self._source(item) for item in source.items]
                return lambda view: [item(view) for item in items]
            case bindings.ObjectExpression():
                return _object({name: self._source(e) for name, e in source.fields.items()})
        value = source.value
        return lambda _view: value


def fields_set(view: View, fields: Sequence[str]) -> Json:
    """Those of the state's `fields` that have a value."""
    return {f: value for f in fields if (value := view.state.read(f)) is not MISSING}


def _object(tree: Json | Read) -> Read:
    if not isinstance(tree, dict):
        return tree
    members = [(name, _object(member)) for name, member in tree.items()]

    def build(view: View) -> Json:
        fields = {}
        for name, member in members:
            fields[name] = member(view)
        return fields

    return build
