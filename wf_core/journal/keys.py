"""How the keys and digests of journal records are made.

A key is a path of names joined by colons, such as `root:each:7:fetch`: the frame's id, then the
step's. A digest is a hash of what was asked for at that key.
"""

from __future__ import annotations

import re
from collections.abc import Container
from hashlib import blake2b
from typing import Any, Final
from urllib.parse import unquote

from wf_core.errors import RuleError
from wf_core.values import Json, encode_sorted, shorten
from wf_core.values.files import by_content
from wf_core.values.notes import Noted, distinguishing, notes_in

_MAX_LABEL: Final = 80
_RESERVED: Final = re.compile(r"[%:#+\x00-\x1f]")
_WITH_DIGEST: Final = re.compile(r"(.*)~([0-9a-f]{24})")


def escape(name: str) -> str:
    """A name as one part of a frame's id, without the characters that join such parts."""
    return _RESERVED.sub(lambda match: f"%{ord(match[0]):02X}", name)


def payload_and_identity(arguments: Json) -> tuple[bytes, bytes]:
    """The second also has what tells arguments with the same JSON apart, such as a time's zone."""
    payload = encode_sorted(arguments)
    extra = Noted.any_exists and distinguishing(notes_in(arguments))
    identity = by_content(payload)
    return payload, identity + encode_sorted(extra) if extra else identity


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


def is_cut(frame_id: str, key: object) -> bool:
    """Whether this is what `key_in` gives for an item whose label has not all of its key."""
    label = frame_id.rpartition(":")[2]
    return _WITH_DIGEST.fullmatch(label) is not None and key == key_in(label)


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
