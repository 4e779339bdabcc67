"""Notices a new loop that pays again for the calls of an earlier loop over a source.

That happens when a loop is renamed, or is given a list. The earlier loop's records are in its
parts, which nothing would load any more, so `max_repeats` would not see them.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Final

from wf_core.journal.keys import digest_of
from wf_core.journal.lookup import Journal
from wf_core.journal.parts import PartArchive
from wf_core.journal.records import Called, LoopFact

_FACT: Final = "loop "
# So many calls of an earlier loop are looked for, from its first part on.
_MAX_CALLS: Final = 100_000


def id_of_loop(journal: Journal, key: str) -> str:
    """What names a loop in the store. It changes when something around the loop is restarted."""
    return digest_of(key.encode() + journal.restarts_of(key))[:12]


def fact_of_loop(loop_id: str, key: str) -> LoopFact:
    return LoopFact(_FACT + loop_id, key)


class ReplacedLoops:
    def __init__(self, journal: Journal, archive: PartArchive) -> None:
        self._journal = journal
        self._archive = archive
        # By the frame of their body: the keys of the loops that this session has not begun.
        self._not_begun = defaultdict[str, set[str]](set)
        for name, key in journal.facts.items():
            if name.startswith(_FACT):
                self._not_begun[_frame_of(key)].add(key)

    def note_begun(self, key: str) -> None:
        self._not_begun.get(_frame_of(key), set()).discard(key)

    def take_others(self, key: str) -> list[str]:
        """The ids of the loops that a new one with this key may have replaced."""
        return [id_of_loop(self._journal, each) for each in self._not_begun.pop(_frame_of(key), ())]

    def digests_of_calls(self, loop_id: str) -> list[str]:
        """This reads the store."""
        digests: list[str] = []
        number = 0
        while len(digests) < _MAX_CALLS and self._archive.has_begun(f"{loop_id}.{number}"):
            records = self._archive.records(f"{loop_id}.{number}")
            if not records:
                break
            digests += [record.digest for record in records if type(record) is Called]
            number += 1
        return digests


def _frame_of(key: str) -> str:
    return key.rpartition(":")[0]
