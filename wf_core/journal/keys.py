"""How the keys and digests of journal records are made.

A key is a path of names joined by colons, such as `root:each:7:fetch`: the frame's id, then the
step's. A digest is a hash of what was asked for at that key.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Container
from hashlib import blake2b
from typing import Any, Final
from urllib.parse import unquote

from wf_core.compiler.plan import ForeachStep, Plan, escape
from wf_core.compiler.redaction import below
from wf_core.errors import RuleError
from wf_core.journal.records import Began
from wf_core.values import MISSING, encode_sorted, look_up, shorten
from wf_core.values.paths import Parts, format_path

_MAX_LABEL: Final = 80
_WITH_DIGEST: Final = re.compile(r"(.*)~([0-9a-f]{24})")


def labels_by_key(
    step: ForeachStep, path: Parts, values: list[Any], is_traced: Callable[[str], bool]
) -> list[str]:
    """The last part of each item's frame id, in a loop whose key is at `path`.

    A hidden key is replaced by its digest, unless the run began before the key was hidden.
    """
    keys = [look_up(value, path) for value in values]
    secret = bool(below(step.hidden, path)) and not any(
        is_traced(label_of(key, secret=False)) for key in keys if key is not MISSING
    )
    first_with: dict[str, int] = {}
    for index, key in enumerate(keys):
        if key is MISSING or key is None:
            raise RuleError(
                f"item {index} has no {format_path(path)}, which is the loop's key. "
                "Give every item one, or choose another key."
            )
        label = label_of(key, secret=secret)
        first = first_with.setdefault(label, index)
        if first != index:
            raise same_key(f"items {first} and {index}", label if secret else str(key))
    return list(first_with)


def same_key(items: str, key: str) -> RuleError:
    return RuleError(
        f'{items} have the same key, "{shorten(key, _MAX_LABEL)}". '
        "Remove the duplicate, or choose a key that is unique."
    )


def label_of(key: Any, *, secret: bool) -> str:
    text = str(key) if isinstance(key, str) else encode_sorted(key).decode()
    if secret or len(text) > _MAX_LABEL:
        return f"{'' if secret else escape(text[:_MAX_LABEL])}~{digest_of(text.encode())}"
    return escape(text)


def name_of_frame(frame_id: str) -> str:
    """A frame as people know it, such as `orders › A-17`: each loop's name, and the item's key."""
    return " › ".join(map(key_in, frame_id.split(":")[1:])) or "the workflow"


def key_in(label: str) -> str:
    """The key that a label was made from, as far as the label has it."""
    text, _, index = label.partition("+")
    if index and not text:
        return f"item {index}, with no key"
    if match := _WITH_DIGEST.fullmatch(text):
        return f"{unquote(match[1])}…" if match[1] else f"hidden key {match[2][:6]}"
    return unquote(text)


def digest_of(data: bytes) -> str:
    return blake2b(data, digest_size=12).hexdigest()


def is_inside(key: str, frames: set[str]) -> bool:
    """Whether the key is one of these frames, or is inside one."""
    return bool(enclosing(key, frames))


def enclosing(key: str, frames: Container[str]) -> str:
    """The innermost of these frames that the key is, or is inside. Empty if there is none."""
    while key and key not in frames:
        key = key.rpartition(":")[0]
    return key


def revision_of(plan: Plan) -> Began:
    """The record with which a session begins. It tells later ones whether the steps were edited."""
    graphs = (
        inner.workflow.model_dump_json(include={"start", "nodes", "edges"})
        for inner in plan.with_subgraphs()
    )
    uses = Counter(step.handler_name for step in plan.calls())
    return Began(digest_of("".join(graphs).encode()), dict(uses))
