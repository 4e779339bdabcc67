"""Numbers hashes in the order that they come, in much less memory than a dict would take."""

from __future__ import annotations

from array import array
from typing import Final

_FREE: Final = -1


class Numbering:
    def __init__(self) -> None:
        self._hashes = array("q")
        # A hash's number is in the slot that its last bits name, or else in one of the next.
        self._slots = array("i", [_FREE]) * 1024

    def get(self, hashed: int) -> int | None:
        number = self._slots[self._slot_of(hashed)]
        return None if number == _FREE else number

    def add(self, hashed: int) -> int:
        """Its number, which for a new hash is the count of those before it."""
        number = self._slots[slot := self._slot_of(hashed)]
        if number == _FREE:
            number = self._slots[slot] = len(self._hashes)
            self._hashes.append(hashed)
            if 2 * number > len(self._slots):
                self._grow()
        return number

    def _slot_of(self, hashed: int) -> int:
        slots, hashes = self._slots, self._hashes
        slot = hashed % len(slots)
        while (number := slots[slot]) != _FREE and hashes[number] != hashed:
            slot = (slot + 1) % len(slots)
        return slot

    def _grow(self) -> None:
        self._slots = array("i", [_FREE]) * (4 * len(self._slots))
        for number, hashed in enumerate(self._hashes):
            self._slots[self._slot_of(hashed)] = number
