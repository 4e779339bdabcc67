"""Tells from a stored run whether a loop's labels are keys or only numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import msgspec
from msgspec import Raw, Struct

from wf_core.journal.trace import Row
from wf_core.storage.reader import StoredRun
from wf_core.values.paths import Parts


def declared_keys(runs: Sequence[StoredRun]) -> dict[str, set[Parts | None]]:
    """The `key` of the loops of each name. A run of an earlier format does not say."""
    keys: dict[str, set[Parts | None]] = {}
    for name, path in (each for run in runs for each in run.summary().loop_keys):
        keys.setdefault(name, set()).add(path)
    return keys


@dataclass(eq=False)
class TracedLoop:
    """What the admissions of one visit to a loop have shown so far."""

    key: str
    name: str
    declared: set[Parts | None]
    has_text_label: bool = False
    has_other_number: bool = False
    has_changed_list: bool = False

    def note(self, row: Row, index: int) -> None:
        label = row.key.rpartition(":")[2]
        self.has_text_label |= not label.isdecimal()
        self.has_other_number |= label != str(index)

    @property
    def is_keyed(self) -> bool:
        """If nothing says so, keys that are the same as the indices are taken for those."""
        if self.has_text_label or (self.declared and None not in self.declared):
            return True
        return self.declared != {None} and self.has_other_number and not self.has_changed_list


class Admitted(Struct, gc=False):
    """The `resolved_input` of an admission."""

    item: Raw = Raw(b"null")
    index: int = 0


ADMITTED: Final = msgspec.json.Decoder(Admitted)
