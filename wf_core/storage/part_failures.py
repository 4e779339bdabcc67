"""The lists of failures that people see of a loop over a source. Each part has its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from wf_core.journal.keys import is_inside
from wf_core.journal.progress import FailedItem
from wf_core.storage.archive import StoredArchive
from wf_core.storage.format import FAILURE_LIST, parse
from wf_core.storage.summary import Summary
from wf_core.storage.writer import RunWriter
from wf_core.values import encode_lines


class ListedFailure(Struct, array_like=True, gc=False):
    """One line of a list of failures. `cause` is a key of the summary's causes."""

    cause: str
    failure: FailedItem


def list_names(loops: Mapping[str, int]) -> Iterator[str]:
    """The names that the lists of these loops may have, given each one's number of parts."""
    for loop_id, count in loops.items():
        yield from (f"{FAILURE_LIST}{loop_id}.{number}" for number in range(count))


class PartFailures:
    """Holds a part's list only from a change until it is stored. `mask` takes secrets out."""

    def __init__(
        self, writer: RunWriter, archive: StoredArchive, mask: Callable[[FailedItem], FailedItem]
    ) -> None:
        self._writer = writer
        self._archive = archive
        self._mask = mask
        self._changed: dict[str, list[FailedItem]] = {}

    def add(self, part: str, failure: FailedItem) -> None:
        self._changed[part] = listed = self._list_of(part)
        listed.append(self._mask(failure))

    def drop(self, part: str, frames: set[str]) -> None:
        listed = self._list_of(part)
        kept = [failure for failure in listed if not is_inside(failure.frame_id, frames)]
        if len(kept) < len(listed):
            self._changed[part] = kept

    def store(self, part: str) -> None:
        if part in self._changed:
            counts = Summary()
            lines = [ListedFailure(counts.add_failure(f), f) for f in self._changed.pop(part)]
            self._writer.put_named(FAILURE_LIST + part, encode_lines(lines), counts.causes)

    def store_all(self) -> None:
        for part in list(self._changed):
            self.store(part)

    def add_causes(self, summary: Summary) -> None:
        """Count the stored failures of the summary's loops among its causes."""
        for found in filter(None, map(self._archive.find, list_names(summary.loops))):
            for key, cause in found[1].causes.items():
                summary.add_cause(key, replace(cause))

    def _list_of(self, part: str) -> list[FailedItem]:
        if part in self._changed:
            return self._changed[part]
        lines = (self._archive.blob(FAILURE_LIST + part) or b"").splitlines()
        return [parse(line, ListedFailure, "The list of failures").failure for line in lines]
