"""The paths in the state that steps write to, and how a write is checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

from wf_core.documents import reducers
from wf_core.documents.fields import StateFields
from wf_core.documents.hidden import hidden_in_output
from wf_core.documents.reducers import Reducer
from wf_core.errors import RuleError
from wf_core.handlers.marks import Reducers
from wf_core.models.bindings import OutputBinding
from wf_core.models.reducers import ReducerRef
from wf_core.models.schemas import LoopScope
from wf_core.values import MISSING, look_up, schemas
from wf_core.values.hidden import Hidden, below
from wf_core.values.notes import unwrapped
from wf_core.values.paths import Parts, format_path, parse_path
from wf_core.values.schemas import Schema

# The scope of a field that is dropped when any item returns. No loop has this id.
ANY_ITEM: Final = ""

# Under these keywords a value fits if each of its parts does, so a write can be checked alone.
_PARTWISE: Final = frozenset(
    {"type", "properties", "additionalProperties", "items", "$ref", "$defs", "$comment"}
    | {"title", "description", "default", "examples", "reducer", "trace", "scope"}
)


@dataclass(frozen=True, slots=True, eq=False)
class Target:
    """A path in the state.

    `schema` checks each contribution. Where that cannot guarantee the reduced value, `whole`
    holds the path and the schema of what must be checked after reducing.
    """

    name: str
    field: str
    parts: Parts
    reducer: Reducer
    scope: str | None
    hidden: Hidden
    schema: Schema | None
    whole: tuple[Parts, Schema] | None

    def write(self, value: Any) -> Write:
        try:
            value = self.reducer.contribution(value)
        except RuleError as error:
            raise self.refusal(error) from None
        if self.schema is not None:
            self.schema.check(value, self.name)
        return self, value

    def refusal(self, cause: RuleError) -> RuleError:
        return RuleError(f"{self.name} cannot be written: {cause}. Fix the value or the field.")


Write = tuple[Target, Any]


@dataclass(frozen=True, slots=True)
class Outputs:
    """A step's output bindings."""

    bindings: tuple[tuple[Parts, Target], ...]
    hidden: Hidden
    names: tuple[str, ...]
    # Whether a whole output stands for whatever its handler returned. See `old_formats.py`.
    unwraps: bool = False

    def writes(self, output: Any) -> list[Write]:
        writes = []
        if self.unwraps and self.bindings and not self.bindings[0][0]:
            output = unwrapped(output)
        for source, target in self.bindings:
            value = look_up(output, source)
            if value is MISSING:
                raise RuleError(
                    f"the output has no {format_path(source)}, which {target.name} is written "
                    "from. Supply it, or drop the binding."
                )
            writes.append(target.write(value))
        return writes


class Targets:
    """Makes one `Target` for each path, so that targets compare by identity."""

    def __init__(self, state: StateFields, custom: Reducers, hidden: Hidden) -> None:
        self._state = state
        self._custom = custom
        self._hidden = hidden
        self._made: dict[Parts, Target] = {}

    def outputs(self, bindings: Sequence[OutputBinding], *, unwraps: bool) -> Outputs:
        pairs = tuple((parse_path(b.source), self.at(b.target)) for b in bindings)
        names = tuple(target.name for _, target in pairs)
        return Outputs(pairs, hidden_in_output(bindings, self._hidden), names, unwraps)

    def at(self, path: str) -> Target:
        parts = parse_path(path)[1:]
        if parts not in self._made:
            self._made[parts] = self._make(parts)
        return self._made[parts]

    def schema(self, parts: Parts, pointer: Parts) -> Schema:
        return Schema(self._state.document, pointer, below(self._hidden, parts), self._registry)

    @cached_property
    def _registry(self) -> Any:
        return schemas.registry_of(self._state.document)

    def _make(self, parts: Parts) -> Target:
        pointers = self._state.pointers(parts)
        rules = [self._state.rules(pointer) for pointer in pointers]
        declared = len(pointers) == len(parts)
        reducer = self._reducer(rules[-1].reducer if declared else None)
        scope = None
        for given in filter(None, (rule.scope for rule in rules)):
            scope = given.foreach if isinstance(given, LoopScope) else ANY_ITEM
        schema = whole = None
        for depth, pointer in enumerate(pointers, start=1):
            if not self._fits_partwise(pointer, reducer if depth == len(parts) else None):
                whole = parts[:depth], self.schema(parts[:depth], pointer)
                break
        if declared and whole is None:
            schema = self.schema(parts, pointers[-1])
        name, hidden = format_path(("state", *parts)), below(self._hidden, parts)
        return Target(name, parts[0], parts, reducer, scope, hidden, schema, whole)

    def _fits_partwise(self, pointer: Parts, reducer: Reducer | None) -> bool:
        """Whether checking each write alone is enough to know that the field fits its schema.

        `reducer` is None for a field that only holds the one that is written.
        """
        document = self._state.document
        if reducer is reducers.REPLACE:
            return True
        if reducer.custom if reducer else not schemas.allows(document, pointer, "object"):
            return False
        # A list under `items` gives each position a schema of its own.
        return all(
            layer.keys() <= _PARTWISE and not isinstance(layer.get("items"), list)
            for _, layer in schemas.layers(document, pointer)
        )

    def _reducer(self, choice: ReducerRef | str | None) -> Reducer:
        if choice is None:
            return reducers.REPLACE
        name, config = (choice, {}) if isinstance(choice, str) else (choice.name, choice.config)
        if name in self._custom:
            return reducers.custom(self._custom[name], config)
        return reducers.STANDARD[name]
