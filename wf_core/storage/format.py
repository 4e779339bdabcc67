"""The stored form of a run. `docs/storage-format.md` describes it for readers of the files."""

from __future__ import annotations

import re
import zlib
from typing import Annotated, Final, TypeVar

import msgspec
from msgspec import Struct

from wf_core.errors import DamagedError, StoreError
from wf_core.journal.forgotten import Forgotten
from wf_core.journal.ledger import Ledger
from wf_core.journal.progress import CacheEdit, Forecast, Progress, RunStatus
from wf_core.journal.records import Spent
from wf_core.storage.summary import Cause
from wf_core.values import Json, encode

VERSION: Final = 3
HEAD_SLOTS: Final = ("head-0", "head-1")
# The blob that names the one process that may write, where no platform keeps others out.
OWNER: Final = "owner"
# As base64 text, a piece is still well under MySQL's limit of 16 MB for one value.
MAX_PIECE_BYTES: Final = 4_000_000
# The level of a segment that is merged no further.
FULL_LEVEL: Final = -1

JOBS: Final = "jobs"
# Attachments that hold real values, and so are encrypted as the journal is.
ENCRYPTED: Final = frozenset({"input", "output", "secrets"})
# Attachments whose names start so are kept beside the head, where that has a store of its own.
BESIDE_HEAD: Final = ("questions", "summary", "graph", JOBS)

# The attachments that list older segments, and what starts the names of the catalog's pages.
INDEX: Final = "index"
OWN_INDEX: Final = "own-index"
CATALOG: Final = "catalog-"
# What starts the name of a part's list of failures. Any other named blob holds real values.
FAILURE_LIST: Final = "failures "
# In a segment, the records of each part follow a line that starts so.
PART_HEADER: Final = b'["part",'

HEAD_START: Final = b"wf-run "
_HEADER: Final = re.compile(rb"wf-run (\d{1,9}) (\d{1,12}) ([0-9a-f]{8})\n")

# The writer and a number, and then "h" for a blob that is kept beside the head.
Name = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{8}-[0-9]{1,9}h?$")]
# A blob that is split adds "+" and its number of pieces, which have the numbers from its own on.
BlobName = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{8}-[0-9]{1,9}h?(\+[0-9]{1,6})?$")]
T = TypeVar("T")


class Blob(Struct, array_like=True):
    """Something stored under a name, which counts only while the head lists it."""

    name: BlobName
    size: int
    checksum: int

    def piece_names(self) -> list[str]:
        first, _, count = self.name.partition("+")
        writer, _, number = first.removesuffix("h").partition("-")
        end = "h" if first.endswith("h") else ""
        return [f"{writer}-{int(number) + piece}{end}" for piece in range(int(count or 1))]


class Segment(Blob, omit_defaults=True):
    """A piece of the journal, in its first `journal_size` bytes, and of the trace.

    With `parts`, its journal has the records of those parts, and none of the run's own. Its last
    `values_size` bytes hold so many shared `values`, with the numbers from `first_value` on.
    """

    journal_size: int
    rows: int
    errors: int
    level: int
    parts: list[str] | None = None
    first_value: int = 0
    values: int = 0
    values_size: int = 0


class CatalogEntry(Struct, array_like=True, omit_defaults=True):
    """A blob that a part knows by `name`. A list of failures has their `causes`."""

    name: str
    blob: Blob
    causes: dict[str, Cause] = {}


class Head(Struct, kw_only=True):
    """Holds a run's status, and lists its blobs. It is written last, which commits those."""

    run_id: str
    workflow_name: str
    # The format that the run began in. A few rules follow it, so that its calls keep matching.
    first_version: int = 1
    status: RunStatus = RunStatus.RUNNING
    outcome: str | None = None
    error: str | None = None
    stopped_by: str | None = None
    # If that is `max_repeats`: the edits of cached handlers that have led to it.
    edits: list[CacheEdit] = []
    wake_at: float | None = None
    loops_at_max_outstanding: list[str] = msgspec.field(default_factory=list, name="clogged")
    progress: Progress = msgspec.field(default_factory=Progress)
    # The parts of the cost, and of what the cache saved, in the runs that this one carries on.
    inherited_cost: float = 0.0
    inherited_saved: float = 0.0
    # What was spent on the runs that this one has replaced. It is no part of the cost.
    earlier_cost: float = 0.0
    earlier_unpriced: int = 0
    # Read it with `StoredRun.ledger`, as earlier formats have none.
    ledger: Ledger | None = None
    forgotten: list[Forgotten] = []
    forecast: Forecast | None = None
    started_at: float
    updated_at: float = 0.0
    # A process that takes the run over raises the epoch, and each write the sequence.
    epoch: int = 0
    sequence: int = -1
    writer: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{0,8}$")] = ""
    # The number in the writer's next new name, or None once it has cleaned up.
    next_name: int | None = None
    # Where the next interim head goes. One that is there replaces this head.
    next_head: Name | None = None
    # Names that may hold something, although they are no longer listed.
    garbage: list[Name] = []
    is_encrypted: bool = msgspec.field(default=False, name="sealed")
    size: int = 0
    segments: list[Segment] = []
    # Once a run has parts, its own records go into these, and `spent` sums up its charges.
    own_segments: list[Segment] | None = None
    spent: Spent | None = None
    # The parts that have results which the cache has not taken yet.
    parts_to_cache: list[str] = []
    attachments: dict[str, Blob] = {}
    # The folders that its loops have finished writing.
    outputs: list[str] = []
    platform: Json = {}

    @property
    def has_parts(self) -> bool:
        return self.own_segments is not None

    @property
    def own_cost(self) -> float:
        return max(self.progress.cost - self.inherited_cost, 0.0)

    @property
    def own_saved(self) -> float:
        return max(self.progress.saved - self.inherited_saved, 0.0)


def pack_head(head: Head) -> bytes:
    body = encode(head)
    return b"wf-run %d %d %08x\n%b" % (VERSION, len(body), zlib.crc32(body), body)


def unpack_head(data: bytes, where: str) -> Head | None:
    """Read a head, or give None if it is not whole. A torn write may leave any bytes behind."""
    header = _HEADER.match(data)
    if header is None:
        return None
    if int(header[1]) > VERSION:
        require_version(int(header[1]), where)
    body = data[header.end() :]
    if (len(body), zlib.crc32(body)) != (int(header[2]), int(header[3], 16)):
        return None
    return parse(body, Head, where)


def require_version(version: object, where: str) -> None:
    if type(version) is not int or not 1 <= version <= VERSION:
        raise StoreError(
            f"{where} has format version {version!r}, and this release reads up to {VERSION}. "
            "Upgrade wf-airflow to open it."
        )


def parse(data: bytes, kind: type[T], where: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise damaged(where, str(error)) from None


def damaged(where: str, cause: str) -> DamagedError:
    return DamagedError(
        f"{where} is damaged: {cause}. Restore it from a backup, or start the run over, which "
        "pays for its calls again."
    )


def may_be_owner(data: bytes) -> bool:
    """Whether this is a writer's id, or what a crash may leave of one: its start, or noise."""
    is_text = re.fullmatch(rb"[\s -~]+", data) is not None
    return len(data) <= 8 and (not is_text or re.fullmatch(rb"[0-9a-f]+", data) is not None)
