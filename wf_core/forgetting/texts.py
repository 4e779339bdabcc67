"""The texts that only the forgotten items hold. By these, their copies are found elsewhere."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

from wf_core.values import encode

STAND_IN: Final = "[forgotten]"
# Shorter text could be anyone's.
_MIN_TEXT: Final = 4
_MIN_DIGITS: Final = 7
# Text of this length is no chance match. Shorter text counts only as a whole word.
LONG_TEXT: Final = 12


def texts_in(value: Any) -> Iterator[str]:
    """The name of a field counts only if it does not look like one."""
    pending = [value]
    for each in pending:
        if isinstance(each, dict):
            pending += each.values()
            pending += (name for name in each if not name.replace("_", "").isalpha())
        elif isinstance(each, list | tuple):
            pending += each
        elif isinstance(each, str) and len(each) >= _MIN_TEXT and each not in STAND_IN:
            yield str.__str__(each)
        elif type(each) is int and len(str(each)) >= _MIN_DIGITS:
            yield str(each)


class Texts:
    def __init__(self) -> None:
        self.own: set[str] = set()
        self.shared: set[str] = set()

    def add(self, value: Any) -> None:
        self.own.update(text for text in texts_in(value) if text not in self.shared)

    def note_of_others(self, encoded: bytes) -> None:
        """`encoded` is JSON that other items hold."""
        lines = encoded.decode().replace("\\n", " \\n ").replace("\\t", " \\t ")
        for text in list(self.own):
            written = encode(text).decode()[1:-1].replace("\\n", " \\n ").replace("\\t", " \\t ")
            if next(_places_of(written, lines), None) is not None:
                self.own.remove(text)
                self.shared.add(text)

    def found_in(self, value: Any) -> set[str]:
        """Those that a value holds, also within longer text."""
        return {
            own
            for text in texts_in(value)
            for own in self.own
            if own in text and next(_places_of(own, text), None) is not None
        }

    def taken_out_of(self, text: str) -> str:
        """The text itself if it has none."""
        for own in sorted((each for each in self.own if each in text), key=len, reverse=True):
            for start in reversed(list(_places_of(own, text))):
                text = text[:start] + STAND_IN + text[start + len(own) :]
        return text


def _places_of(part: str, text: str) -> Iterator[int]:
    start = text.find(part)
    while start >= 0:
        end = start + len(part)
        is_word = not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())
        if is_found := is_word or len(part) >= LONG_TEXT:
            yield start
        start = text.find(part, end if is_found else start + 1)
