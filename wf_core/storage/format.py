"""The stored form of a run. `docs/storage-format.md` describes it for readers of the files."""

from __future__ import annotations

import re
import zlib
from enum import StrEnum
from typing import Annotated, Final, TypeVar

import msgspec
from msgspec import Struct

from wf_core.errors import DamagedError, StoreError
from wf_core.values import Json, encode

VERSION: Final = 1
HEAD_SLOTS: Final = ("head-0", "head-1")
# The level of a segment that is merged no further.
FULL_LEVEL: Final = -1

# Attachments that hold real values, and so are sealed as the journal is.
SEALED: Final = frozenset({"input", "output", "secrets"})
# Attachments that are kept beside the head, where a platform gives heads a store of their own.
BESIDE_HEAD: Final = frozenset({"questions", "summary", "graph"})

_HEADER: Final = re.compile(rb"wf-run (\d{1,9}) (\d{1,12}) ([0-9a-f]{8})\n")
_TORN_HEADER: Final = re.compile(rb"wf-run [0-9a-f ]{0,32}")

# The writer and a number, and then "h" for a blob that is kept beside the head.
Name = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{8}-[0-9]{1,9}h?$")]
T = TypeVar("T")


class RunStatus(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class Blob(Struct, array_like=True):
    """Something stored under a name, which counts only while the head lists it."""

    name: Name
    size: int
    checksum: int


class Segment(Blob):
    """A stretch of the journal, in its first `journal_size` bytes, and of the trace."""

    journal_size: int
    rows: int
    errors: int
    level: int


class Progress(Struct):
    """The items are those of the outermost loops. The calls are the latest execution's."""

    items: int = 0
    items_done: int = 0
    items_failed: int = 0
    calls_made: int = 0
    calls_reused: int = 0
    calls_changed: int = 0
    failures: int = 0
    questions: int = 0
    cost: float = 0.0


class Head(Struct, kw_only=True):
    run_id: str
    workflow_name: str
    status: RunStatus = RunStatus.RUNNING
    outcome: str | None = None
    error: str | None = None
    stopped_by: str | None = None
    wake_at: float | None = None
    clogged: list[str] = []
    progress: Progress = msgspec.field(default_factory=Progress)
    started_at: float
    updated_at: float = 0.0
    # A process that takes the run over raises the epoch, and each write the sequence.
    epoch: int = 0
    sequence: int = -1
    writer: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{0,8}$")] = ""
    # The number in the writer's next new name, or None once it has tidied up.
    next_name: int | None = None
    # Names that may hold something, although they are no longer listed.
    garbage: list[Name] = []
    sealed: bool = False
    size: int = 0
    segments: list[Segment] = []
    attachments: dict[str, Blob] = {}
    platform: Json = {}


def pack_head(head: Head) -> bytes:
    body = encode(head)
    return b"wf-run %d %d %08x\n%b" % (VERSION, len(body), zlib.crc32(body), body)


def unpack_head(data: bytes, place: str) -> Head | None:
    """None if the write was torn: only its beginning is there."""
    if (header := _HEADER.match(data)) is None:
        if b"wf-run ".startswith(data) or _TORN_HEADER.fullmatch(data):
            return None
        raise damaged(place, "it is not the head of a run")
    require_version(int(header[1]), place)
    body = data[header.end() :]
    intact = zlib.crc32(body) == int(header[3], 16)
    if len(body) < int(header[2]) and not intact:
        return None
    if not intact:
        raise damaged(place, "its checksum is wrong")
    return parse(body, Head, place)


def require_version(version: object, place: str) -> None:
    if version != VERSION or type(version) is not int:
        raise StoreError(
            f"{place} has format version {version!r}, and this release reads up to {VERSION}. "
            "Upgrade wf-airflow to open it."
        )


def parse(data: bytes, kind: type[T], place: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise damaged(place, str(error)) from None


def damaged(place: str, cause: str) -> DamagedError:
    return DamagedError(
        f"{place} is damaged: {cause}. Restore it from a backup, or start the run over, which "
        "pays for its calls again."
    )
