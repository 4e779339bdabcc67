"""Heads go to the task state store, which refuses an old try, and a copy beside the data."""

from __future__ import annotations

import math
import time

from wf_core import RunStore
from wf_core.platform import HEAD_SLOTS, unpack_head


class MirroredStore:
    """Writes to a first store, and keeps a copy in a second.

    A slot's copy is written at most once in `rewrite_seconds`, so some heads are skipped.
    """

    def __init__(self, first: RunStore, copy: RunStore, rewrite_seconds: float = 0.0) -> None:
        self._first = first
        self._copy = copy
        self._gap = rewrite_seconds / len(HEAD_SLOTS)
        self._copied_at = -math.inf
        self._uncopied: bytes | None = None
        self._next_slot: int | None = None

    def __str__(self) -> str:
        return str(self._first)

    @property
    def is_current(self) -> bool:
        return self._uncopied is None

    def read(self, name: str) -> bytes | None:
        data = self._first.read(name)
        return self._copy.read(name) if data is None else data

    def write(self, name: str, data: bytes) -> None:
        self._first.write(name, data)
        if name not in HEAD_SLOTS or not self._gap:
            self._copy.write(name, data)
            return
        self._uncopied = data
        if time.monotonic() >= self._copied_at + self._gap:
            self.catch_up()

    def delete(self, name: str) -> None:
        self._first.delete(name)
        self._copy.delete(name)

    def catch_up(self) -> None:
        """Copy the newest head. The copy's slots take turns too, so one is always whole."""
        if self._uncopied is None:
            return
        time.sleep(max(self._copied_at + self._gap - time.monotonic(), 0))
        slot = self._oldest_slot() if self._next_slot is None else self._next_slot
        self._copy.write(HEAD_SLOTS[slot], self._uncopied)
        self._uncopied, self._next_slot, self._copied_at = None, 1 - slot, time.monotonic()

    def _oldest_slot(self) -> int:
        slots = (self._copy.read(name) for name in HEAD_SLOTS)
        heads = [unpack_head(data or b"", f"The run in {self._copy}") for data in slots]
        ages = [(head.epoch, head.sequence) if head else (-1, -1) for head in heads]
        return ages.index(min(ages))
