"""A body's loop over a list."""

from __future__ import annotations

import functools
import sys
from contextlib import suppress
from typing import Any

from wf_core.bodies.body import Body
from wf_core.bodies.loops.base import BodyLoop, ItemFailure, LoopPlan, LoopResult
from wf_core.bodies.loops.items import PART_ITEMS, StoredItem
from wf_core.bodies.loops.output import LoopOutput
from wf_core.bodies.loops.pairing import may_pair_by_position
from wf_core.bodies.loops.sequences import StoredResults, item_or_json
from wf_core.bodies.loops.sources import Source
from wf_core.bodies.scope import Line
from wf_core.errors import RuleError
from wf_core.journal.forgotten import kept_positions
from wf_core.journal.keys import digest_of
from wf_core.loops.loop import ListLoop
from wf_core.machine.frames import Frame
from wf_core.machine.stops import Failure
from wf_core.values import encode, encode_sorted, look_up
from wf_core.values.conversion import ANY_STORABLE, Conversion, to_json
from wf_core.values.hidden import KEY, Hidden, below
from wf_core.values.schemas import EVERY


class BodyListLoop(BodyLoop):
    """It is its loop's `ListWork` too."""

    frame_class = Frame

    def __init__(self, body: Body, plan: LoopPlan, line: Line, items: list[Any]) -> None:
        super().__init__(body, plan, line)
        self._items = items
        self._values: list[Any] = []
        self._hidden: Hidden = ()
        self._results: list[Any] = []
        self._failures: list[ItemFailure] = []
        # With `into`, the results of each file.
        self._parts: list[list[StoredItem]] = []

    async def _count_items(self) -> int:
        return len(self._items)

    def _name_of_items(self) -> bytes:
        with suppress(RuleError):  # The loop reports this as it begins.
            return encode_sorted(to_json(self._items[:10], "item", ANY_STORABLE))
        return b""

    def _as_json(self) -> tuple[list[Any], Hidden]:
        """The JSON form of the items, and what is hidden of each."""
        conversion = Conversion(ANY_STORABLE)
        values = conversion.run(self._items, "item")
        hidden = self.body.hiding.learn(values if conversion.was_json else self._items, values)
        return values, below(hidden, (EVERY,))

    async def _loop(self) -> ListLoop:
        host, step = self.body.host, self.step
        self._values, hidden = self._as_json()
        hiding, key = self.body.hiding, step.key
        if key is not None and host.context.forgotten:
            self._keep_only(kept_positions(host.context.forgotten, self._values, key))
        if key is not None and hiding.has_texts:
            keys = (look_up(value, key) for value in self._values)
            if any(next(hiding.paths_of_texts(each), None) is not None for each in keys):
                hidden += (key,)
        self._hidden = hidden
        loop = ListLoop(
            host.context, self.frame, step, self.key, self._values, hidden, self, self.limit
        )
        is_known = (loop.frame_id(index) in host.context.traced for index in range(self._length))
        if host.context.journal.has_records and not any(is_known):
            if step.key is not None:
                host.repeats.loops_with_new_keys.add(self.key)
            await self._watch_for_repeats()
        if self.output is not None:
            self._parts = [[] for _ in range(0, len(self._items) or 1, PART_ITEMS)]
            # This finds a folder that cannot be written before anything is paid.
            if not self.output.was_finished and not host.context.sample:
                await self.output.reserve(len(self._parts))
        return loop

    def _keep_only(self, positions: list[int]) -> None:
        if len(positions) < self._length:
            if may_pair_by_position(sys._getframe()):
                raise RuleError(
                    "its list has an item that was forgotten, and the body seems to pair its "
                    "results by position. Take the item out of the list, or pair them by key."
                )
            message = "this loop leaves out forgotten items, so it has fewer results than its list."
            self.body.host.warn_once(self.line, message)
            self._items = [self._items[at] for at in positions]
            self._values, self._length = [self._values[at] for at in positions], len(positions)

    def _has_failures(self) -> bool:
        return bool(self._failures)

    async def _result(self) -> LoopResult[Any]:
        if self.output is not None:
            await self._write(self.output)
        return LoopResult(self._results, self._failures, len(self._results))

    async def _write(self, output: LoopOutput) -> None:
        failures = [{**each, "item": self._shown_item(each["index"])} for each in self._failures]
        digest = digest_of(encode([self._parts, failures]))
        if not await output.is_finished(digest):
            await output.claim(len(self._parts))
            for number, results in enumerate(self._parts):
                await output.write(number, results.__iter__)
            await output.finish(lambda: failures, digest)
        output.report()

    def _shown_item(self, index: int) -> Any:
        return self.body.context.mask(self.body.hiding.shown(self._values[index], self._hidden))

    def start(self, frame: Frame) -> None:
        frame.steps = self.run_item(frame, self._call)

    def _call(self, body: Body) -> Any:
        item = self._item_at(body.frame.position)
        return (
            self.plan.function(item) if self.plan.into is None else self.stored_result(body, item)
        )

    def _item_at(self, index: int) -> Any:
        return self._items[index]

    def _failed_item_at(self, index: int) -> Any:
        return self._items[index]

    def result_of(self, frame: Frame) -> Any:
        return frame.result

    def add_result(self, index: int, result: tuple[Any]) -> None:
        value = result[0]
        if self.plan.into is not None:
            value, stored = value
            if self._parts:
                self._parts[index // PART_ITEMS].append(stored)
        self._results.append(value)

    def add_failure(self, index: int, frame_id: str, failure: Failure) -> None:
        self._failures.append(
            ItemFailure(
                index=index,
                frame_id=frame_id,
                node_id=failure.node_id,
                error_type=failure.error_type,
                message=failure.message,
                item=self._failed_item_at(index),
            )
        )


class InnerLoop(BodyListLoop):
    """A loop over a source, inside an item of another. That item holds all of it, as a list."""

    def __init__(
        self, body: Body, plan: LoopPlan, line: Line, source: Source | StoredResults
    ) -> None:
        super().__init__(body, plan, line, [])
        self._source = source

    async def _count_items(self) -> int:
        source = self._source
        stored = await source.read(self.body) if isinstance(source, Source) else source.items
        self._stored, self._codec = stored, stored.codec
        return stored.count

    async def _loop(self) -> ListLoop:
        await self.require_other_folder(self._source)
        stored = await self.corrected(self._source, self._stored)

        def read(number: int) -> list[StoredItem]:
            return list(stored.each_in(number))

        for number in range(len(stored.parts)):
            self._items += await self.body.host.on_thread(functools.partial(read, number))
        return await super()._loop()

    def _as_json(self) -> tuple[list[Any], Hidden]:
        values = [item.as_json() for item in self._items]
        pairs = zip(self._items, values, strict=True)
        paths = {path for pair in pairs for path in self._codec.learn(*pair, self.body.hiding)}
        return values, tuple(path for path in paths if path[-1:] != (KEY,))

    def _item_at(self, index: int) -> Any:
        return self._codec.restore_hiding(self._items[index], self.body.hiding)

    def _failed_item_at(self, index: int) -> Any:
        return item_or_json(self._codec, self._items[index], self.body.hiding)
