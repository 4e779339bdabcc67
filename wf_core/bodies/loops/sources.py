"""Sources. Reading one is a recorded call, which stores the items and lists their parts."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
)
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain
from types import MethodType
from typing import Any, Final, NoReturn

from wf_core.bodies.body import Body
from wf_core.bodies.calls import BodyCall
from wf_core.bodies.file import File, files_at
from wf_core.bodies.loops.items import (
    PART_BYTES,
    PART_ITEMS,
    Codec,
    ItemKeys,
    PartData,
    PartRef,
    RowCodec,
    StoredItem,
    StoredItems,
    read_part,
)
from wf_core.bodies.loops.sequences import item_or_json
from wf_core.bodies.scope import Line
from wf_core.data.columns import Columns
from wf_core.data.files import MAX_ROW_BYTES, url_of, url_opener
from wf_core.data.finding import is_read_with
from wf_core.data.options import ReadOptions
from wf_core.data.reading import folders_read, read_rows
from wf_core.data.row_model import RowModel, restore_row
from wf_core.errors import InvalidWorkflowError, PermanentError, RuleError
from wf_core.handlers.callees import Callee
from wf_core.journal.forgotten import is_forgotten
from wf_core.journal.keys import digest_of
from wf_core.journal.records import LoopFact, NamedBlob, Restarted
from wf_core.values import Json, encode
from wf_core.values.files import require_no_password
from wf_core.values.hidden import hidden_by_schema
from wf_core.values.hiding import Hiding
from wf_core.values.hints import Hint
from wf_core.values.paths import Parts

SOURCE_BLOB: Final = "source "
# Reading waits for the store once it is this many parts, or `PART_BYTES`, ahead.
_PARTS_AHEAD: Final = 16
# For shards, a part is at most this share of the items before it. So even a short source is
# divided evenly.
_SHARE_FOR_SHARDS: Final = 16


@dataclass(eq=False)
class Source:
    """What a body gets from a `@node` generator or from `wf.read`. Only `wf.foreach` can use it."""

    body: Body
    callee: Callee
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Json
    line: Line
    is_async: bool
    codec: Codec
    # The `key` of a loop that is given none.
    default_key: str | None = None
    # That of the loop which has it read. Items with a forgotten key are not stored.
    key: Parts | None = field(default=None, init=False)
    # Once it is read: the folders of its files that a loop must not write into.
    folders: list[str] = field(default_factory=list, init=False)
    _key: str = field(default="", init=False)
    _items: StoredItems | None = field(default=None, init=False)
    _reading: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    async def read(self, body: Body) -> StoredItems:
        """Its items. Several loops of the body that made it share one reading."""
        if body is not self.body:
            return await self._call(body)
        async with self._reading:
            self._items = self._items or await self._call(body)
        return self._items

    def forget(self) -> None:
        """Have the next try read it again."""
        context = self.body.context
        salt = digest_of(context.journal.salts.get(self._key, b""))
        context.record(Restarted([self._key], salt))

    def rows_in_files(self) -> Iterator[StoredItem]:
        """For `wf.read`: the rows as its files have them now. This blocks."""
        assert isinstance(self.codec, RowCodec)
        for index, row in enumerate(self.function(**self.kwargs)):
            yield self.codec.store_row(index, *row)

    def replace_parts(self, items: StoredItems, parts: dict[int, PartRef]) -> StoredItems:
        refs = [parts.get(number, part) for number, part in enumerate(items.parts)]
        replaced = StoredItems(items.archive, refs, items.codec)
        if self._items is items:
            self._items = replaced
        return replaced

    async def _call(self, body: Body) -> StoredItems:
        """If it has read this run's own output, and a retry has changed that, it is read again."""
        call, listed = await self._listed(body, "")
        self.folders = listed.get("folders", [])
        if self.folders and body.host.written:
            written = await body.host.on_thread(lambda: _written_in(body, self.folders))
            if written != listed.get("written", ""):
                call, listed = await self._listed(body, written)
        self._key, parts, start = call.key, [], 0
        for number, (count, digest) in enumerate(listed["parts"]):
            part = PartRef(blob_name(call.key, number), digest, count, start)
            parts.append(_as_corrected(part, body.context.journal.facts))
            start += count
        return StoredItems(body.host.options.archive, parts, self.codec)

    async def _listed(self, body: Body, salt: str) -> tuple[_SourceCall, Json]:
        step = body.steps.of_call(self.callee, not self.is_async)
        is_method = isinstance(self.function, MethodType)
        function = self.function if is_method else self.callee.function
        assert function is not None
        call = _SourceCall(body.new_await(step, self.line), body.context, step)
        call.codec, call.rereading, call.item_key = self.codec, salt.encode(), self.key
        # A new reading ends its parts where the last one did, so that no item changes its part.
        context, url = body.context, self.kwargs.get("url")
        fact = f"sizes {body.frame.id}:{step.label} {digest_of(str(url).encode())}"
        call.sizes = list(map(int, context.journal.facts.get(fact, "").split()))
        listed = await call.prepare(body, self.callee, function, self.args, self.kwargs)
        sizes = [count for count, _ in listed["parts"]]
        if len(sizes) > len(call.sizes) and body.frame.part is None:
            context.record(LoopFact(fact, " ".join(map(str, sizes))))
        return call, listed

    def _refuse(self) -> NoReturn:
        cause = f"{self.callee.name}() is a source, which is read once, into the run's store."
        remedy = "Give it to wf.foreach as it is, with no `await`, or read it inside a handler."
        raise self.body.host.mistake(self.line, f"{cause} {remedy}")

    __await__ = __iter__ = __next__ = __aiter__ = __anext__ = _refuse


def _written_in(body: Body, folders: Collection[str]) -> str:
    """Says which results the run's earlier loops have written into these folders. This blocks."""
    written = sorted(body.host.written.copy().items()) if folders else []
    return " ".join(fact for url, fact in written if is_read_with(*url_opener.get()(url), folders))


def blob_name(call_key: str, number: int) -> str:
    return f"{SOURCE_BLOB}{digest_of(call_key.encode())}.{number}"


def fact_of_correction(part: PartRef) -> LoopFact:
    """A corrected part's name is `name+digest+digest`: the first as it was read, and its own."""
    return LoopFact(f"corrected {part.name.rpartition('+')[0]}", part.digest)


def _as_corrected(part: PartRef, facts: dict[str, str]) -> PartRef:
    as_read = f"{part.name}+{part.digest}"
    digest = facts.get(f"corrected {as_read}")
    return part if digest is None else replace(part, name=f"{as_read}+{digest}", digest=digest)


class _SourceCall(BodyCall):
    __slots__ = ("attempt", "codec", "item_key", "sizes")

    codec: Codec
    item_key: Parts | None
    sizes: list[int]
    # A thread that has timed out goes on, and must not write over a later attempt.
    attempt: _Reading

    def invoke(self, context: Any) -> Any:
        self.attempt = _Reading(self, self.body)
        folders_read.set(self.attempt.folders)
        items = super().invoke(context)
        if isinstance(items, AsyncIterable):
            return self.attempt.take_all_async(items)
        return self.attempt.take_all(items)


class _Reading:
    """One attempt to read a source to its end."""

    def __init__(self, call: _SourceCall, body: Body) -> None:
        self.folders: set[str] = set()
        self._call = call
        self._body = body
        self._archive = body.host.options.archive
        self._is_for_shards = body.context.shard is not None
        self._has_hidden = False
        self._forgotten = body.context.forgotten if call.item_key is not None else ()
        key = call.item_key if self._forgotten else None
        self._keys = ItemKeys(StoredItems(self._archive, [], call.codec), key)
        self._parts: list[list[int | str]] = []
        self._items: list[StoredItem] = []
        self._count = self._bytes = self._bytes_ahead = 0
        self._size = 1 if self._is_for_shards else PART_ITEMS

    def take_all(self, items: Iterable[Any]) -> Json:
        with ExitStack() as stack:
            if isinstance(items, Generator):
                stack.callback(items.close)
            try:
                for item in items:
                    if self._add(item):
                        self._end_part()
            except Exception as error:
                self._note_hidden_in(error)
                raise
        return self._finish()

    async def take_all_async(self, items: AsyncIterable[Any]) -> Json:
        async with AsyncExitStack() as stack:
            if isinstance(items, AsyncGenerator):
                stack.push_async_callback(items.aclose)
            try:
                async for item in items:
                    if self._add(item):
                        await asyncio.to_thread(self._end_part)
            except Exception as error:
                await asyncio.to_thread(self._note_hidden_in, error)
                raise
        return await asyncio.to_thread(self._finish)

    def _note_hidden_in(self, error: Exception) -> None:
        """A generator's error may quote any item that it has given. Those are not all in memory."""
        if not self._has_hidden or self._call.attempt is not self:
            return
        self._archive.wait_until_stored()
        codec, found = self._call.codec, list(getattr(error, "hidden_texts", ()))
        stored = (
            read_part(self._archive, blob_name(self._call.key, number), str(digest)).items
            for number, (_, digest) in enumerate(self._parts)
        )
        for items in chain(stored, [self._items]):
            hiding = Hiding()
            for item in items:
                codec.learn(item, item.as_json(), hiding)
                item_or_json(codec, item, hiding)
            found += hiding.texts_in(error)
        vars(error)["hidden_texts"] = found

    def _add(self, given: Any) -> bool:
        """Says whether the part is full."""
        codec = self._call.codec
        item = (
            codec.store_row(self._count, *given)
            if isinstance(codec, RowCodec)
            else self._stored(given)
        )
        if len(item.output) > MAX_ROW_BYTES:
            raise PermanentError(
                f"{item.origin or f'item {item.index}'} is over {MAX_ROW_BYTES // 10**6} MB. Put "
                "so large a value in a file of its own, and pass its path."
            )
        self._count += 1
        if self._forgotten and is_forgotten(self._forgotten, self._keys.label_of(item)):
            return False
        self._items.append(item)
        self._bytes += len(item.output)
        return self._is_full()

    def _is_full(self) -> bool:
        count, earlier = len(self._items), self._call.sizes
        number = len(self._parts)
        if number < len(earlier) and count < earlier[number]:
            return self._bytes >= 2 * PART_BYTES
        return number < len(earlier) - 1 or count >= self._size or self._bytes >= PART_BYTES

    def _stored(self, value: Any) -> StoredItem:
        hiding = Hiding(self._body.hiding)
        try:
            item = self._call.codec.store(self._count, value, hiding)
        except RuleError as error:
            raise PermanentError(f"item {self._count} cannot be stored: {error}") from None
        self._has_hidden |= hiding.has_texts
        return item

    def _end_part(self) -> None:
        if self._call.attempt is not self or not self._call.is_wanted():
            raise PermanentError("the source is no longer wanted.")
        data = encode(PartData(self._items))
        self._archive.log(NamedBlob(blob_name(self._call.key, len(self._parts)), data))
        self._parts.append([len(self._items), digest_of(data)])
        self._bytes_ahead += self._bytes
        self._items, self._bytes = [], 0
        if self._is_for_shards:
            self._size = min(self._count // _SHARE_FOR_SHARDS + 1, PART_ITEMS)
        if self._bytes_ahead >= PART_BYTES or len(self._parts) % _PARTS_AHEAD == 0:
            self._archive.wait_until_stored()
            self._bytes_ahead = 0

    def _finish(self) -> Json:
        """Even a source with no items has a part, so that its loop writes one file."""
        if self._items or not self._parts:
            self._end_part()
        self._archive.wait_until_stored()
        listed: Json = {"items": self._count, "parts": self._parts}
        if self.folders:
            listed["folders"] = sorted(self.folders)
            listed["written"] = _written_in(self._body, self.folders)
        return listed


# `wf.read`: the rows of some files, as a source.

# A store may fail now and then. A bad file is not tried again.
_RETRIES: Final = 3


def source_of_files(body: Body, line: Line, url: object, model: Any, given: Json) -> Source:
    try:
        options = ReadOptions(**given)
        rows = _row_model(model, options)
        columns = None if rows is None else rows.columns
        # With other fields, the files are read again, as only a model's own columns are stored.
        arguments: Json = {"url": url_of(url), "fields": columns and columns.keys}
    except (RuleError, InvalidWorkflowError) as error:
        raise body.host.mistake(line, f"wf.read cannot read so: {error}") from None
    # The options for dates and numbers change no stored row, so they cause no new reading.
    arguments |= {"encoding": options.encoding, "skip_rows": options.skip_rows}
    arguments |= {"format": options.format} if options.format else {}
    unset = "," if body.context.journal.rules.delimiter_is_comma else None
    arguments["delimiter"] = options.delimiter or unset

    def read(
        url: str, fields: object, delimiter: object, encoding: str, skip_rows: int, **others: str
    ) -> Iterator[tuple[str, Json, str | None]]:
        return read_rows(url, columns, options)

    callee = Callee(
        name="read", signature=inspect.signature(read), result=None, function=read, retries=_RETRIES
    )
    return Source(body, callee, read, (), arguments, line, False, RowCodec(rows))


def rows_of_files(url: object, model: Any, given: Json) -> Iterator[Any]:
    """Outside a body, the rows are an ordinary iterator."""
    try:
        options = ReadOptions(**given)
        rows = _row_model(model, options)
        found = read_rows(url_of(url), None if rows is None else rows.columns, options)
    except RuleError as error:
        raise ValueError(f"wf.read cannot read so: {error}") from None
    return (restore_row(values, rows, origin, problem) for origin, values, problem in found)


@functools.lru_cache(maxsize=64)
def _row_model(model: Any, options: ReadOptions) -> RowModel | None:
    if model is None or model is dict:
        return None
    hint = Hint(model, "the model of wf.read")
    hidden = {path[0] for path in hidden_by_schema(hint.schema) if path}
    return RowModel(hint, Columns(hint, hidden), options)


# `wf.files`: the files of a folder, as a source.


def source_of_folder(body: Body, line: Line, url: object) -> Source:
    try:
        require_no_password(url_of(url))
    except (RuleError, ValueError) as error:
        raise body.host.mistake(line, f"wf.files cannot list this: {error}") from None
    signature = inspect.signature(files_at)
    callee = Callee(
        name="files", signature=signature, result=None, function=files_at, retries=_RETRIES
    )
    codec = Codec(body.steps.cached(File, Hint, File, "wf.files"))
    return Source(body, callee, files_at, (), {"url": url_of(url)}, line, False, codec, "path")
