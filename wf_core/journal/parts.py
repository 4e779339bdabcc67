"""What the journal, the store and a loop over a source say to each other about parts.

A part is some thousand items of such a loop. Their records are stored apart from the run's own, and
are loaded only for the items that run again. `bodies/loops/stored.py` has the whole design.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Protocol

from wf_core.journal.progress import FailedItem
from wf_core.journal.records import (
    RETRY_MARK,
    BodyFailed,
    Cacheable,
    Claimed,
    Forgot,
    Keyed,
    Listed,
    LostRace,
    OutageRecord,
    PartOpened,
    Record,
    Restarted,
    Succeeded,
)
from wf_core.journal.trace import Row


@dataclass(frozen=True)
class ItemsOpened:
    """From here on, what is logged inside these frames belongs to this part.

    The failures that were listed for them are dropped.
    """

    part: str
    frames: list[str]


@dataclass(frozen=True)
class ItemsClosed:
    """Nothing more is logged inside these frames."""

    part: str
    frames: list[str]


@dataclass(frozen=True)
class PartFailure:
    """A failure to list for people."""

    part: str
    failure: FailedItem


# These go through a stored run's log to its writer, and are not stored themselves.
Notice = ItemsOpened | ItemsClosed | PartFailure
Entry = Record | Row | Notice


class PartArchive(Protocol):
    """Where a run keeps its parts. The methods that read or wait are called on a thread."""

    def log(self, *entries: Entry) -> None:
        """Log entries that must be committed together."""

    def wait_until_stored(self) -> None: ...

    def blob(self, name: str) -> bytes | None: ...

    def has_blob(self, name: str) -> bool: ...

    def encrypt(self, data: bytes) -> bytes:
        """Encrypt real values as the run's store does, if it does."""

    def decrypt(self, data: bytes) -> bytes: ...

    def has_begun(self, part: str) -> bool:
        """Whether an earlier session may have started items of this part."""

    def records(self, part: str) -> Iterable[Record]:
        """What earlier sessions recorded for the part, unless the journal holds that already."""

    def marks(self, part: str, frames: Container[str]) -> dict[str, int]:
        """The same for the marks of the trace rows inside these frames."""


def key_of(record: Record) -> str:
    """The key or the frame that a record is about. Empty if it is about the whole run."""
    if isinstance(record, Keyed | Claimed | Listed | LostRace | Succeeded | OutageRecord):
        return record.key
    if isinstance(record, BodyFailed):
        return record.frame
    if isinstance(record, Forgot | Restarted):
        return record.frames[0] if record.frames else ""
    return (record.call or "") if isinstance(record, Cacheable) else ""


def records_by_item(records: Iterable[Record]) -> dict[str, list[Record]]:
    """Sort a part's records by their items' frames, for a `Journal` that holds the run's own.

    A retry or a restart is in the run's journal, which has no order with a part's. So each is
    repeated here, at the `PartOpened` record that first knew of it.
    """
    by_item = defaultdict[str, list[Record]](list)
    loop_key, retries, restarts = "", 0, dict[str, str]()
    for record in records:
        if isinstance(record, PartOpened):
            loop_key = record.loop_key
            for frame, of_item in by_item.items() if record.retries > retries else ():
                of_item.append(Forgot([frame]))
            for frame, salt in record.restarts.items() - restarts.items():
                if (item := item_in(loop_key, frame)) in by_item:
                    retried, is_retry, _ = frame.partition(RETRY_MARK)
                    by_item[item].append(
                        Forgot([retried]) if is_retry else Restarted([frame], salt)
                    )
            retries, restarts = max(retries, record.retries), restarts | record.restarts
        elif not isinstance(record, Cacheable) and (key := key_of(record)):
            by_item[item_in(loop_key, key)].append(record)
    return dict(by_item)


def item_in(loop_key: str, key: str) -> str:
    """The frame of the loop's item that this key is inside."""
    end = key.find(":", len(loop_key) + 1)
    return key if end < 0 else key[:end]
