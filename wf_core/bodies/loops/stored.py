"""A body's loop over a source. Its memory does not grow with the number of items.

How it works
------------

1. **The source is read into the store**, in parts (`sources.py`). Then its keys are checked.
2. **The loop is fed one part after another** (`feeding.py`). Its window spans parts, so an item
   that waits holds back no other.
3. **An item's records are stored under its part**, apart from the run's own journal
   (`storage/routing.py`). They are loaded only if the item runs again.
4. **A part is saved** when its items have ended: one blob of results, and a `PartSaved` record in
   the run's journal (`parts.py`). Its file is then written from that blob. A part whose last items
   wait is saved without them, and again later.
5. **A resume first runs the items that are not saved**, and those that are retried or restarted.
6. **The saved items are replayed last**, before the loop returns. The code may have been edited,
   and they may write to something around them. With the loop's `version`, they stand instead.
7. **If an item may depend on those before it, the saved ones are replayed first.** That is so in a
   serial loop, and once items were seen to change a variable around them (`variables.py`).
8. **A retry takes bad rows from their files again** (`corrections.py`).
9. **A shard takes every n-th part.** The merge finds them all saved, and replays them only
   under rule 7.
"""

from __future__ import annotations

import functools
import logging
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, Final

from wf_core.bodies.body import Body
from wf_core.bodies.loops.base import BodyLoop, LoopPlan, LoopResult
from wf_core.bodies.loops.feeding import PartFeed, digest_of_results
from wf_core.bodies.loops.items import ChunkReader, ItemKeys, StoredItems
from wf_core.bodies.loops.parts import LoopFacts, Part, fact_of_order
from wf_core.bodies.loops.sequences import StoredFailures, StoredResults
from wf_core.bodies.loops.sources import Source
from wf_core.bodies.repeats import fact_of_loop
from wf_core.bodies.scope import Line
from wf_core.errors import RuleError
from wf_core.journal.keys import digest_of
from wf_core.journal.parts import item_in
from wf_core.journal.records import LoopFact
from wf_core.loops.loop import FedLoop, Loop
from wf_core.machine.frames import Steps
from wf_core.machine.stops import Failure
from wf_core.values import Json
from wf_core.values.hiding import Hiding

log = logging.getLogger(__name__)

_SHARDED: Final = "sharded "


class StoredLoop(BodyLoop):
    def __init__(
        self, body: Body, plan: LoopPlan, line: Line, source: Source | StoredResults
    ) -> None:
        super().__init__(body, plan, line)
        self._source = source

    async def _count_items(self) -> int:
        source = self._source
        if isinstance(source, Source):
            source.key = self.step.key
        self._items = await source.read(self.body) if isinstance(source, Source) else source.items
        return self._items.count

    def _name_of_items(self) -> bytes:
        return self._items.digest.encode()

    async def _loop(self) -> FedLoop:
        context = self.body.context
        await self.require_other_folder(self._source)
        self.body.host.replaced_loops.note_begun(self.key)
        fact = fact_of_loop(self.id, self.key)
        if fact.name not in context.journal.facts:
            context.record(fact)
            await self._watch_for_repeats()
        if self._is_sharded and _SHARDED + self.id not in context.journal.facts:
            context.record(LoopFact(_SHARDED + self.id, ""))
        self._items = items = await self.corrected(self._source, self._items, self._is_clean)
        keys = ItemKeys(items, self.step.key)
        await self._check_keys(keys)
        restarts = await self._restarts_by_part(keys)
        is_serial, known = self.step.max_active is None, context.journal.facts
        on_error = "skip" if self.step.handles_failures else "fail"
        facts = LoopFacts(
            id=self.id,
            key=self.key,
            items=items,
            keys=keys,
            revision=digest_of(f"{keys.rule} {on_error}".encode()),
            retries=context.journal.retries_of(self.key),
            version=self.plan.version,
            purpose=self.purpose,
            is_one_of_several=self.is_one_of_several,
            is_merge=_SHARDED + self.id in known and not self._is_sharded,
            is_in_order=is_serial or fact_of_order(self.id) in known,
        )
        self._parts = [
            Part(facts, number, context.journal, restarts.get(number, {}))
            for number in range(len(items.parts))
        ]
        context.stats.stored_loops[self.id] = len(self._parts)
        self._log_resume()
        self._feed = PartFeed(self, facts, self._parts)
        loop = FedLoop(
            context, self.frame, self.step, self.key, self._length, self.limit, self._feed
        )
        if (sample := context.item_to_find()) is not None:
            every = (item for number in range(len(items.parts)) for item in items.each_in(number))
            find = functools.partial(sample.position_among, map(keys.label_of, every))
            loop.chosen = [await self.body.host.on_thread(find)]
        return loop

    async def _check_keys(self, keys: ItemKeys) -> None:
        host, name = self.body.host, f"{self.id} keys"
        checked = f"{self._items.digest} {keys.rule}"
        if keys.path is None or host.context.journal.facts.get(name) == checked:
            return
        try:
            await host.on_thread(keys.require_unique)
        except RuleError:
            if isinstance(self._source, Source) and name not in host.context.journal.facts:
                self._source.forget()
            raise
        host.context.record(LoopFact(name, checked))

    async def _restarts_by_part(self, keys: ItemKeys) -> dict[int, dict[str, str]]:
        """The salt of each frame in this loop that has been restarted."""
        prefix, salts = f"{self.key}:", self.body.context.journal.salts
        labels = {
            frame: item_in(self.key, frame).removeprefix(prefix)
            for frame in salts
            if frame.startswith(prefix)
        }
        numbers = await self._parts_with(set(labels.values()), keys) if labels else {}
        restarts = defaultdict[int, dict[str, str]](dict)
        for frame, label in labels.items():
            if label in numbers:
                restarts[numbers[label]][frame] = salts[frame].decode()
        return restarts

    async def _parts_with(self, labels: set[str], keys: ItemKeys) -> dict[str, int]:
        host, starts = self.body.host, [part.start for part in self._items.parts]
        if keys.path is None:
            indices = (label for label in labels if label.isdecimal())
            return {label: bisect_right(starts, int(label)) - 1 for label in indices}
        # Finding a key reads the whole source, so what is found is recorded.
        facts, prefix = host.context.journal.facts, f"{self.id} {self._items.digest} has "
        new = {label for label in labels if prefix + label not in facts}
        found = await host.on_thread(lambda: keys.parts_with(new)) if new else {}
        for label in sorted(new):
            host.context.record(LoopFact(prefix + label, str(found.get(label, ""))))
        return {label: int(facts[prefix + label]) for label in labels if facts[prefix + label]}

    def _is_clean(self, number: int) -> bool:
        """Whether all the items of a part have succeeded."""
        saved = self.body.context.journal.saved_parts.get(f"{self.id}.{number}")
        return saved is not None and saved.succeeded == self._items.parts[number].count

    def _log_resume(self) -> None:
        ended = Counter[str]()
        for part in self._parts:
            if part.saved is not None:
                when = "first" if part.is_replayed else "last" if part.is_unchecked else ""
                ended[when] += part.saved.succeeded + part.saved.failed
        for when, count in ended.items():
            what = f"replayed {when}, with the calls that still match" if when else "not replayed"
            log.info('%d items of "%s" have ended before, and are %s.', count, self.step.id, what)

    def _steps(self, loop: Loop) -> Steps[Failure | None]:
        try:
            return (yield from super()._steps(loop))
        finally:
            self.body.host.feeds.pop(self._feed, None)

    def _has_failures(self) -> bool:
        return any(part.counts.failed for part in self._parts)

    async def _result(self) -> LoopResult[Any]:
        if self.output is not None:
            digest = digest_of_results(self._parts)
            if self._feed.has_changed_folder:
                await self.output.finish(self._failures_as_json, digest)
            self.output.report()
        refs, hiding = [part.results() for part in self._parts], self.body.hiding
        stored = StoredItems(self._items.archive, refs, self.plan.codec)
        failed = [part.counts.failed for part in self._parts]
        failures = StoredFailures(stored, failed, hiding, self._items.codec)
        return LoopResult(StoredResults(stored, hiding), failures, stored.count)

    def _failures_as_json(self) -> Iterator[Json]:
        whole = ChunkReader(self._items.archive).whole
        for part in self._parts:
            for each in part.read_results().failed if part.counts.failed else ():
                item, hiding = whole(each.item), Hiding(self.body.hiding)
                hidden = self._items.codec.learn(item, value := item.as_json(), hiding)
                yield each.with_item(self.body.context.mask(hiding.shown(value, hidden)))
