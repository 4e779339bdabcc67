"""Takes the items out of the stored sources, and out of the results of the loops over those.

An item keeps its index from its source through each loop that is fed by another. So the sources
and results that are linked in that way all lose the same indices, whatever their loops' keys are.

A blob of a part is known by its digest, so the records that name one change with it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from wf_core.bodies.loops.items import PartData, StoredItem
from wf_core.bodies.loops.sources import blob_name
from wf_core.bodies.results import VALUE
from wf_core.forgetting.frames import Frames, Owner, label_at
from wf_core.journal.keys import digest_of
from wf_core.journal.records import Called, LoopFact, PartOpened, PartSaved, Record
from wf_core.storage.reader import StoredRun
from wf_core.values import Json, decode, encode, pack, unpack
from wf_core.values.paths import Parts

# A part's blob: its group, its number, and the digests of a corrected one.
_NAME: Final = re.compile(r"((?:source|results) \w+)\.(\d+)((?:\+\w+)*)")
_LISTING: Final = b'{"value":{"items":'
_PART_DATA: Final = msgspec.json.Decoder(PartData)
_CHUNK: Final = msgspec.json.Decoder(tuple[str, Raw])


def source_of(call_key: str) -> str:
    """What the names of a source's blobs start with."""
    return blob_name(call_key, 0).rpartition(".")[0]


def source_listed_by(record: Record) -> str | None:
    """None unless it is that of a call which has read a source."""
    if type(record) is not Called or bytes(memoryview(record.output)[: len(_LISTING)]) != _LISTING:
        return None
    parts = decode(record.output)[VALUE].get("parts")
    is_listing = isinstance(parts, list) and all(
        isinstance(each, list) and list(map(type, each)) == [int, str] for each in parts
    )
    return source_of(record.key) if is_listing and parts else None


def group_of(name: str) -> str | None:
    """For a part's blob, or one of its chunks."""
    return match[1] if (match := _NAME.match(name)) else None


@dataclass(frozen=True)
class _Edit:
    """A part without the items. `chunks` has the new name and data of those that change."""

    data: bytes
    digest: str
    removed: PartData
    chunks: dict[str, tuple[str, bytes]]


class StoredParts:
    """`records` are the runs' own, and not those of their parts."""

    def __init__(
        self, runs: Sequence[StoredRun], records: Sequence[Record], frames: Frames
    ) -> None:
        self._blobs = [(run, entry) for run in runs for entry in run.catalog().values()]
        self._facts = {each.name: each.value for each in records if type(each) is LoopFact}
        # The digest of each part of each source, and of each loop's results.
        self._digests = defaultdict[str, dict[int, str]](dict)
        # The key of each loop over a source, by its id. Only those outside the items are searched.
        self._keys = {n[5:]: key for n, key in self._facts.items() if n.startswith("loop ")}
        self._loops = {n: k for n, k in self._keys.items() if frames.owner_of(k) is Owner.OUTSIDE}
        self._frames = frames
        saved = [
            r for r in records if type(r) is PartSaved and r.part.partition(".")[0] in self._loops
        ]
        for record in records:
            if group := source_listed_by(record):
                assert isinstance(record, Called)
                for number, (_, digest) in enumerate(decode(record.output)[VALUE]["parts"]):
                    corrected = self._facts.get(f"corrected {group}.{number}+{digest}")
                    self._digests[group][number] = corrected or digest
        for each in saved:
            loop, _, position = each.part.partition(".")
            self._digests[f"results {loop}"][int(position)] = each.digest
        self._inputs = {loop: self._inputs_of(loop, saved) for loop in self._loops}
        self._indices = defaultdict[str, set[int]](set)
        self._edits: dict[tuple[str, str], _Edit] = {}
        self._chunks: dict[str, tuple[str, bytes]] = {}

    def _inputs_of(self, loop: str, saved: list[PartSaved]) -> set[str]:
        whole = self._facts.get(f"{loop} keys", "").partition(" ")[0]
        parts = {each.items for each in saved if each.part.startswith(f"{loop}.")}
        parts.discard(digest_of(encode(PartData())))
        return {
            group
            for group, digests in self._digests.items()
            if group != f"results {loop}"
            and (self._joined(group, str) == whole or not parts.isdisjoint(digests.values()))
        }

    def _joined(self, group: str, digest_for: Callable[[str], str]) -> str:
        digests = (digest_for(each) for _, each in sorted(self._digests[group].items()))
        return digest_of(" ".join(digests).encode())

    def is_inside_item(self, name: str) -> bool:
        """Whether this names a loop of a forgotten item, or a part, a blob or a fact of one."""
        keys = (self._keys.get(word.partition(".")[0]) for word in name.split(" ")[:2])
        return any(self._frames.owner_of(key) is Owner.FORGOTTEN for key in keys if key)

    def find(self, keys: Collection[str], labels: Collection[str]) -> None:
        """Also those items that have not begun. The frames get the ones that are linked."""
        frames = self._frames
        for loop, key in self._loops.items():
            indices = self._indices[f"results {loop}"]
            indices.update(i for f, i in frames.forgotten.items() if f.rpartition(":")[0] == key)
            if (path := self._key_of(loop)) is not None:
                for group in self._inputs[loop]:
                    indices.update(self._with_key(group, path, keys, labels))
        for _ in self._loops:
            for loop, inputs in self._inputs.items():
                linked = [self._indices[group] for group in (f"results {loop}", *inputs)]
                for each in linked:
                    each.update(*linked)
        by_key = {key: self._indices[f"results {loop}"] for loop, key in self._loops.items()}
        frames.add_linked({key: indices for key, indices in by_key.items() if indices})

    def _key_of(self, loop: str) -> Parts | None:
        """The fact has the path as Python prints it, and may have more after that."""
        rule = self._facts.get(f"{loop} keys", "").partition(" ")[2]
        path = re.match(r"""\(((?:(?:'[^']*'|"[^"]*"),? ?)*)\)""", rule)
        return path and tuple(each[1:-1] for each in re.findall(r"""'[^']*'|"[^"]*\"""", path[1]))

    def _with_key(
        self, group: str, path: Parts, keys: Collection[str], labels: Collection[str]
    ) -> Iterator[int]:
        for _, name, data in self._read({group}):
            if _NAME.fullmatch(name) and any(encode(key)[1:-1] in data for key in keys):
                items = (each for each in _PART_DATA.decode(data).items if not each.chunk)
                yield from (
                    each.index for each in items if label_at(each.as_json(), path) in labels
                )

    def _read(self, groups: Collection[str]) -> Iterator[tuple[StoredRun, str, bytes]]:
        for run, entry in self._blobs:
            if group_of(entry.name) in groups:
                yield run, entry.name, run.named_blob(entry)

    def unsearched(self) -> int:
        """How many sources no loop has begun with."""
        fed = {group for groups in self._inputs.values() for group in groups}
        has_loops_left = any(not groups for groups in self._inputs.values())
        return (
            0 if has_loops_left else sum(g.startswith("source") for g in self._digests.keys() - fed)
        )

    def values(self) -> Iterator[tuple[bool, Raw]]:
        """Each value of the groups that lose items, after whether it is one of those."""
        for run, name, data in self._read({g for g, found in self._indices.items() if found}):
            if match := _NAME.fullmatch(name):
                chunks: dict[str, dict[str, Raw]] = {}
                for item in _PART_DATA.decode(data).all_items():
                    yield item.index in self._indices[match[1]], _output_of(item, run, chunks)

    @property
    def count(self) -> int:
        """How many items the sources lose."""
        return sum(
            len(found) for group, found in self._indices.items() if group.startswith("source")
        )

    def edit(self, clean: Callable[[Any], Any]) -> None:
        """The result of an item around a forgotten one is cleaned."""
        around = {
            f"results {loop}": {
                i for f, i in self._frames.around.items() if f.rpartition(":")[0] == key
            }
            for loop, key in self._loops.items()
        }
        groups = {group for each in (self._indices, around) for group in each if each[group]}
        for run, name, data in self._read(groups):
            if match := _NAME.fullmatch(name):
                gone, touched = self._indices[match[1]], around.get(match[1], set())
                if edit := _edited(run, name, _PART_DATA.decode(data), gone, touched, clean):
                    self._edits[match[1], digest_of(data)] = edit
        self._chunks = {old: new for e in self._edits.values() for old, new in e.chunks.items()}

    def blob(self, name: str, data: bytes) -> tuple[str, bytes]:
        """What a named blob becomes."""
        match = _NAME.fullmatch(name)
        if match is None:
            return self._chunks.get(name, (name, data))
        edit = self._edits.get((match[1], digest_of(data)))
        return self._renamed(name), data if edit is None else edit.data

    def _renamed(self, name: str) -> str:
        start, *digests = name.split("+")
        return "+".join([start, *(self._digest_in([group_of(name)], each) for each in digests)])

    def _digest_in(self, groups: Collection[str | None], digest: str) -> str:
        edits = (self._edits.get((group or "", digest)) for group in groups)
        return next((edit.digest for edit in edits if edit), digest)

    def record(self, record: Record) -> Record | None:
        """What one of a run's own records becomes."""
        if isinstance(record, PartSaved | PartOpened) and self.is_inside_item(record.part):
            return None
        if type(record) is PartSaved:
            return self._saved(record)
        if type(record) is LoopFact:
            return self._fact(record)
        if not self._edits or (group := source_listed_by(record)) is None:
            return record
        assert isinstance(record, Called)
        listed: Json = decode(record.output)[VALUE]
        for part in listed["parts"]:
            if edit := self._edits.get((group, part[1])):
                part[:] = part[0] - len(edit.removed.items), edit.digest
        for loop in self._loops if "written" in listed else ():
            listed["written"] = self._rejoined([f"results {loop}"], listed["written"])
        return replace(record, output=Raw(encode({VALUE: listed})))

    def _saved(self, saved: PartSaved) -> PartSaved:
        loop = saved.part.partition(".")[0]
        saved = replace(saved, items=self._digest_in(self._inputs.get(loop, ()), saved.items))
        edit = self._edits.get((f"results {loop}", saved.digest))
        if edit is None:
            return saved
        return replace(
            saved,
            digest=edit.digest,
            succeeded=saved.succeeded - len(edit.removed.items),
            failed=saved.failed - len(edit.removed.failed),
            failures=saved.failures - sum(edit.removed.failures.values()),
        )

    def _fact(self, fact: LoopFact) -> LoopFact | None:
        first, _, rest = fact.name.partition(" ")
        about = (
            rest.rpartition(" ")[0] if first == "sizes" else fact.name.removesuffix(" corrections")
        )
        if self.is_inside_item(fact.name) or self._frames.owner_of(about) is Owner.FORGOTTEN:
            return None
        if first == "corrected":
            digest = self._digest_in([group_of(rest)], fact.value)
            return LoopFact(f"{first} {self._renamed(rest)}", digest)
        if rest in ("keys", "finished"):
            groups = self._inputs.get(first, ()) if rest == "keys" else [f"results {first}"]
            return LoopFact(fact.name, self._rejoined(groups, fact.value))
        if first == "sizes":
            return LoopFact(fact.name, self._sizes(fact.value))
        # A loop finds these out again: where a key is, and whether a file is up to date.
        has_lost = any(group == f"results {first.partition('.')[0]}" for group, _ in self._edits)
        return None if " has " in fact.name or (rest == "written" and has_lost) else fact

    def _rejoined(self, groups: Collection[str], text: str) -> str:
        for group in groups:
            new = self._joined(group, partial(self._digest_in, [group]))
            text = text.replace(self._joined(group, str), new)
        return text

    def _sizes(self, text: str) -> str:
        """A new reading of the source must end its parts with the same items as before."""
        sizes = list(map(int, text.split()))
        for group, digests in self._digests.items():
            edits = {n: e for n, d in digests.items() if (e := self._edits.get((group, d)))}
            before = {
                n: len(_PART_DATA.decode(e.data).items) + len(e.removed.items)
                for n, e in edits.items()
            }
            is_own = group.startswith("source") and len(digests) == len(sizes)
            if edits and is_own and all(sizes[n] == before[n] for n in edits):
                return " ".join(
                    str(size - len(edits[n].removed.items) if n in edits else size)
                    for n, size in enumerate(sizes)
                )
        return text


def _output_of(item: StoredItem, run: StoredRun, chunks: dict[str, dict[str, Raw]]) -> Raw:
    if not item.chunk:
        return item.output
    if item.chunk not in chunks:
        entry = run.catalog()[item.chunk]
        chunks[item.chunk] = dict(_CHUNK.decode_lines(run.named_blob(entry)))
    return chunks[item.chunk][decode(item.output)]


def _edited(
    run: StoredRun,
    name: str,
    part: PartData,
    gone: set[int],
    touched: set[int],
    clean: Callable[[Any], Any],
) -> _Edit | None:
    changed = [item for item in part.all_items() if item.index in gone or item.index in touched]
    if not changed:
        return None
    kept, removed = (
        PartData(
            [item for item in part.items if (item.index in gone) == is_gone],
            [each for each in part.failed if (each.item.index in gone) == is_gone],
            {index: n for index, n in part.failures.items() if (index in gone) == is_gone},
        )
        for is_gone in (False, True)
    )
    read: dict[str, dict[str, Raw]] = {}
    names = sorted({item.chunk for item in changed} - {""})
    for item in (item for item in kept.items if item.index in touched):
        output = unpack(_output_of(item, run, read))
        if (cleaned := clean(output[VALUE])) is not output[VALUE]:
            item.output, item.chunk = Raw(pack({VALUE: cleaned})), ""
    for failure in (each for each in kept.failed if each.item.index in touched):
        failure.message = clean(failure.message)
    chunks = {}
    for old in names:
        users = [item for item in kept.all_items() if item.chunk == old]
        values = {decode(item.output): _output_of(item, run, read) for item in users}
        data = b"\n".join(map(encode, values.items()))
        chunks[old] = f"{name} {digest_of(data)}", data
        for item in users:
            item.chunk = chunks[old][0]
    return _Edit(data := encode(kept), digest_of(data), removed, chunks)
