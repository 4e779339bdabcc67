"""What a run keeps of the keys that it has forgotten, so that it goes on without their items."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from typing import Any, Self

from msgspec import Struct

from wf_core.journal.keys import digest_of, label_of
from wf_core.values import MISSING, Json, look_up
from wf_core.values.paths import Parts


class Forgotten(Struct):
    """`marks` are salted digests of the keys' labels.

    `places` has each list of the input that items were taken from, and the path of their key.
    """

    salt: str
    marks: set[str]
    places: list[tuple[Parts, Parts]] = []

    @classmethod
    def of(cls, labels: Iterable[str]) -> Self:
        made = cls(secrets.token_hex(8), set())
        made.marks.update(map(made.mark_of, labels))
        return made

    def mark_of(self, label: object) -> str:
        return digest_of(f"{self.salt} {label}".encode())


def is_forgotten(forgotten: Sequence[Forgotten], label: object) -> bool:
    return any(each.mark_of(label) in each.marks for each in forgotten)


def kept_positions(forgotten: Sequence[Forgotten], values: Sequence[Any], key: Parts) -> list[int]:
    keys = (look_up(value, key) for value in values)
    return [
        position
        for position, each in enumerate(keys)
        if each is MISSING or not is_forgotten(forgotten, label_of(each, secret=False))
    ]


def input_without(forgotten: Sequence[Forgotten], workflow_input: Json) -> Json:
    """A retry's input may have the items again."""

    def pruned(value: Any, path: Parts, key: Parts) -> Any:
        if not path:
            is_list = isinstance(value, list)
            return [value[at] for at in kept_positions(forgotten, value, key)] if is_list else value
        if (member := look_up(value, path[:1])) is MISSING:
            return value
        copy: Any = dict(value) if isinstance(value, dict) else list(value)
        copy[path[0] if isinstance(value, dict) else int(path[0])] = pruned(member, path[1:], key)
        return copy

    for path, key in (place for each in forgotten for place in each.places):
        workflow_input = pruned(workflow_input, path, key)
    return workflow_input
