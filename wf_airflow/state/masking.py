"""Masks the secrets that Airflow knows, and the values of fields with a sensitive name.

Airflow's own masker stops five levels deep. A regular expression with many alternatives is slow on
long text, so such text is searched with `find`, and an expression is tried only where that matches.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Final

from wf_airflow import compat
from wf_core.platform import encode

MASK: Final = "***"
# A shorter value of a sensitive field may be an ordinary word.
_MIN_FOLLOWED_LENGTH: Final = 8
_SHORT_TEXT: Final = 40
# What may follow the name of a field. Each starts with one fixed character, which is quick to find.
_AFTER_NAME_IN_JSON: Final = [re.compile(b'":"')]
_AFTER_NAME_IN_TEXT: Final = [
    re.compile(each) for each in (b"=", rb'"[\s?\x1c-\x1f]*:', rb"'[\s?\x1c-\x1f]*:")
]


class Masker:
    def __init__(self) -> None:
        self._airflow: Any = compat._secrets_masker()
        is_hiding = self._airflow.hide_sensitive_var_conn_fields
        names: list[str] = list(self._airflow.sensitive_variables_fields) if is_hiding else []
        self.sensitive_names = names
        # The longest word of each name, and where in a name that word may be.
        self._words: dict[bytes, set[int]] = {}
        for name in names:
            word = max(name.split("_"), key=len)
            self._words.setdefault(_lowered(word), set()).add(name.index(word))
        self._window = max(map(len, names), default=0) + 40
        name = "|".join(re.escape(name).replace("_", r"[\W_]") for name in names) or "(?!)"
        self._in_json = re.compile(
            rf'(?:{name})[\w-]{{0,40}}":"((?:[^"\\]|\\.){{{_MIN_FOLLOWED_LENGTH},200}})"'.encode(),
            re.IGNORECASE,
        )
        self._in_text = re.compile(
            rf"""((?:{name})[\w-]{{0,40}}(?:['"]\s*:\s*|=))("[^"]*"|'[^']*'|[^\s,&;)}}'"]+)""",
            re.IGNORECASE,
        )
        self._is_sensitive = functools.lru_cache(4096)(self._airflow.should_hide_value_for_key)
        # Airflow's expression for its secrets, which it replaces as it learns more, and those.
        self._known: tuple[object, dict[str, bytes]] = None, {}

    def may_name_field(self, encoded: bytes) -> bool:
        lowered = encoded.lower()
        return any(word in lowered for word in self._words)

    def sensitive_values_in(self, encoded: bytes) -> Iterator[bytes]:
        """The text values of the sensitive fields in this JSON, still encoded."""
        for start in self._possible_names(encoded.lower(), _AFTER_NAME_IN_JSON):
            if match := self._in_json.match(encoded, start):
                yield match[1]

    def secrets_in(self, encoded: bytes) -> list[str]:
        return [secret for secret, as_json in self._secrets().items() if as_json in encoded]

    def mask(self, value: Any, *, sensitive: bool = False) -> Any:
        if isinstance(value, str):
            return MASK if sensitive else self._mask_text(value)
        if isinstance(value, dict):
            hides = self._is_sensitive
            return {
                self._mask_text(name): self.mask(member, sensitive=sensitive or hides(name))
                for name, member in value.items()
            }
        if isinstance(value, list) and not {int, float}.issuperset(map(type, value)):
            return [self.mask(member, sensitive=sensitive) for member in value]
        return value

    def _mask_text(self, text: str) -> str:
        replacer = self._airflow.replacer
        if replacer and (len(text) > _SHORT_TEXT or replacer.search(text)):
            for secret in self._secrets():
                text = text.replace(secret, MASK)
        if "=" not in text and (":" not in text or ('"' not in text and "'" not in text)):
            return text
        pieces: list[str] = []
        end = 0
        for start in self._possible_names(_lowered(text), _AFTER_NAME_IN_TEXT):
            if start >= end and (match := self._in_text.match(text, start)):
                pieces += text[end : match.end(1)], MASK
                end = match.end()
        return "".join([*pieces, text[end:]])

    def _possible_names(self, lowered: bytes, after_name: Sequence[re.Pattern[bytes]]) -> list[int]:
        """Where a sensitive name may start, in order. Only what is near a value is searched."""
        width, most = self._window, len(lowered) // self._window
        marks = (mark.start() for each in after_name for mark in each.finditer(lowered))
        ends = list(islice(marks, most))
        if len(ends) == most:
            return sorted(self._starts_in(lowered))
        begins = [max(end - width, 0) for end in ends]
        near = b"".join([lowered[begin : begin + width] for begin in begins])
        return sorted({begins[at // width] + at % width for at in self._starts_in(near)})

    def _starts_in(self, lowered: bytes) -> set[int]:
        starts: set[int] = set()
        for word, offsets in self._words.items():
            at = lowered.find(word)
            while at >= 0:
                starts.update(at - offset for offset in offsets if offset <= at)
                at = lowered.find(word, at + 1)
        return starts

    def _secrets(self) -> dict[str, bytes]:
        """Each known secret, with its form inside JSON. One may hold another, so long ones lead."""
        replacer = self._airflow.replacer
        if replacer is not self._known[0]:
            patterns = self._airflow.patterns.copy()
            secrets = (re.sub(r"\\(.)", r"\1", pattern, flags=re.DOTALL) for pattern in patterns)
            longest_first = sorted(secrets, key=len, reverse=True)
            self._known = replacer, {secret: encode(secret)[1:-1] for secret in longest_first}
        return self._known[1]


def _lowered(text: str) -> bytes:
    """One byte for each character, so that positions stay the same."""
    return text.encode("ascii", "replace").lower()
