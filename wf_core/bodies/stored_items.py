"""Items and results as a store holds them: in parts, each of which is one named blob."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct

from wf_core.bodies.hiding import Hiding, hidden_by_schema
from wf_core.bodies.results import VALUE, restore_result, store_result
from wf_core.compiler.redaction import Hidden
from wf_core.data.row_model import RowModel, restore_row
from wf_core.errors import DamagedError
from wf_core.journal.keys import digest_of
from wf_core.journal.parts import PartArchive
from wf_core.values import Json, pack, unpack
from wf_core.values.hints import Hint

# A part ends at so many items, or at so many bytes of them.
PART_ITEMS: Final = 2000
PART_BYTES: Final = 8_000_000

_RETRY_READS_ROW: Final = " A retry of the failed items takes this row from the file again."


class StoredItem(Struct, array_like=True, omit_defaults=True, gc=False):
    """An item or a result. `output` has the form of a call's.

    `index` is its place in the source. A row of a file has its `origin`, and may have a `problem`.
    """

    index: int
    output: Raw
    origin: str = ""
    problem: str | None = None
    hidden: Hidden = ()

    def as_json(self) -> Any:
        return unpack(self.output)[VALUE]


class StoredFailure(Struct, array_like=True, gc=False):
    item: StoredItem
    frame_id: str
    node_id: str
    error_type: str
    message: str

    def with_item(self, item: Any) -> Json:
        """The failure as a loop gives it."""
        fields = {name: getattr(self, name) for name in self.__struct_fields__[1:]}
        return {"index": self.item.index, **fields, "item": item}


class PartData(Struct, omit_defaults=True):
    """One blob. In one of results, `failures` counts those listed for each item, by its index."""

    items: list[StoredItem] = []
    failed: list[StoredFailure] = []
    failures: dict[int, int] = {}


@dataclass(frozen=True, slots=True)
class PartRef:
    """Names a part's blob. No item in it has an index below `start`."""

    name: str
    digest: str
    count: int
    start: int


_PART_DATA: Final = msgspec.json.Decoder(PartData)


def read_part(archive: PartArchive, name: str, digest: str) -> PartData:
    data = archive.blob(name)
    if data is None or digest_of(data) != digest:
        raise DamagedError(
            f'The run has lost its part "{name}". Restore it from a backup, or start it over.'
        )
    return _PART_DATA.decode(data)


class Codec:
    """Stores and restores the values of one hint."""

    def __init__(self, hint: Hint | None) -> None:
        self.hint = hint
        self.marked = () if hint is None else hidden_by_schema(hint.schema)

    def store(self, index: int, value: Any, hiding: Hiding) -> StoredItem:
        """Raises `RuleError` if the value cannot be stored."""
        output = store_result(self.hint, value)
        hidden = self.marked
        if self.hint is None or hiding.has_texts:
            hidden = tuple(dict.fromkeys(hiding.hidden_in(value, output[VALUE], hidden)))
        return StoredItem(index, Raw(pack(output)), hidden=hidden)

    def store_checked(self, index: int, value: Any, hiding: Hiding) -> StoredItem:
        """The same for what its hint makes of the value. Raises `RuleError` if it does not fit."""
        hint = self.hint
        if hint is not None and type(value) is not hint.hint:
            value = restore_result(hint, unpack(pack(store_result(hint, value))))
        elif hint is not None:
            value = hint.with_fields_checked(value, "result")
        return self.store(index, value, hiding)

    def restore(self, item: StoredItem) -> Any:
        """Raises `RuleError` if it does not fit the hint."""
        return restore_result(self.hint, unpack(item.output))

    def hidden_of(self, item: StoredItem) -> Hidden:
        return item.hidden + self.marked if self.marked else item.hidden


class RowCodec(Codec):
    """Restores the rows of a file, which are stored as they were read."""

    def __init__(self, model: RowModel | None) -> None:
        super().__init__(None if model is None else model.hint)
        self.model = model
        # Why the last retry has not taken some bad rows from the files again.
        self.why_kept = ""

    def restore(self, item: StoredItem) -> Any:
        """Raises `ValueError` for a row that does not fit."""
        row = restore_result(None, unpack(item.output))
        note = (
            f" The retry has kept bad rows: {self.why_kept}" if self.why_kept else _RETRY_READS_ROW
        )
        return restore_row(row, self.model, item.origin, item.problem, note)


@dataclass(frozen=True)
class StoredItems:
    """All the items of a source, or all the results of a loop over one."""

    archive: PartArchive
    parts: list[PartRef]
    codec: Codec

    @property
    def count(self) -> int:
        return sum(part.count for part in self.parts)

    @property
    def digest(self) -> str:
        return digest_of(" ".join(part.digest for part in self.parts).encode())

    def read(self, number: int) -> PartData:
        return read_part(self.archive, self.parts[number].name, self.parts[number].digest)
