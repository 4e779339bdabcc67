"""Checking inputs and answers by their models.

A model may fill in a default such as a new id, or refuse tomorrow what it takes today. So it sees a
value once, and what it made of the value is recorded.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Final

from msgspec import Raw

from wf_core.journal.keys import digest_of
from wf_core.journal.lookup import Journal
from wf_core.journal.records import Checked
from wf_core.values import MISSING, Json, encode_sorted, pack, unpack
from wf_core.values.hints import Hint
from wf_core.values.notes import distinguishing, notes_in

_KEPT: Final = " kept"


class Checker:
    """Checks inputs and answers by their models once, and records what the models made of them."""

    def __init__(self, journal: Journal, log: Callable[[Checked], None]) -> None:
        self._journal = journal
        self._log = log
        # The digests of the keys of objects that their models left as they were.
        self._kept: set[str] = set()
        for key in journal.checked:
            if key.endswith(_KEPT):
                self._kept.update(self._recorded(key))
        self._newly_kept: list[str] = []

    def answer(self, hint: Hint | None, question_id: str, payload: Json) -> Json:
        if hint is not None and hint.is_plain:
            return payload
        recorded = self._recorded(question_id)
        if hint is None or recorded is not MISSING:
            return payload if recorded is None or recorded is MISSING else recorded
        checked: Json = hint.check(payload, "payload")
        self._record(question_id, None if checked is payload else checked)
        return checked

    def input(self, hint: Hint | None, names: Iterable[str], frame_id: str, given: Json) -> Json:
        """A workflow's input, with its model's defaults and changes. `names` are its fields.

        Each field, and each element of a list, is recorded alone, so that others may change.
        A document has no model. But if the builder began its run, a model has had its say.
        """
        if hint.is_plain if hint else not self._journal.checked:
            return given
        whole = f"{frame_id} {_digest(given)}"
        is_new = hint is not None and self._recorded(whole) is MISSING
        checked = hint.check(given, "input") if hint and is_new else given
        taken = dict(given)
        for name in names:
            value, made = given.get(name, MISSING), checked.get(name, MISSING)
            field = self._field(f"{frame_id} {name}", value, made)
            if field is not MISSING:
                taken[name] = field
        if is_new:
            if self._newly_kept:
                self._record(whole + _KEPT, self._newly_kept)
            self._record(whole, None)
        self._newly_kept = []
        return taken

    def _field(self, prefix: str, given: Any, checked: Any) -> Any:
        is_list = type(given) is list and type(checked) is list and len(given) == len(checked)
        key = f"{prefix} {_digest([] if given is MISSING else [given])}"
        if not is_list or key in self._journal.checked:
            return self._part(key, given, checked)
        if checked is given and not self._journal.checked and dict not in map(type, given):
            return given
        seen, elements = Counter[str](), []
        for element, made in zip(given, checked, strict=True):
            seen[digest := _digest(element)] += 1
            elements.append(self._part(f"{prefix} {digest} {seen[digest]}", element, made))
        return elements

    def _part(self, key: str, given: Any, checked: Any) -> Any:
        recorded = self._recorded(key)
        if recorded is not MISSING:
            return recorded
        mark = digest_of(key.encode()) if isinstance(given, dict) else None
        if mark in self._kept:
            return given
        if checked is given or (checked == given and not notes_in(checked)):
            self._newly_kept += [mark] if mark else []
            return given
        self._record(key, checked)
        return checked

    def _recorded(self, key: str) -> Any:
        stored = self._journal.checked.get(key)
        return MISSING if stored is None else unpack(stored).get("value")

    def _record(self, key: str, value: Any) -> None:
        record = Checked(key, Raw(pack({"value": value})))
        self._journal.add(record)
        self._log(record)


def _digest(value: Any) -> str:
    return digest_of(encode_sorted([value, distinguishing(notes_in(value))]))
