"""Items and results as a store holds them: in parts, each of which is one named blob.

A part of results has a fixed number of items, whatever their size. So its large values are in
further blobs, called chunks, and only one or two of those are in memory at a time.
"""

from __future__ import annotations

import functools
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from wf_core.bodies.results import VALUE, hidden_in, restore_result, store_result
from wf_core.data.row_model import RowModel, restore_row
from wf_core.errors import DamagedError, RuleError
from wf_core.journal.keys import digest_of, label_of, same_key
from wf_core.journal.parts import PartArchive
from wf_core.journal.records import NamedBlob
from wf_core.values import MISSING, Json, decode, encode, look_up, pack, unpack
from wf_core.values.annotations import class_of, field_named, outer_classes
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.exact import SECRETS
from wf_core.values.hidden import Hidden, below, without
from wf_core.values.hiding import Hiding, hidden_by_hint, may_hide
from wf_core.values.hints import Hint
from wf_core.values.notes import SCALARS
from wf_core.values.paths import Parts, format_path

# A part ends at so many items, or at so many bytes of them.
PART_ITEMS: Final = 2000
PART_BYTES: Final = 8_000_000
LARGE_BYTES: Final = PART_BYTES // PART_ITEMS
CHUNK_BYTES: Final = 4_000_000

# Beside a row: the defaults that its model has made for it, which a resume must give it again.
_DEFAULTS: Final = "defaults"
_RETRY_READS_ROW: Final = " A retry of the failed items takes this row from the file again."


class StoredItem(Struct, array_like=True, omit_defaults=True, gc=False):
    """An item or a result. `output` has the form of a call's.

    `index` is its place in the source. A row of a file has its `origin`, and may have a `problem`.
    With a `chunk`, `output` is only the digest by which that blob has the value.
    """

    index: int
    output: Raw
    origin: str = ""
    problem: str | None = None
    hidden: Hidden = ()
    chunk: str = ""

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

    def all_items(self) -> list[StoredItem]:
        return [*self.items, *(failure.item for failure in self.failed)]


@dataclass(frozen=True, slots=True)
class PartRef:
    """Names a part's blob. No item in it has an index below `start`."""

    name: str
    digest: str
    count: int
    start: int


_PART_DATA: Final = msgspec.json.Decoder(PartData)


_CHUNK: Final = msgspec.json.Decoder(tuple[str, Raw])


def read_part(archive: PartArchive, name: str, digest: str) -> PartData:
    return _PART_DATA.decode(_blob(archive, name, digest))


def _blob(archive: PartArchive, name: str, digest: str) -> bytes:
    data = archive.blob(name)
    if data is None or digest_of(data) != digest:
        raise DamagedError(
            f'The run has lost its part "{name}". Restore it from a backup, or start it over.'
        )
    return data


class ChunkReader:
    """Gives an item with its value, also if that is in a chunk. It keeps the last two chunks."""

    def __init__(self, archive: PartArchive) -> None:
        @functools.lru_cache(maxsize=2)
        def read(name: str) -> dict[str, Raw]:
            return dict(_CHUNK.decode_lines(_blob(archive, name, name.rpartition(" ")[2])))

        self._read = read

    def whole(self, item: StoredItem) -> StoredItem:
        if not item.chunk:
            return item
        return replace(item, output=self._read(item.chunk)[decode(item.output)], chunk="")


class ChunkWriter:
    """Moves the large values of a part into chunks. One that an `earlier` item has stays there."""

    def __init__(self, archive: PartArchive, part_name: str, earlier: list[StoredItem]) -> None:
        self._archive = archive
        self._part_name = part_name
        self._chunk_of = {decode(item.output): item.chunk for item in earlier if item.chunk}
        self._lines: dict[str, bytes] = {}
        self._waiting: list[StoredItem] = []
        self._bytes = 0

    def add(self, item: StoredItem, output: Raw) -> StoredItem:
        """The item with this large output, as its part holds it. It is complete after `finish`."""
        digest = digest_of(bytes(output))
        item = replace(item, output=Raw(encode(digest)), chunk=self._chunk_of.get(digest, ""))
        if not item.chunk:
            self._waiting.append(item)
            self._lines[digest] = encode((digest, output))
            self._bytes += len(output)
            if self._bytes >= CHUNK_BYTES:
                self.finish()
                self._archive.wait_until_stored()
        return item

    def finish(self) -> None:
        if not self._waiting:
            return
        data = b"\n".join(self._lines.values())
        name = f"{self._part_name} {digest_of(data)}"
        self._archive.log(NamedBlob(name, data))
        for item in self._waiting:
            item.chunk = name
        self._chunk_of.update(dict.fromkeys(self._lines, name))
        self._lines, self._waiting, self._bytes = {}, [], 0


class Codec:
    """Stores and restores the values of one hint."""

    def __init__(self, hint: Hint | None) -> None:
        self.hint = hint
        self.marked = hidden_by_hint(hint)
        self._may_hide = hint is None or may_hide(hint.classes)

    def store(self, index: int, value: Any, hiding: Hiding) -> StoredItem:
        """Raises `RuleError` if the value cannot be stored."""
        output = store_result(self.hint, value)
        hidden = self.marked + hidden_in(output)
        if self._may_hide or hidden:
            hidden = hiding.learn(value, output[VALUE], hidden)
        if hiding.has_texts:
            hidden += tuple(hiding.paths_of_texts(without(output[VALUE], hidden)))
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

    def learn(self, item: StoredItem, value: Any, hiding: Hiding) -> Hidden:
        """Have an item's hidden texts known, and give their paths. `value` is its JSON form."""
        return hiding.learn(value, value, self.hidden_of(item))

    def restore_hiding(self, item: StoredItem, hiding: Hiding) -> Any:
        """Restore it, and have the texts known that only its Python value has, as a secret does."""
        value = self.restore(item)
        if self._may_hide and type(value) not in SCALARS:
            hiding.learn(value, item.as_json())
        return value


class RowCodec(Codec):
    """Restores the rows of a file, which are stored as they were read."""

    def __init__(self, model: RowModel | None) -> None:
        super().__init__(None if model is None else model.hint)
        self.model = model
        self._may_hide &= model is not None
        # Why the last retry has not taken some bad rows from the files again.
        self.why_kept = ""

    def store_row(self, index: int, origin: str, values: Json, problem: str | None) -> StoredItem:
        """A row is checked by its model when its item starts, so a retry can use a fixed model."""
        try:
            output = store_result(None, values)
        except RuleError as error:
            output, problem = {VALUE: {}}, f"row{str(error).removeprefix('result')}"
        if self.model is not None and (defaults := self.model.new_defaults(values)):
            with suppress(RuleError):  # One that cannot be stored, such as a client, is made anew.
                output[_DEFAULTS] = store_result(None, defaults)
        return StoredItem(index, Raw(pack(output)), origin, problem)

    def restore(self, item: StoredItem) -> Any:
        """Raises `ValueError` for a row that does not fit."""
        output = unpack(item.output)
        row = restore_result(None, output)
        if _DEFAULTS in output:
            row = restore_result(None, output[_DEFAULTS]) | row
        note = (
            f" The retry has kept bad rows: {self.why_kept}" if self.why_kept else _RETRY_READS_ROW
        )
        return restore_row(row, self.model, item.origin, item.problem, note)

    def learn(self, item: StoredItem, value: Any, hiding: Hiding) -> Hidden:
        """The model has not seen the row yet. So a cell that may hold a hidden value is hidden."""
        if self.model is None or not self.marked:
            return super().learn(item, value, hiding)
        if item.problem:  # Its cells may have slipped into other columns.
            return ((),)
        others = (
            value.keys() - self.model.columns.fields if self.model.columns.makes_own_fields else ()
        )
        unparsed = (path[0] for path in self.marked if path and isinstance(value.get(path[0]), str))
        return super().learn(item, value, hiding) + tuple((key,) for key in (*others, *unparsed))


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

    def each_in(self, number: int) -> Iterator[StoredItem]:
        """The items of a part, with their values."""
        return map(ChunkReader(self.archive).whole, self.read(number).items)


# The keys of a source's items: their labels, and the check that no two are the same.

# The hashes of all keys take 8 bytes each. Only one bucket of them is a set at a time.
_BUCKETS: Final = 256


class ItemKeys:
    """`path` is the loop's `key`. Without one, an item's label is its index."""

    def __init__(self, items: StoredItems, path: Parts | None) -> None:
        self._items = items
        self._codec = codec = items.codec
        self._model = model = codec.model if isinstance(codec, RowCodec) else None
        # The key's hint, if that turns text into another value, such as "01" into 1.
        self._hint: Hint | None = None
        if path and model is not None:
            field = field_named(class_of(model.hint.hint), path[0])
            path = path if field is None else (field.input_keys[0], *path[1:])
            is_text = field is None or not {str, *SECRETS}.isdisjoint(outer_classes(field.hint))
            if field is not None and len(path) == 1 and not is_text:
                self._hint = Hint(field.hint, "the loop's key")
        self.path = path

    @property
    def rule(self) -> str:
        """Changes whenever the same items may get other labels."""
        options = self._model and self._model.options
        given = (options.date_format, options.decimal, options.thousands) if options else ()
        return f"{self.path} {given}" if any(given) else str(self.path)

    def label_of(self, item: StoredItem) -> int | str | None:
        """None for an item that should have a key, and has none."""
        if self.path is None:
            return item.index
        key = MISSING if item.problem else look_up(item.as_json(), self.path)
        if self._model is not None and self._hint is not None and key is not MISSING:
            key = self._model.as_key(self.path[0], key)
        if key is MISSING or key is None:
            return None
        if self._hint is not None and type(key) in (str, float):
            with suppress(RuleError):  # The model then fails the item, or has a rule of its own.
                key = to_json(self._hint.restore(key, "key"), "key", ANY_STORABLE)
        hidden = self._codec.hidden_of(item)
        return label_of(key, secret=bool(hidden and below(hidden, self.path)))

    def label_without_key(self, item: StoredItem) -> str:
        """No key gives this label, as a plus sign is escaped there.

        A row with a wrong number of cells is listed by what stands in its key's column. That may
        have slipped there, so it need not be unique, and it could be a hidden value.
        """
        is_shown = self.path is not None and item.problem and not self._codec.marked
        key = look_up(item.as_json(), self.path or ()) if is_shown else None
        return f"{label_of(key, secret=False) if isinstance(key, str) else ''}+{item.index}"

    def require_unique(self) -> None:
        """Raises `RuleError` if two items have the same key, or if none has one."""
        buckets = [array("q") for _ in range(_BUCKETS)]
        for _, _, label in self._labels():
            hashed = hash(label)
            buckets[hashed % _BUCKETS].append(hashed)
        if self._items.count and not any(buckets):
            raise RuleError(
                f"no item has {format_path(self.path or ())}, which is the loop's key. "
                "Choose a field that the items have."
            )
        for bucket in buckets:
            if len(set(bucket)) < len(bucket):
                self._require_unique({h for h, count in Counter(bucket).items() if count > 1})

    def _require_unique(self, hashes: set[int]) -> None:
        first_with: dict[int | str, str] = {}
        for _, item, label in self._labels():
            if hash(label) in hashes:
                where = item.origin or f"item {item.index}"
                if label in first_with:
                    raise same_key(f"{first_with[label]} and {where}", str(label))
                first_with[label] = where

    def parts_with(self, labels: set[str]) -> dict[str, int]:
        """The number of the part that has each of these labels, if any has."""
        found = {}
        for number, _, label in self._labels():
            if label in labels:
                found[str(label)] = number
                if len(found) == len(labels):
                    break
        return found

    def _labels(self) -> Iterator[tuple[int, StoredItem, int | str]]:
        for number in range(len(self._items.parts)):
            for item in self._items.each_in(number):
                label = self.label_of(item)
                if label is not None:
                    yield number, item, label
