"""Finds the records of a step that an edit has moved, renamed or put another step before."""

from __future__ import annotations

from wf_core.journal.lookup import Journal
from wf_core.machine.frames import Frame


def earlier_key(journal: Journal, frame: Frame, digest: str) -> str | None:
    """Where an earlier revision recorded what this frame now asks for, if it did."""
    items = [around for around in frame.ancestry() if around.kind == "item"]
    # The loop may have been given a key since.
    by_index = "".join(f":{item.position}" for item in items)
    for labels in dict.fromkeys((frame.item_labels, by_index)):
        for key in journal.keys_to_move(digest, labels):
            return key
    return next((k for k in journal.keys_to_move(digest, None) if _has_labels(k, items)), None)


def _has_labels(key: str, items: list[Frame]) -> bool:
    """A record of format 1 names its items only in its key."""
    parts = key.split(":")
    ids = (item.id.split(":") for item in items)
    return all(parts[len(own) - 1 : len(own)] == own[-1:] for own in ids)
