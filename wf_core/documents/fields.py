"""What a state schema says about its fields: reducers, scopes, defaults and what stays hidden."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

from pydantic import BaseModel

from wf_core.models.schemas import FieldRules
from wf_core.values import MISSING, Json
from wf_core.values.paths import Parts
from wf_core.values.schemas import EVERY, keyword, layers, members, with_fields_anchored

MAX_FIELDS: Final = 20_000


class StateFields:
    def __init__(self, schema: BaseModel) -> None:
        self.document: Json = with_fields_anchored(schema.model_dump())
        self._members: dict[Parts, dict[str, Parts]] = {}
        self.names = [name for name in self.members(()) if name != EVERY]

    def members(self, pointer: Parts) -> dict[str, Parts]:
        if pointer not in self._members:
            self._members[pointer] = members(self.document, pointer)
        return self._members[pointer]

    def pointers(self, parts: Parts) -> list[Parts]:
        """The schema of each field along a state path, as far as it is declared."""
        found: list[Parts] = []
        for part in parts:
            declared = self.members(found[-1] if found else ())
            pointer = declared.get(part) or declared.get(EVERY)
            if pointer is None:
                break
            found.append(pointer)
        return found

    def rules(self, pointer: Parts) -> FieldRules:
        found = {name: keyword(self.document, pointer, name) for name in FieldRules.model_fields}
        return FieldRules.model_validate({k: v for k, v in found.items() if v is not MISSING})

    def walk(self) -> Iterator[tuple[Parts, Parts]]:
        """The path and the pointer of every field, outermost first. Recursion is followed once."""
        pending: list[tuple[Parts, Parts, tuple[Parts, ...]]] = [((), (), ())]
        for path, pointer, above in pending:
            for name, member in self.members(pointer).items():
                if member not in above:
                    yield (*path, name), member
                    pending.append(((*path, name), member, (*above, member)))

    def defaults(self, pointer: Parts = ()) -> Json:
        """The declared defaults. An inline object that requires nothing has those of its fields."""
        found: Json = {}
        for name, member in self.members(pointer).items():
            default: Any = keyword(self.document, member, "default")
            if default is MISSING and self._is_open_group(member):
                default = self.defaults(member) or MISSING
            if default is not MISSING and name != EVERY:
                found[name] = default
        return found

    def _is_open_group(self, pointer: Parts) -> bool:
        schemas = [schema for _, schema in layers(self.document, pointer)]
        return len(schemas) == 1 and not schemas[0].get("required")
